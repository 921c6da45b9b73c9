"""A DCP save planner that keeps every rank's FP8 state."""

from __future__ import annotations

import dataclasses
import hashlib
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from .formats import decode, is_wrapped, to_tensor, wrap
from .rank_layout import (
    LAYOUT_KEY,
    Groups,
    RankLayout,
    group_key,
    group_path,
    is_fp8_state,
    this_rank,
)
from .state import ExtraStateError, world_size

_NO_STATE = b""


@dataclasses.dataclass
class _Offer:
    """What a rank tells the coordinator."""

    rank: int
    world_size: int
    digests: dict[str, bytes]
    mappings: Any


@dataclasses.dataclass
class _Assignment:
    """What the coordinator tells a rank."""

    # For each key that the rank writes FP8 state under: the key in its state dict.
    sources: dict[str, str]
    # The keys whose state differs between ranks.
    differing: set[str]


class TESavePlanner(DefaultSavePlanner):
    """Save planner for ``torch.distributed.checkpoint`` that keeps every rank's FP8 state.

    The default planner keeps one rank's copy. Ranks differ with ``reduce_amax=False``, with an amax
    group smaller than the world, after an FP8 pass under ``torch.no_grad()``, and with FP8 weights.
    Identical state is stored once. Load with :class:`TELoadPlanner`.

    It takes the arguments of ``DefaultSavePlanner``, except for ``enable_plan_caching``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "_enable_plan_caching", False):
            raise ValueError(
                "TESavePlanner cannot cache its plan, which depends on the values of the FP8 state."
                " Leave out enable_plan_caching."
            )
        self._assignment = _Assignment({}, set())

    def create_local_plan(self) -> SavePlan:
        """Add a digest of each FP8 state to the default plan."""
        plan = super().create_local_plan()
        digests = {k: _digest(v) for k, v in self.state_dict.items() if is_fp8_state(k, v)}
        offer = _Offer(this_rank(), world_size(), digests, plan.planner_data)
        return dataclasses.replace(plan, planner_data=offer)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Have one rank of each group write that group's state."""
        offers: list[_Offer] = [plan.planner_data for plan in all_plans]
        holders: dict[str, dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
        for position, offer in enumerate(offers):
            for key, digest in offer.digests.items():
                holders[key][digest].append(position)

        layout = RankLayout(offers[0].world_size, {})
        paths = {}
        # Most keys have the same groups, and pickle stores an object only once.
        shared: dict[Groups, Groups] = {}
        targets: list[dict[str, str]] = [{} for _ in offers]
        for number, (key, by_digest) in enumerate(holders.items()):
            groups = [by_digest[d] for d in sorted(by_digest, key=lambda d: d == _NO_STATE)]
            for group, positions in enumerate(groups):
                turn = 0 if self.dedup_save_to_lowest_rank else number % len(positions)
                targets[positions[turn]][key] = group_key(key, group)
                if group:
                    paths[group_key(key, group)] = group_path(key, group)
            if len(groups) > 1:
                ranks = tuple(tuple(offers[position].rank for position in g) for g in groups)
                layout.groups[key] = shared.setdefault(ranks, ranks)

        plans = [
            dataclasses.replace(plan, items=_assign(plan, target), planner_data=offer.mappings)
            for plan, offer, target in zip(all_plans, offers, targets)
        ]
        plans, metadata = super().create_global_plan(plans)
        planner_data = {**(metadata.planner_data or {}), **paths}
        planner_data[LAYOUT_KEY] = layout.to_plain_data()
        self.metadata = dataclasses.replace(metadata, planner_data=planner_data)
        assignments = [
            _Assignment({new: key for key, new in target.items()}, target.keys() & layout.groups)
            for target in targets
        ]
        plans = [dataclasses.replace(p, planner_data=a) for p, a in zip(plans, assignments)]
        return plans, self.metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        """Note which states this rank writes."""
        self._assignment = new_plan.planner_data
        return super().finish_plan(new_plan)

    def lookup_object(self, index: MetadataIndex) -> Any:
        """Record in each state what is known now: whether the ranks differ."""
        key = self._assignment.sources.get(index.fqn)
        if key is None:
            return super().lookup_object(index)
        value = self.state_dict[key]
        if not is_wrapped(value):
            return value
        differs = key in self._assignment.differing
        return wrap(
            {**value[1], "may_differ": value[1]["may_differ"] or differs, "per_rank": not differs}
        )


def _assign(plan: SavePlan, targets: dict[str, str]) -> list[WriteItem]:
    """A rank's items, without the FP8 states that other ranks write."""
    offered = plan.planner_data.digests
    items = []
    for item in plan.items:
        key = item.index.fqn
        if key in targets:
            index = MetadataIndex(targets[key], item.index.offset)
            items.append(dataclasses.replace(item, index=index))
        elif key not in offered:
            items.append(item)
    return items


def _digest(value: Any) -> bytes:
    data: torch.Tensor = value
    if is_wrapped(value):
        data = to_tensor(value[1])
    elif value.numel() == 0:
        return _NO_STATE
    else:
        # Equal states have different pickles, which hold memory addresses.
        try:
            state = decode(value)
        except ExtraStateError:
            state = None
        data = value if state is None else to_tensor(state)
    return hashlib.sha256(data.contiguous().numpy(force=True).data).digest()[:16]
