"""Have a DCP save keep what differs between ranks. `format/layout.py` describes the keys."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner_helpers import _create_write_items

from ..format import layout, rank_states
from ..format.forms import decode, is_wrapped, to_tensor
from ..format.state import FORMAT_VERSION, ExtraStateError
from ..layers.fp8_weights import is_quantized, local
from ..layers.tensor_parallel import Split
from ..state_dict.entry import DictEntry, entry_in, link_of, live_links
from ..state_dict.link import Link
from ..state_dict.walker import edited, walk
from ..warnings import OLD_PLAN, SAFETENSORS, warn_once
from . import quantized_weights
from .checksums import checksum, holder_of
from .coordinator import (
    Changes,
    Decision,
    Path,
    RankStatesItem,
    Report,
    Storage,
    path_with_suffix,
)
from .extension import Extension
from .roles import FlatStateDict, Roles, declares_its_shards

GlobalPlan = tuple[list[SavePlan], Metadata]

# The key of a rank's `Report` in the `planner_data` of its plan.
_REPORT = "te_report"
_SAFETENSORS_PLAN = {"fqn_to_index_mapping", "shard_index"}

_is_coordinating = contextvars.ContextVar("is_coordinating", default=False)
# For each of DCP's caches of plans: the whole plans of its latest save, and their changes.
_cached: dict[str, tuple[list[SavePlan], list[Changes]]] = {}


def brought_up_to_date(state_dict: Any) -> Any:
    """A state dict in which each entry belongs to the weights beside it, and is tied to nothing."""
    nodes = list(walk(state_dict))
    live = live_links(nodes)

    def for_saving(value: object) -> object | None:
        if entry_in(value) is not None:
            return _unlinked(value, live)
        weight = quantized_weights.for_saving(value)
        return None if weight is value else weight

    return edited(nodes, for_saving) if nodes else state_dict


def _unlinked(value: object, live: dict[int, Link]) -> object:
    entry = entry_in(value)
    assert entry is not None
    content: Any = entry.plain()
    link = link_of(value)
    if link and id(entry) in live and link.is_behind():
        if link.can_catch_up():
            content = link.present()
        else:
            link.warn_if_behind()
    if isinstance(content, dict):
        content = DictEntry(content)
    content.te_origin = entry.te_origin
    return (FORMAT_VERSION, content) if isinstance(content, dict) else content


@dataclasses.dataclass
class Circumstances:
    """What a planner cannot see for itself. The wraps of PyTorch leave it on the planner."""

    ATTRIBUTE = "_te_circumstances"

    storage: Storage = Storage.DCP
    # For a process of an `async_save`: the roles in the training process, and the values that they
    # were found for, by which they are known again under a planner that renames keys.
    roles: Roles | None = None
    values: FlatStateDict = dataclasses.field(default_factory=dict)


class Save(Extension):
    """One rank's part in one save."""

    EXTENDS = ("create_local_plan", "create_global_plan", "finish_plan")

    def __init__(self, planner: DefaultSavePlanner) -> None:
        super().__init__(planner)
        self._circumstances = vars(planner).get(Circumstances.ATTRIBUTE, Circumstances())
        self._packed: list[tuple[RankStatesItem, torch.Tensor]] = []

    @functools.cached_property
    def _roles(self) -> Roles:
        flat = self.planner.state_dict
        given = self._circumstances
        if given.roles is None:
            return Roles.of(flat)
        keys = {id(value): key for key, value in flat.items()}
        names = {key: keys.get(id(value), key) for key, value in given.values.items()}
        return given.roles.renamed(names)

    def create_local_plan(self) -> SavePlan:
        """The planner's own plan, with a report if this rank has anything that may differ."""
        if self._circumstances.storage is not Storage.DCP:
            self._replace_dict_forms()
        plan = self.inner["create_local_plan"]()
        # In place of a plan that has not changed, a planner with a cache sends an empty one.
        report = self._report(plan if plan.usable else self.planner.plan)
        if report is None or not isinstance(plan.planner_data, dict | None):
            return plan
        notes = {_REPORT: report, **(plan.planner_data or {})}
        return dataclasses.replace(plan, planner_data=notes)

    def _replace_dict_forms(self) -> None:
        flat = self.planner.state_dict
        tensors = {
            key: to_tensor(decode(value)) for key, value in flat.items() if is_wrapped(value)
        }
        self.planner.state_dict = flat | tensors

    def _report(self, plan: SavePlan) -> Report | None:
        roles = self._roles
        if not (roles.states or roles.weights or roles.group):
            return None
        flat = self.planner.state_dict
        report = Report(roles.rank, roles.world_size, self._circumstances.storage, roles.group)
        keys = [key for key in dict.fromkeys(item.index.fqn for item in plan.items) if key in flat]
        all_states = set(roles.states)
        states = [key for key in keys if key in all_states]
        for key in keys:
            if key not in all_states or key in roles.custom_states:
                self._compare(key, flat[key], report)
        if _any_may_differ([flat[key] for key in states], roles):
            report.state_keys = set(states)
            self._packed = self._rank_states(states)
            report.rank_states = [item for item, _ in self._packed]
        return report if report.weights or report.others or report.rank_states else None

    def _compare(self, key: str, value: object, report: Report) -> None:
        """Add a value's checksum to the report, if other ranks may have another under its key."""
        roles = self._roles
        if key not in roles.weights and key not in roles.followers and roles.group is None:
            return
        if not isinstance(value, torch.Tensor):
            if roles.custom_states.get(key) and roles.group:
                # What a subclass adds to the dict form cannot be compared, and may be a shard.
                report.others.setdefault(roles.rank, {})[key] = roles.group.rank
            return
        is_ours = key in roles.weights
        if declares_its_shards(value, None if is_ours else roles.group):
            return
        holder = holder_of(value, roles.rank, roles.world_size)
        if holder is not None:
            self._add_checksum(key, value, holder, report)

    def _add_checksum(self, key: str, tensor: torch.Tensor, holder: int, report: Report) -> None:
        split = self._roles.weights.get(key)
        total = checksum(tensor)
        if split is not None and split.group is not None:
            report.splits[key] = split
            if total is None or not self._can_be_chunks(tensor, split):
                report.uncut.add(key)
        elif total is None:
            return
        if key in self._roles.followers:
            report.followers.add(key)
        checksums = report.weights if key in self._roles.weights else report.others
        checksums.setdefault(holder, {})[key] = total or 0

    def _can_be_chunks(self, tensor: torch.Tensor, split: Split) -> bool:
        storage = self._circumstances.storage
        if storage is Storage.SAFETENSORS:
            return False
        takes_one_chunk = storage is Storage.SHARDED_SAFETENSORS or _has_own_lookup(self.planner)
        if takes_one_chunk and len(split.sections) > 1:
            return False
        shard = local(tensor)
        return type(shard) in (torch.Tensor, torch.nn.Parameter) or is_quantized(shard)

    def _rank_states(self, keys: list[str]) -> list[tuple[RankStatesItem, torch.Tensor]]:
        """An item for each dict of the state dict, as one of them may be loaded without the rest.

        Empty states are in it too, or this rank would load another's in their place.
        """
        roles = self._roles
        suffix = layout.states_suffix(roles.rank, roles.world_size, roles.tensor_parallel_size)
        by_dict: dict[Path, dict[str, torch.Tensor]] = defaultdict(dict)
        for key in keys:
            value = self.planner.state_dict[key]
            state = value if isinstance(value, torch.Tensor) else to_tensor(decode(value))
            by_dict[self._path_of_extra_state(key)[:-1]][key] = state
        items = []
        for states in by_dict.values():
            first = next(iter(states))
            # A subclass may have nested the state under its key.
            named_after = first.rpartition(layout.EXTRA_STATE)[0] + layout.EXTRA_STATE
            stored = layout.with_suffix(named_after, suffix)
            path = path_with_suffix(self._path_of_extra_state(first), suffix)
            if path is None or ".".join(map(str, path)) != stored:
                path = (stored,)
            content = rank_states.pack(states, named_after)
            items.append((RankStatesItem(stored, path, len(content)), content))
        return items

    def _path_of_extra_state(self, key: str) -> Path:
        path = self.planner.mappings.get(key, (key,))
        ends = (n + 1 for n, step in enumerate(path) if str(step).endswith(layout.EXTRA_STATE))
        return tuple(path[: next(ends, len(path))])

    def create_global_plan(self, all_plans: list[SavePlan]) -> GlobalPlan:
        """Change the plans before the planner's own method sees them."""
        return create_global_plan(self.planner, self.inner["create_global_plan"], all_plans)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        """Put a value for each of the coordinator's items where the planner looks for it.

        This goes by the items alone. A saver that keeps its plan calls nothing before it.
        """
        self.detach()
        plan = self.inner["finish_plan"](new_plan)
        if self._circumstances.storage is Storage.DCP and _is_for_safetensors(plan):
            plan = _without_suffixed_keys(plan, self.planner.state_dict)
        values: dict[str, object] = {}
        for item in plan.items:
            if item.index.fqn not in values:
                values.update(self._values_for(item))
        if values:
            self.planner.state_dict = self.planner.state_dict | values
        return plan

    def _values_for(self, item: WriteItem) -> dict[str, object]:
        flat = self.planner.state_dict
        stored = item.index.fqn
        size = item.tensor_data.size if item.tensor_data else None
        if stored not in flat:
            key, suffix = layout.without_suffix(stored)
            if suffix.startswith("@states"):
                return {stored: self._planned_rank_states(stored, size)}
            return {stored: flat[key]} if key in flat else {}
        value = flat[stored]
        if size is None or not isinstance(value, torch.Tensor) or declares_its_shards(value):
            return {}
        if size != value.shape and "te_origin" in vars(value):
            warn_once(OLD_PLAN, stored)
        elif size != value.shape and (split := self._roles.weights.get(stored)):
            return {stored: _with_chunks(value, split)}
        return {}

    def _planned_rank_states(self, stored: str, size: torch.Size | None) -> torch.Tensor:
        if not self._packed:
            self._packed = self._rank_states(self._roles.states)
        for item, content in self._packed:
            if item.key == stored and content.shape == size:
                return content
        raise ExtraStateError(
            f"Cannot save {stored!r}: the FP8 state has changed its size since the saver made the"
            " plan that it uses again. Turn its cache of plans off."
        )


