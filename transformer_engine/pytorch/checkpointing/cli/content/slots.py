"""The slots of an FP8 state, each with the name of the tensor that it casts."""

from __future__ import annotations

import dataclasses

import torch

from ...format.state import TENSOR_KEYS, FP8State, slot_counts

_Names = dict[str, tuple[str, ...]]

# The slots of each matrix product, in a module and in a fusible operation.
_MODULE_SLOTS: _Names = {
    "fwd": ("input", "weight", "output"),
    "bwd": ("output gradient", "input gradient"),
}
_OPERATION_SLOTS: _Names = {"fwd": ("input", "weight"), "bwd": ("output gradient",)}
# Attention has the slots of three products, and uses these.
_ATTENTION_SLOTS = {
    "fwd": {2: "qkv", 3: "output", 8: "softmax"},
    "bwd": {0: "qkv gradient", 3: "output gradient", 5: "softmax gradient"},
}
# Stock's state does not name its class, but TransformerLayer's modules have fixed names.
_USUAL_CLASSES = {"layernorm_mlp": "LayerNormMLP", "core_attention": "DotProductAttention"}


@dataclasses.dataclass
class Slot:
    """One scale, and its column of the amax history."""

    name: str
    # "fwd" or "bwd".
    direction: str
    scale: float
    # The amax that is in no scale yet, and then the earlier ones, from the oldest to the newest.
    history: torch.Tensor

    def is_used(self) -> bool:
        """Whether it has left its initial scale and its empty history."""
        return self.scale != 1 or bool(self.history.any())


def is_operation(state: FP8State) -> bool:
    """Whether a state is that of a fusible operation from `te.ops`, and not of a module."""
    if state.module:
        return state.module.startswith("ops.")
    counts = slot_counts(state.tensors)
    products = counts.get("fwd", 0) // 3
    return counts != {"fwd": 3 * products, "bwd": 2 * products}


def product_count(state: FP8State) -> int:
    """The number of matrix products that a state has slots for."""
    return slot_counts(state.tensors).get("fwd", 0) // len(_names_for(state)["fwd"])


def input_slot(state: FP8State, product: int) -> Slot:
    """The slot of the input of a matrix product, counted from 0."""
    return _slot(state, "input", "fwd", product * len(_names_for(state)["fwd"]))


def slots_of(state: FP8State, module: str) -> list[Slot]:
    """All slots of a state, forward before backward. `module` is the module's dotted name."""
    kind = state.module or _USUAL_CLASSES.get(module.rpartition(".")[2], "")
    return [
        _slot(state, _slot_name(state, kind, direction, index), direction, index)
        for direction, count in slot_counts(state.tensors).items()
        for index in range(count)
    ]


def _slot(state: FP8State, name: str, direction: str, index: int) -> Slot:
    scale_key, history_key = TENSOR_KEYS[direction]
    scale = state.tensors[scale_key][index].item()
    return Slot(name, direction, scale, state.tensors[history_key][:, index])


def _names_for(state: FP8State) -> _Names:
    return _OPERATION_SLOTS if is_operation(state) else _MODULE_SLOTS


def _slot_name(state: FP8State, kind: str, direction: str, index: int) -> str:
    if kind == "DotProductAttention":
        return _ATTENTION_SLOTS[direction].get(index, f"{direction} {index}")
    names = _names_for(state)[direction]
    product, role = divmod(index, len(names))
    if kind == "LayerNormMLP":
        return f"fc{product + 1} {names[role]}"
    if product_count(state) > 1:
        return f"gemm {product} {names[role]}"
    return names[role]
