"""The forms that a state takes in a state dict, and the switch between them."""

from __future__ import annotations

import io
import json
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..export import is_in_onnx_export_mode
from .legacy import read_legacy_state
from .staging import SavedState
from .state import (
    TENSOR_KEYS,
    State,
    check_size,
    check_version,
    damaged,
    fields_of,
    tensors_of,
    validate,
)

FORMAT_ENV = "NVTE_EXTRA_STATE_FORMAT"
FORMATS = ("dict", "tensor", "pickle")

# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# Fixed, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640

_chosen_formats: list[str] = []


@contextmanager
def extra_state_format(name: str) -> Iterator[None]:
    """Choose the form of FP8 state in ``get_extra_state()`` and ``state_dict()``.

    Outside this context, ``NVTE_EXTRA_STATE_FORMAT`` chooses. Loading recognises every form.

    Parameters
    ----------
    name : {"dict", "tensor", "pickle"}
        ``"dict"``, the default, loads with the default planners of
        ``torch.distributed.checkpoint``. ``"tensor"`` is a ``uint8`` tensor with no pickle, for
        tools that accept only tensors. ``"pickle"`` is the form of earlier releases, which
        Megatron-Core needs.
    """
    _chosen_formats.append(_checked_format(name, "extra_state_format"))
    try:
        yield
    finally:
        _chosen_formats.pop()


def chosen_format() -> str:
    """The form in which to save now."""
    name = _chosen_formats[-1] if _chosen_formats else os.environ.get(FORMAT_ENV)
    if name and name != "dict":
        return _checked_format(name, FORMAT_ENV)
    # The exporter treats every value in a state dict as a tensor.
    return "tensor" if is_in_onnx_export_mode() else "dict"


def _checked_format(name: str, source: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"{source} must be one of {', '.join(FORMATS)}, but is {name!r}.")
    return name


def no_state() -> torch.Tensor:
    """What a module without delayed-scaling data saves."""
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def wrap(value: Any) -> Any:
    """Hide a state from DCP's flattening, which makes keys that a fresh module cannot predict.

    DCP stores a tuple as one item of any size, and loads it in place of what the module offered.
    """
    return (value["version"], SavedState(value)) if _is_native(value) else value


def wrap_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    """Wrap the state that a module has just put into a state dict."""
    key = f"{prefix}_extra_state"
    if key in state_dict:
        state_dict[key] = wrap(state_dict[key])


def is_wrapped(value: Any) -> bool:
    """Whether a value came from `wrap`."""
    return isinstance(value, tuple) and len(value) == 2 and _is_native(value[1])


def _is_native(value: Any) -> bool:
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
