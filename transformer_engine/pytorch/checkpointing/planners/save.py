"""A DCP save planner that keeps every rank's FP8 state."""

from __future__ import annotations

import dataclasses
import hashlib
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.default_planner import (
    create_default_global_save_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from ..entries.dict_entry import wrap
from ..entries.making import entry_in
from ..forms.codec import decode, is_wrapped
from ..forms.tensor_form import is_tensor_form, to_tensor
from ..modules.fitting import REMEDIES_FOR_RANKS
from ..state import ExtraStateError, FP8State, ranks_in_job
from .ranks import LAYOUT_KEY, Groups, RankLayout, group_key, is_fp8_state, this_rank
from .unmarked_shards import Samples, check_copies_agree, sample_shared_weights

_NO_STATE = b""
# The classes that have been made, as the helper threads of a save cannot see its planner.
planners_that_keep_every_rank: set[type] = set()

REMEDIES_FOR_RANKS.insert(
    0, "A script of your own can pass te.TESavePlanner() and te.TELoadPlanner() to DCP."
)


@dataclasses.dataclass
class _Offer:
    """What a rank tells the coordinator."""

    rank: int
    world_size: int
    digests: dict[str, bytes]
    items: dict[str, WriteItem]
    samples: Samples
    # The default plan's own.
    planner_data: Any


@dataclasses.dataclass
class _Assignment:
    """What the coordinator tells a rank."""

    items: list[WriteItem] = dataclasses.field(default_factory=list)
    # For each key that the rank writes FP8 state under: the key in its state dict.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    # The keys whose state differs between ranks.
    differing: set[str] = dataclasses.field(default_factory=set)
    planner_data: Any = None


class TESavePlanner(DefaultSavePlanner):
    """Save planner for ``torch.distributed.checkpoint`` that keeps every rank's FP8 state.

    The default planner keeps one rank's copy. Ranks differ with ``reduce_amax=False``, with an amax
    group smaller than the world, after an FP8 pass under ``torch.no_grad()``, and with FP8 weights.
    Identical state is stored once. Tensor-parallel weights that several ranks offer under one key
    are refused, as only one rank's would be kept. Load with :class:`TELoadPlanner`.

    .. code-block:: python

        dcp.save(state_dict, checkpoint_id=path, planner=te.TESavePlanner())

    It takes the arguments of ``DefaultSavePlanner``, which plans all but the FP8 state.
    """

    state_dict: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        planners_that_keep_every_rank.add(type(self))
        self._assignment = _Assignment()
        self._place_in_job: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The processes of an async_save have a job of their own, with other ranks.
        return {**vars(self), "_place_in_job": self._place_in_job or (this_rank(), ranks_in_job())}

    def create_local_plan(self) -> SavePlan:
        """Offer each FP8 state with its digest, beside the default plan for everything else."""
        everything = self.state_dict
        states = {key: value for key, value in everything.items() if is_fp8_state(key, value)}
        for value in states.values():
            if (entry := entry_in(value)) is not None:
                entry.touch()
        self.state_dict = {key: value for key, value in everything.items() if key not in states}
        try:
            plan = super().create_local_plan()
        finally:
            self.state_dict = everything
        rank, ranks = self._place_in_job or (this_rank(), ranks_in_job())
        items = create_default_local_save_plan(states, self.is_coordinator).items
        offer = _Offer(
            rank,
            ranks,
            {key: _digest(value) for key, value in states.items()},
            {item.index.fqn: item for item in items},
            sample_shared_weights(everything, states, ranks) if ranks > 1 else {},
            plan.planner_data,
        )
        return dataclasses.replace(plan, planner_data=offer)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Have one rank of each group write that group's state."""
        offers: list[_Offer] = [plan.planner_data for plan in all_plans]
        check_copies_agree([offer.samples for offer in offers])
        plans, metadata = super().create_global_plan(
            [dataclasses.replace(p, planner_data=o.planner_data) for p, o in zip(all_plans, offers)]
        )
        assignments, layout = self._assign(offers)
        if any(offer.digests for offer in offers):
            self.metadata = metadata = _with_states(metadata, assignments, layout)
        for plan, assignment in zip(plans, assignments):
            assignment.planner_data = plan.planner_data
        return [
            dataclasses.replace(p, planner_data=a) for p, a in zip(plans, assignments)
        ], metadata

    def _assign(self, offers: list[_Offer]) -> tuple[list[_Assignment], RankLayout]:
        holders: dict[str, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
        for position, offer in enumerate(offers):
            for key, digest in offer.digests.items():
                holders[key][digest].append(position)

        layout, assignments = RankLayout(offers[0].world_size, {}), [_Assignment() for _ in offers]
        # Most keys have the same groups, and pickle stores an object only once.
        shared: dict[Groups, Groups] = {}
        for number, (key, by_digest) in enumerate(holders.items()):
            groups = [by_digest[d] for d in sorted(by_digest, key=lambda d: d == _NO_STATE)]
            for group, positions in enumerate(groups):
                writer = positions[0 if self.dedup_save_to_lowest_rank else number % len(positions)]
                item, assignment = offers[writer].items[key], assignments[writer]
                index = MetadataIndex(group_key(key, group), item.index.offset)
                assignment.items.append(dataclasses.replace(item, index=index))
                assignment.sources[index.fqn] = key
                if len(groups) > 1:
                    assignment.differing.add(key)
            if len(groups) > 1:
                ranks = tuple(tuple(offers[position].rank for position in g) for g in groups)
                layout.groups[key] = shared.setdefault(ranks, ranks)
        return assignments, layout

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        """Add the states that this rank writes."""
        assignment = self._assignment = new_plan.planner_data
        plan = super().finish_plan(
            dataclasses.replace(new_plan, planner_data=assignment.planner_data)
        )
        self.plan = dataclasses.replace(plan, items=[*plan.items, *assignment.items])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        """Record in each state what is known now: whether the ranks differ."""
        key = self._assignment.sources.get(index.fqn)
        if key is None:
            return super().lookup_object(index)
        value, differs = self.state_dict[key], key in self._assignment.differing
        if is_wrapped(value):
            return wrap(value[1] | _marks(value[1]["may_differ"], differs))
        value = value.as_subclass(torch.Tensor)
        state = decode(value) if is_tensor_form(value) else None
        if state is None:
            return value
        return to_tensor(dataclasses.replace(state, **_marks(state.may_differ, differs)))


def _marks(may_differ: bool, differs: bool) -> dict[str, Any]:
    return {"may_differ": may_differ or differs, "per_rank": not differs}


def _with_states(
    metadata: Metadata, assignments: list[_Assignment], layout: RankLayout
) -> Metadata:
    plans, states = create_default_global_save_plan([SavePlan(a.items) for a in assignments])
    paths = dict(metadata.planner_data or {})
    later_groups: dict[str, Any] = {}
    for plan, assignment in zip(plans, assignments):
        assignment.items = plan.items
        for new, key in assignment.sources.items():
            if new != key:
                # What rebuilds a state dict from the metadata, as dcp_to_torch_save does, then
                # puts the first group's state in place of this one.
                paths[new], later_groups[new] = paths.get(key, (key,)), None
    stored = {**later_groups, **metadata.state_dict_metadata, **states.state_dict_metadata}
    paths[LAYOUT_KEY] = layout.to_plain_data()
    return dataclasses.replace(metadata, state_dict_metadata=stored, planner_data=paths)


def _digest(value: Any) -> bytes:
    data: torch.Tensor = value
    if is_wrapped(value):
        data = to_tensor(FP8State.from_dict(value[1]))
    elif value.numel() == 0:
        return _NO_STATE
    elif not is_tensor_form(value):
        # Equal states have different pickles, which hold memory addresses.
        try:
            state = decode(value)
        except ExtraStateError:
            state = None
        data = value if state is None else to_tensor(state)
    return hashlib.sha256(data.contiguous().numpy(force=True).data).digest()[:16]
