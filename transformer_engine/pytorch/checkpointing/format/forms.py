"""Write and read the three forms of a saved state: the dict, the tensor and the pickle.

`decode` reads every form. `to_tensor`, `to_pickle` and `with_checksum` each write one.
"""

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
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import numpy as np
import torch

from ....common.recipe import Recipe
from .state import (
    ALL_KEYS,
    CHECKSUM_KEY,
    MODES,
    TENSOR_KEYS,
    ExtraStateError,
    FP8State,
    Values,
    build_recipe,
    check_size,
    check_version,
    damaged,
    slot_counts,
    tensors_in,
    validate,
)
from .stock_pickles import FIELDS_KEY, read_stock_state

FORMAT_ENV = "NVTE_EXTRA_STATE_FORMAT"
FORMATS = ("dict", "tensor", "pickle")
# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# The header is padded, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640
# This is room for the keys that have a number for each FP8 weight, such as `weight_scale_inv`.
_HEADER_BYTES_PER_FORWARD_SLOT = 12
_LONGEST_HEADER = 2**20
# The tensor form and the pickle form end in the CRC-32 of all the bytes before it.
_CHECKSUM_BYTES = 4
# This stands between a pickle's last opcode, where `pickle.loads` stops reading, and its checksum.
_PICKLE_CHECKSUM_MARK = b"\0CRC"
_MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)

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
    token = _chosen.set(_checked_format(name, "extra_state_format"))
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen_format() -> str | None:
    """The form that the user has chosen by `extra_state_format` or the environment, if any."""
    name = _chosen.get() or os.environ.get(FORMAT_ENV)
    return _checked_format(name, FORMAT_ENV) if name else None


def _checked_format(name: str, source: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"{source} must be one of {', '.join(FORMATS)}, but is {name!r}.")
    return name


def no_state() -> torch.Tensor:
    """The empty tensor that a module without delayed-scaling state saves."""
    # It needs an address. Accelerate takes all tensors without one for the same tied tensor.
    return torch.from_numpy(np.empty(1, np.uint8)[:0])


def is_native(value: object) -> TypeGuard[Values]:
    """Whether a value is the dict form as `get_extra_state` gives it."""
    return isinstance(value, dict) and "version" in value and "may_differ" in value


def is_wrapped(value: object) -> TypeGuard[tuple[int, Values]]:
    """Whether a value is the dict form as a state dict holds it, which is `(version, dict)`."""
    return isinstance(value, tuple) and len(value) == 2 and is_native(value[1])


