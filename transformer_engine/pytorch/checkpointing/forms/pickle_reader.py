"""Read the pickles of earlier releases as data: nothing that a pickle names is imported or run.

`pickle.Unpickler` with a list of allowed globals is not enough. It allocates whatever length the
input declares and hashes keys of any depth, and a pickled tensor holds a second pickle.
"""

from __future__ import annotations

import io
import math
import pickletools
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ....common import recipe as recipes
from ..validation import check_size, damaged

# Earlier releases ignore this key, in which a pickle of ours keeps what they did not record.
FIELDS_KEY = "native_fields"

# State from 1.0 holds the amaxes of every module in the model, at about 100 opcodes each.
_MAX_OPCODES = 500_000

_RECIPE_MODULE = "transformer_engine.common.recipe"
_RECIPE_CLASSES = (
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
)
_MEGATRON_MODULE = "megatron.core.extensions.transformer_engine"
_FORMAT = f"{_RECIPE_MODULE}.Format"
_FLOAT_STORAGE = "torch.FloatStorage"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = (
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
)
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class NotAdmitted(Exception):
    """The pickle uses a global or an opcode that real state does not. The message names it."""


@dataclass(frozen=True)
class _Global:
    name: str


@dataclass
class _Storage:
    values: np.ndarray | None = None


def read_pickle(data: bytes, from_torch_save: bool) -> Any:
    """Return the plain values, recipes and CPU tensors in a pickle, or in a `torch.save` file."""
    reader = _Reader()
    try:
        content = reader.read_archive(data) if from_torch_save else reader.read_whole(data)
    except (
        *(AttributeError, EOFError, LookupError, NotImplementedError, OverflowError),
        *(TypeError, ValueError, zipfile.BadZipFile),
    ) as error:
        raise damaged("its bytes are truncated, or are not a pickle") from error
    # With its plain values beside it, the recipe is not needed, and may name a factory.
    if reader.unknown_global and not (isinstance(content, dict) and FIELDS_KEY in content):
        raise NotAdmitted(reader.unknown_global)
    return content


