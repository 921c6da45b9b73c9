"""Unpickle anything as inert records: nothing that a pickle names is imported or run.

So it does not matter which libraries, or which version of PyTorch, wrote the pickle.
"""

from __future__ import annotations

import collections
import io
import pickle
from collections.abc import Iterable
from typing import IO, Any


class Record:
    """Stands in for an object. It keeps what the pickle would have built that object from."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Record:
        record = super().__new__(cls)
        record.arguments, record.state, record.items, record.elements = arguments, None, {}, []
        return record

    def __call__(self, *arguments: Any) -> Record:
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        # An object with __slots__ has two dicts.
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            state = {**(state[0] if isinstance(state[0], dict) else {}), **state[1]}
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)


class PersistentId(Record):
    """A reference to data outside the pickle, such as a tensor's storage."""


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


class RecordUnpickler(pickle.Unpickler):
    _REAL = {
        "collections.OrderedDict": collections.OrderedDict,
        # Protocol 2 has no opcode for bytes.
        "_codecs.encode": _latin1,
    }

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.classes: dict[str, type[Record]] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path not in self.classes:
            self.classes[path] = type("Record", (Record,), {"name": path})
        return self._REAL.get(path, self.classes[path])

    def persistent_load(self, pid: Any) -> PersistentId:
        return PersistentId(*pid)


def load_records(data: bytes) -> Any:
    return RecordUnpickler(io.BytesIO(data)).load()


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values in a container, or the items and attributes of a record."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, Record):
        inside = value.items or value.elements or value.state or value.arguments
        return children(inside) if inside is not value else ()
    return ()