def is_bytes(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a plain row of bytes, as the tensor form and the pickle form are."""
    return type(value) is torch.Tensor and value.dtype == torch.uint8 and value.dim() == 1


def is_tensor_form(tensor: torch.Tensor) -> bool:
    """Whether a tensor of one dimension starts as the tensor form does."""
    return tensor[: len(TENSOR_MAGIC)].tolist() == list(TENSOR_MAGIC)


def is_average(value: object) -> bool:
    """Whether a value is what averaging whole state dicts leaves of the tensor form."""
    if not _is_float_vector(value):
        return False
    if len(value) <= _HEADER_BYTES or value[0] != TENSOR_MAGIC[0]:
        return False
    is_in_range_of_bytes = value.min() >= 0 and value.max() < 256
    return bool(is_in_range_of_bytes and value.frac().any())


def _is_float_vector(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return False
    return value.is_floating_point() and value.dim() == 1


def decode(value: object) -> FP8State | None:
    """Return the state in an `_extra_state` value of any form and release, or None if it is empty.

    Raises `ExtraStateError` if the value is damaged, too new, or no FP8 state at all.
    """
    if value is None:
        return None
    if isinstance(value, torch.Tensor):
        return _decode_tensor(value)
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return _decode_wrapped(*value)
    if isinstance(value, dict):
        return _decode_dict(value)
    if isinstance(value, io.BytesIO):
        check_size(value.getbuffer().nbytes)
        return read_stock_state(value.getvalue(), from_torch_save=True)
    if torch.overrides.is_tensor_like(value):
        # Lightning reads a file lazily, and a clone makes it read this tensor.
        return decode(torch.clone(value))  # type: ignore[arg-type]
    raise damaged(f"a {type(value).__name__} is not a form of FP8 state")


def _decode_wrapped(version: object, saved: object) -> FP8State | None:
    check_version(version)
    if not isinstance(saved, dict):
        raise damaged(f"it holds a {type(saved).__name__} in place of a dict")
    return _decode_dict(saved) if saved else None


def _decode_dict(saved: Values) -> FP8State:
    state = validate(saved)
    if CHECKSUM_KEY in saved and saved[CHECKSUM_KEY] != _checksum_of_dict(saved):
        raise ExtraStateError(
            "the state is damaged: its values do not match their checksum. Load another checkpoint."
            f" If you have edited the state on purpose, delete its key {CHECKSUM_KEY!r}."
        )
    return state


def with_checksum(values: Values) -> Values:
    """Return a copy of the dict form for a file, with a checksum that `decode` will check.

    The checksum covers the format's keys as they are now, and no key that a subclass has added.
    The copy is an `OrderedDict`, which `torch.load(weights_only=True)` can rebuild by a call.
    """
    copy = OrderedDict(values)
    # An empty dict is no state, and one that was edited into something invalid is refused anyway.
    if is_native(values) and all(map(_holds_float32, tensors_in(values).values())):
        copy[CHECKSUM_KEY] = _checksum_of_dict(values)
    return copy


def _holds_float32(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and not value.is_meta


def _checksum_of_dict(values: Values) -> int:
    tensors = tensors_in(values)
    plain = {key: values[key] for key in values.keys() & ALL_KEYS if key != CHECKSUM_KEY}
    plain.update({key: list(tensor.shape) for key, tensor in tensors.items()})
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"), default=repr)
    checksum = zlib.crc32(text.encode())
    for tensor in tensors.values():
        checksum = zlib.crc32(_raw_floats(tensor), checksum)
    return checksum


def _decode_tensor(tensor: torch.Tensor) -> FP8State | None:
    # An entry of a state dict must not take this reading for a copy that is being made of it.
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.numel() == 0:
            return None
        data = _bytes_in(tensor)
    if TENSOR_MAGIC.startswith(data[: len(TENSOR_MAGIC)]):
        return _decode_tensor_form(data)
    return read_stock_state(_pickle_in(data), from_torch_save=False)


def _bytes_in(tensor: torch.Tensor) -> bytes:
    check_size(tensor.numel())
    # An export may cast every value of a state dict, and floats hold a byte without loss.
    if _is_float_vector(tensor) and (is_tensor_form(tensor) or tensor[0] == pickle.PROTO[0]):
        tensor = tensor.to(torch.uint8)
    if tensor.is_meta or tensor.dtype != torch.uint8:
        raise damaged(f"it is a {tensor.dtype} tensor on {tensor.device}, not torch.uint8 data")
    return tensor.numpy(force=True).tobytes()


def _tensor_with_checksum(parts: list[bytes | memoryview]) -> torch.Tensor:
    data = bytearray().join([*parts, bytes(_CHECKSUM_BYTES)])
    data[-_CHECKSUM_BYTES:] = _expected_checksum(data)
    return torch.frombuffer(data, dtype=torch.uint8)


def _expected_checksum(data: bytes | bytearray) -> bytes:
    """The bytes that `data` must end in."""
    return zlib.crc32(memoryview(data)[:-_CHECKSUM_BYTES]).to_bytes(_CHECKSUM_BYTES, "little")


def _check_checksum(data: bytes) -> None:
    if not data.endswith(_expected_checksum(data)):
        raise damaged("its bytes are truncated, or do not match their checksum")


def _raw_floats(tensor: torch.Tensor) -> memoryview:
    return np.ascontiguousarray(tensor.numpy(force=True), "<f4").data


def to_tensor(state: FP8State | None) -> torch.Tensor:
    """Return the tensor form: a magic number, a JSON header, the raw floats and a checksum."""
    if state is None:
        return no_state()
    values = state.plain_values()
    # The cache of headers needs values that it can hash.
    values["recipe"] = tuple(state.recipe.items())
    values["shapes"] = tuple(
        (direction, state.tensors[history_key].shape)
        for direction, (_, history_key) in TENSOR_KEYS.items()
        if history_key in state.tensors
    )
    floats = map(_raw_floats, tensors_in(state.tensors).values())
    return _tensor_with_checksum([_header(**values), *floats])


# Most modules of a model have the same header.
@functools.lru_cache(typed=True)
def _header(**values: Any) -> bytes:
    values["recipe"] = dict(values["recipe"])
    values["shapes"] = dict(values["shapes"])
    _, forward_slots = values["shapes"].get("fwd", (0, 0))
    length = _HEADER_BYTES + _HEADER_BYTES_PER_FORWARD_SLOT * forward_slots
    text = json.dumps(values, separators=(",", ":"))
    return TENSOR_MAGIC + text.encode().ljust(length - 1) + b"\n"


@functools.lru_cache(maxsize=16)
def _read_header(text: bytes) -> Values:
    """Callers share the result, so they must not change it."""
    return json.loads(text.decode().rstrip())


def _decode_tensor_form(data: bytes) -> FP8State:
    try:
        header_end = data.index(b"\n", len(TENSOR_MAGIC), _LONGEST_HEADER)
        saved = {**_read_header(data[len(TENSOR_MAGIC) : header_end])}
        floats = memoryview(data)[header_end + 1 :]
        # Version 1 had no checksum. If damage turns a later version into 1, four bytes are left
        # over. The version is trusted only afterwards, so that damage is not called a newer format.
        if saved["version"] != 1:
            _check_checksum(data)
            floats = floats[:-_CHECKSUM_BYTES]
        check_version(saved["version"])
        saved.update(_split_floats(floats, saved.pop("shapes")))
    except _MALFORMED as error:
        raise damaged("its bytes are truncated, or do not match their header") from error
    return validate(saved)


def _split_floats(floats: memoryview, shapes: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    rest = np.frombuffer(floats, dtype="<f4").astype(np.float32)
    tensors = {}
    for direction, shape in shapes.items():
        rows, slots = map(operator.index, shape)
        end = slots + rows * slots
        scale_key, history_key = TENSOR_KEYS[direction]
        tensors[scale_key] = torch.from_numpy(rest[:slots])
        tensors[history_key] = torch.from_numpy(rest[slots:end].reshape(rows, slots))
        rest = rest[end:]
    if rest.size:
        raise damaged("it has more bytes than its header declares")
    return tensors


def _pickle_in(data: bytes) -> bytes:
    """Check and remove the checksum, which stock's pickles and those made by a script lack."""
    if not data.endswith(_PICKLE_CHECKSUM_MARK, 0, -_CHECKSUM_BYTES):
        return data
    _check_checksum(data)
    return data[: -len(_PICKLE_CHECKSUM_MARK) - _CHECKSUM_BYTES]


def to_pickle(
    state: FP8State, num_gemms: int | None, custom_recipe: Recipe | None = None
) -> torch.Tensor:
    """Return the pickle form, which stock reads, followed by a checksum, which stock ignores.

    `num_gemms` is the number of a module's matrix products, or None for a fusible operation, whose
    pickle has another layout. `custom_recipe` is pickled in place of the recipe in the state.
    """
    recipe = custom_recipe or _recipe_for_pickle(**state.recipe)
    tensors = {key: _for_pickle(tensor) for key, tensor in state.tensors.items()}
    content: Values = {}
    if num_gemms is None:
        for direction in slot_counts(state.tensors):
            part = {key: tensors[key] for key in TENSOR_KEYS[direction]}
            content[MODES[direction]] = {"recipe": recipe, "extra_fp8_variables": {}, **part}
    else:
        variables = {
            "fp8_max_fwd": recipe.fp8_format.value.max_fwd,
            "fp8_max_bwd": recipe.fp8_format.value.max_bwd,
            "fp8_checkpoint": True,
            "num_gemms": num_gemms,
        }
        content = {"recipe": recipe, **tensors, "extra_fp8_variables": variables}
    content[FIELDS_KEY] = state.plain_values()
    return _tensor_with_checksum([pickle.dumps(content), _PICKLE_CHECKSUM_MARK])


# Building a recipe is slow, and the modules of a model have the same one.
@functools.lru_cache(typed=True)
def _recipe_for_pickle(**description: Any) -> Recipe:
    return build_recipe(description)


@dataclasses.dataclass
class _Call:
    """An object that is pickled as a call, so that unpickling gives the call's result."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def _for_pickle(tensor: torch.Tensor) -> _Call:
    """What PyTorch would pickle, without the slow `torch.save` that it runs for each tensor."""
    data = _storage_header(tensor.numel()) + _raw_floats(tensor).tobytes()
    storage = _Call(torch.storage._load_from_bytes, (data,))
    shape = tuple(tensor.shape)
    strides = (*shape[1:], 1)
    hooks = _Call(OrderedDict, ())
    return _Call(torch._utils._rebuild_tensor_v2, (storage, 0, shape, strides, False, hooks))


@functools.cache
def _storage_header(count: int) -> bytes:
    """The bytes that come before the values in the pickle of a storage of `count` floats."""
    storage = torch.empty(count, dtype=torch.float32, device="cpu")._typed_storage()
    _, (data,) = storage.__reduce__()
    return data[: -4 * count]
