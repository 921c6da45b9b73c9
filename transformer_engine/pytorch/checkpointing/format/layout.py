"""The keys under which a DCP checkpoint keeps what differs between ranks.

This is layout version 3. A suffix says whose value a key holds:

    KEY@rank1+3of4      these ranks of a job of 4. KEY holds the value of the other ranks
    KEY@tp1of2          tensor-parallel rank 1 of 2. If there is a KEY, it is that of rank 0
    KEY@term1of2        likewise, for a bias whose whole value is the sum over those ranks
    KEY@states3of8      all FP8 states of rank 3 of 8, as `rank_states.py` packs them
    KEY@states3of8tp2   likewise, for a model that was split over 2 tensor-parallel ranks

Converters leave out the keys that end in ``_extra_state``. So such a key takes its suffix before
that ending, as in ``layer.@states3of8._extra_state``.

Version 2 put every suffix at the end, and could have ``@tp`` and ``@rank`` on one key. Version 1
listed groups of ranks in DCP's metadata. A later layout would bring a suffix of its own, which this
release refuses.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .state import ExtraStateError

EXTRA_STATE = "_extra_state"
# Version 1's key in `Metadata.planner_data`, and the prefix of the keys of its later groups.
GROUPS_KEY = "te_rank_state"
# In `Metadata.planner_data`: the ranks that saved, if only some did and their weights differed.
SAVERS_KEY = "te_saving_ranks"
# In `Metadata.planner_data`: for each key that holds one tensor-parallel shard, its suffix.
LONE_SHARDS_KEY = "te_lone_shards"
# In `Metadata.planner_data`: for each key that was joined from tensor-parallel shards, the
# dimension that was split, the length of each section in a shard, and the number of shards.
JOINED_KEY = "te_joined_shards"

_RANKS = re.compile(r"@rank(\d+(?:\+\d+)*)of(\d+)")
_SHARD = re.compile(r"@(tp|term)(\d+)of(\d+)")
_STATES = re.compile(r"@states(\d+)of(\d+)(?:tp(\d+))?")
_NEWER = "was written by a newer release. Upgrade Transformer Engine."


def rank_suffix(ranks: Iterable[int], world_size: int) -> str:
    """The suffix of a key that holds these ranks' value."""
    return f"@rank{'+'.join(map(str, ranks))}of{world_size}"


def tensor_parallel_suffix(rank: int, size: int) -> str:
    """The suffix of a key that holds this tensor-parallel rank's value."""
    return f"@tp{rank}of{size}"


def term_suffix(rank: int, size: int) -> str:
    """The suffix of a key that holds this tensor-parallel rank's term of a sum."""
    return f"@term{rank}of{size}"


def states_suffix(rank: int, world_size: int, tensor_parallel_size: int) -> str:
    """The suffix of the key that holds all FP8 states of a rank."""
    split = f"tp{tensor_parallel_size}" if tensor_parallel_size > 1 else ""
    return f"@states{rank}of{world_size}{split}"


def group_size_in(suffix: str) -> int:
    """The size of the tensor-parallel group in a ``@tp`` or a ``@term`` suffix."""
    return int(suffix.rpartition("of")[2])


def with_suffix(key: str, suffix: str) -> str:
    """The stored key for the value that a suffix names."""
    if key.endswith(EXTRA_STATE):
        return f"{key.removesuffix(EXTRA_STATE)}{suffix}.{EXTRA_STATE}"
    return key + suffix


def without_suffix(stored: str) -> tuple[str, str]:
    """Undo `with_suffix`. The suffix is empty if the key has none, and may be no suffix of ours."""
    key, mark, rest = stored.rpartition("@")
    label, _, ending = rest.partition(".")
    if not mark or ending not in ("", EXTRA_STATE):
        return stored, ""
    return key + ending, mark + label


