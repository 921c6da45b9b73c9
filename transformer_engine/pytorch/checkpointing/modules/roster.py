"""Give resumed modules the same places in the amax reduction on every rank.

Ranks reduce their amaxes as one vector, in which modules stand in the order of their first
forward passes. After a resume, ranks that route to different experts would disagree on that order.
So before a recipe and group first reduce, their ranks compare what they have loaded, put those
modules into the order of the load, and give each one that has not run yet a stand-in. A stand-in
takes the module's updates until the module runs. Under a recipe that the module never uses, it is
harmless.
"""

from __future__ import annotations

import dataclasses
import warnings
import weakref
import zlib
from typing import Any

import torch

from ...quantization import FP8GlobalStateManager
from .. import activity
from ..packing import copy_to_host
from ..recipes import describe_recipe
from ..slots import MODES, copy_into, slot_counts
from ..state import (
    TENSOR_KEYS,
    ExtraStateError,
    FP8State,
    InexactResumeWarning,
    Tensors,
    ranks_in_job,
)
from .lifecycle import Phase
from .missed_updates import BACKLOG_KEY, Backlog, backlog_of, replay
from .owner import Owner, after_apply, after_snapshot
from .reading import buffers_in
from .registration import on_registration


@dataclasses.dataclass
class _Member:
    """A resumed module, which the roster knows by its backlog."""

    state: FP8State
    has_registered: bool = False
    # By autocast key.
    stand_ins: dict[str, Tensors] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Place:
    """Whose one entry of the global buffers is."""

    backlog: Backlog | None
    # The module's record of its positions. A stand-in has none.
    positions: list[Any] | None


class Roster:
    """The resumed modules that take part in updates, and what the ranks have agreed on."""

    def __init__(self) -> None:
        # In the order of their loads.
        self.members: weakref.WeakKeyDictionary[Backlog, _Member] = weakref.WeakKeyDictionary()
        # By the identity of the module.
        self.backlogs: weakref.WeakValueDictionary[int, Backlog] = weakref.WeakValueDictionary()
        # One rank may load a copy of the model for itself, which must not change what it reduces.
        # So members count only once their clock is confirmed.
        self.new_clocks: weakref.WeakSet[Any] = weakref.WeakSet()
        self._edition = 0
        # For each autocast key: the edition that its ranks have agreed on.
        self.agreed: dict[str, int | None] = {}
        # The key of an open autocast, in which other ranks may be running members.
        self.entered: str | None = None
        # By the identity of the scales.
        self.places: dict[int, _Place] = {}

    def edition(self) -> int:
        """A number that rises when members that count have joined."""
        for clock in list(self.new_clocks) if self.new_clocks else ():
            if clock.is_confirmed:
                self.new_clocks.discard(clock)
                self._edition += any(backlog.clock is clock for backlog in self.members)
        return self._edition

    def confirmed(self) -> dict[Backlog, _Member]:
        """The members that the ranks have to agree on."""
        return {backlog: m for backlog, m in self.members.items() if backlog.clock.is_confirmed}


@after_apply.add
def _enrol(owner: Owner, state: FP8State) -> None:
    """Add a module that will register when it runs."""
    backlog, held = backlog_of(owner), owner.lifecycle.held
    if backlog is None or ranks_in_job() == 1:
        return
    roster = activity.shared(Roster)
    # CUDA graph capture sets a module up, and does not register it.
    if held or FP8GlobalStateManager.get_buffer_info() not in owner.metas()[-1]:
        state = held or dataclasses.replace(state, tensors=copy_to_host(state.tensors))
        # Its earlier backlog may live on, as the owner of a place.
        roster.members.pop(roster.backlogs.get(id(owner.module), backlog), None)
        roster.members[backlog], roster.backlogs[id(owner.module)] = _Member(state), backlog
        roster.new_clocks.add(backlog.clock)