def _has_own_lookup(planner: DefaultSavePlanner) -> bool:
    """Such a planner may go by the key alone, and give a whole shard for each of its chunks."""
    names = "resolve_data", "lookup_object"
    return any(getattr(type(planner), n) is not getattr(DefaultSavePlanner, n) for n in names)


def _any_may_differ(states: list[object], roles: Roles) -> bool:
    """Whether this rank has taken any of these states while other ranks may have had others."""
    for value in states:
        try:
            state = decode(value)
        except ExtraStateError:
            # A subclass saves bytes of its own.
            continue
        saver = (state.rank, state.world_size) if state and state.may_differ else None
        if saver == (roles.rank, roles.world_size):
            return True
    return False


def may_differ_between_ranks(flat: Mapping[str, Any], roles: Roles) -> bool:
    """Whether a save of a flat state dict may need more than DCP does by itself."""
    holders = (holder_of(flat[key], roles.rank, roles.world_size) for key in roles.weights)
    if roles.group or any(holder is not None for holder in holders):
        return True
    return _any_may_differ([flat[key] for key in roles.states], roles)


def _with_chunks(tensor: torch.Tensor, split: Split) -> torch.Tensor:
    """An alias of a shard, which gives DCP its part for each chunk of the whole tensor."""
    shard = local(tensor)
    dim = split.dim
    assert dim is not None
    # Under FSDP2, this rank has only a part of the shard.
    (item,) = _create_write_items("", tensor)
    assert item.tensor_data is not None
    start = item.tensor_data.chunk.offsets[dim]

    def part_for(index: MetadataIndex) -> torch.Tensor:
        assert index.offset is not None
        at = index.offset[dim]
        span = next(span for span in split.spans() if at < span.whole_start + span.length)
        offsets = [0] * shard.dim()
        sizes = list(shard.shape)
        offsets[dim] = span.shard_start + at - span.whole_start - start
        sizes[dim] = min(span.whole_start + span.length - at, sizes[dim] - offsets[dim])
        return quantized_weights.part(shard, offsets, sizes)

    alias = shard.detach()
    alias.__get_tensor_shard__ = part_for  # type: ignore[attr-defined]
    return alias


