"""The one way through a nested state dict.

It enters only the kinds of container that the saver itself would, and reads no other object.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ..format.layout import EXTRA_STATE

# DCP stores a tuple as one object, and reads the items of any mapping.
FOR_DCP = (Mapping, list)
# Reading an item of a mapping that is no dict may raise, and `torch.save` only pickles it.
FOR_PICKLE = (dict, list, tuple)
# There is a limit, as a list may hold itself.
_LEVELS_AT_ONCE = 3


@dataclasses.dataclass(eq=False)
class Node:
    """One container of a nested state dict."""

    content: Any
    # The containers that hold it, each with its key there.
    parents: list[tuple[Node, Any]] = dataclasses.field(default_factory=list)
    # The tensors in it, and the tuples that may be FP8 state in the dict form, by key or index.
    leaves: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # If a subclass has nested it in its extra state: the dict that has that `_extra_state` key.
    owner: Node | None = None


def walk(
    root: object,
    containers: tuple[type, ...] = FOR_DCP,
    leaf_types: tuple[type, ...] = (torch.Tensor,),
) -> Iterator[Node]:
    """Each container once, the outer ones first, so that a search can stop early.

    Args:
        root: The state dict.
        containers: What to enter: `FOR_DCP` or `FOR_PICKLE`.
        leaf_types: What to collect beside the dict form.
    """
    if not isinstance(root, containers):
        return
    nodes = {id(root): Node(root)}
    waiting = collections.deque(nodes.values())
    while waiting:
        node = waiting.popleft()
        for key, value in _items_of_interest(node.content, (*containers, *leaf_types)):
            if isinstance(value, leaf_types) or _may_be_dict_form(value):
                node.leaves[key] = value
            if not isinstance(value, containers):
                continue
            if id(value) not in nodes:
                is_extra_state = isinstance(key, str) and key.endswith(EXTRA_STATE)
                nodes[id(value)] = Node(value, owner=node if is_extra_state else node.owner)
                waiting.append(nodes[id(value)])
            nodes[id(value)].parents.append((node, key))
        yield node


def _items_of_interest(content: Any, wanted: tuple[type, ...]) -> Iterable[tuple[Any, Any]]:
    if isinstance(content, (list, tuple)):
        items: Iterable[tuple[Any, Any]] = enumerate(content)
        values: Iterable[object] = content
    else:
        # A subclass of dict may compute its items, and is pickled without that.
        mapping = dict if isinstance(content, dict) else type(content)
        items = mapping.items(content)
        values = mapping.values(content)
    return items if _may_hold(list(values), wanted) else ()


def _may_hold(values: list[Any], wanted: tuple[type, ...]) -> bool:
    """Whether there may be a wanted type among some values, or in the lists and tuples among them.

    A data loader's state may hold millions of numbers or small lists. Their types are found here a
    level at a time, which is many times faster than a visit to each.
    """
    for _ in range(_LEVELS_AT_ONCE):
        types = set(map(type, values))
        sequences = types & {list, tuple}
        if any(issubclass(kind, (dict, *wanted)) for kind in types - sequences):
            return True
        if not sequences:
            return False
        if types != sequences:
            values = [value for value in values if type(value) in sequences]
        values = list(itertools.chain.from_iterable(values))
    return True


def _may_be_dict_form(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[1], dict)


def edited(nodes: list[Node], change: Callable[[Any], object | None]) -> Any:
    """A state dict with other leaves. Only the containers above a changed leaf are copied.

    Args:
        nodes: All that `walk` has given for the state dict, with `FOR_DCP`.
        change: Takes a leaf, and returns what stands in its place, or None to keep it.
    """
    copies: dict[Node, Any] = {}

    def copy_of(node: Node) -> Any:
        if node not in copies:
            content = node.content
            copies[node] = list(content) if isinstance(content, list) else dict(content)
            for parent, key in node.parents:
                copy_of(parent)[key] = copies[node]
        return copies[node]

    for node in nodes:
        for key, leaf in node.leaves.items():
            if (changed := change(leaf)) is not None:
                copy_of(node)[key] = changed
    return copies.get(nodes[0], nodes[0].content)