class _Reader:
    """Reads one state, with one budget for all the pickles nested in it."""

    # The last one that was read from a storage.
    preamble = b""

    def __init__(self) -> None:
        self.opcodes = 0
        self.bytes_read = 0
        self.unknown_global = ""
        self.builders: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: {},  # pylint: disable=unnecessary-lambda
            "torch._utils._rebuild_tensor_v2": _build_tensor,
            "torch.storage._load_from_bytes": self.read_storage,
            # Importing Megatron-Core replaces that function. Its recipe only extends ours.
            "megatron.core.safe_globals.safe_load_from_bytes": self.read_storage,
            f"{_MEGATRON_MODULE}.TEDelayedScaling": _blank_builder("DelayedScaling"),
            # Python 3.11 began by pickling enum members by name.
            "builtins.getattr": _format_by_name,
            "__builtin__.getattr": _format_by_name,
            _FORMAT: _format_by_value,
            f"{_RECIPE_MODULE}._FormatHelper": lambda *limits: limits,
            f"{_RECIPE_MODULE}._OverrideLinearPrecision": lambda *flags: flags,
        }
        for name in _RECIPE_CLASSES:
            self.builders[f"{_RECIPE_MODULE}.{name}"] = _blank_builder(name)

    def read_whole(self, data: bytes, storages: Callable[[str], _Storage] | None = None) -> Any:
        """Read a pickle that must end with its data: a stray STOP would give a part of it."""
        stream = io.BytesIO(data)
        content = self.read(stream, storages)
        if stream.read(1):
            raise ValueError("bytes after the end")
        return content

    def read(self, stream: io.BytesIO, storages: Callable[[str], _Storage] | None = None) -> Any:
        """Read one pickle from a stream."""
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            self.opcodes += 1
            if self.opcodes > _MAX_OPCODES:
                raise damaged(f"its pickle is longer than the limit of {_MAX_OPCODES} opcodes")
            if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in _LITERALS:
                stack.append(argument)
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in ("EMPTY_DICT", "EMPTY_LIST"):
                stack.append({} if name == "EMPTY_DICT" else [])
            elif name in _TUPLE_LENGTHS:
                stack.append(_pop(stack, _TUPLE_LENGTHS[name]))
            elif name == "MARK":
                outer.append(stack)
                stack = []
            elif name in ("TUPLE", "APPENDS", "SETITEMS"):
                items, stack = tuple(stack), outer.pop()
                _collect(name, stack, items)
            elif name in ("APPEND", "SETITEM"):
                _collect(f"{name}S", stack, _pop(stack, 1 if name == "APPEND" else 2))
            elif name in ("GLOBAL", "STACK_GLOBAL"):
                stack.append(self.admit(argument.split(" ") if argument else _pop(stack, 2)))
            elif name in ("REDUCE", "NEWOBJ"):
                function, arguments = _pop(stack, 2)
                if not isinstance(arguments, tuple) or len(arguments) > 7:
                    raise ValueError("bad arguments")
                if function.name not in self.builders:
                    raise NotAdmitted(f"the global {function.name[:200]!r}")
                stack.append(self.builders[function.name](*arguments))
            elif name == "BUILD":
                self.fill_recipe(stack[-2], stack.pop())
            elif name == "BINPERSID" and storages:
                _, kind, key = stack.pop()[:3]
                if kind.name != _FLOAT_STORAGE or not isinstance(key, str):
                    raise ValueError("bad storage")
                stack.append(storages(key))
            elif name not in ("PROTO", "FRAME", "STOP"):
                raise NotAdmitted(f"the pickle opcode {name}")
        return stack.pop()

    def admit(self, path: Any) -> _Global:
        """Stand in for a global, and note the first that real state does not use."""
        self.spend(sum(map(len, path)))
        name = ".".join(path)
        if name not in self.builders and name != _FLOAT_STORAGE:
            self.unknown_global = self.unknown_global or f"the global {name[:200]!r}"
        return _Global(name)

    def spend(self, size: int) -> None:
        """Count work against the limit, as a pickle can refer to one large value many times."""
        self.bytes_read += size
        check_size(self.bytes_read)

    def fill_recipe(self, recipe: Any, fields: dict[str, Any]) -> None:
        """Set the fields of a recipe. Those that an old release lacked keep today's defaults."""
        if type(recipe).__name__ not in _RECIPE_CLASSES or len(fields) > 100:
            raise ValueError("not a recipe")
        vars(recipe).update({k: v for k, v in fields.items() if not hasattr(recipes.Recipe, k)})

    def read_storage(self, data: bytes) -> _Storage:
        """Read a pickled tensor's storage: five pickles, a length, and the floats."""
        self.spend(len(data))
        stream, storage = io.BytesIO(data), _Storage()
        # These pickles call nothing, so they cannot nest any further.
        builders, self.builders = self.builders, {}
        # The first three only name the format, so they are the same in every storage.
        if (preamble := self.preamble) and data.startswith(preamble):
            stream.seek(len(preamble))
        else:
            for _ in range(3):
                self.read(stream)
            _Reader.preamble = b"" if self.unknown_global else data[: stream.tell()]
        for _ in range(2):
            self.read(stream, lambda _: storage)
        self.builders = builders
        length = int.from_bytes(stream.read(8), "little")
        storage.values = np.frombuffer(data, dtype="<f4", offset=stream.tell()).astype(np.float32)
        if len(storage.values) != length:
            raise ValueError("truncated storage")
        return storage

    def read_archive(self, data: bytes) -> Any:
        """Read the zip file that `torch.save` writes."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

            def content(name: str) -> bytes:
                entry = entries[name]
                self.spend(entry.compress_size)
                if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1:
                    raise ValueError("torch.save neither compresses nor encrypts")
                return archive.read(entry)

            return self.read_whole(
                content("data.pkl"),
                lambda key: _Storage(np.frombuffer(content(f"data/{key}"), "<f4").astype("=f4")),
            )


def _pop(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple(reversed([stack.pop() for _ in range(count)]))


def _collect(opcode: str, stack: list[Any], items: tuple[Any, ...]) -> None:
    if opcode == "TUPLE":
        stack.append(items)
    elif opcode == "APPENDS":
        list.extend(stack[-1], items)
    elif all(isinstance(key, str) for key in items[::2]):
        dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
    else:
        raise NotAdmitted("a dict key that is not a string")


def _blank_builder(class_name: str) -> Callable[[], Any]:
    return lambda: object.__new__(getattr(recipes, class_name))


def _format_by_name(enum: Any, name: Any) -> recipes.Format:
    if not (isinstance(enum, _Global) and enum.name == _FORMAT and isinstance(name, str)):
        raise NotAdmitted("the global 'builtins.getattr'")
    return recipes.Format[name]


def _format_by_value(limits: Any) -> recipes.Format:
    forward, backward = limits
    return recipes.Format((float(forward), float(backward)))


def _build_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
    """A view of a storage, which allocates nothing whatever shape it declares."""
    if len(shape) != len(strides) or len(shape) > 2 or storage.values is None:
        raise ValueError("bad tensor")
    if not all(isinstance(n, int) and 0 <= n < 2**40 for n in (offset, *shape, *strides)):
        raise ValueError("bad tensor")
    check_size(4 * math.prod(shape))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if 0 in shape or last >= len(storage.values):
        raise ValueError("tensor outside its storage")
    return torch.from_numpy(storage.values).as_strided(list(shape), list(strides), offset)
