"""The three forms of a saved state, which are the dict, the tensor and the pickle."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import io
import json
import operator
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch

from ....common.recipe import Recipe
from .state import (
    MODES,
    TENSOR_KEYS,
    FP8State,
    Values,
    build_recipe,
    check_size,
    check_version,
    damaged,
    slot_counts,
    validate,
)
from .stock_pickles import FIELDS_KEY, read_stock_state

FORMAT_ENV = "NVTE_EXTRA_STATE_FORMAT"
FORMATS = ("dict", "tensor", "pickle")
# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# The header is padded, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640
_LONGEST_HEADER = 2**20

_chosen: contextvars.ContextVar[str | None] = contextvars.ContextVar("format", default=None)


@contextlib.contextmanager
def extra_state_format(name: str) -> Iterator[None]:
    """Choose the form of FP8 state in ``get_extra_state()`` and ``state_dict()``, on this thread.

    Outside this context, ``NVTE_EXTRA_STATE_FORMAT`` chooses. With neither, ``get_extra_state()``
    gives the dict and a state dict holds the tensor. Loading recognises every form.

    .. code-block:: python

        with te.extra_state_format("pickle"):
            torch.save(model.state_dict(), "for_stock.pt")

    Parameters
    ----------
    name : {"dict", "tensor", "pickle"}
        ``"dict"`` holds CPU tensors and plain values, and stands in a state dict as the tuple
        ``(version, dict)``. ``"tensor"`` is a ``uint8`` tensor with no pickle in it. ``"pickle"``
        is a ``uint8`` tensor that stock Transformer Engine loads.
    """
    token = _chosen.set(_checked(name, "extra_state_format"))
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_format() -> str | None:
    """The form that the user has chosen, if any."""
    name = _chosen.get() or os.environ.get(FORMAT_ENV)
    return _checked(name, FORMAT_ENV) if name else None


def _checked(name: str, source: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"{source} must be one of {', '.join(FORMATS)}, but is {name!r}.")
    return name


def no_state() -> torch.Tensor:
    """What a module without delayed-scaling data saves."""
    # It needs an address: Accelerate takes all tensors that have none for one, and keeps one.
    return torch.from_numpy(np.empty(1, np.uint8)[:0])


def is_native(value: object) -> TypeGuard[Values]:
    """Whether a value is the dict form as `get_extra_state` gives it."""
    return isinstance(value, dict) and "version" in value and "may_differ" in value


def is_wrapped(value: object) -> TypeGuard[tuple[int, Values]]:
    """Whether a value is the dict form as a state dict holds it."""
    return isinstance(value, tuple) and len(value) == 2 and is_native(value[1])


def is_tensor_form(tensor: torch.Tensor) -> bool:
    """Whether a tensor of one dimension starts as the tensor form does."""
    return tensor[: len(TENSOR_MAGIC)].tolist() == list(TENSOR_MAGIC)


def is_average(value: object) -> bool:
    """Whether a value is what averaging whole state dicts leaves of the tensor form."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 1):
        return False
    if value.is_meta or len(value) <= _HEADER_BYTES or value[0] != TENSOR_MAGIC[0]:
        return False
    return bool(value.min() >= 0 and value.max() < 256 and value.frac().any())


def decode(value: object) -> FP8State | None:
    """Return the checked state in any form of ``_extra_state``, if it holds one."""
    if isinstance(value, torch.Tensor):
        # An entry of a state dict must not take this for a copy that is being made of it.
        with torch._C.DisableTorchFunctionSubclass():
            data = _bytes_in(value) if value.numel() else b""
        if not data:
            return None
        if TENSOR_MAGIC.startswith(data[: len(TENSOR_MAGIC)]):
            return _from_bytes(data)
        return read_stock_state(data, from_torch_save=False)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        check_version(value[0])
        if not isinstance(value[1], dict):
            raise damaged(f"it holds a {type(value[1]).__name__} in place of a dict")
        return validate(value[1]) if value[1] else None
    if isinstance(value, dict):
        return validate(value)
    if value is None:
        return None
    if isinstance(value, io.BytesIO):
        check_size(value.getbuffer().nbytes)
        return read_stock_state(value.getvalue(), from_torch_save=True)
    if torch.overrides.is_tensor_like(value):
        # Lightning reads a file lazily.
        return decode(torch.clone(value))  # type: ignore[arg-type]
    raise damaged(f"a {type(value).__name__} is not a form of FP8 state")


