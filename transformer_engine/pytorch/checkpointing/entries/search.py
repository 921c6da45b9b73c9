"""Find our entries, and the weights beside them, in the state dict of a load or a save."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..forms.codec import is_wrapped
from ..fp8_weights import address
from .saved_state import SavedState
from .state_tensor import StateTensor, links

Path = tuple[Any, ...]


@dataclasses.dataclass
class Found:
    """An entry that is linked to a module."""

    entry: StateTensor | SavedState
    link: Any
    root: Any
    path: Path
    # The module's first weight, if the state dict holds it and not a copy of it.
    weight: torch.Tensor | None = None
    # Whether the weights beside the entry follow the module's.
    is_live: bool = False


def entry_in(value: Any) -> StateTensor | SavedState | None:
    """The object of ours in a state dict's value."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], SavedState):
        return value[1]
    return value if isinstance(value, (SavedState, StateTensor)) else None


def link_of(value: Any) -> Any:
    """The link of a state dict's value, if it has one."""
    entry = entry_in(value)
    return links.get(entry) if isinstance(entry, StateTensor) else getattr(entry, "link", None)


def leaves(value: Any, path: Path = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Every value in nested containers, with its true keys, which DCP turns into strings."""
    is_state = entry_in(value) is not None or is_wrapped(value)
    if is_state or not isinstance(value, (Mapping, list, tuple)):
        yield path, value
    elif id(value) not in outer:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*path, key), (*outer, id(value)))


def search(state_dicts: list[Any]) -> list[Found]:
    """The linked entries of living modules, each where it stands in the first dict that has it."""
    found: dict[int, Found] = {}
    tensors = {}
    for root in {id(root): root for root in state_dicts}.values():
        for path, value in leaves(root):
            entry, link = entry_in(value), link_of(value)
            if entry is not None and link is not None and link.module() is not None:
                found.setdefault(id(entry), Found(entry, link, root, path))
            elif entry is None and isinstance(value, torch.Tensor):
                tensors[address(value)] = value
    with_weights = [item for item in found.values() if item.link.address]
    for item in with_weights:
        item.weight = tensors.get(item.link.address)
    # A module without weights, such as attention, goes with the others.
    any_is_live = any(item.weight is not None for item in with_weights)
    for item in found.values():
        item.is_live = item.weight is not None if item.link.address else any_is_live
    return list(found.values())