def _is_for_safetensors(plan: SavePlan) -> bool:
    """Without our wraps, only its part of the plan shows PyTorch's writer of safetensors."""
    return isinstance(plan.storage_data, dict) and plan.storage_data.keys() <= _SAFETENSORS_PLAN


def _without_suffixed_keys(plan: SavePlan, flat: FlatStateDict) -> SavePlan:
    """The ranks may share one file, which a rank must not overwrite with its own keys."""
    keys = {item.index.fqn for item in plan.items}
    added = {key for key in keys - flat.keys() if layout.without_suffix(key)[1]}
    if added:
        warn_once(SAFETENSORS, layout.without_suffix(min(added))[0])
    items = [item for item in plan.items if item.index.fqn not in added]
    return dataclasses.replace(plan, items=items)


def set_up(planner: DefaultSavePlanner) -> None:
    """Called when a default planner has been given its state dict."""
    # Megatron-Core's ranks write their own plans, whatever the coordinator makes of them.
    if not getattr(planner, "can_run_decentralized_global_plan", False):
        Save(planner)


def create_global_plan(
    planner: DefaultSavePlanner, default: Callable[..., GlobalPlan], all_plans: list[SavePlan]
) -> GlobalPlan:
    """Called in place of a planner's method, and of the default one that it may call in turn."""
    if _is_coordinating.get():
        return default(all_plans)
    token = _is_coordinating.set(True)
    try:
        return _coordinate(planner, default, all_plans)
    finally:
        _is_coordinating.reset(token)