def _bytes_in(tensor: torch.Tensor) -> bytes:
    check_size(tensor.numel())
    if not tensor.is_meta:
        # An export may cast every value of a state dict, and floats hold a byte without loss.
        if tensor.is_floating_point() and tensor.dim() == 1:
            if is_tensor_form(tensor) or tensor[0] == pickle.PROTO[0]:
                tensor = tensor.to(torch.uint8)
        if tensor.dtype == torch.uint8:
            return tensor.numpy(force=True).tobytes()
    raise damaged(f"it is a {tensor.dtype} tensor on {tensor.device}, not torch.uint8 data")


def to_tensor(state: FP8State | None) -> torch.Tensor:
    """The tensor form: a magic number, a JSON header, and the raw floats, as bytes."""
    if state is None:
        return no_state()
    tensors, values = state.tensors, state.plain_values()
    values["recipe"] = tuple(state.recipe.items())
    shapes = [
        (name, tensors[key].shape) for name, (_, key) in TENSOR_KEYS.items() if key in tensors
    ]
    floats = [np.ascontiguousarray(tensor.numpy(), "<f4").data for tensor in tensors.values()]
    data = bytearray().join([_header(**values, shapes=tuple(shapes)), *floats])
    return torch.frombuffer(data, dtype=torch.uint8)


# Most modules of a model have the same one.
@functools.lru_cache(typed=True)
def _header(**values: Any) -> bytes:
    values.update(recipe=dict(values["recipe"]), shapes=dict(values["shapes"]))
    text = json.dumps(values, separators=(",", ":"))
    return TENSOR_MAGIC + text.encode().ljust(_HEADER_BYTES - 1) + b"\n"


def _from_bytes(data: bytes) -> FP8State:
    try:
        end = data.index(b"\n", len(TENSOR_MAGIC), _LONGEST_HEADER)
        saved = json.loads(data[len(TENSOR_MAGIC) : end].decode().rstrip())
        check_version(saved["version"])
        rest = np.frombuffer(data, dtype="<f4", offset=end + 1).astype(np.float32)
        for direction, shape in saved.pop("shapes").items():
            length, slots = map(operator.index, shape)
            end = slots + slots * length
            scale, history, rest = rest[:slots], rest[slots:end], rest[end:]
            scale_key, history_key = TENSOR_KEYS[direction]
            saved[scale_key] = torch.from_numpy(scale)
            saved[history_key] = torch.from_numpy(history.reshape(length, slots))
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise damaged("its bytes are truncated, or do not match their header") from e
    if rest.size:
        raise damaged("it has more bytes than its header declares")
    return validate(saved)


def to_pickle(
    state: FP8State, num_gemms: int | None, custom_recipe: Recipe | None = None
) -> torch.Tensor:
    """The pickle form, as stock saves and reads it. Fusible operations have no `num_gemms`."""
    recipe = custom_recipe or build_recipe(state.recipe)
    tensors = {key: _for_pickle(tensor) for key, tensor in state.tensors.items()}
    content: Values = {}
    if num_gemms is None:
        for direction in slot_counts(state.tensors):
            part = {key: tensors[key] for key in TENSOR_KEYS[direction]}
            content[MODES[direction]] = {"recipe": recipe, "extra_fp8_variables": {}, **part}
    else:
        limits = recipe.fp8_format.value
        extra = {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        extra.update(fp8_checkpoint=True, num_gemms=num_gemms)
        content = {"recipe": recipe, **tensors, "extra_fp8_variables": extra}
    content[FIELDS_KEY] = state.plain_values()
    return torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)


@dataclasses.dataclass
class _Call:
    """Unpickles as the result of a call."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def _for_pickle(tensor: torch.Tensor) -> _Call:
    """What PyTorch would pickle, without the `torch.save` that it runs for each tensor."""
    data = _storage_header(tensor.numel()) + tensor.numpy().astype("<f4", copy=False).tobytes()
    storage = _Call(torch.storage._load_from_bytes, (data,))
    layout = 0, tuple(tensor.shape), (*tensor.shape[1:], 1)
    return _Call(torch._utils._rebuild_tensor_v2, (storage, *layout, False, OrderedDict()))


@functools.cache
def _storage_header(count: int) -> bytes:
    """The bytes that come before the floats."""
    storage = torch.empty(count, dtype=torch.float32, device="cpu")._typed_storage()
    return storage.__reduce__()[1][0][: -4 * count]
