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

from .. import activity
from ..packing import copy_into
from ..state import (
    META_KEYS,
    MODES,
    TENSOR_KEYS,
    ExtraStateError,
    InexactResumeWarning,
    State,
    Tensors,
    describe_recipe,
    slot_counts,
    world_size,
)
from .missed_updates import BACKLOG_KEY, Backlog, Clock, replay

# The scales that the updates go to. A change of recipe may give a module others.
REGISTERED_SCALE_KEY = "registered_scale"


@dataclasses.dataclass
class _Place:
    """Whose one entry of the global buffers is."""

    backlog: Backlog | None
    # The module's record of its positions. A stand-in has none.
    positions: list[Any] | None


@dataclasses.dataclass
class Roster:
    """A part of the global FP8 state, and reset with it."""

    # The resumed modules that take part in updates, in the order of their loads.
    members: Any = dataclasses.field(default_factory=weakref.WeakValueDictionary)
    # The clocks of the loads that every rank is known to take part in. One rank may load a copy
    # of the model for itself, which must not change what it reduces.
    clocks: Any = dataclasses.field(default_factory=weakref.WeakSet)
    # It rises when members of those loads join.
    edition: int = 0
    # For each autocast key: the edition that its ranks have agreed on.
    agreed: dict[str, int | None] = dataclasses.field(default_factory=dict)
    # The key of an open autocast, in which other ranks may be running members.
    entered: str | None = None
    # By the identity of the scales.
    places: dict[int, _Place] = dataclasses.field(default_factory=dict)
    # For each member, by autocast key.
    stand_ins: Any = dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    latest_load: Any = None

    def enrol(self, module: torch.nn.Module, backlog: Backlog, state: State) -> None:
        """Add a module that will register when it runs."""
        self.members.pop(id(module), None)
        if world_size() > 1:
            backlog.state, self.members[id(module)] = state, backlog
            self.edition += backlog.clock in self.clocks

    def admit(self, clock: Clock) -> None:
        """Called when it is known that the models of a load are the ones that train."""
        clock.start()
        if clock not in self.clocks:
            self.clocks.add(clock)
            self.edition += any(member.clock is clock for member in self.members.values())

    def admitted_members(self) -> list[Any]:
        """The members that the ranks have to agree on."""
        return [member for member in self.members.values() if member.clock in self.clocks]


def registration(manager: Any, fp8_meta: dict[str, Any]) -> tuple[Any, Any] | None:
    """The recipe and the amax group with which a module's scales are updated."""
    positions = fp8_meta.get(manager.get_buffer_info())
    if not positions:
        return None
    return manager.quantization_state.autocast_arguments.get(positions[1].partition("_")[2])


def is_updated(manager: Any, fp8_meta: dict[str, Any]) -> bool:
    """Whether the updates reach this module's scales, and not those that it was copied from."""
    index, key = fp8_meta.get(manager.get_buffer_info(), (0, ""))[:2]
    scales = manager.quantization_state.global_scale_buffer.get(key, ())
    recipe_state = fp8_meta.get(META_KEYS["fwd"], fp8_meta.get(META_KEYS["bwd"]))
    return index < len(scales) and scales[index] is getattr(recipe_state, "scale", None)


def stand_in_values(manager: Any, backlog: Backlog, recipe: dict[str, Any]) -> list[Tensors]:
    """What a waiting module's stand-ins hold, under the recipe that it was saved with."""
    state = manager.quantization_state
    return [
        tensors
        for key, tensors in state.roster.stand_ins.get(backlog, {}).items()
        if describe_recipe(state.autocast_arguments[key][0]).items() <= recipe.items()
    ]


# FP8GlobalStateManager calls these three.


def before_autocast(manager: Any, recipe: Any, group: Any) -> None:
    """An autocast that uses FP8 state is being entered."""
    if torch.compiler.is_compiling():
        return
    activity.begin_autocast(recipe)
    roster = manager.quantization_state.roster
    if roster.members and recipe.delayed() and torch.is_grad_enabled():
        key = manager.get_unique_autocast_key(recipe, group)
        if key not in roster.agreed and not all(
            m.has_registered for m in roster.admitted_members()
        ):
            roster.entered = key


def before_update(manager: Any, forward: bool) -> None:
    """Every registered module is about to be updated."""
    if torch.compiler.is_compiling():
        return
    roster = manager.quantization_state.roster
    if roster.entered is not None:
        roster.agreed.setdefault(roster.entered, None)
        roster.entered = None
    for key in roster.agreed:
        _agree(manager, key)
    activity.counts.updates[0 if forward else 1] += 1


