"""Find the linked entries in a nested state dict."""

import dataclasses
from typing import Any

import torch

from ..entries.making import Entry, Path, entry_in, leaves
from ..weights.tensors import address
from .link import Link, link_of


@dataclasses.dataclass
class Found:
    """An entry that is linked to a module."""

    entry: Entry
    link: Link
    root: Any
    path: Path
    # The module's first weight, if the state dict holds it and not a copy of it.
    weight: torch.Tensor | None = None
    # Whether the weights beside the entry follow the module's.
    is_live: bool = False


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
