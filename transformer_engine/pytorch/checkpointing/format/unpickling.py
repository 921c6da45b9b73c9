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
    """What `RecordUnpickler` makes in place of an object.

    It keeps all that the pickle would have built the object from: the arguments of the call, the
    state for `__setstate__`, and any items or elements that were added to it.
    """

    # The full name of the class or function that the pickle calls, such as "torch.Size".
    name = ""
    # The module in that name.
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
        record.arguments = arguments
        record.keywords = keywords
        record.saved_state = None
        record.items = {}
        record.elements = []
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
        """The object's attributes. Those of a class with `__slots__` are saved as two dicts."""
        if not isinstance(self.saved_state, tuple) or len(self.saved_state) != 2:
            return self.saved_state
        attributes, slots = self.saved_state
        if not isinstance(slots, dict):
            return self.saved_state
        return {**attributes, **slots} if isinstance(attributes, dict) else dict(slots)

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[object]) -> None:
        self.elements.extend(elements)

    def append(self, element: object) -> None:
        self.elements.append(element)


class PersistentId(Record):
    """A reference to data outside the pickle, such as a tensor's storage."""


def record_class(module: str, name: str) -> type[Record]:
    """Return the subclass of `Record` that takes the place of the class or function `name`."""
    return type("Record", (Record,), {"name": f"{module}.{name}", "module": module})


class RecordUnpickler(pickle.Unpickler):
    """Unpickles plain values as usual, and every other object as a `Record`.

    After `load()`, `classes` has the record class of each global that the pickle has named.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self.classes: dict[str, type[Record]] = {}
        # These globals are harmless, so they are run.
        self._harmless: dict[str, object] = {
            "collections.OrderedDict": lambda: collections.OrderedDict(),
            # Protocol 2 writes bytes as a call of this. Without the cache, a pickle that passes one
            # long text many times would fill the memory.
            "_codecs.encode": functools.cache(lambda text, _: text.encode("latin1")),
        }

    def find_class(self, module: str, name: str) -> object:
        path = f"{module}.{name}"
        if path in self._harmless:
            return self._harmless[path]
        if path not in self.classes:
            self.classes[path] = record_class(module, name)
        return self.classes[path]

    def persistent_load(self, pid: Iterable[object]) -> PersistentId:
        return PersistentId(*pid)


def check_limits(data: bytes) -> None:
    """Raise ValueError for a pickle that would exhaust the reader, which no FP8 state does.

    `pickle` allocates whatever length or memo index the input declares, and hashes keys of any
    depth, in which one tuple may stand many times.
    """
    stream = io.BytesIO(data)
    stack = _Stack()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > _MAX_OPCODES:
            raise ValueError(f"more than {_MAX_OPCODES} opcodes")
        stack.follow(opcode, argument, count)
    # Damage that makes a STOP opcode would otherwise pass for a shorter pickle.
    if stream.read(1):
        raise ValueError("bytes after the end")


class _Stack:
    """Follows the unpickler's stack. In place of each value it has the work of hashing that."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.memo: dict[object, int] = {}
        self.marks: list[int] = []

    def follow(self, opcode: pickletools.OpcodeInfo, argument: Any, count: int) -> None:
        """Do what an opcode does. `count` is the number of opcodes before it."""
        if opcode.name == "MEMOIZE" or opcode.name.endswith("PUT"):
            index = len(self.memo) if argument is None else argument
            if index > count:
                raise ValueError("a memo index is too large")
            self.memo[index] = self.sizes[-1]
        elif opcode.name.endswith("GET"):
            self.sizes.append(self.memo[argument])
        elif opcode.name == "DUP":
            self.sizes.append(self.sizes[-1])
        elif opcode.name == "MARK":
            self.marks.append(len(self.sizes))
        else:
            self._replace_operands(opcode)

    def _replace_operands(self, opcode: pickletools.OpcodeInfo) -> None:
        operands = opcode.stack_before
        if pickletools.markobject in operands:
            start = self.marks.pop() - operands.index(pickletools.markobject)
        else:
            start = len(self.sizes) - len(operands)
        hashes_its_items = opcode.name.startswith(("TUPLE", "FROZENSET"))
        size = 1 + sum(self.sizes[start:]) if hashes_its_items else 1
        if size > _LARGEST_TUPLE:
            raise ValueError("a tuple is too large")
        self.sizes[start:] = [size] * len(opcode.stack_after)


class Archive:
    """The zip file that `torch.save` writes: `data.pkl`, and `data/KEY` for each storage."""

    def __init__(self, file: Path | IO[bytes]) -> None:
        self.zip = zipfile.ZipFile(file)
        self.members = {info.filename.partition("/")[2]: info for info in self.zip.infolist()}

    def open(self, name: str) -> IO[bytes]:
        """Open a member. It is compared with its checksum when it has been read to the end."""
        info = self.members[name]
        # torch.save leaves the checksum 0 if it was told not to compute one.
        if getattr(info, "CRC", None) == 0:
            del info.CRC
        return self.zip.open(info)

    def read(self, name: str) -> bytes:
        """The content of a member."""
        with self.open(name) as member:
            return member.read()