@dataclasses.dataclass
class Layout:
    """Where a checkpoint keeps the values that differ between ranks."""

    # The number of ranks in the job that saved it, if any rank has a key of its own.
    world_size: int | None = None
    # For each key that has copies: the stored key of each rank's.
    copies: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)
    # For each key that differs within a tensor-parallel group: the stored key of each suffix.
    shards: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    # The same for each key whose whole value is the sum of the stored ones.
    terms: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    # For each rank that has FP8 states of its own: the stored keys that hold them.
    rank_states: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    # That of the model which those states are from.
    tensor_parallel_size: int = 1
    lone_shards: Mapping[str, str] = dataclasses.field(default_factory=dict)
    joined: Mapping[str, tuple[int, tuple[int, ...], int]] = dataclasses.field(default_factory=dict)
    savers: Collection[int] | None = None
    is_version_1: bool = False

    @classmethod
    def read(cls, keys: Iterable[str], planner_data: object = None) -> Layout:
        """The layout of a checkpoint with these keys, and this `Metadata.planner_data`."""
        notes = planner_data if isinstance(planner_data, Mapping) else {}
        if notes.get(GROUPS_KEY):
            return cls._read_version_1(notes[GROUPS_KEY])
        layout = cls(lone_shards=notes.get(LONE_SHARDS_KEY, {}), savers=notes.get(SAVERS_KEY))
        layout.joined = notes.get(JOINED_KEY, {})
        for stored in keys:
            if "@" in stored:
                layout._add(stored)
        return layout

    @classmethod
    def _read_version_1(cls, notes: Mapping[str, Any]) -> Layout:
        if notes["version"] > 1:
            raise ExtraStateError(f"This checkpoint {_NEWER}")
        copies: dict[str, dict[int, str]] = defaultdict(dict)
        for key, groups in notes["groups"].items():
            for number, ranks in enumerate(groups):
                stored = f"{GROUPS_KEY}.{key}.{number}" if number else key
                copies[key].update(dict.fromkeys(ranks, stored))
        return cls(notes["world_size"], dict(copies), is_version_1=True)

    def _add(self, stored: str) -> None:
        key, suffix = without_suffix(stored)
        if parsed := _parse_ranks(suffix):
            ranks, self.world_size = parsed
            self.copies.setdefault(key, {}).update(dict.fromkeys(ranks, stored))
        elif match := _SHARD.fullmatch(suffix):
            by_key = self.shards if match[1] == "tp" else self.terms
            by_key.setdefault(key, {})[suffix] = stored
        elif match := _STATES.fullmatch(suffix):
            self.rank_states.setdefault(int(match[1]), []).append(stored)
            self.world_size = int(match[2])
            self.tensor_parallel_size = max(self.tensor_parallel_size, int(match[3] or 1))
        elif suffix and key.rpartition(".")[2] == EXTRA_STATE:
            raise ExtraStateError(f"The key {stored!r} {_NEWER}")

    @functools.cached_property
    def has_every_rank(self) -> bool:
        """Whether each rank of the job has FP8 state of its own in the checkpoint."""
        ranks = self.rank_states or set().union(*self.copies.values())
        return self.is_version_1 or len(ranks) == self.world_size

    def ranks_that_saved(self) -> int | None:
        """Their number, if any has a key of its own."""
        return self.world_size if self.savers is None else len(self.savers)

    def was_saved_by(self, rank: int, world_size: int) -> bool:
        """Whether this rank of a job of this size is one of those that the keys name."""
        return self.world_size == world_size and (self.savers is None or rank in self.savers)

    def sources(self, key: str, rank: int, world_size: int) -> list[str]:
        """The key of a rank's own value, or of every rank's if the job has other ranks.

        The last is the one to load, if the values cannot be merged.
        """
        copies = self.copies.get(key, {})
        if not copies or self.was_saved_by(rank, world_size):
            return [copies.get(rank, key)]
        return list(dict.fromkeys([*copies.values(), key]))


# The keys of one rank have the same suffix.
@functools.lru_cache(maxsize=2**16)
def _parse_ranks(suffix: str) -> tuple[list[int], int] | None:
    match = _RANKS.fullmatch(suffix)
    return ([*map(int, match[1].split("+"))], int(match[2])) if match else None
