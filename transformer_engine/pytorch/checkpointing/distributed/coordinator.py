"""Decide, on the coordinator of a save, how the ranks' values are stored.

Each rank sends its usual plan and a `Report`. Only the coordinator sees whether every rank of a
tensor-parallel group offers a key, and whether tensors that DCP takes for copies are the same. It
answers with `Changes` to each plan, and then DCP plans as usual.
"""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..format import layout
from ..layers.tensor_parallel import Group, Split
from ..warnings import SAFETENSORS, warn_once

Path = tuple[str | int, ...]
# By the first of the ranks that hold a tensor between them, and then by its key.
Checksums = dict[int, dict[str, int]]


class Storage(enum.Enum):
    """What a save's files can hold."""

    # Any keys, and any chunks of a tensor.
    DCP = enum.auto()
    # The keys that the user has given, with one chunk of each from each rank.
    SHARDED_SAFETENSORS = enum.auto()
    # The keys that the user has given, each as one tensor.
    SAFETENSORS = enum.auto()


class RankStatesItem(NamedTuple):
    """The item for those of a rank's FP8 states that stand in one dict."""

    key: str
    path: Path
    size: int


@dataclasses.dataclass
class Report:
    """What a rank tells the coordinator beside its plan."""

    rank: int
    world_size: int
    storage: Storage
    group: Group | None
    # Of our layers' weights and their optimizer state, which may be experts.
    weights: Checksums = dataclasses.field(default_factory=dict)
    # Of every other tensor, which may differ within the tensor-parallel group.
    others: Checksums = dataclasses.field(default_factory=dict)
    # Those of them that are optimizer state, which may be for copies of our experts.
    followers: set[str] = dataclasses.field(default_factory=set)
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)
    # The shards that cannot be stored as chunks, as their tensors cannot be cut.
    uncut: set[str] = dataclasses.field(default_factory=set)
    rank_states: list[RankStatesItem] = dataclasses.field(default_factory=list)
    # The keys of the states in those items.
    state_keys: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Changes:
    """How one rank's plan is changed."""

    suffixes: dict[str, str] = dataclasses.field(default_factory=dict)
    # The shards that become chunks of whole tensors.
    joined: dict[str, Split] = dataclasses.field(default_factory=dict)
    # The keys that another rank writes.
    dropped: set[str] = dataclasses.field(default_factory=set)
    added: list[RankStatesItem] = dataclasses.field(default_factory=list)

    def applied_to(self, plan: SavePlan) -> SavePlan:
        """The plan with these changes."""
        if self == Changes():
            return plan
        items = [new for item in plan.items for new in self._items_for(item)]
        return dataclasses.replace(plan, items=[*items, *map(_bytes_item, self.added)])

    def _items_for(self, item: WriteItem) -> Iterator[WriteItem]:
        key = item.index.fqn
        if key in self.joined:
            yield from _chunks_of_whole(item, self.joined[key])
        elif key in self.suffixes:
            stored = layout.with_suffix(key, self.suffixes[key])
            yield dataclasses.replace(item, index=dataclasses.replace(item.index, fqn=stored))
        elif key not in self.dropped:
            yield item


def _bytes_item(item: RankStatesItem) -> WriteItem:
    size = torch.Size([item.size])
    chunk = ChunkStorageMetadata(torch.Size([0]), size)
    data = TensorWriteData(chunk, TensorProperties(dtype=torch.uint8), size)
    return WriteItem(MetadataIndex(item.key, chunk.offsets), WriteItemType.TENSOR, tensor_data=data)


def _chunks_of_whole(item: WriteItem, split: Split) -> Iterator[WriteItem]:
    """The items for a shard, or for FSDP2's part of one, at their places in the whole tensor."""
    data = item.tensor_data
    assert data is not None and split.dim is not None
    size = split.whole_shape(data.size)
    start = data.chunk.offsets[split.dim]
    end = start + data.chunk.sizes[split.dim]
    for span in split.spans():
        first = max(start, span.shard_start)
        offsets = list(data.chunk.offsets)
        sizes = list(data.chunk.sizes)
        offsets[split.dim] = span.whole_start + first - span.shard_start
        sizes[split.dim] = min(end, span.shard_start + span.length) - first
        if min(sizes) > 0:
            chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            whole = TensorWriteData(chunk, data.properties, size)
            index = MetadataIndex(item.index.fqn, chunk.offsets)
            yield dataclasses.replace(
                item, index=index, type=WriteItemType.SHARD, tensor_data=whole
            )


