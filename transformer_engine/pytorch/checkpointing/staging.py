"""Keep FP8 state from holding up `async_save`, which copies a state dict before it returns."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch.utils import _pytree

from .packing import pack
from .state import Tensors, tensors_of


class SavedState(dict):
    """A state in a state dict. It copies itself, as DCP is slow to visit each key and value."""

    __slots__ = ("_originals",)
    _originals: Tensors

    def __deepcopy__(self, memo: dict[int, Any]) -> SavedState:
        originals = {key: t for key, t in tensors_of(self).items() if _can_be_packed(t)}
        if originals:
            for key, tensor in pack(originals, "cpu").items():
                memo.setdefault(id(originals[key]), tensor)
        twin = memo[id(self)] = SavedState()
        twin.update((key, copy.deepcopy(value, memo)) for key, value in self.items())
        # Freeing a tensor hands the GIL to DCP's writer. This way, the writer frees them itself.
        twin._originals = originals
        return twin

    def __reduce__(self) -> tuple:
        # Files must open without this class, and weights_only=True admits no call of `dict`.
        return OrderedDict, (), None, None, iter(self.items())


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
