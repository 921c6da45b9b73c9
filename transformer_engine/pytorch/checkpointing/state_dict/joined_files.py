"""Choose this rank's values from a file that `dcp_to_torch_save` has made.

Such a file has the keys of every rank, and whole tensors in place of tensor-parallel shards.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable

import torch

from ..format import rank_states
from ..format.forms import decode, to_tensor
from ..format.layout import (
    EXTRA_STATE,
    Layout,
    group_size_in,
    tensor_parallel_suffix,
    without_suffix,
)
from ..format.state import ranks_in_job, this_rank
from ..job import Load
from ..layers.layer_state import Layer
from ..layers.tensor_parallel import Group, Split, largest_group, living_splits, splits_of
from ..warnings import OTHER_RANKS, OTHER_SPLIT, warn_once
from .saving import StateDict

# The ranks' states stand under the name of the first layer that they are for. So they are kept
# here for the later layers of the same load, with their layout and by the rank that saved them.
_RankStates = tuple[Layout, dict[int, dict[str, torch.Tensor]]]
_rank_states: weakref.WeakKeyDictionary[Load, list[_RankStates]] = weakref.WeakKeyDictionary()


def choose_values(module: Layer, state_dict: StateDict, prefix: str, load: Load) -> None:
    """Leave one value under each of a layer's keys in the state dict that it is about to load."""
    splits = splits_of(module)
    if any("@" in key for key in state_dict):
        _take_rank_states(state_dict, prefix, load)
        for name in (*module._parameters, EXTRA_STATE):
            _choose_copy(state_dict, prefix + name, splits)
    if _rank_states and load in _rank_states:
        _choose_state(state_dict, prefix + EXTRA_STATE, splits, _rank_states[load])
    for name, split in splits.items():
        _cut_shard(state_dict, prefix + name, split)


def _take_rank_states(state_dict: StateDict, prefix: str, load: Load) -> None:
    layout = Layout.read(key for key in state_dict if key.startswith(f"{prefix}@"))
    by_rank = {
        rank: rank_states.unpack(state_dict.pop(key), key)
        for rank, (key,) in layout.rank_states.items()
    }
    if by_rank:
        _rank_states.setdefault(load, []).append((layout, by_rank))


def _choose_state(
    state_dict: StateDict, key: str, splits: dict[str, Split], found: list[_RankStates]
) -> None:
    layout = found[-1][0]
    copies = {
        rank: states[key]
        for _, by_rank in found
        for rank, states in by_rank.items()
        if key in states
    }
    if not copies or key not in state_dict:
        return
    # A layer that is not split has no group to compare, and keeps the state of its rank's number.
    is_split_anew = any(split.size != layout.tensor_parallel_size for split in splits.values())
    if layout.world_size == ranks_in_job() and not is_split_anew:
        state_dict[key] = copies.get(this_rank(), state_dict[key])
    else:
        state_dict[key] = _merged([*copies.values(), state_dict[key]], key, layout)


def _choose_copy(state_dict: StateDict, key: str, splits: dict[str, Split]) -> None:
    stored = [name for name in state_dict if key in (name, _usual_key(name))]
    layout = Layout.read(stored)
    if stored in ([], [key]):
        return
    chosen = key
    if key in layout.shards:
        group = largest_group(splits.values()) or largest_group(living_splits())
        chosen = shard_for(key, group, layout, key in stored) or key
    if chosen not in stored:
        return
    values = {name: state_dict.pop(name) for name in stored}
    copies = [values[name] for name in layout.sources(chosen, this_rank(), ranks_in_job())]
    state_dict[key] = copies[-1]
    if len(copies) > 1 and key.endswith(EXTRA_STATE):
        state_dict[key] = _merged(copies, key, layout)
    elif len(copies) > 1:
        warn_once(OTHER_RANKS, key, layout.world_size, ranks_in_job())


def shard_for(
    key: str, group: Group | None, layout: Layout, has_usual_key: bool, load: Hashable = None
) -> str | None:
    """The stored key to load for a value that differed between tensor-parallel ranks, if any.

    Args:
        key: A key in `layout.shards`.
        group: The tensor-parallel group in which this rank loads the value.
        layout: That of the checkpoint.
        has_usual_key: Whether the checkpoint has the key itself too, which then holds the first
            rank's value.
        load: Stands for the load, which warns only once.
    """
    shards = layout.shards[key]
    saved_size = group_size_in(next(iter(shards)))
    if group and group.size == saved_size:
        usual = key if has_usual_key and group.rank == 0 else None
        return shards.get(tensor_parallel_suffix(group.rank, group.size), usual)
    if not has_usual_key:
        return None
    warn_once(OTHER_SPLIT, key, saved_size, at=load)
    return key


def _usual_key(stored: str) -> str:
    # A key of layout version 2 may have two suffixes.
    return without_suffix(without_suffix(stored)[0])[0]


def _cut_shard(state_dict: StateDict, key: str, split: Split) -> None:
    whole = state_dict.get(key)
    if type(whole) is not torch.Tensor or split.dim is None or split.group is None:
        return
    if whole.dim() > split.dim and whole.shape[split.dim] == split.size * sum(split.sections):
        state_dict[key] = split.shard_of(whole)


def _merged(copies: Iterable[object], key: str, layout: Layout) -> torch.Tensor:
    merged = rank_states.MergedState()
    for copy in copies:
        merged.add(decode(copy))
    return merged_state(merged, key, layout)


def merged_state(
    merged: rank_states.MergedState, key: str, layout: Layout, load: Hashable = None
) -> torch.Tensor:
    """The state for a job with other ranks than those that saved, with a warning if they differed.

    `load` stands for the load, which gives that warning once.
    """
    if merged.differed and layout.was_saved_by(this_rank(), ranks_in_job()):
        warn_once(OTHER_SPLIT, key, layout.tensor_parallel_size, at=load)
    elif merged.differed:
        warn_once(OTHER_RANKS, key, layout.ranks_that_saved(), ranks_in_job(), at=load)
    return to_tensor(merged.result(layout))
