"""A checkpoint of any kind, as a tree of containers and records whose tensors are still on disk."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..format.unpickling import Record

# Megatron-Core numbers the keys of a module's later experts. `layout.py` describes the suffixes.
_EXTRA_STATE = re.compile(r"(^|\.)_extra_state\d*(@[^.]*)?$")

# The keys that lead to a value.
Keys = tuple[object, ...]
# In place of a value, it has `edited` leave the key out.
REMOVED = object()


class CommandError(Exception):
    """The command cannot go on. The message names the file, the cause and the fix."""


@dataclasses.dataclass
class Checkpoint:
    # "DCP", "torch.save" or "safetensors".
    kind: str
    path: Path
    content: object
    # The files that hold the content, with their index.
    files: list[Path]
    # The number of ranks that have left a file.
    ranks: int = 1
    from_megatron: bool = False
    # The models, if a folder holds several. Their names are the content's keys.
    models: Mapping[str, Checkpoint] = dataclasses.field(default_factory=dict)
    # The metadata of safetensors files: each key, and the values that the files give it.
    metadata: Mapping[str, set[str]] = dataclasses.field(default_factory=dict)
    # Sentences on what the files may lack, where they cannot tell.
    doubts: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class LazyObject:
    """A value that DCP has pickled by itself."""

    read: Callable[[], object]


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and _EXTRA_STATE.search(key) is not None


def name_of(keys: Keys) -> str:
    """The dotted name of a value, as DCP would flatten it."""
    return ".".join(map(_key_text, keys))


def _key_text(key: object) -> str:
    """A key that is an object, such as an enum, is shown by what it was built from."""
    if isinstance(key, type) and issubclass(key, Record):
        return key.name.rpartition(".")[2]
    return "-".join(map(_key_text, key.arguments)) if isinstance(key, Record) else str(key)


def examples(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, Record):
        parts = (value.items, value.elements, value.state, value.arguments)
        return [child for part in parts if part is not value for child in _children(part)]
    return ()


def leaves(
    content: object, is_leaf: Callable[[object, object], bool] = lambda key, value: False
) -> Iterator[tuple[Keys, object]]:
    """Each value that has nothing inside it, or for which `is_leaf(key, value)` is true."""
    # A dict that stands in two places has two names. Objects may refer to each other in any way.
    entered: set[int] = set()

    def visit(keys: Keys, value: object) -> Iterator[tuple[Keys, object]]:
        if (keys and is_leaf(keys[-1], value)) or not (children := list(_children(value))):
            yield keys, value
        elif id(value) not in entered:
            entered.add(id(value))
            for key, child in children:
                yield from visit((*keys, key), child)
            if not isinstance(value, Record):
                entered.remove(id(value))

    return visit((), content)


def edited(content: object, changes: Mapping[str, object], cut_suffix: str = "") -> object:
    """Put new values under these names, and cut a suffix from keys. Only tuples are copied."""
    seen: dict[int, object] = {}

    def edit(keys: Keys, key: object, value: object) -> object:
        name = name_of(keys := (*keys, key))
        return changes[name] if name in changes else edit_inside(keys, value)

    def edit_inside(keys: Keys, value: object) -> object:
        if isinstance(value, tuple):
            new = tuple(edit(keys, *child) for child in enumerate(value))
            return value if all(a is b for a, b in zip(new, value)) else new
        if not isinstance(value, (dict, list, Record)) or id(value) in seen:
            return value
        seen[id(value)] = value
        if isinstance(value, list):
            elements = [edit(keys, *child) for child in enumerate(value)]
            value[:] = [None if element is REMOVED else element for element in elements]
        elif isinstance(value, dict):
            items = [(key, edit(keys, key, item)) for key, item in value.items()]
            value.clear()
            for key, item in items:
                if item is not REMOVED:
                    value[key.removesuffix(cut_suffix) if isinstance(key, str) else key] = item
        else:
            state = value.saved_state
            has_slots = isinstance(state, tuple) and isinstance(value.state, dict)
            for part in (value.items, value.elements, *(state if has_slots else ())):  # type: ignore[misc]
                edit_inside(keys, part)
            value.saved_state = state if has_slots else edit_inside(keys, state)
            value.arguments = tuple(edit(keys, *child) for child in enumerate(value.arguments))
        return value

    return edit_inside((), content)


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
            if (part := part_under(value, prefix.removeprefix(f"{name}."))) is not None:
                return part
    return flat or None


def nested(values: Iterable[tuple[Keys, object]]) -> dict[object, object]:
    """Undo DCP's flattening. It makes the keys of dicts strings, so numbers stand for lists."""
    root: dict[object, object] = {}
    for keys, value in values:
        holder = root
        for key in keys[:-1]:
            holder = holder.setdefault(key, {})  # type: ignore[assignment]
        holder[keys[-1]] = value

    def with_lists(value: object) -> object:
        if not isinstance(value, dict):
            return value
        if numbers := [key for key in value if isinstance(key, int)]:
            # A gap is an empty dict, for which DCP saves nothing.
            return [with_lists(value.get(number, {})) for number in range(max(numbers) + 1)]
        return {key: with_lists(item) for key, item in value.items()}

    return {key: with_lists(value) for key, value in root.items()}


def file_in(folder: Path, relative: str) -> Path:
    """The file that an index names. It may be in a subfolder, but not outside the checkpoint."""
    path = Path(relative)
    return folder / (path.name if path.is_absolute() or ".." in path.parts else path)
