"""Where a TransformerEngineBaseModule keeps its FP8 state."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import torch

from ....common.recipe import DelayedScaling
from ...distributed import is_fp8_activation_recompute_enabled
from ...jit import no_torch_dynamo
from ...quantization import CustomRecipeState, DelayedScalingRecipeState
from ...tensor.float8_tensor import Float8Quantizer
from ..forms.legacy import to_pickle
from ..packing import unflatten
from ..state import META_KEYS, TENSOR_KEYS, State
from .lifecycle import FP8State


class ModuleState(FP8State):
    """One ``fp8_meta`` holds both directions."""

    def metas(self) -> dict[str, dict[str, Any]]:
        meta = self.module.fp8_meta
        return {way: meta for way, key in META_KEYS.items() if key in meta}

    def delayed_slot_counts(self) -> dict[str, int] | None:
        num_gemms = self.module.fp8_meta.get("num_gemms")
        return None if num_gemms is None else _slot_counts(num_gemms)

    def has_fp8_weights(self) -> bool:
        return self.module.primary_weights_in_fp8

    def gathered_weight_slots(self) -> Container[int]:
        # Under FSDP2, the backward pass casts the gathered weight again, which leaves its amax.
        module = self.module
        if module.primary_weights_in_fp8 or module.tp_size > 1:
            return ()
        if not isinstance(module.fp8_meta.get("scaling_fwd"), CustomRecipeState):
            return range(1, 3 * module.fp8_meta.get("num_gemms", 0), 3)
        quantizers = module.quantizers["scaling_fwd"]
        delayed = [n for n, q in enumerate(quantizers) if isinstance(q, Float8Quantizer)]
        return [slot for slot, n in enumerate(delayed) if n % 3 == 1]

    def is_running(self) -> bool:
        # Unlike fp8_initialized, this outlasts a pass outside FP8.
        return "fp8_max_fwd" in self.module.fp8_meta

    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        meta = self.module.fp8_meta
        for key in (*META_KEYS.values(), "recipe"):
            meta.pop(key, None)
        for way, recipe_state in recipe_states.items():
            meta[META_KEYS[way]], meta["recipe"] = recipe_state, recipe_state.recipe
        self.module.fast_setattr("fp8_meta_tensors_initialized", False)

    def to_pickle(self, state: State) -> torch.Tensor:
        meta = self.module.fp8_meta
        # Megatron-Core splits a GroupedLinear's pickle by expert only while this is set.
        meta["fp8_checkpoint"] = True
        custom = state["recipe"]["name"] == "CustomRecipe" and self.progress.loaded is None
        return to_pickle(state, meta["recipe"] if custom else None, meta.get("num_gemms", 1))


def offer_packed_buffers(fp8_meta: dict[str, Any], recipe: Any) -> None:
    """Have `set_meta_tensor` inherit buffers in one storage, which a save copies in one go."""
    if not isinstance(recipe, DelayedScaling) or META_KEYS["fwd"] in fp8_meta:
        return
    shapes: dict[str, tuple[int, ...]] = {}
    for way, slots in _slot_counts(fp8_meta["num_gemms"]).items():
        shapes.update(zip(TENSOR_KEYS[way], [(slots,), (recipe.amax_history_len, slots)]))
    size = sum(map(math.prod, shapes.values()))
    views = unflatten(torch.zeros(size, dtype=torch.float32, device="cuda"), shapes)
    for way, (scale_key, history_key) in TENSOR_KEYS.items():
        offer = fp8_meta[META_KEYS[way]] = object.__new__(DelayedScalingRecipeState)
        offer.scale, offer.amax_history = views[scale_key].fill_(1), views[history_key]


def _slot_counts(num_gemms: int) -> dict[str, int]:
    return {"fwd": 3 * num_gemms, "bwd": 2 * num_gemms}


@no_torch_dynamo()
def before_forward(module: Any, num_gemms: int, uses_fp8: bool) -> None:
    """Called by the first forward pass after construction or a load."""
    view = ModuleState(module)

    def set_up() -> None:
        view.withdraw()
        module.fast_setattr("fp8_initialized", False)
        module.fast_setattr("_fp8_awaits_forward", False)
        try:
            module.init_fp8_metadata(num_gemms)
            view.settle()
        finally:
            view.update_forward_hook()

    trains = torch.is_grad_enabled() or is_fp8_activation_recompute_enabled()
    view.before_forward(set_up if uses_fp8 else None, trains)


@no_torch_dynamo()
def warn_if_state_is_lacking(module: Any) -> None:
    """Called when a module that was loaded without FP8 state has set itself up for a recipe."""
    ModuleState(module).warn_if_state_is_lacking()