def _coordinate(
    planner: Any, create: Callable[..., GlobalPlan], all_plans: list[SavePlan]
) -> GlobalPlan:
    sent, reports = _without_reports(all_plans)
    has_cache = getattr(planner, "_enable_plan_caching", False)
    earlier_plans, earlier_changes = _latest_save(planner) if has_cache else ([], [])
    if len(earlier_plans) != len(sent):
        earlier_plans = sent
        earlier_changes = [Changes()] * len(sent)
    whole = [new if new.usable else old for new, old in zip(sent, earlier_plans)]
    decision = Decision(whole, reports)

    plans = []
    for position, changes in enumerate(decision.changes):
        # DCP's cache has the plan with its changes, which holds unless the values call for others.
        is_cached = not sent[position].usable and changes == earlier_changes[position]
        plans.append(sent[position] if is_cached else changes.applied_to(whole[position]))
    plans, metadata = create(plans)
    decision.describe_in(metadata)
    if has_cache:
        _cached[planner._cached_plans_key] = whole, decision.changes
    return plans, metadata


def _latest_save(planner: Any) -> tuple[list[SavePlan], list[Changes]]:
    key = planner._cached_plans_key
    # The process of an `async_save` may have saved before it imported Transformer Engine.
    unchanged = planner._cached_all_plans.get(key, [])
    return _cached.get(key, (unchanged, [Changes()] * len(unchanged)))


def _without_reports(all_plans: list[SavePlan]) -> tuple[list[SavePlan], dict[int, Report]]:
    plans = list(all_plans)
    reports = {}
    for position, plan in enumerate(all_plans):
        if isinstance(plan.planner_data, dict) and _REPORT in plan.planner_data:
            notes = dict(plan.planner_data)
            reports[position] = notes.pop(_REPORT)
            plans[position] = dataclasses.replace(plan, planner_data=notes or None)
    return plans, reports


class TESavePlanner(DefaultSavePlanner):
    """Save planner for ``torch.distributed.checkpoint`` that keeps what differs between ranks.

    That is each rank's FP8 state, the shards of tensor-parallel layers, and experts. It takes the
    arguments of ``DefaultSavePlanner``. That planner does the same unless
    ``NVTE_USE_DCP_PLANNERS=0`` is set, so this one is needed only then.

    .. code-block:: python

        dcp.save(state_dict, checkpoint_id=path, planner=te.TESavePlanner())

    DCP calls:

    1. `set_up_planner`, which brings the FP8 state in the state dict up to date;
    2. `create_local_plan`, which adds a report of this rank's shards, checksums and FP8 state;
    3. `create_global_plan` on the coordinator, which joins shards into whole tensors, and gives
       keys of their own to values that differ;
    4. `finish_plan`, which finds the values for those chunks and keys.
    """

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(brought_up_to_date(state_dict), storage_meta, is_coordinator)
        set_up(self)

    def create_global_plan(self, all_plans: list[SavePlan]) -> GlobalPlan:
        return create_global_plan(self, super().create_global_plan, all_plans)
