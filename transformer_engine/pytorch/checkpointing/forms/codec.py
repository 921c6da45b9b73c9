"""Turn a state into its tensor form, and any form back into a state."""

from __future__ import annotations

import io
import json
import operator
from typing import Any

import numpy as np
import torch

from ..state import (
    TENSOR_KEYS,
    State,
    check_size,
    check_version,
    damaged,
    fields_of,
    tensors_of,
    validate,
)
from .legacy import read_legacy_state

# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# Fixed, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640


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


def to_tensor(state: State) -> torch.Tensor:
    """The tensor form: a magic number, a JSON header, and the raw floats."""
    tensors = tensors_of(state)
    shapes = {way: state[key].shape for way, (_, key) in TENSOR_KEYS.items() if key in state}
    header = json.dumps({**fields_of(state), "shapes": shapes}, separators=(",", ":")).encode()
    data = bytearray(TENSOR_MAGIC + header.ljust(_HEADER_BYTES - 1) + b"\n")
    for tensor in tensors.values():
        data += tensor.numpy().astype("<f4", copy=False).tobytes()
    return torch.frombuffer(data, dtype=torch.uint8)


def is_tensor_form(tensor: torch.Tensor) -> bool:
    """Whether a byte tensor starts as the tensor form does."""
    return bytes(tensor[: len(TENSOR_MAGIC)].tolist()) == TENSOR_MAGIC


def _from_tensor(data: bytes) -> State:
    header, _, floats = data[len(TENSOR_MAGIC) :].partition(b"\n")
    try:
        state = json.loads(header[: 16 * _HEADER_BYTES])
        check_version(state["version"])
        rest = np.frombuffer(floats, dtype="<f4").astype(np.float32)
        for way, shape in state.pop("shapes").items():
            length, slots = map(operator.index, shape)
            scale, history, rest = np.split(rest, [slots, slots + slots * length])
            scale_key, history_key = TENSOR_KEYS[way]
            state[scale_key] = torch.from_numpy(scale)
            state[history_key] = torch.from_numpy(history.reshape(length, slots))
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise damaged("its bytes are truncated, or do not match their header") from e
    if rest.size:
        raise damaged("it has more bytes than its header declares")
    return state


def decode(value: Any) -> State | None:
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
        return read_legacy_state(value.getvalue(), from_torch_save=True)
    if not isinstance(value, torch.Tensor):
        raise damaged(f"a {type(value).__name__} is not a form of FP8 state")
    if value.numel() == 0:
        return None
    if value.dtype != torch.uint8 or value.is_meta:
        raise damaged(f"it is a {value.dtype} tensor on {value.device}, not torch.uint8 data")
    check_size(value.numel())
    data = value.numpy(force=True).tobytes()
    if TENSOR_MAGIC.startswith(data[: len(TENSOR_MAGIC)]):
        return validate(_from_tensor(data))
    return read_legacy_state(data, from_torch_save=False)
