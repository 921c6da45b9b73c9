"""Find what a rank has to read for a tensor, where that is not simply the tensor's own key.

It may be this rank's part of a whole tensor, this rank's own copy, or several terms of a sum. The
default planner still makes the plan. It is shown metadata in which each key has what is meant for
this rank, and its items are then pointed at the places where that really is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import torch
from torch.distributed.checkpoint import Metadata, ReadItem
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from ..format.layout import Layout, group_size_in, tensor_parallel_suffix, term_suffix
from ..format.state import ExtraStateError
from ..layers.fp8_weights import local
from ..layers.tensor_parallel import Split
from ..state_dict.joined_files import shard_for
from ..warnings import OTHER_RANKS, OTHER_SPLIT, warn_once
from .roles import FlatStateDict, Roles, declares_its_shards

# The stored tensors that a rank reads as its whole shard, with its place in its group. They go by
# their checkpoint and their key, as each rank of a group may load from a folder of its own.
ShardsTaken = dict[tuple[str | None, str], int]


@dataclasses.dataclass
class View:
    """What the planner is shown under one key."""

    metadata: STORAGE_TYPES
    # The checkpoint's key for it.
    source: str
    # For a part of a whole tensor, by the offsets of each chunk shown: the stored chunk that it is
    # in, and its offsets there.
    parts: dict[torch.Size, tuple[MetadataIndex, list[int]]] | None = None

    def real(self, item: ReadItem) -> ReadItem:
        """The item that reads from the checkpoint what an item would read from this view."""
        if self.parts is None:
            index = dataclasses.replace(item.storage_index, fqn=self.source)
            return dataclasses.replace(item, storage_index=index)
        assert item.storage_index.offset is not None
        index, start = self.parts[item.storage_index.offset]
        offsets = torch.Size(a + b for a, b in zip(start, item.storage_offsets))
        return dataclasses.replace(item, storage_index=index, storage_offsets=offsets)


def without_data(stored: STORAGE_TYPES) -> STORAGE_TYPES:
    """Metadata that passes the default planner's checks, and from which nothing is read."""
    assert isinstance(stored, TensorStorageMetadata)
    return dataclasses.replace(stored, chunks=[])


def _is_whole_of(stored: TensorStorageMetadata, shard: torch.Tensor, split: Split | None) -> bool:
    """Whether a stored tensor has the shape of a split tensor's shards together."""
    return split is not None and stored.size == split.whole_shape(shard.shape) != shard.shape


