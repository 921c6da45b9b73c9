"""Make entries nodes of PyTorch's pytrees, whose leaves are plain tensors.

Code that sends a state dict leaf by leaf, such as torchft's transports, refuses a tensor subclass.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from .entry import DictEntry, Entry, link_of

# The entry of each leaf, so that a map which leaves it alone gives back that entry with its link.
_entries = WeakIdKeyDictionary()


def _flatten(entry: Entry) -> tuple[list[torch.Tensor], None]:
    if link := link_of(entry):
        link.warn_if_behind()
    leaf = entry.plain().detach()
    _entries[leaf] = entry
    return [leaf], None


def _flatten_with_keys(entry: Entry) -> tuple[list[tuple[Any, torch.Tensor]], None]:
    (leaf,), context = _flatten(entry)
    return [(_pytree.GetAttrKey("data"), leaf)], context


def _unflatten(leaves: Iterable[Any], context: None) -> object:
    (leaf,) = leaves
    if type(leaf) is not torch.Tensor or leaf.dtype != torch.uint8:
        return leaf
    return _entries[leaf] if leaf in _entries else leaf.as_subclass(Entry)


def has_entries(structure: _pytree.TreeSpec) -> bool:
    """Whether a structure is that of a state dict with entries."""
    # Rebuilding another library's tree may fail, and its text is the same in every PyTorch.
    return f"TreeSpec({Entry.__name__}," in repr(structure)


def with_entries_as_leaves(structure: _pytree.TreeSpec) -> _pytree.TreeSpec:
    """The structure that a state dict has in a file, where a plain tensor stands for an entry."""
    # The placeholders are no tensors, so `_unflatten` returns them as they are.
    placeholders = [object()] * structure.num_leaves
    return _pytree.tree_structure(structure.unflatten(placeholders))


def register_entries() -> None:
    """Called once, when the package is imported."""
    _pytree.register_pytree_node(
        Entry,
        _flatten,
        _unflatten,
        serialized_type_name="transformer_engine.Entry",
        flatten_with_keys_fn=_flatten_with_keys,
    )
    # Otherwise a pytree would take this subclass of dict for a leaf.
    dict_node = _pytree.SUPPORTED_NODES[dict]
    _pytree.register_pytree_node(
        DictEntry,
        dict_node.flatten_fn,
        lambda values, keys: DictEntry(zip(keys, values)),
        flatten_with_keys_fn=dict_node.flatten_with_keys_fn,
    )
