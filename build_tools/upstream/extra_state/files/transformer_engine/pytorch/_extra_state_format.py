"""Delayed-scaling state as plain data, and the tensor that holds it in a state dict.

A state dict must hold only tensors, for safetensors and ONNX export. So the dict from
``get_extra_state`` is stored as bytes:

- 8 bytes: ``_MAGIC``
- 640 bytes: a line of JSON, with all values but the tensors, and the ``shapes`` of the histories
- little-endian FP32: for each direction in ``shapes``, the scales and then the amax history
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import torch

from ..common.recipe import DelayedScaling, Format

FORMAT_VERSION = 1

# No pickle starts with a zero byte.
_MAGIC = b"\0TEFP8\r\n"
_HEADER_BYTES = 640
# Stands for a function in a recipe. The next autocast supplies the function itself.
_CALLABLE = "<callable>"


def recipe_to_dict(recipe: DelayedScaling) -> dict[str, Any]:
    """Settings of a recipe as plain values."""
    amax_algo, scale_algo = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    return {
        "name": "DelayedScaling",
        "margin": recipe.margin,
        "fp8_format": recipe.fp8_format.name,
        "amax_history_len": recipe.amax_history_len,
        "amax_compute_algo": _CALLABLE if callable(amax_algo) else amax_algo,
        "scaling_factor_compute_algo": None if scale_algo is None else _CALLABLE,
        "reduce_amax": bool(recipe.reduce_amax),
        "fp8_dpa": bool(recipe.fp8_dpa or recipe.fp8_mha),
        "fp8_mha": bool(recipe.fp8_mha),
    }


def recipe_from_dict(settings: dict[str, Any]) -> DelayedScaling:
    """Recipe with these settings, and with defaults in place of its functions."""
    kwargs = {key: value for key, value in settings.items() if value != _CALLABLE}
    if kwargs.pop("name") != "DelayedScaling":
        raise RuntimeError(f"Unsupported recipe in FP8 extra state ({settings['name']}).")
    kwargs["fp8_format"] = Format[kwargs["fp8_format"]]
    return DelayedScaling(**kwargs)


def is_encoded(state: object) -> bool:
    """Whether extra state comes from ``encode``."""
    if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
        return False
    return bytes(state[: len(_MAGIC)].tolist()) == _MAGIC


def encode(state: dict[str, Any]) -> torch.Tensor:
    """Convert delayed-scaling state to a byte tensor."""
    header = {**state, "shapes": {}}
    floats = []
    for direction in ("fwd", "bwd"):
        scale, history = header.pop(f"scale_{direction}"), header.pop(f"amax_history_{direction}")
        header["shapes"][direction] = history.shape
        floats += [tensor.numpy().astype("<f4").tobytes() for tensor in (scale, history)]
    line = json.dumps(header, separators=(",", ":")).encode().ljust(_HEADER_BYTES - 1)
    return torch.frombuffer(bytearray().join([_MAGIC, line, b"\n", *floats]), dtype=torch.uint8)


def decode(tensor: torch.Tensor) -> dict[str, Any]:
    """Convert a byte tensor from ``encode`` to delayed-scaling state."""
    line, _, data = tensor.numpy(force=True).tobytes()[len(_MAGIC) :].partition(b"\n")
    try:
        state = json.loads(line)
        if state["version"] != FORMAT_VERSION:
            return state  # The layout is unknown, and set_extra_state reports the version.
        floats = np.frombuffer(data, dtype="<f4").astype(np.float32)
        for direction, (length, slots) in state.pop("shapes").items():
            scale, history, floats = np.split(floats, [slots, slots + length * slots])
            state[f"scale_{direction}"] = torch.from_numpy(scale)
            state[f"amax_history_{direction}"] = torch.from_numpy(history.reshape(length, slots))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RuntimeError("FP8 extra state is truncated or corrupted.") from error
    return state


class _AnyLength(int):
    """Length that is equal to any other, and remembers the last one it was compared to."""

    compared_to: int | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int):
            return NotImplemented
        self.compared_to = int(other)
        return True

    __hash__ = int.__hash__

    def __reduce__(self) -> tuple:
        return int, (int(self),)


class ExtraStateTensor(torch.Tensor):
    """Byte tensor that takes the size of what ``torch.distributed.checkpoint`` loads into it.

    DCP loads in place, into a state dict of the new model. But the size of extra state depends on
    the recipe, which a module first sees in its forward pass. DCP's default planner shows a tensor
    the saved size only by comparing it to ``size()``, just before it calls
    ``__create_chunk_list__``. So that comparison succeeds, and that call resizes the tensor.

    ``shape``, ``size(0)`` and ``numel()`` are ordinary. Operations and files give plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore
    _length: _AnyLength | None = None

    def size(self, dim: int | None = None) -> Any:
        """Size of the tensor. Without ``dim``, it is equal to any 1D size."""
        if dim is not None:
            return self.shape[dim]
        self._length = _AnyLength(self.numel())
        return torch.Size([self._length])

    def __create_chunk_list__(self) -> list:
        """Called by DCP to plan a load."""
        from torch.distributed.checkpoint import ChunkStorageMetadata

        saved_length = None if self._length is None else self._length.compared_to
        if saved_length is not None and saved_length != self.numel():
            self.data = self.new_zeros(saved_length)
        return [ChunkStorageMetadata(offsets=torch.Size([0]), sizes=self.shape)]

    def __create_write_items__(self, fqn: str, _: object) -> list:
        """Called by DCP to plan a save, which is that of a plain tensor."""
        from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

        return create_default_local_save_plan({fqn: self.detach()}, is_coordinator=True).items

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> ExtraStateTensor:
        return self.clone().as_subclass(ExtraStateTensor)


def to_state_dict_entry(state: Any) -> Any:
    """What a state dict holds for the result of ``get_extra_state``."""
    if isinstance(state, dict) and "version" in state and "scale_fwd" in state:
        state = encode(state)
    if isinstance(state, torch.Tensor) and state.dtype == torch.uint8 and state.dim() == 1:
        return state.as_subclass(ExtraStateTensor)
    # A subclass may have extra state of its own.
    return state