class _Offer(NamedTuple):
    """A rank that has a tensor under a key, with the checksum of the whole copy that it is in."""

    position: int
    report: Report
    checksum: int


class Decision:
    """The changes to every plan of one save, and what the checkpoint's metadata must say of them.

    Args:
        plans: The ranks' whole plans.
        reports: Their reports, by the position of the plan. A rank with nothing to report has none.
    """

    def __init__(self, plans: list[SavePlan], reports: dict[int, Report]) -> None:
        self.changes = [Changes() for _ in plans]
        self.notes: dict[str, Any] = {}
        if not reports:
            return
        first = next(iter(reports.values()))
        self._has_experts = False
        # Our weights come first, as they show whether the job has experts.
        undecided = sorted(_offers_to_decide(reports).items(), key=lambda item: not _is_ours(*item))
        for key, offers in undecided:
            if all(key in offer.report.splits for offer in offers):
                self._decide_shards(key, offers)
            else:
                self._decide_copies(key, offers)
        if len(plans) < first.world_size and any(changes.suffixes for changes in self.changes):
            self.notes[layout.SAVERS_KEY] = [report.rank for report in reports.values()]
        if first.storage is Storage.DCP:
            self._add_rank_states(plans, reports)
        else:
            self._keep_the_users_keys(reports)

    def _decide_shards(self, key: str, offers: list[_Offer]) -> None:
        """Store a declared shard as chunks of one tensor, if its ranks hold exactly one."""
        groups = [offer.report.splits[key].group for offer in offers]
        if not _follows_the_group(offers, groups):
            # These are experts, each of which has a tensor-parallel group of its own.
            self._has_experts = True
            self._give_ranks_keys(key, offers)
            return
        split = offers[0].report.splits[key]
        present = {group.rank for group in groups if group}
        if len(present) == 1:
            # The user has given each rank of the group a key or a folder of its own.
            suffix = layout.tensor_parallel_suffix(present.pop(), split.size)
            self.notes.setdefault(layout.LONE_SHARDS_KEY, {})[key] = suffix
            return
        can_join = len(present) == split.size and split.dim is not None
        can_join &= not any(key in offer.report.uncut for offer in offers)
        if can_join:
            self.notes.setdefault(layout.JOINED_KEY, {})[key] = (
                split.dim,
                split.sections,
                split.size,
            )
        suffix_for = layout.term_suffix if split.dim is None else layout.tensor_parallel_suffix
        for offer, group in zip(offers, filter(None, groups)):
            if can_join:
                self.changes[offer.position].joined[key] = offer.report.splits[key]
            else:
                self.changes[offer.position].suffixes[key] = suffix_for(group.rank, group.size)

    def _decide_copies(self, key: str, offers: list[_Offer]) -> None:
        """Keep a tensor that differs between ranks, if it is ours or differs within a group."""
        groups = [offer.report.group for offer in offers]
        is_ours = _is_ours(key, offers)
        self._has_experts |= is_ours
        follows_experts = self._has_experts and key in offers[0].report.followers
        if not (is_ours or follows_experts or _differs_within_a_group(offers)):
            return
        places = {group.rank for group in groups if group}
        has_whole_group = groups[0] is not None and len(places) == groups[0].size
        if not has_whole_group or not _follows_the_group(offers, groups):
            self._give_ranks_keys(key, offers)
            return
        # Such keys fit any number of data-parallel ranks.
        for offer, group in zip(offers, filter(None, groups)):
            if group.rank > 0:
                suffix = layout.tensor_parallel_suffix(group.rank, group.size)
                self.changes[offer.position].suffixes[key] = suffix

    def _give_ranks_keys(self, key: str, offers: list[_Offer]) -> None:
        by_checksum: dict[int, list[_Offer]] = defaultdict(list)
        for offer in offers:
            by_checksum[offer.checksum].append(offer)
        # The first value keeps the usual key, for any reader that knows no other.
        for alike in list(by_checksum.values())[1:]:
            ranks = [offer.report.rank for offer in alike]
            suffix = layout.rank_suffix(ranks, alike[0].report.world_size)
            for offer in alike:
                self.changes[offer.position].suffixes[key] = suffix

    def _add_rank_states(self, plans: list[SavePlan], reports: dict[int, Report]) -> None:
        """Add each rank's FP8 states, and choose whose copy goes under each usual key.

        A rank that has no item of its own loads that copy, so it writes it. Otherwise the first
        rank does that has any state.
        """
        contested = set().union(*(report.state_keys for report in reports.values()))
        if not contested:
            return
        best: dict[str, tuple[int, int]] = {}
        for position, plan in enumerate(plans):
            report = reports.get(position)
            self.changes[position].added = report.rank_states if report else []
            suffixes = self.changes[position].suffixes
            for item in plan.items:
                key = item.index.fqn
                if key not in contested or key in suffixes:
                    continue
                self.changes[position].dropped.add(key)
                has_copy = report is not None and key in report.state_keys
                is_empty = item.tensor_data is not None and not item.tensor_data.size.numel()
                rating = (1 + is_empty if has_copy else 0, position)
                best[key] = min(best.get(key, rating), rating)
        for key, (_, position) in best.items():
            self.changes[position].dropped.remove(key)

    def _keep_the_users_keys(self, reports: dict[int, Report]) -> None:
        """Readers of safetensors expect a model's keys, and the ranks may even share a file."""
        lost = [key for changes in self.changes for key in changes.suffixes]
        lost += [min(report.state_keys) for report in reports.values() if report.state_keys]
        if lost:
            warn_once(SAFETENSORS, lost[0])
        for changes in self.changes:
            changes.suffixes.clear()

    def describe_in(self, metadata: Metadata) -> None:
        """Give the new keys their places in the nested state dict, and add the notes."""
        paths = metadata.planner_data
        if paths is None and self.notes:
            metadata.planner_data = dict(self.notes)
        if not isinstance(paths, dict):
            return
        paths.update(self.notes)
        for changes in self.changes:
            paths.update({item.key: item.path for item in changes.added})
            for key, suffix in changes.suffixes.items():
                stored = layout.with_suffix(key, suffix)
                paths[stored] = path_with_suffix(paths.get(key, (key,)), suffix) or (stored,)


