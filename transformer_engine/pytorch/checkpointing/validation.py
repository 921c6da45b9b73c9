"""Refuse state that no release could have written."""

import reprlib
from typing import Any

import torch

from .state import FORMAT_VERSION, TENSOR_KEYS, ExtraStateError, FP8State, Tensors, tensors_in

# A GroupedLinear with 1024 experts and the default history length has 20 MiB.
MAX_STATE_BYTES = 256 * 2**20

_NONE = type(None)
_FIELD_TYPES = {
    "module": (str, _NONE),
    "recipe": (dict,),
    "missed_updates": (tuple, list, _NONE),
    "world_size": (int,),
    "may_differ": (bool,),
    "per_rank": (bool,),
}
_RECIPE_TYPES = {
    "name": (str,),
    "margin": (int, float),
    "fp8_format": (str,),
    "amax_history_len": (int,),
    "amax_compute_algo": (str,),
    "scaling_factor_compute_algo": (str, _NONE),
    "reduce_amax": (bool,),
    "fp8_dpa": (bool,),
    "fp8_mha": (bool,),
}


def damaged(cause: str) -> ExtraStateError:
    """The error for such state."""
    return ExtraStateError(
        f"the state is damaged: {cause}. Load another checkpoint, or remove this _extra_state key"
        " and pass strict=False to start this module from fresh scales."
    )


def check_version(version: Any) -> None:
    """Refuse a format that this release does not know."""
    if not isinstance(version, int) or version < 1:
        raise damaged(f"its format version is {reprlib.repr(version)}")
    if version > FORMAT_VERSION:
        raise ExtraStateError(
            "the state has a newer format version than this release reads, which is"
            f" {FORMAT_VERSION}. Upgrade Transformer Engine."
        )


def check_size(size: int) -> None:
    """Refuse a size in bytes that no real state has, before anything is allocated for it."""
    if size > MAX_STATE_BYTES:
        raise damaged(f"it is larger than the limit of {MAX_STATE_BYTES // 2**20} MiB")


def validate(saved: dict[str, Any]) -> FP8State:
    """Return the checked state in a dict, on the CPU. It may share tensors with the dict."""
    check_version(saved.get("version"))
    for key, types in _FIELD_TYPES.items():
        if not isinstance(saved.get(key, ...), types):
            raise damaged(f"{key} is missing, or has the wrong type")
    recipe = dict(saved["recipe"])
    if "name" not in recipe:
        raise damaged("its recipe has no name")
    for key, value in recipe.items():
        if not isinstance(value, _RECIPE_TYPES.get(key, ())):
            raise damaged(f"its recipe has an unknown or mistyped {reprlib.repr(key)}")
    missed = saved["missed_updates"]
    if missed is not None:
        missed = tuple(missed)
        if len(missed) != 2 or not all(isinstance(n, int) and n >= 0 for n in missed):
            raise damaged("missed_updates is not two counts")
    return FP8State.from_dict(
        {**saved, "recipe": recipe, "missed_updates": missed, **checked_tensors(saved)}
    )


def checked_tensors(saved: dict[str, Any]) -> Tensors:
    """The scales and amax histories in a dict, on the CPU."""
    tensors = tensors_in(saved)
    if not tensors:
        raise damaged("it holds no scales")
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise damaged(f"{key} is not a dense tensor with data")
        if tensor.dtype != torch.float32:
            raise damaged(f"{key} has dtype {tensor.dtype}, not torch.float32")
        if tensor.requires_grad or not tensor.is_cpu:
            check_size(tensor.nbytes)
            tensors[key] = tensor.detach().cpu()
    check_size(4 * sum(map(torch.Tensor.numel, tensors.values())))
    for scale_key, history_key in TENSOR_KEYS.values():
        if (scale_key in tensors) != (history_key in tensors):
            raise damaged(f"it has only one of {scale_key} and {history_key}")
        if scale_key in tensors:
            slots, shape = tensors[scale_key].shape, tensors[history_key].shape
            if len(shape) != 2 or slots != (shape[1],) or 0 in shape:
                raise damaged(f"{history_key} has shape {[*shape]}, and {scale_key} {[*slots]}")
    for key, tensor in tensors.items():
        # argmin finds a NaN too. An overflow leaves NaN amaxes, but never such scales.
        values = tensor.numpy()
        if not values.flat[values.argmin()] >= 0 and (values.ndim == 1 or (values < 0).any()):
            raise damaged(f"{key} holds a negative value or a NaN")
    return tensors
