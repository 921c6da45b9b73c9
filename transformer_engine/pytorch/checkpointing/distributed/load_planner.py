"""Have a DCP load read FP8 state of any form and size, and each rank's own values."""

from __future__ import annotations

import collections
import dataclasses
import io
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata, ReadItem
from torch.distributed.checkpoint.default_planner import (
    _EmptyStateDictLoadPlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.format_utils import DynamicMetaLoadPlanner

from ..format.state import ranks_in_job, this_rank
from ..layers.fp8_weights import is_quantized
from ..layers.layer_state import Layer
from ..state_dict.entry import entry_in
from ..state_dict.walker import walk
from . import megatron
from .extension import Extension
from .roles import Roles
from .sources import ShardsTaken, Sources, View, check_shards_taken, write_sum
from .state_load import StateLoad
from .weight_load import WeightLoad


@dataclasses.dataclass
class _Report:
    """What a rank and the coordinator tell each other in the `planner_data` of a plan."""

    rank: int
    shards_taken: ShardsTaken
    # The coordinator's answer: the ranks that take part in this load, or None for all of them.
    ranks: Collection[int] | None = None


class Load(Extension):
    """One rank's part in one load.

    The methods in `EXTENDS` come before a framework's own. `plan`, `read_object` and `buffer_for`
    come after them, in place of the default planner's, and so see the keys that they have chosen.
    """

    EXTENDS = (
        "create_local_plan",
        "create_global_plan",
        "finish_plan",
        "load_bytes",
        "resolve_tensor",
        "commit_tensor",
    )

    def __init__(self, planner: DefaultLoadPlanner, is_finished_by_caller: bool) -> None:
        super().__init__(planner)
        self._is_finished_by_caller = is_finished_by_caller
        self._states = StateLoad(planner.state_dict)
        self._sources: Sources | None = None
        self._terms: dict[str, list[torch.Tensor]] = {}
        self._ranks: Collection[int] | None = [this_rank()]
        self._unread = 0
        self._read: set[str] = set()
        self._delivery: tuple[list[Layer], bool] | None = None
        # A reader may call the planner on threads of its own.
        self._thread = threading.get_ident()
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
        self._lock = threading.Lock()

    # Planning

    def create_local_plan(self) -> LoadPlan:
        """The planner's own plan, with what else has to be read."""
        planner = self.planner
        plan = self._planners_own_plan()
        assert self._sources is not None
        items = [*plan.items, *self._further_items()]
        self._weights = WeightLoad(planner.state_dict, planner.metadata)
        self._has_other_layout = self._joins_chunks(items) or self._states.merges_copies()
        plan = dataclasses.replace(plan, items=self._weights.plan_reads(items))
        has_report = self._sources.shards_taken or any(
            map(is_quantized, planner.state_dict.values())
        )
        if has_report and plan.planner_data is None:
            report = _Report(this_rank(), self._sources.shards_taken)
            plan = dataclasses.replace(plan, planner_data=report)
        return plan

    def _planners_own_plan(self) -> LoadPlan:
        """Most planners call the default method, and so `plan`. One that does not is asked again.

        Its first attempt has seen the real metadata, and may have failed on one of our keys.
        """
        create = self.inner["create_local_plan"]
        try:
            plan = create()
        except (KeyError, RuntimeError, ValueError):
            if self._sources is not None or not (views := self._views()):
                raise
            return self._plan_with(views, create)
        if self._sources is None and (views := self._views()):
            return self._plan_with(views, create)
        return plan

    def plan(self, create: Callable[[], LoadPlan]) -> LoadPlan:
        """Called in place of the default planner's `create_local_plan`, which is `create`."""
        if self._sources is not None:
            return create()
        return self._plan_with(self._views(), create)

    def _plan_with(self, views: dict[str, View], create: Callable[[], LoadPlan]) -> LoadPlan:
        """Have a function plan from metadata in which each key has what is meant for this rank."""
        planner = self.planner
        metadata: Metadata = planner.metadata
        shown = {key: view.metadata for key, view in views.items()}
        stored = {**metadata.state_dict_metadata, **shown}
        planner.metadata = dataclasses.replace(metadata, state_dict_metadata=stored)
        flat = planner.state_dict
        try:
            plan = create()
        finally:
            planner.metadata = metadata
        if planner.state_dict is not flat:
            # For a checkpoint of PyTorch 2.3, the default planner flattens the state dict anew.
            self._put({key: flat[key] for key in views if key in planner.state_dict})
        items = [
            view.real(item) if (view := views.get(item.storage_index.fqn)) else item
            for item in plan.items
        ]
        return dataclasses.replace(plan, items=items)

    def _views(self) -> dict[str, View]:
        planner = self.planner
        flat = self._states.users_values(planner.state_dict)
        sources = self._sources = Sources(planner.metadata, flat, Roles.of(flat), load=object())
        # That planner makes its metadata up from the sizes in the state dict.
        knows_sizes = not isinstance(planner, DynamicMetaLoadPlanner)
        buffers, views = self._states.plan(flat, sources, knows_sizes)
        self._put(buffers)
        for key, value in flat.items():
            if key not in buffers and (view := sources.view_for(key, value)):
                views[key] = view
        views.update(sources.views_of_whole_sums())
        return views

    def _further_items(self) -> list[ReadItem]:
        """Those for other ranks' copies of a state, and for the terms of a sum."""
        assert self._sources is not None
        flat = self.planner.state_dict
        buffers = self._states.copies_to_read()
        for key, terms in self._sources.terms.items():
            self._terms[key] = [torch.empty_like(flat[key]) for _ in terms]
            buffers.update(zip(terms, self._terms[key]))
        self._put(buffers)
        if buffers:
            self.planner.mappings = {key: (key,) for key in buffers} | self.planner.mappings
        return create_default_local_load_plan(buffers, self.planner.metadata).items

    def _put(self, buffers: dict[str, torch.Tensor]) -> None:
        """Add buffers to the planner's flat state dict, which may be the user's own dict."""
        if buffers:
            self.planner.state_dict = {**self.planner.state_dict, **buffers}

    def _joins_chunks(self, items: list[ReadItem]) -> bool:
        """Whether a quantized weight is put together from more chunks than it would be saved in."""
        assert self._sources is not None
        splits = self._sources.roles.weights
        counts = collections.Counter(item.dest_index.fqn for item in items)
        return any(
            count > (len(split.sections) if (split := splits.get(key)) else 1)
            for key, count in counts.items()
            if is_quantized(self.planner.state_dict.get(key))
        )

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        """Check the ranks' reports, and tell them who takes part."""
        reports = [p.planner_data for p in global_plan if isinstance(p.planner_data, _Report)]
        check_shards_taken([report.shards_taken for report in reports])
        ranks = None if len(reports) == ranks_in_job() else [r.rank for r in reports]
        for report in reports:
            report.shards_taken = {}
            report.ranks = ranks
        return self.inner["create_global_plan"](global_plan)

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """Count the items, as DCP does not tell a planner when it has read them all."""
        if isinstance(new_plan.planner_data, _Report):
            self._ranks = new_plan.planner_data.ranks
            new_plan = dataclasses.replace(new_plan, planner_data=None)
        plan = self.inner["finish_plan"](new_plan)
        if self._sources is None:
            # The plan is not from this planner, so nothing has been prepared for it.
            self.detach()
            return plan
        self._unread = len(plan.items)
        if not self._unread:
            self._after_last_item()
        return plan

    # Reading

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Called for each item that is an object."""
        planner = self.planner
        key = read_item.dest_index.fqn
        self.inner["load_bytes"](read_item, value)
        if not planner.flatten_state_dict and not self._states.reads(key):
            # The default planner has put the object into its copy of the user's dict.
            is_copy_ours = not planner.flatten_sharded_tensors
            if is_copy_ours or _holds_entries(planner.original_state_dict.get(key)):
                planner.original_state_dict[key] = planner.state_dict[key]
        self._after_item(read_item)

    def read_object(self, read_item: ReadItem, value: io.BytesIO) -> bool:
        """Take an object if it is FP8 state, and return whether it was."""
        is_state = self._states.reads(read_item.dest_index.fqn)
        if is_state:
            self._states.take_object(read_item.dest_index.fqn, value)
        return is_state

    def buffer_for(self, read_item: ReadItem) -> torch.Tensor | None:
        """What to read a piece of a quantized weight into. None for any other tensor."""
        return self._weights.resolve_tensor(read_item)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        """The planner's own choice, unless that would write into a part of a quantized weight."""
        tensor = self.inner["resolve_tensor"](read_item)
        if is_quantized(tensor) and (buffer := self.buffer_for(read_item)) is not None:
            return buffer
        return tensor

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Called for each item that is a tensor, once it has been read."""
        self.inner["commit_tensor"](read_item, tensor)
        self._after_item(read_item)

    def _after_item(self, read_item: ReadItem) -> None:
        key = read_item.dest_index.fqn
        with self._lock, torch.cuda.device(self._device):
            self._weights.after_commit(read_item)
            self._states.after_read(key, self.planner.state_dict)
            self._read.add(key)
            self._unread -= 1
            if not self._unread:
                self._after_last_item()

    def _after_last_item(self) -> None:
        if not self._is_finished_by_caller:
            self.finish()
        elif self._thread == threading.get_ident():
            # DCP passes an error on to the other ranks only while it reads on this thread.
            self._deliver()

    def _deliver(self) -> tuple[list[Layer], bool]:
        if self._delivery is None:
            planner = self.planner
            for key, terms in self._terms.items():
                write_sum(planner.state_dict[key], terms)
            nested = planner.original_state_dict
            self._delivery = self._states.deliver(nested, planner.state_dict, self._read)
        return self._delivery

    def finish(self) -> None:
        """Called when everything has been read. It may start a collective of the loading ranks."""
        self.detach()
        layers, state_comes_later = self._deliver()
        self._weights.finish(layers, state_comes_later, self._ranks, self._has_other_layout)


def _holds_entries(value: object) -> bool:
    return any(entry_in(leaf) is not None for node in walk(value) for leaf in node.leaves.values())


# Set on a planner while a caller is at work that will call `Load.finish` when all ranks have read.
FINISHED_BY_CALLER = "_te_is_finished_by_caller"


def set_up(planner: DefaultLoadPlanner) -> None:
    """Called when a default planner has been given its state dict."""
    # That planner reads every key of a checkpoint as it is.
    if not isinstance(planner, _EmptyStateDictLoadPlanner):
        megatron.leave_out_absent_states(planner)
        Load(planner, vars(planner).get(FINISHED_BY_CALLER, False))


def create_local_plan(planner: DefaultLoadPlanner, default: Callable[[], LoadPlan]) -> LoadPlan:
    """Called in place of a default planner's method."""
    load = Load.of(planner)
    return default() if load is None else load.plan(default)


def load_bytes(
    planner: DefaultLoadPlanner,
    default: Callable[..., None],
    read_item: ReadItem,
    value: io.BytesIO,
) -> None:
    """Called in place of a default planner's method."""
    load = Load.of(planner)
    if load is None or not load.read_object(read_item, value):
        default(read_item, value)


def resolve_tensor(
    planner: DefaultLoadPlanner, default: Callable[..., torch.Tensor], read_item: ReadItem
) -> torch.Tensor:
    """Called in place of a default planner's method."""
    load = Load.of(planner)
    buffer = None if load is None else load.buffer_for(read_item)
    return default(read_item) if buffer is None else buffer


class TELoadPlanner(DefaultLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that gives each rank its own FP8 state.

    It reads every form of state, or none, into a model in any condition. A load that fails leaves
    the FP8 state as it was. It takes the arguments of ``DefaultLoadPlanner``. That planner does the
    same unless ``NVTE_USE_DCP_PLANNERS=0`` is set, so this one is needed only then.

    .. code-block:: python

        dcp.load(state_dict, checkpoint_id=path, planner=te.TELoadPlanner())

    DCP calls:

    1. `set_up_planner`, which notes the entries in the state dict;
    2. `create_local_plan`, which picks this rank's keys and chunks, and buffers of the saved sizes;
    3. `create_global_plan` on the coordinator, which checks that no shard goes to two ranks;
    4. `finish_plan`;
    5. `load_bytes`, or `resolve_tensor` and `commit_tensor`, for each item. After the last, the
       states go into the state dict, and into the layers whose weights it has.
    """

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        set_up(self)

    def create_local_plan(self) -> LoadPlan:
        return create_local_plan(self, super().create_local_plan)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        load_bytes(self, super().load_bytes, read_item, value)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return resolve_tensor(self, super().resolve_tensor, read_item)
