"""The keys under which a DCP checkpoint keeps what differs between ranks.

This is layout version 2. A suffix says whose value a key holds:

    KEY@tp1of2      tensor-parallel rank 1 of 2. There is no KEY
    KEY@rank3of8    rank 3 in a job of 8. Several ranks are joined by "+". KEY holds one more copy
    KEY@tp1of2@rank3of8

A later layout would bring a suffix of its own, which this release refuses. Version 1 listed groups
of ranks in DCP's metadata.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from .state import ExtraStateError, FP8State, merge

EXTRA_STATE = "_extra_state"
# Version 1's key in `Metadata.planner_data`, and the prefix of the keys of its later groups.
GROUPS_KEY = "te_rank_state"
# In `Metadata.planner_data`: the ranks that saved, if only some did and their weights differed.
SAVERS_KEY = "te_saving_ranks"

_RANKS = re.compile(r"rank(\d+(?:\+\d+)*)of(\d+)")
_TENSOR_PARALLEL = re.compile(r"tp\d+of\d+")
_NEWER = "was written by a newer release. Upgrade Transformer Engine."


def rank_suffix(ranks: Iterable[int], world_size: int) -> str:
    """The suffix of a key that holds these ranks' value."""
    return f"@rank{'+'.join(map(str, ranks))}of{world_size}"


def tensor_parallel_suffix(rank: int, size: int) -> str:
    """The suffix of a key that holds this tensor-parallel rank's shard."""
    return f"@tp{rank}of{size}"


@dataclasses.dataclass
class Layout:
    """Where a checkpoint keeps the values that differ between ranks."""

    # The number of ranks in the job that saved it, if any rank has a key of its own.
    world_size: int | None = None
    # For each key that has copies: the key of each rank's.
    copies: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)
    # For each key that is split: the suffixes of its shards.
    shards: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    version: int = 2
    savers: Collection[int] | None = None

    @classmethod
    def read(cls, keys: Iterable[str], planner_data: object = None) -> Layout:
        """The layout of a checkpoint with these keys, and this `Metadata.planner_data`."""
        world_size, copies, shards = None, defaultdict[str, dict](dict), defaultdict(list)
        for stored in keys:
            if "@" not in stored:
                continue
            key, _, suffix = stored.rpartition("@")
            if parsed := _parse_ranks(suffix):
                ranks, world_size = parsed
                copies[key].update(dict.fromkeys(ranks, stored))
            elif _TENSOR_PARALLEL.fullmatch(suffix):
                shards[key].append(f"@{suffix}")
            elif key.endswith(EXTRA_STATE):
                raise ExtraStateError(f"The key {stored!r} {_NEWER}")
        notes = planner_data if isinstance(planner_data, Mapping) else {}
        if old := notes.get(GROUPS_KEY):
            if old["version"] > 1:
                raise ExtraStateError(f"This checkpoint {_NEWER}")
            world_size = old["world_size"]
            for key, groups in old["groups"].items():
                for number, ranks in enumerate(groups):
                    stored = f"{GROUPS_KEY}.{key}.{number}" if number else key
                    copies[key].update(dict.fromkeys(ranks, stored))
            return cls(world_size, dict(copies), version=1)
        return cls(world_size, dict(copies), dict(shards), savers=notes.get(SAVERS_KEY))

    @functools.cached_property
    def has_every_rank(self) -> bool:
        """Whether each rank of the job has keys of its own."""
        return self.version == 1 or len(set().union(*self.copies.values())) == self.world_size

    def ranks_that_saved(self) -> int | None:
        """Their number, if any has a key of its own."""
        return self.world_size if self.savers is None else len(self.savers)

    def sources(self, key: str, rank: int, world_size: int) -> list[str]:
        """The key of a rank's own value, or of every rank's if the job has other ranks."""
        copies = self.copies.get(key, {})
        has_saved = self.world_size == world_size and (self.savers is None or rank in self.savers)
        if not copies or has_saved:
            return [copies.get(rank, key)]
        return list(dict.fromkeys([*copies.values(), key]))


@functools.lru_cache(maxsize=2**16)
def _parse_ranks(suffix: str) -> tuple[list[int], int] | None:
    match = _RANKS.fullmatch(suffix)
    return ([*map(int, match[1].split("+"))], int(match[2])) if match else None


def merge_copies(copies: Sequence[FP8State | None], layout: Layout) -> tuple[FP8State | None, bool]:
    """One state for a job with other ranks, and whether the copies differed."""
    states = [state for state in copies if state is not None]
    if not states:
        return None, False
    merged = functools.reduce(merge, states)
    # A rank without keys of its own held the state that all agreed on, or did not save.
    is_complete = layout.has_every_rank or not all(state.may_differ for state in states)
    differed = len(states) < len(copies) or not all(
        torch.allclose(tensor, states[0].tensors[key], rtol=0, atol=0, equal_nan=True)
        for state in states[1:]
        for key, tensor in state.tensors.items()
    )
    return dataclasses.replace(merged, rank=None, per_rank=is_complete or differed), differed