def after_registration(manager: Any, fp8_meta: dict[str, Any]) -> None:
    """A module has joined the global buffers: bring it up to date."""
    state, positions = manager.quantization_state, fp8_meta[manager.get_buffer_info()]
    roster, backlog = state.roster, fp8_meta.pop(BACKLOG_KEY, None)
    key = positions[1].partition("_")[2]
    buffers: Tensors = {}
    for way, meta_key in META_KEYS.items():
        if (recipe_state := fp8_meta.get(meta_key)) is not None:
            buffers.update(zip(TENSOR_KEYS[way], (recipe_state.scale, recipe_state.amax_history)))
            fp8_meta.setdefault(REGISTERED_SCALE_KEY, recipe_state.scale)
    roster.agreed.setdefault(key, None)
    if backlog and _reduces(*state.autocast_arguments[key]):
        roster.admit(backlog.clock)
        # Amaxes that were waiting at the save have missed their reduction too.
        if roster.agreed[key] != roster.edition and any(backlog.counts()):
            if any(member.state["may_differ"] for member in roster.admitted_members()):
                _agree(manager, key)

    stand_ins = roster.stand_ins.get(backlog, {}).get(key, {}) if backlog else {}
    for way in slot_counts(buffers):
        scale, history = (buffers[name] for name in TENSOR_KEYS[way])
        roster.places[id(scale)] = _Place(backlog, positions)
        old_scale, old_history = (stand_ins.get(name) for name in TENSOR_KEYS[way])
        if old_history is not None and old_history.shape == history.shape:
            scale.copy_(old_scale)
            history.copy_(old_history)
            scales = state.global_scale_buffer[f"{MODES[way]}_{key}"]
            own, old = (next(n for n, s in enumerate(scales) if s is t) for t in (scale, old_scale))
            order = [own if n == old else n for n in range(len(scales)) if n != own]
            _rearrange(state, f"{MODES[way]}_{key}", order)
            del roster.places[id(old_scale)]
        elif backlog:
            replay(manager, state.autocast_arguments[key][0], way, scale, history, backlog)
    if backlog:
        backlog.has_registered = True


def _reduces(recipe: Any, group: Any) -> bool:
    return recipe.reduce_amax and world_size() > 1 and torch.distributed.get_world_size(group) > 1


def _agree(manager: Any, key: str) -> None:
    """Every rank of the group takes part once for each edition, whether it has loaded or not."""
    state = manager.quantization_state
    roster, (recipe, group) = state.roster, state.autocast_arguments[key]
    if roster.agreed[key] == roster.edition:
        return
    roster.agreed[key] = roster.edition
    if not _reduces(recipe, group):
        return
    members = roster.admitted_members()
    layout = members and zlib.crc32(repr([slot_counts(m.state) for m in members]).encode()) + 1
    size = sum(map(len, state.global_scale_buffer.get(f"forward_{key}", ())))
    facts = torch.tensor([layout or 0, size, not all(m.has_registered for m in members)])
    facts = torch.stack([facts, -facts]).to("cuda")
    manager.reduce_tensor_across_group_op_max(facts, group)
    (most_layout, most_size, anyone_waits), (least_layout, least_size, _) = facts.abs().tolist()

    if most_layout != least_layout:
        _give_up(most_size != least_size, some_did_not_load=least_layout == 0, waits=anyone_waits)
    elif members:
        if anyone_waits:
            _add_stand_ins(manager, key, members)
        order = {member: number for number, member in enumerate(members)}
        for buffer_key in (f"{mode}_{key}" for mode in MODES.values()):
            places = [
                roster.places.get(id(s)) for s in state.global_scale_buffer.get(buffer_key, ())
            ]
            numbers = [order.get(place and place.backlog, -1) for place in places]
            _rearrange(state, buffer_key, sorted(range(len(places)), key=numbers.__getitem__))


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


def _add_stand_ins(manager: Any, key: str, members: list[Any]) -> None:
    state = manager.quantization_state
    roster, (recipe, group) = state.roster, state.autocast_arguments[key]
    directions = [(member, way) for member in members for way in slot_counts(member.state)]
    rows = [member.state[TENSOR_KEYS[way][1]][0].to("cuda") for member, way in directions]
    waiting_amaxes = torch.cat(rows)
    manager.reduce_tensor_across_group_op_max(waiting_amaxes, group)

    taken = {
        (place.backlog, buffer_key)
        for buffer_key, scales in state.global_scale_buffer.items()
        for scale in scales
        if (place := roster.places.get(id(scale)))
    }
    for (member, way), row in zip(directions, waiting_amaxes.split([len(row) for row in rows])):
        buffer_key, (scale_key, history_key) = f"{MODES[way]}_{key}", TENSOR_KEYS[way]
        if (member, buffer_key) in taken:
            continue
        with torch.inference_mode(False):
            scale, history = row.new_empty(len(row)), row.new_empty(
                recipe.amax_history_len, len(row)
            )
        tensors = {scale_key: scale, history_key: history}
        copy_into(tensors, member.state)
        if member.counts()[way == "bwd"]:
            history[0] = row
        replay(manager, recipe, way, scale, history, member)
        roster.stand_ins.setdefault(member, {}).setdefault(key, {}).update(tensors)
        roster.places[id(scale)] = _Place(member, None)
        for buffers, tensor in zip(_global_buffers(state), (history[0], history, scale)):
            buffers.setdefault(buffer_key, []).append(tensor)


def _global_buffers(state: Any) -> tuple[dict[str, list[torch.Tensor]], ...]:
    return state.global_amax_buffer, state.global_amax_history_buffer, state.global_scale_buffer


def _rearrange(state: Any, buffer_key: str, order: list[int]) -> None:
    if not order:
        return
    for buffers in _global_buffers(state):
        buffers[buffer_key][:] = [buffers[buffer_key][index] for index in order]
    for index, scale in enumerate(state.global_scale_buffer[buffer_key]):
        place = state.roster.places.get(id(scale))
        if place is not None and place.positions is not None:
            place.positions[place.positions.index(buffer_key) - 1] = index