@after_snapshot.add
def _save_stand_in(owner: Owner, state: FP8State | None) -> FP8State | None:
    """Other ranks may have run a waiting module meanwhile."""
    if state is None or owner.phase is not Phase.WAITING or not (backlog := backlog_of(owner)):
        return state
    member = activity.shared(Roster).members.get(backlog)
    arguments = FP8GlobalStateManager.quantization_state.autocast_arguments
    stand_ins = [
        tensors
        for key, tensors in (member.stand_ins.items() if member else ())
        if describe_recipe(arguments[key][0]).items() <= state.recipe.items()
    ]
    if len(stand_ins) != 1:
        return dataclasses.replace(state, may_differ=True) if stand_ins else state
    tensors = state.tensors | copy_to_host(stand_ins[0])
    return owner.mark_waiting_amaxes(
        dataclasses.replace(state, tensors=tensors, missed_updates=(0, 0))
    )


@activity.before_autocast.add
def _note_autocast(recipe: Any, group: Any) -> None:
    roster = activity.shared(Roster)
    if roster.members and recipe.delayed() and torch.is_grad_enabled():
        key = FP8GlobalStateManager.get_unique_autocast_key(recipe, group)
        if key not in roster.agreed:
            if not all(member.has_registered for member in roster.confirmed().values()):
                roster.entered = key


@activity.before_update.add
def _agree_before_update() -> None:
    roster = activity.shared(Roster)
    if roster.entered is not None:
        roster.agreed.setdefault(roster.entered, None)
        roster.entered = None
    for key in roster.agreed:
        _agree(roster, key)


@on_registration.add
def _take_place(fp8_meta: dict[str, Any]) -> None:
    """A module has joined the global buffers, and takes over from its stand-in."""
    quantization, roster = FP8GlobalStateManager.quantization_state, activity.shared(Roster)
    positions = fp8_meta[FP8GlobalStateManager.get_buffer_info()]
    key, backlog = positions[1].partition("_")[2], fp8_meta.get(BACKLOG_KEY)
    roster.agreed.setdefault(key, None)
    if backlog and _reduces(*quantization.autocast_arguments[key]):
        backlog.clock.start(confirm=True)
        # Amaxes that were waiting at the save have missed their reduction too.
        if roster.agreed[key] != roster.edition() and any(backlog.counts()):
            if any(member.state.may_differ for member in roster.confirmed().values()):
                _agree(roster, key)

    member, buffers = roster.members.get(backlog) if backlog else None, buffers_in(fp8_meta)
    stand_in = member.stand_ins.get(key, {}) if member else {}
    for direction in slot_counts(buffers):
        scale, history = (buffers[name] for name in TENSOR_KEYS[direction])
        roster.places[id(scale)] = _Place(backlog, positions)
        old_scale, old_history = (stand_in.get(name) for name in TENSOR_KEYS[direction])
        if backlog and old_history is not None and old_history.shape == history.shape:
            scale.copy_(old_scale)
            history.copy_(old_history)
            backlog.caught_up += (direction,)
            scales = quantization.global_scale_buffer[f"{MODES[direction]}_{key}"]
            own, old = (next(n for n, s in enumerate(scales) if s is t) for t in (scale, old_scale))
            order = [own if n == old else n for n in range(len(scales)) if n != own]
            _rearrange(roster, f"{MODES[direction]}_{key}", order)
            del roster.places[id(old_scale)]
    if member:
        member.has_registered = True


def _reduces(recipe: Any, group: Any) -> bool:
    return recipe.reduce_amax and ranks_in_job() > 1 and torch.distributed.get_world_size(group) > 1