class Sources:
    """Where this rank finds the values of one load.

    Args:
        metadata: That of the checkpoint.
        flat: The flat state dict that is being loaded.
        roles: Those of that state dict.
        load: Stands for the load, which gives each warning once.
    """

    def __init__(
        self, metadata: Metadata, flat: FlatStateDict, roles: Roles, load: Hashable
    ) -> None:
        self.stored = metadata.state_dict_metadata
        self.layout = Layout.read(self.stored, metadata.planner_data)
        self.roles = roles
        self.load = load
        self.shards_taken: ShardsTaken = {}
        self._save_id = metadata.storage_meta.save_id if metadata.storage_meta else None
        # For each key that is summed anew: the stored terms that fall to this rank.
        self.terms: dict[str, list[str]] = {}
        self._whole_sums: list[str] = []
        self._has_whole_weights = False
        # The tensor-parallel size that saved, if this job loads a weight at another one.
        sizes = (self._other_saved_size(key, value) for key, value in flat.items())
        self.other_saved_size = next(filter(None, sizes), None)

    def _other_saved_size(self, key: str, value: object) -> int | None:
        stored = self.stored.get(key)
        split = self.roles.weights.get(key)
        if not isinstance(stored, TensorStorageMetadata) or not isinstance(value, torch.Tensor):
            return None
        if key not in self.layout.joined:
            return 1 if _is_whole_of(stored, value, split) else None
        dim, sections, size = self.layout.joined[key]
        if declares_its_shards(value) or value.dim() <= dim:
            return None
        return None if value.shape[dim] == sum(sections) else size

    def _split_for(self, key: str, value: object) -> Split | None:
        """How a value is split, as its layer says, or else as the layer that saved it said."""
        split = self.roles.weights.get(key)
        group = self.roles.group
        if split or group is None or key not in self.layout.joined:
            return split
        dim, sections, size = self.layout.joined[key]
        lengths = tuple(length * size // group.size for length in sections)
        saved = Split(dim, lengths, group.size, group)
        is_plain = isinstance(value, torch.Tensor) and not declares_its_shards(value, group)
        return saved if is_plain and saved.fits(value.shape) else None  # type: ignore[attr-defined]

    def keys_for(self, key: str, split: Split | None = None) -> list[str]:
        """The stored key of this rank's value, or of every rank's if this job has other ranks."""
        if key in self.layout.shards:
            group = split.group if split else self.roles.group
            stored = shard_for(key, group, self.layout, key in self.stored, self.load)
            key = stored or self._any_shard(key, split)
        if key not in self.stored:
            return []
        return self.layout.sources(key, self.roles.rank, self.roles.world_size)

    def _any_shard(self, key: str, split: Split | None) -> str:
        """Called when none of a key's shards is this rank's."""
        shards = self.layout.shards[key]
        size = group_size_in(next(iter(shards)))
        group = split.group if split else self.roles.group
        if group and group.size == size:
            raise _missing_shard(key, tensor_parallel_suffix(group.rank, size))
        # Layout 2 took a norm's weight for a shard if it had the shape of a split layer's bias.
        first = self.stored[min(shards.values())]
        if split is None and isinstance(first, TensorStorageMetadata) and len(first.size) == 1:
            return min(shards.values())
        raise ExtraStateError(
            f"Cannot load {key!r}: it was saved in shards by a tensor-parallel group of {size}"
            " ranks, and this layer is in no such group. Build the model with that tensor-parallel"
            " size and call set_tensor_parallel_group before the load, or join the shards with"
            " te-checkpoint convert."
        )

    def view_for(self, key: str, value: object) -> View | None:
        """What to show the planner for a value that is no FP8 state, unless its key will do."""
        split = self._split_for(key, value)
        if key in self.layout.terms:
            return self._view_of_terms(key, split)
        sources = self.keys_for(key, split)
        if not sources:
            return None
        self._warn_if_ranks_have_changed(key, sources)
        source = sources[-1]
        stored = self.stored[source]
        if split and isinstance(value, torch.Tensor) and isinstance(stored, TensorStorageMetadata):
            if split.dim is None and source == key:
                self._whole_sums.append(key)
            elif _is_whole_of(stored, value, split):
                self._has_whole_weights = True
                return _view_of_part(key, source, stored, split, value.shape)
            elif stored.size == value.shape and source == key:
                self._check_shard(key, value, split, is_for_this_job=len(sources) == 1)
        return None if source == key else View(stored, source)

    def _warn_if_ranks_have_changed(self, key: str, sources: list[str]) -> None:
        if len(sources) > 1:
            sizes = self.layout.ranks_that_saved(), self.roles.world_size
            warn_once(OTHER_RANKS, key, *sizes, at=self.load)
        elif self.other_saved_size and (key in self.layout.copies or self._is_expert(key)):
            # A rank with the same number may hold other experts now.
            warn_once(OTHER_SPLIT, key, self.other_saved_size, at=self.load)

    def _is_expert(self, key: str) -> bool:
        """Whether a weight that is not split differed within its tensor-parallel group."""
        weights = self.roles.weights
        return key in self.layout.shards and key in weights and weights[key] is None

    def _check_shard(
        self, key: str, value: torch.Tensor, split: Split, is_for_this_job: bool
    ) -> None:
        """Called for a stored tensor in the shape of a shard, which may be another rank's."""
        if split.group is None:
            return
        suffix = tensor_parallel_suffix(split.group.rank, split.size)
        if self.layout.lone_shards.get(key, suffix) != suffix:
            raise _missing_shard(key, suffix)
        has_been_compared = key in self.layout.shards or key in self.layout.copies
        # A bias may be the same on every rank, and is never lost without its weight.
        if value.dim() > 1 and not (has_been_compared and is_for_this_job):
            self.shards_taken[self._save_id, key] = split.group.rank

    def _view_of_terms(self, key: str, split: Split | None) -> View:
        terms = self.layout.terms[key]
        saved_size = group_size_in(next(iter(terms)))
        rank, size = (split.group.rank, split.size) if split and split.group else (0, 1)
        suffixes = [term_suffix(n, saved_size) for n in range(rank, saved_size, size)]
        for suffix in suffixes:
            if suffix not in terms:
                raise _missing_shard(key, suffix)
        if size == saved_size:
            return View(self.stored[terms[suffixes[0]]], terms[suffixes[0]])
        self.terms[key] = [terms[suffix] for suffix in suffixes]
        return View(without_data(self.stored[next(iter(terms.values()))]), key)

    def views_of_whole_sums(self) -> dict[str, View]:
        """Called after `view_for` has seen every key. One rank takes the whole of such a sum.

        It has the shape of one term, so only the weights beside it show that it is whole.
        """
        if not self._has_whole_weights:
            return {}
        views = {}
        for key in self._whole_sums:
            split = self.roles.weights[key]
            if split and split.group and split.group.rank > 0:
                self.terms[key] = []
                views[key] = View(without_data(self.stored[key]), key)
        return views


@torch.no_grad()
def write_sum(target: torch.Tensor, terms: list[torch.Tensor]) -> None:
    """Give a bias the sum of the terms that have been read for it."""
    shard = local(target)
    shard.copy_(sum((local(term).float() for term in terms), torch.zeros_like(shard).float()))


def _view_of_part(
    key: str, source: str, stored: TensorStorageMetadata, split: Split, shape: torch.Size
) -> View:
    """The chunks of a whole tensor that lie in this rank's shard, as chunks of that shard."""
    if split.group is None:
        raise ExtraStateError(
            f"Cannot load {key!r}: its layer is tensor-parallel, and does not know its group yet."
            " Call set_tensor_parallel_group before the load."
        )
    dim = split.dim
    assert dim is not None
    chunks = []
    parts = {}
    for number, chunk in enumerate(stored.chunks):
        for span in split.spans():
            first = max(chunk.offsets[dim], span.whole_start)
            end = min(chunk.offsets[dim] + chunk.sizes[dim], span.whole_start + span.length)
            sizes = _with(chunk.sizes, dim, end - first)
            if min(sizes) <= 0:
                continue
            offsets = _with(chunk.offsets, dim, span.shard_start + first - span.whole_start)
            start = [first - chunk.offsets[dim] if n == dim else 0 for n in range(len(shape))]
            chunks.append(ChunkStorageMetadata(offsets, sizes))
            parts[offsets] = MetadataIndex(source, chunk.offsets, number), start
    return View(TensorStorageMetadata(stored.properties, shape, chunks), source, parts)


def _with(size: torch.Size, dim: int, value: int) -> torch.Size:
    return torch.Size(value if n == dim else length for n, length in enumerate(size))


def _missing_shard(key: str, suffix: str) -> ExtraStateError:
    return ExtraStateError(
        f"Cannot load {key!r}: the checkpoint lacks the shard {suffix[1:]}, as its rank did not"
        " save. Save on every rank of a tensor-parallel group."
    )


def check_shards_taken(by_rank: list[ShardsTaken]) -> None:
    """Called on the coordinator: refuse to give one stored shard to two ranks of a group."""
    places: ShardsTaken = {}
    for taken in by_rank:
        for (save_id, key), place in taken.items():
            if places.setdefault((save_id, key), place) != place:
                raise ExtraStateError(
                    f"Cannot load {key!r}: the checkpoint holds one tensor-parallel shard of it,"
                    " which would go to every rank of the group. Stock Transformer Engine loses"
                    " the other shards when it saves. Load a checkpoint that has them all, on the"
                    " ranks that saved it."
                )
