"""The dict form as a state dict holds it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch.utils import _pytree

from ..packing import pack
from ..state import State, Tensors, tensors_of


class SavedState(dict):
    """A state in a state dict. It copies itself, as DCP is slow to visit each key and value.

    Whatever loads or saves a state dict calls one of these methods first, which tells the link.
    """

    __slots__ = ("_originals", "link")
    _originals: Tensors

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.link: Any = None

    def _tell_link(self) -> None:
        if self.link is not None:
            self.link.touch(self)

    def items(self) -> Any:
        self._tell_link()
        return super().items()

    def __deepcopy__(self, memo: dict[int, Any]) -> SavedState:
        self._tell_link()
        originals = {key: t for key, t in tensors_of(self).items() if _can_be_packed(t)}
        if originals:
            for key, tensor in pack(originals, "cpu").items():
                memo.setdefault(id(originals[key]), tensor)
        twin = memo[id(self)] = SavedState()
        twin.update((key, copy.deepcopy(value, memo)) for key, value in super().items())
        # Freeing a tensor hands the GIL to DCP's writer. This way, the writer frees them itself.
        twin._originals = originals
        return twin

    def __reduce__(self) -> tuple:
        # Files must open without this class, and weights_only=True admits no call of `dict`.
        return OrderedDict, (), None, None, iter(self.items())


def wrap(state: State) -> tuple[int, SavedState]:
    """Hide a state from DCP's flattening, which makes keys that a fresh module cannot predict.

    DCP stores a tuple as one item of any size, and loads it in place of what the module offered.
    """
    return state["version"], SavedState(state)


def _can_be_packed(value: Any) -> bool:
    """The user may have put anything into a state dict."""
    is_data = isinstance(value, torch.Tensor) and value.is_cpu and not value.requires_grad
    return is_data and value.dtype == torch.float32


# Otherwise tree_map would take the subclass for a leaf.
_DICT = _pytree.SUPPORTED_NODES[dict]
_pytree.register_pytree_node(
    SavedState,
    _DICT.flatten_fn,
    lambda values, keys: SavedState(zip(keys, values)),
    flatten_with_keys_fn=_DICT.flatten_with_keys_fn,
)