def _agree(roster: Roster, key: str) -> None:
    """Every rank of the group takes part once for each edition, whether it has loaded or not."""
    if roster.agreed[key] == roster.edition():
        return
    roster.agreed[key] = roster.edition()
    quantization = FP8GlobalStateManager.quantization_state
    recipe, group = quantization.autocast_arguments[key]
    if not _reduces(recipe, group):
        return
    members, scales = roster.confirmed(), quantization.global_scale_buffer
    slots = [slot_counts(member.state.tensors) for member in members.values()]
    layout = zlib.crc32(repr(slots).encode()) + 1 if members else 0
    size = sum(map(len, scales.get(f"forward_{key}", ())))
    facts = torch.tensor([layout, size, not all(m.has_registered for m in members.values())])
    facts = torch.stack([facts, -facts]).to("cuda")
    FP8GlobalStateManager.reduce_tensor_across_group_op_max(facts, group)
    (most_layout, most_size, anyone_waits), (least_layout, least_size, _) = facts.abs().tolist()

    if most_layout != least_layout:
        _give_up(most_size != least_size, some_did_not_load=least_layout == 0, waits=anyone_waits)
    elif members:
        if anyone_waits:
            _add_stand_ins(roster, key, members)
        order: dict[Any, int] = {backlog: number for number, backlog in enumerate(members)}
        for buffer_key in (f"{mode}_{key}" for mode in MODES.values()):
            places = [roster.places.get(id(scale)) for scale in scales.get(buffer_key, ())]
            numbers = [order.get(place and place.backlog, -1) for place in places]
            _rearrange(roster, buffer_key, sorted(range(len(places)), key=numbers.__getitem__))


def _give_up(sizes_differ: bool, some_did_not_load: bool, waits: bool) -> None:
    cause = "have loaded FP8 state for different modules"
    fix = "Load the checkpoint on every rank: DDP's broadcast does not carry FP8 state."
    if not some_did_not_load:
        fix = "Run every module in the first step, or give each set of modules its own amax group."
    if sizes_differ:
        raise ExtraStateError(f"The ranks of an amax group {cause}, and have run others. {fix}")
    if some_did_not_load or waits:
        warnings.warn(
            f"The ranks of an amax group {cause}, so the resume may not be exact. {fix}",
            InexactResumeWarning,
            stacklevel=1,
        )


def _add_stand_ins(roster: Roster, key: str, members: dict[Backlog, _Member]) -> None:
    quantization = FP8GlobalStateManager.quantization_state
    recipe, group = quantization.autocast_arguments[key]
    parts = [(b, d) for b, member in members.items() for d in slot_counts(member.state.tensors)]
    rows = [members[b].state.tensors[TENSOR_KEYS[d][1]][0].to("cuda") for b, d in parts]
    waiting_amaxes = torch.cat(rows)
    FP8GlobalStateManager.reduce_tensor_across_group_op_max(waiting_amaxes, group)

    taken = {
        (place.backlog, buffer_key)
        for buffer_key, scales in quantization.global_scale_buffer.items()
        for scale in scales
        if (place := roster.places.get(id(scale)))
    }
    for (backlog, direction), row in zip(parts, waiting_amaxes.split([len(row) for row in rows])):
        buffer_key = f"{MODES[direction]}_{key}"
        if (backlog, buffer_key) in taken:
            continue
        with torch.inference_mode(False):
            scale = row.new_empty(len(row))
            history = row.new_empty(recipe.amax_history_len, len(row))
        tensors = dict(zip(TENSOR_KEYS[direction], (scale, history)))
        copy_into(tensors, members[backlog].state.tensors)
        if backlog.counts()[direction == "bwd"]:
            history[0] = row
        replay(recipe, direction, tensors, backlog)
        members[backlog].stand_ins.setdefault(key, {}).update(tensors)
        roster.places[id(scale)] = _Place(backlog, None)
        for buffers, tensor in zip(_global_buffers(), (history[0], history, scale)):
            buffers.setdefault(buffer_key, []).append(tensor)


def _global_buffers() -> tuple[dict[str, list[torch.Tensor]], ...]:
    own = FP8GlobalStateManager.quantization_state
    return own.global_amax_buffer, own.global_amax_history_buffer, own.global_scale_buffer


def _rearrange(roster: Roster, buffer_key: str, order: list[int]) -> None:
    if not order:
        return
    for buffers in _global_buffers():
        buffers[buffer_key][:] = [buffers[buffer_key][index] for index in order]
    for index, scale in enumerate(_global_buffers()[-1][buffer_key]):
        place = roster.places.get(id(scale))
        if place is not None and place.positions is not None:
            place.positions[place.positions.index(buffer_key) - 1] = index
