"""Walk and edit the content of a file, which is a tree of containers and records.

A command must name every value, also inside the objects of a pickle. `state_dict/walker.py` is for
a live state dict, in which it may read no object and has to pass over everything but tensors.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...format.layout import without_suffix
from ...format.unpickling import Record

# Megatron-Core numbers the keys of a module's later experts. `layout.py` describes the suffixes.
_EXTRA_STATE = re.compile(r"(^|\.)_extra_state\d*(@[^.]*)?$")

# The keys that lead to a value.
Keys = tuple[object, ...]
# In place of a value, it has `edited` leave the key out.
REMOVED = object()


@dataclasses.dataclass(eq=False)
class LazyObject:
    """A value that DCP has pickled by itself, and that is still on disk."""

    read: Callable[[], object]


def is_extra_state(key: object) -> bool:
    """Whether a key, or a dotted name, is that of a module's `_extra_state`."""
    return isinstance(key, str) and _EXTRA_STATE.search(key) is not None


def name_of(keys: Keys) -> str:
    """The dotted name of a value, as DCP would flatten it."""
    return ".".join(map(_key_text, keys))


def _key_text(key: object) -> str:
    """A key that is an object, such as an enum, is shown by what it was built from."""
    if isinstance(key, type) and issubclass(key, Record):
        return key.name.rpartition(".")[2]
    if isinstance(key, Record):
        return "-".join(map(_key_text, key.arguments))
    return str(key)


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if not isinstance(value, Record):
        return ()
    children: list[tuple[object, object]] = []
    for part in (value.items, value.elements, value.state, value.arguments):
        if part is not value:
            children.extend(_children(part))
    return children


def leaves(
    content: object, is_leaf: Callable[[object, object], bool] = lambda key, value: False
) -> Iterator[tuple[Keys, object]]:
    """Each value that has nothing inside it, or for which `is_leaf(key, value)` is true."""
    # A dict that stands in two places has two names. Objects may refer to each other in any way.
    entered: set[int] = set()

    def visit(keys: Keys, value: object) -> Iterator[tuple[Keys, object]]:
        stops_here = bool(keys) and is_leaf(keys[-1], value)
        children = [] if stops_here else list(_children(value))
        if not children:
            yield keys, value
            return
        if id(value) in entered:
            return
        entered.add(id(value))
        for key, child in children:
            yield from visit((*keys, key), child)
        if not isinstance(value, Record):
            entered.remove(id(value))

    return visit((), content)


def edited(content: object, changes: Mapping[str, object], cut_suffix: str = "") -> object:
    """Put new values under some dotted names, and cut a suffix from the keys that have it.

    The content is changed in place, except for tuples.
    """
    return _Editor(changes, cut_suffix).edit_inside((), content)


class _Editor:
    def __init__(self, changes: Mapping[str, object], cut_suffix: str) -> None:
        self.changes = changes
        self.cut_suffix = cut_suffix
        # The values are kept, so that no new object gets the id of one that was seen.
        self.seen: dict[int, object] = {}

    def edit_inside(self, keys: Keys, value: object) -> object:
        if isinstance(value, tuple):
            elements = self._edit_elements(keys, value)
            is_unchanged = all(new is old for new, old in zip(elements, value))
            return value if is_unchanged else tuple(elements)
        if not isinstance(value, (dict, list, Record)) or id(value) in self.seen:
            return value
        self.seen[id(value)] = value
        if isinstance(value, list):
            value[:] = self._edit_elements(keys, value)
        elif isinstance(value, dict):
            self._edit_dict(keys, value)
        else:
            self._edit_record(keys, value)
        return value

    def _edit(self, keys: Keys, value: object) -> object:
        name = name_of(keys)
        if name in self.changes:
            return self.changes[name]
        return self.edit_inside(keys, value)

    def _edit_elements(self, keys: Keys, elements: Iterable[object]) -> list[object]:
        new = [self._edit((*keys, index), element) for index, element in enumerate(elements)]
        return [None if element is REMOVED else element for element in new]

    def _edit_dict(self, keys: Keys, holder: dict[object, object]) -> None:
        items = [(key, self._edit((*keys, key), item)) for key, item in holder.items()]
        holder.clear()
        for key, item in items:
            if item is REMOVED:
                continue
            holder[self._new_key(key)] = item

    def _new_key(self, key: object) -> object:
        if not isinstance(key, str) or not self.cut_suffix:
            return key
        plain_key, suffix = without_suffix(key)
        return plain_key if suffix == self.cut_suffix else key

    def _edit_record(self, keys: Keys, record: Record) -> None:
        self.edit_inside(keys, record.items)
        self.edit_inside(keys, record.elements)
        if isinstance(record.saved_state, tuple) and isinstance(record.state, dict):
            # An object with __slots__ has two dicts of attributes, which share its name.
            for attributes in record.saved_state:
                self.edit_inside(keys, attributes)
        else:
            record.saved_state = self.edit_inside(keys, record.saved_state)
        record.arguments = tuple(self._edit_elements(keys, record.arguments))


def part_under(content: object, prefix: str) -> object:
    """What is under a dotted name, with that name cut from its keys. None if there is nothing."""
    flat = {}
    for key, value in _children(content):
        name = _key_text(key)
        if name == prefix:
            return value
        if name.startswith(f"{prefix}."):
            flat[name.removeprefix(f"{prefix}.")] = value
        elif prefix.startswith(f"{name}."):
            part = part_under(value, prefix.removeprefix(f"{name}."))
            if part is not None:
                return part
    return flat or None


def first_names(content: object) -> list[str]:
    """The first part of each dotted name, once each."""
    names = [_key_text(key).partition(".")[0] for key, _ in _children(content)]
    return list(dict.fromkeys(names))


def nested(values: Iterable[tuple[Keys, object]]) -> dict[object, object]:
    """Undo DCP's flattening. It makes the keys of dicts strings, so numbers stand for lists."""
    root: dict[object, object] = {}
    for keys, value in values:
        holder = root
        for key in keys[:-1]:
            holder = holder.setdefault(key, {})  # type: ignore[assignment]
        holder[keys[-1]] = value
    return {key: _with_lists(value) for key, value in root.items()}


def _with_lists(value: object) -> object:
    if not isinstance(value, dict):
        return value
    numbers = [key for key in value if isinstance(key, int)]
    if numbers:
        # A gap is an empty dict, for which DCP saves nothing.
        return [_with_lists(value.get(number, {})) for number in range(max(numbers) + 1)]
    return {key: _with_lists(item) for key, item in value.items()}
