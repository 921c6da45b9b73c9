"""Loading pickled extra state without running code from the checkpoint.

Limiting an unpickler to some real classes and functions is not enough. A pickle can set attributes
on whatever it names, and ``torch.storage._load_from_bytes`` unpickles its argument without limits.
So this takes two steps:

1. ``_Unpickler`` imports nothing. It resolves each known global to an inert ``_Record`` class,
   which only stores the arguments and the state that the pickle gives it.
2. ``_Converter`` turns the records into CPU tensors and recipes.
"""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..common import recipe
from ._extra_state import (
    _classify_extra_state_pickle,
    _PickledExtraStateAction,
    extra_state_pickle_advisory,
    unsafe_pickle_extra_state_enabled,
)

_RECIPE_MODULE = "transformer_engine.common.recipe"
_FORMAT = f"{_RECIPE_MODULE}.Format"
_FLOAT_STORAGE = "torch.FloatStorage"
_TENSOR = "torch._utils._rebuild_tensor_v2"

# Attention keeps the other recipes beside a delayed-scaling recipe of its own.
_DATACLASSES = {
    f"{_RECIPE_MODULE}.{cls.__name__}": cls
    for cls in (recipe.DelayedScaling, recipe.Float8CurrentScaling, recipe.MMParams, recipe.QParams)
}
_DATACLASSES["megatron.core.extensions.transformer_engine.TEDelayedScaling"] = recipe.DelayedScaling
_NAMED_TUPLES = (f"{_RECIPE_MODULE}._FormatHelper", f"{_RECIPE_MODULE}._OverrideLinearPrecision")
# Importing Megatron-Core replaces the first with the second.
_STORAGE_LOADERS = (
    "torch.storage._load_from_bytes",
    "megatron.core.safe_globals.safe_load_from_bytes",
)
# Some versions of Python pickle an enum member as getattr(enum, name).
_GETATTR = ("builtins.getattr", "__builtin__.getattr")
_KNOWN_GLOBALS = frozenset(
    (*_DATACLASSES, *_NAMED_TUPLES, *_STORAGE_LOADERS, *_GETATTR)
    + (_FORMAT, _FLOAT_STORAGE, _TENSOR, "collections.OrderedDict")
)


def load_pickled_extra_state(state: torch.Tensor | io.BytesIO, context: str) -> Any:
    """Deserialize extra state, or return ``None`` if there is nothing to load.

    Parameters
    ----------
    state : torch.Tensor or io.BytesIO
        Byte tensor with a pickle, or the deprecated format: a buffer written by ``torch.save``.
    context : str
        Name of the module, for error messages.
    """
    is_archive = isinstance(state, io.BytesIO)
    if isinstance(state, io.BytesIO):
        data = state.getvalue()
    elif isinstance(state, torch.Tensor):
        data = state.numpy(force=True).tobytes() if state.numel() else b""
        if _classify_extra_state_pickle(data) is _PickledExtraStateAction.IGNORE:
            return None
    else:
        raise RuntimeError(f"Unsupported checkpoint format ({type(state).__name__}).")

    if unsafe_pickle_extra_state_enabled():
        if is_archive:
            return torch.load(io.BytesIO(data), map_location="cuda", weights_only=False)
        return pickle.loads(data)

    try:
        return _read_archive(data) if is_archive else _Converter()(_unpickle(io.BytesIO(data)))
    except Exception as error:  # A malformed pickle can raise almost any type.
        raise RuntimeError(extra_state_pickle_advisory(f"{context} ({error})")) from error


class _Record:
    """Stands in for the result of calling a global."""

    name: str
    args: tuple
    state: Any = None

    def __new__(cls, *args: Any) -> _Record:
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _is_global(value: Any, name: str) -> bool:
    return isinstance(value, type) and issubclass(value, _Record) and value.name == name


class _Unpickler(pickle.Unpickler):
    """Gives built-in values and records."""

    def find_class(self, module: str, name: str) -> type:
        """A new class each time, so that nothing outlasts the load."""
        full_name = f"{module}.{name}"
        if full_name not in _KNOWN_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {full_name[:200]!r}")
        return type("_Record", (_Record,), {"name": full_name})

    def persistent_load(self, pid: Any) -> _Record:
        """A reference to a storage, whose data ``torch.save`` writes outside of the pickle."""
        _, storage_type, key, *_ = pid
        if not _is_global(storage_type, _FLOAT_STORAGE):
            raise pickle.UnpicklingError("it holds a tensor that is not FP32")
        return storage_type(key)


def _unpickle(stream: io.BytesIO) -> Any:
    """Read one pickle, and leave the stream at its end."""
    start = stream.tell()
    # This also checks that the lengths which the pickle declares are within the data.
    for count, (opcode, arg, _) in enumerate(pickletools.genops(stream)):
        # Extension codes can bypass find_class, and a memo index sets the size of the memo.
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(arg or 0) > count):
            raise pickle.UnpicklingError(f"it has an unexpected {opcode.name} opcode")
    end = stream.tell()
    stream.seek(start)
    return _Unpickler(io.BytesIO(stream.read(end - start))).load()


def _read_archive(data: bytes) -> Any:
    """Read the zip file that ``torch.save`` writes."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("it is a compressed archive")
        converter = _Converter(lambda key: archive.read(entries[f"data/{key}"]))
        return converter(_unpickle(io.BytesIO(archive.read(entries["data.pkl"]))))


def _read_storage(data: bytes) -> torch.Tensor:
    """Read a pickled storage: five pickles, a number of elements, and the elements."""
    stream = io.BytesIO(data)
    _magic, _version, _platform, storage, _keys = (_unpickle(stream) for _ in range(5))
    length = int.from_bytes(stream.read(8), "little")
    values = _to_floats(stream.read())
    if storage.name != _FLOAT_STORAGE or len(values) != length:
        raise ValueError("it holds a corrupted tensor")
    return values


def _to_floats(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype="<f4").astype(np.float32))


class _Converter:
    """Replaces the records in an unpickled value with real objects."""

    def __init__(self, read_entry: Callable[[str], bytes] | None = None) -> None:
        self._read_entry = read_entry
        # A small pickle can refer to one value exponentially often, so convert each only once.
        self._converted: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = self._convert(value)
        return self._converted[id(value)]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(map(self, value))
        if not isinstance(value, _Record):
            raise ValueError(f"it holds an unexpected {type(value).__name__}")

        name, args = value.name, value.args
        if name == _TENSOR:
            storage, offset, shape, strides = map(self, args[:4])
            # The view is bounds-checked, but zero strides could still make it arbitrarily large.
            if math.prod(shape) > storage.numel():
                raise ValueError("it holds a tensor that is larger than its data")
            return storage.as_strided(shape, strides, offset)
        if name in _STORAGE_LOADERS:
            return _read_storage(*args)
        if name == _FLOAT_STORAGE and self._read_entry is not None:
            return _to_floats(self._read_entry(*args))
        if name in _DATACLASSES:
            # The constructor validates the fields. Those of other versions are left out.
            cls = _DATACLASSES[name]
            fields = [field.name for field in dataclasses.fields(cls) if field.name in value.state]
            return cls(**{field: self(value.state[field]) for field in fields})
        if name in _NAMED_TUPLES:
            return tuple(map(self, args))
        if name == _FORMAT:
            return recipe.Format(self(args[0]))
        if name in _GETATTR and _is_global(args[0], _FORMAT):
            return recipe.Format[args[1]]
        raise ValueError(f"it makes an unexpected call to {name!r}")
