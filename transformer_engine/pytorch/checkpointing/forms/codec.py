"""Tell the forms of ``_extra_state`` apart."""

import io
from typing import Any

import numpy as np
import torch

from ..state import FP8State
from ..validation import check_size, check_version, damaged, validate
from .old_pickles import read_old_state
from .tensor_form import TENSOR_MAGIC, from_bytes


def no_state() -> torch.Tensor:
    """What a module without delayed-scaling data saves."""
    # It needs an address: Accelerate takes all tensors that have none for one, and keeps one.
    return torch.from_numpy(np.empty(1, np.uint8)[:0])


def is_wrapped(value: Any) -> bool:
    """Whether a value is the dict form as a state dict holds it."""
    return isinstance(value, tuple) and len(value) == 2 and is_native(value[1])


def is_native(value: Any) -> bool:
    """Whether a value is the dict form as `get_extra_state` gives it."""
    return isinstance(value, dict) and "version" in value and "may_differ" in value


def is_absent(value: Any) -> bool:
    """Whether a value is the placeholder that DCP passes for a key that a checkpoint lacks."""
    return type(value).__name__ == "_EXTRA_STATE"


def decode(value: Any) -> FP8State | None:
    """Return the checked state in any form of ``_extra_state``, if it holds one."""
    if isinstance(value, (tuple, list)) and len(value) == 2:
        check_version(value[0])
        if not isinstance(value[1], dict):
            raise damaged(f"it holds a {type(value[1]).__name__} in place of a dict")
        return validate(value[1])
    if isinstance(value, dict):
        return validate(value)
    if value is None or is_absent(value):
        return None
    if isinstance(value, io.BytesIO):
        check_size(value.getbuffer().nbytes)
        return read_old_state(value.getvalue(), from_torch_save=True)
    if not isinstance(value, torch.Tensor):
        raise damaged(f"a {type(value).__name__} is not a form of FP8 state")
    # A subclass must not take this for a look at its state dict.
    with torch._C.DisableTorchFunctionSubclass():
        if value.numel() == 0:
            return None
        if value.dtype != torch.uint8 or value.is_meta:
            raise damaged(f"it is a {value.dtype} tensor on {value.device}, not torch.uint8 data")
        check_size(value.numel())
        data = value.numpy(force=True).tobytes()
    if TENSOR_MAGIC.startswith(data[: len(TENSOR_MAGIC)]):
        return from_bytes(data)
    return read_old_state(data, from_torch_save=False)
