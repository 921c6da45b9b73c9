"""The items that each hold all FP8 states of one rank: take them out, and put them back."""

from __future__ import annotations

import torch

from ...format import rank_states
from ...format.layout import with_suffix, without_suffix
from ...format.state import ExtraStateError
from ..errors import DamageError
from .checkpoint import Checkpoint, RankItem
from .tensors import as_lazy, reading
from .tree import REMOVED, Keys, is_extra_state, leaves, name_of


def unpack_rank_items(checkpoint: Checkpoint) -> None:
    """Move the items from the content to `checkpoint.rank_items`, where they outlive their keys."""
    stored_keys = checkpoint.layout().rank_states
    if not stored_keys:
        return
    values = checkpoint.values()
    for rank, keys in stored_keys.items():
        for key in keys:
            item = RankItem(rank, without_suffix(key)[1], {})
            try:
                with reading(key):
                    data = as_lazy(key, values[key]).load()
                item.states = rank_states.unpack(data, key)
            except (DamageError, ExtraStateError) as error:
                # The weights can still be converted.
                item.error = str(error)
            checkpoint.rank_items.append(item)
    checkpoint.edit({key: REMOVED for keys in stored_keys.values() for key in keys})


def check_rank_items(checkpoint: Checkpoint) -> None:
    """Stop if the states of some rank could not be unpacked."""
    for item in checkpoint.rank_items:
        if item.error:
            raise DamageError(
                f"The FP8 states of rank {item.rank} in {checkpoint.path} cannot be read:"
                f" {item.error.rstrip('.')}. To keep only the weights, convert it with --state"
                " drop."
            )


def packed_rank_items(checkpoint: Checkpoint) -> list[tuple[Keys, torch.Tensor]]:
    """Each item as DCP stores it, and its place, which is beside the first of its states."""
    check_rank_items(checkpoint)
    found = leaves(checkpoint.content, lambda key, _: is_extra_state(key))
    places = {name_of(keys): keys for keys, _ in found}
    packed = []
    for item in checkpoint.rank_items:
        first = next(iter(item.states))
        *holders, last = places.get(first, (first,))
        keys = (*holders, with_suffix(str(last), item.suffix))
        packed.append((keys, rank_states.pack(item.states, first)))
    return packed