def path_with_suffix(path: Path, suffix: str) -> Path | None:
    """The place of a value beside the one at a path, or None if that is an item of a list."""
    *parents, last = path
    return (*parents, layout.with_suffix(last, suffix)) if isinstance(last, str) else None


def _offers_to_decide(reports: dict[int, Report]) -> dict[str, list[_Offer]]:
    """The offers for each key that is a declared shard, or whose copies are not all the same."""
    wholes: dict[str, dict[int, int]] = defaultdict(dict)
    for report in reports.values():
        for holder, checksums in (*report.weights.items(), *report.others.items()):
            for key, checksum in checksums.items():
                wholes[key][holder] = wholes[key].get(holder, 0) + checksum
    undecided = {key for key, copies in wholes.items() if len(set(copies.values())) > 1}
    undecided.update(*(report.splits for report in reports.values()))
    offers: dict[str, list[_Offer]] = defaultdict(list)
    for position, report in reports.items():
        for holder, checksums in (*report.weights.items(), *report.others.items()):
            for key in sorted(undecided.intersection(checksums)):
                offers[key].append(_Offer(position, report, wholes[key][holder]))
    return offers


def _is_ours(key: str, offers: list[_Offer]) -> bool:
    return any(key in keys for keys in offers[0].report.weights.values())


def _follows_the_group(offers: list[_Offer], groups: list[Group | None]) -> bool:
    """Whether ranks with the same place in their tensor-parallel groups have the same value."""
    if len({group and group.size for group in groups}) > 1 or groups[0] is None:
        return False
    checksums: dict[int, int] = {}
    return all(
        checksums.setdefault(group.rank, offer.checksum) == offer.checksum
        for offer, group in zip(offers, filter(None, groups))
    )


def _differs_within_a_group(offers: list[_Offer]) -> bool:
    checksums: dict[tuple[int, ...], int] = {}
    return any(
        checksums.setdefault(offer.report.group.ranks, offer.checksum) != offer.checksum
        for offer in offers
        if offer.report.group
    )
