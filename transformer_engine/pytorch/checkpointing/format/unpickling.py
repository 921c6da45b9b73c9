"""Read a pickle as inert records: nothing that it names is imported or run.

So it does not matter which libraries, or which version of PyTorch, wrote it.
"""

from __future__ import annotations

import collections
import functools
import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

# State from 1.0 holds the amaxes of every module in the model, at about 100 opcodes each.
_MAX_OPCODES = 500_000
_LARGEST_TUPLE = 1000


class Record:
    """Stands in for an object. It keeps all that the pickle would have built that object from."""

    # The class or function that the pickle names, with its module. Then that module alone.
    name = ""
    module = ""
    # What was called, unless the object was made by its class's `__new__` alone.
    function: object = None
    arguments: tuple[Any, ...]
    keywords: dict[str, object]
    saved_state: object
    items: dict[object, object]
    elements: list[object]

    def __new__(cls, /, *arguments: object, **keywords: object) -> Record:
        record = super().__new__(cls)
        record.arguments, record.keywords = arguments, keywords
        record.saved_state, record.items, record.elements = None, {}, []
        return record

    def __init__(self, /, *arguments: object, **keywords: object) -> None:
        self.function = type(self)

    def __call__(self, *arguments: object) -> Record:
        result = Record(*arguments)
        result.function = self
        return result

    def __setstate__(self, state: object) -> None:
        self.saved_state = state

    @property
    def state(self) -> Any:
        """The object's attributes. One with `__slots__` has two dicts of them."""
        state = self.saved_state
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            return {**(state[0] if isinstance(state[0], dict) else {}), **state[1]}
        return state

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[object]) -> None:
        self.elements.extend(elements)

    def append(self, element: object) -> None:
        self.elements.append(element)


class PersistentId(Record):
    """A reference to data outside the pickle, such as a tensor's storage."""


def record_class(module: str, name: str) -> type[Record]:
    """Stands in for a class or function."""
    return type("Record", (Record,), {"name": f"{module}.{name}", "module": module})


class RecordUnpickler(pickle.Unpickler):
    """`classes` has a record class for each global that the pickle has named."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.classes: dict[str, type[Record]] = {}
        self._real: dict[str, object] = {
            "collections.OrderedDict": lambda: collections.OrderedDict(),
            # Protocol 2 has no opcode for bytes. A pickle may pass one long text many times.
            "_codecs.encode": functools.cache(lambda text, _: text.encode("latin1")),
        }

    def find_class(self, module: str, name: str) -> object:
        path = f"{module}.{name}"
        if path not in self._real and path not in self.classes:
            self.classes[path] = record_class(module, name)
        return self._real.get(path) or self.classes[path]

    def persistent_load(self, pid: Iterable[object]) -> PersistentId:
        return PersistentId(*pid)


def check_limits(data: bytes) -> None:
    """Raise ValueError for a pickle that would exhaust the reader, which no FP8 state does.

    `pickle` allocates whatever length or memo index the input declares, and hashes keys of any
    depth, in which one tuple may stand many times.
    """
    stream = io.BytesIO(data)
    # For each value: how many values it takes to hash it.
    sizes: list[int] = []
    memo: dict[object, int] = {}
    marks = []
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        name, before = opcode.name, opcode.stack_before
        if count > _MAX_OPCODES:
            raise ValueError(f"more than {_MAX_OPCODES} opcodes")
        if name == "MEMOIZE" or name.endswith("PUT"):
            index = len(memo) if argument is None else argument
            if index > count:
                raise ValueError("a memo index is too large")
            memo[index] = sizes[-1]
        elif name.endswith("GET") or name == "DUP":
            sizes.append(sizes[-1] if argument is None else memo[argument])
        elif name == "MARK":
            marks.append(len(sizes))
        else:
            start = len(sizes) - len(before)
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            size = 1 + sum(sizes[start:]) if name.startswith(("TUPLE", "FROZENSET")) else 1
            if size > _LARGEST_TUPLE:
                raise ValueError("a tuple is too large")
            sizes[start:] = [size] * len(opcode.stack_after)
    # A stray STOP would give a part of the pickle.
    if stream.read(1):
        raise ValueError("bytes after the end")


class Archive:
    """The zip file that `torch.save` writes: `data.pkl`, and `data/KEY` for each storage."""

    def __init__(self, file: Path | IO[bytes]) -> None:
        self.zip = zipfile.ZipFile(file)
        self.members = {info.filename.partition("/")[2]: info for info in self.zip.infolist()}

    def open(self, name: str) -> IO[bytes]:
        """A member, which is compared with its checksum when it has been read to the end."""
        info = self.members[name]
        # torch.save leaves the checksum 0 if it was told not to compute one.
        if getattr(info, "CRC", None) == 0:
            del info.CRC
        return self.zip.open(info)

    def read(self, name: str) -> bytes:
        """The content of a member."""
        with self.open(name) as member:
            return member.read()
