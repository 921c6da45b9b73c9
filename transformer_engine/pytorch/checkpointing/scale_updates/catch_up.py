"""Have a resumed module take part in scale updates as if it had never stopped.

Each autocast exit and each backward pass updates every registered module, whether it ran or not,
and a module registers in its first forward pass. A load cannot register it, as the live recipe and
amax group are not known yet. So updates are counted, and the module catches up when it registers.

Ranks reduce their amaxes as one vector, in which modules stand in the order of their first passes.
After a resume, ranks that route to different experts would disagree on that order. So before a
recipe and group first reduce, their ranks compare what they have loaded, put those modules into the
order of the load, and give each one that has not run yet a stand-in. A stand-in takes the module's
updates until the module runs. Under a recipe that the module never uses, it is harmless.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import weakref
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
import transformer_engine_torch as tex

from ....common.recipe import DelayedScaling, Recipe
from ... import quantization
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import (
    MODES,
    TENSOR_KEYS,
    ExtraStateError,
    FP8State,
    Tensors,
    describe_recipe,
    ranks_in_job,
    slot_counts,
)
from ..job import counts, shared
from ..warnings import OTHER_MODULES, warn_once
from .buffers import Meta, buffers_in, copy_into, copy_to_host

# In an ``fp8_meta``, once it is registered: for each direction, its index and its buffer's key.
POSITIONS = manager.get_buffer_info()
# In an ``fp8_meta``, until it registers: its backlog, and the places that it has given up.
BACKLOG, VACATED = "backlog", "vacated_places"

Group = dist.ProcessGroup | None


class Clock:
    """Counts updates from its start. Loads with no update between them share one.

    They resume one run: a student and its teacher, say.
    """

    def __init__(self) -> None:
        self.made_at = list(counts.updates)
        self.started_at: list[int] | None = None
        # Whether its models are known to be the ones that train, and not a copy on the side.
        self.is_confirmed = False

    @classmethod
    def of_present_load(cls, is_running: bool) -> Clock:
        """The clock for a module that is being loaded, and may have run before."""
        clock = shared(cls)
        if clock.made_at != counts.updates:
            clock = shared(cls, anew=True)
        # If another model is training already, its updates are not ours until ours runs too.
        if is_running or not manager.quantization_state.global_amax_buffer:
            clock.start(confirm=True)
        return clock

    def start(self, confirm: bool = False) -> None:
        """From now on, every update is one that the loaded modules would have had."""
        self.started_at = self.started_at or list(counts.updates)
        self.is_confirmed |= confirm


class Backlog:
    """The updates that a module missed before it was saved, and since it was loaded."""

    def __init__(self, state: FP8State, clock: Clock) -> None:
        self.clock = clock
        self.stand_ins: dict[str, _Place] = {}
        self.has_registered = False
        self.restart(state)

    def restart(self, state: FP8State) -> None:
        """Count from another state, which the module's stand-ins take too."""
        self.state, self.loaded_at = state, list(counts.updates)
        for place in self.stand_ins.values():
            place.fill(self)

    def counts(self) -> tuple[int, ...]:
        """Forward and backward updates."""
        since = map(max, self.loaded_at, self.clock.started_at or counts.updates)
        earlier = self.state.missed_updates or (0, 0)
        return tuple(n + now - then for n, now, then in zip(earlier, counts.updates, since))

    def is_counting(self) -> bool:
        """Whether the module has yet to register, and updates count as missed."""
        return self.clock.started_at is not None and not self.has_registered

    def record_in(self, state: FP8State) -> None:
        """Bring the snapshot of a module that has not registered up to date."""
        is_passed_by = not self.is_counting() and self.loaded_at != counts.updates
        state.missed_updates = None if is_passed_by and not any(self.counts()) else self.counts()
        # Other ranks may have run the module meanwhile.
        keys = [key for key in keys_of_recipe(state) if self._stand_in(key)]
        if len(keys) == 1:
            state.tensors = state.tensors | copy_to_host(self._stand_in(keys[0]))
            state.missed_updates = 0, 0
        state.may_differ |= len(keys) > 1

    def _stand_in(self, key: str) -> Tensors:
        places = [self.stand_ins.get(f"{mode}_{key}") for mode in MODES.values()]
        return {k: t for place in places if place for k, t in place.tensors().items()}


@dataclasses.dataclass(eq=False)
class _Place:
    """One entry of the global buffers."""

    buffer_key: str
    index: int
    backlog: Backlog | None = None
    # The module's record of its positions. A stand-in and a vacated place have none.
    positions: list[int | str] | None = None

    @classmethod
    def append(cls, buffer_key: str, scale: torch.Tensor, history: torch.Tensor) -> _Place:
        for buffers, tensor in zip(_global_buffers(), (history[0], history, scale)):
            buffers.setdefault(buffer_key, []).append(tensor)
        place = cls(buffer_key, len(_global_buffers()[0][buffer_key]) - 1)
        shared(_Roster).places[id(scale)] = place
        return place

    @property
    def direction(self) -> str:
        return "fwd" if self.buffer_key.startswith("forward") else "bwd"

    def tensors(self) -> Tensors:
        _, history, scale = (buffers[self.buffer_key][self.index] for buffers in _global_buffers())
        return dict(zip(TENSOR_KEYS[self.direction], (scale, history)))

    def put(self, scale: torch.Tensor, history: torch.Tensor) -> None:
        """Have the updates go to other tensors."""
        places = shared(_Roster).places
        places[id(scale)] = places.pop(id(_global_buffers()[-1][self.buffer_key][self.index]))
        for buffers, tensor in zip(_global_buffers(), (history[0], history, scale)):
            buffers[self.buffer_key][self.index] = tensor

    def move_to(self, index: int) -> None:
        self.index = index
        if self.positions is not None:
            self.positions[self.positions.index(self.buffer_key) - 1] = index

    def fill(self, backlog: Backlog, reduced_amaxes: torch.Tensor | None = None) -> None:
        """Give a stand-in the loaded values, and the updates that they have missed."""
        tensors, missed = self.tensors(), backlog.counts()
        copy_into(tensors, backlog.state.tensors)
        if reduced_amaxes is not None and missed[self.direction == "bwd"]:
            tensors[TENSOR_KEYS[self.direction][1]][0] = reduced_amaxes
        replay(_autocast_arguments(self.buffer_key.partition("_")[2])[0], tensors, missed)


class _Roster:
    """The resumed modules that take part in updates, and what the ranks have agreed on."""

    def __init__(self) -> None:
        # In the order of their loads.
        self.members: weakref.WeakKeyDictionary[Backlog, None] = weakref.WeakKeyDictionary()
        # One rank may load a copy of the model for itself, which must not change what it reduces.
        # So members count only once their clock is confirmed.
        self.new_clocks: weakref.WeakSet[Clock] = weakref.WeakSet()
        self._edition = 0
        # For each autocast key: the edition that its ranks have agreed on.
        self.agreed: dict[str, int | None] = {}
        # The key of an open autocast, in which other ranks may be running members.
        self.entered: str | None = None
        # By the identity of their scales.
        self.places: dict[int, _Place] = {}

    def edition(self) -> int:
        """A number that rises when members that count have joined."""
        for clock in list(self.new_clocks) if self.new_clocks else ():
            if clock.is_confirmed:
                self.new_clocks.discard(clock)
                self._edition += any(backlog.clock is clock for backlog in self.members)
        return self._edition

    def confirmed(self) -> list[Backlog]:
        """The members that the ranks have to agree on."""
        return [backlog for backlog in self.members if backlog.clock.is_confirmed]


def _global_buffers() -> tuple[dict[str, list[torch.Tensor]], ...]:
    own = manager.quantization_state
    return own.global_amax_buffer, own.global_amax_history_buffer, own.global_scale_buffer


def _autocast_arguments(key: str) -> tuple[DelayedScaling, Group]:
    return manager.quantization_state.autocast_arguments[key]


def _places_of(meta: Meta) -> list[_Place]:
    """None for a copy of a module, whose positions are the original's, or after a global reset."""
    positions, places = meta.get(POSITIONS, ()), []
    for index, buffer_key in zip(positions[::2], positions[1::2]):
        scales = _global_buffers()[-1].get(buffer_key, ())
        place = shared(_Roster).places.get(id(scales[index])) if index < len(scales) else None
        if place is not None and place.positions is positions:
            places.append(place)
    return places


def registration(meta: Meta) -> tuple[DelayedScaling, Group] | None:
    """The recipe and the amax group with which a module has registered."""
    positions = meta.get(POSITIONS)
    arguments = manager.quantization_state.autocast_arguments
    return arguments.get(positions[1].partition("_")[2]) if positions else None


def keys_of_recipe(state: FP8State) -> list[str]:
    """The keys of the autocasts so far that have the settings of a saved state."""
    return [
        key
        for key, (recipe, _) in manager.quantization_state.autocast_arguments.items()
        if recipe.delayed() and describe_recipe(recipe).items() <= state.recipe.items()
    ]


def has_place(meta: Meta) -> bool:
    """Whether a module has registered since the global state was made."""
    return bool(_places_of(meta))


def is_updated(meta: Meta) -> bool:
    """Whether updates reach the scales that a module has now. A new recipe may give it others."""
    buffers = buffers_in(meta)
    return any(t is buffers.get(k) for p in _places_of(meta) for k, t in p.tensors().items())


def vacate(meta: Meta) -> None:
    """Keep updates from a module until its next pass, and its place in the ranks' reduction."""
    for place in _places_of(meta):
        with torch.inference_mode(False):
            scale, history = place.tensors().values()
            place.put(scale.clone(), torch.zeros_like(history))
        place.positions = None
        meta.setdefault(VACATED, {})[place.buffer_key] = place
    meta.pop(POSITIONS, None)


def freeze(meta: Meta) -> None:
    """Keep a module from registering, as a copy of a registered module is kept from it."""
    vacate(meta)
    modes = [MODES[direction] for direction in slot_counts(buffers_in(meta))]
    meta[POSITIONS] = [item for mode in modes for item in (0, f"{mode}_")]


def enrol(backlog: Backlog, earlier: Backlog | None) -> None:
    """Have the ranks agree on a module that will register when it runs."""
    if ranks_in_job() > 1:
        roster = shared(_Roster)
        # The module's earlier backlog may live on, as the owner of a place.
        roster.members.pop(earlier or backlog, None)
        roster.members[backlog] = None
        roster.new_clocks.add(backlog.clock)


def before_autocast(recipe: Recipe, group: Group) -> None:
    """Called when an autocast that uses FP8 state is entered."""
    counts.autocasts += 1
    roster = shared(_Roster)
    if roster.members and recipe.delayed() and torch.is_grad_enabled():
        key = manager.get_unique_autocast_key(recipe, group)
        if key not in roster.agreed and not all(b.has_registered for b in roster.confirmed()):
            roster.entered = key


def before_update(forward: bool) -> None:
    """Called when every registered module is about to be updated."""
    roster = shared(_Roster)
    if roster.entered is not None:
        roster.agreed.setdefault(roster.entered, None)
        roster.entered = None
    for key in roster.agreed:
        _agree(roster, key)
    counts.updates[0 if forward else 1] += 1


def after_registration(meta: Meta) -> None:
    """Called when a module's buffers have been appended to the global ones."""
    roster, positions = shared(_Roster), meta[POSITIONS]
    backlog, vacated = meta.pop(BACKLOG, None), meta.pop(VACATED, {})
    # They may belong in another place.
    for buffer_key in positions[1::2]:
        for buffers in _global_buffers():
            buffers[buffer_key].pop()

    key = positions[1].partition("_")[2]
    recipe, group = _autocast_arguments(key)
    roster.agreed.setdefault(key, None)
    if backlog and _reduces(recipe, group):
        backlog.clock.start(confirm=True)
        # Amaxes that were waiting at the save have missed their reduction too.
        if roster.agreed[key] != roster.edition() and any(backlog.counts()):
            if any(member.state.may_differ for member in roster.confirmed()):
                _agree(roster, key)

    for buffer_key, direction in zip(positions[1::2], slot_counts(buffers_in(meta))):
        own = {name: buffers_in(meta)[name] for name in TENSOR_KEYS[direction]}
        # Ranks on which the module is still idle give it a stand-in, and not its old place.
        is_member = backlog is not None and backlog in roster.members
        place = (backlog.stand_ins if is_member else vacated).pop(buffer_key, None)
        if place and (not _is_current(place) or slot_counts(place.tensors()) != slot_counts(own)):
            place = None
        if place and is_member:
            copy_into(own, place.tensors())
        elif backlog:
            replay(recipe, own, backlog.counts())
        if place:
            place.put(*own.values())
        else:
            place = _Place.append(buffer_key, *own.values())
        place.backlog, place.positions = backlog if is_member else place.backlog, positions
        place.move_to(place.index)
    if backlog:
        backlog.has_registered = True


def may_register_alone(backlog: Backlog, group: Group) -> bool:
    """Whether a module can register on this rank, and leave it reducing what the others do."""
    is_shared = ranks_in_job() > 1 and dist.get_world_size(group) > 1
    reduces = is_shared and backlog.state.recipe.get("reduce_amax", True)
    return not reduces or any(map(_is_current, backlog.stand_ins.values()))


def _is_current(place: _Place) -> bool:
    """Whether a place has not been lost in a reset of the global state."""
    scales = _global_buffers()[-1].get(place.buffer_key, ())
    return (
        place.index < len(scales) and shared(_Roster).places.get(id(scales[place.index])) is place
    )


def replay(recipe: DelayedScaling, buffers: Tensors, missed: Sequence[int]) -> None:
    """Make up for forward and backward updates. Starts no collective."""
    has_scale_function = callable(recipe.scaling_factor_compute_algo)
    is_unfused = has_scale_function or callable(recipe.amax_compute_algo)
    is_unfused |= bool(int(os.getenv("NVTE_UNFUSED_FP8_UPDATE", "0")))
    for direction in slot_counts(buffers):
        scale, history = (buffers[key] for key in TENSOR_KEYS[direction])
        forward, count = direction == "fwd", missed[direction == "bwd"]
        if is_unfused:
            # Once the history has stopped changing, so have the scales.
            for _ in range(count if has_scale_function else min(count, len(history) + 1)):
                largest = quantization.get_fp8_max(recipe, forward)
                quantization._amax_and_scale_update(history, scale, largest, recipe)
        elif count:
            # This kernel leaves a slot alone if it has no new amax.
            dtype = quantization.get_fp8_te_dtype(recipe, forward)
            tex.fused_amax_and_scale_update_after_reduction(
                history[0].clone(),
                [history],
                [scale],
                recipe.amax_compute_algo,
                dtype,
                recipe.margin,
            )


def _reduces(recipe: DelayedScaling, group: Group) -> bool:
    return recipe.reduce_amax and ranks_in_job() > 1 and dist.get_world_size(group) > 1


def _agree(roster: _Roster, key: str) -> None:
    """Every rank of the group takes part once for each edition, whether it has loaded or not."""
    if roster.agreed[key] == roster.edition():
        return
    roster.agreed[key] = roster.edition()
    recipe, group = _autocast_arguments(key)
    if not _reduces(recipe, group):
        return
    # A model that was loaded and dropped may be gone on some ranks only.
    if not all(member.has_registered for member in roster.confirmed()):
        gc.collect()
    members, scales = roster.confirmed(), _global_buffers()[-1]
    slots = [slot_counts(member.state.tensors) for member in members]
    layout = zlib.crc32(repr(slots).encode()) + 1 if members else 0
    size = sum(map(len, scales.get(f"forward_{key}", ())))
    facts = torch.tensor([layout, size, not all(member.has_registered for member in members)])
    facts = torch.stack([facts, -facts]).to("cuda")
    manager.reduce_tensor_across_group_op_max(facts, group)
    (most_layout, most_size, anyone_waits), (least_layout, least_size, _) = facts.abs().tolist()

    if most_layout != least_layout:
        fix = "Load the checkpoint on every rank: DDP's broadcast does not carry FP8 state."
        if least_layout:
            fix = "Run every module in the first step, or give each set its own amax group."
        if most_size != least_size:
            raise ExtraStateError(
                "The ranks of an amax group have loaded FP8 state for different modules, and have"
                f" run others. {fix}"
            )
        if anyone_waits or not least_layout:
            warn_once(OTHER_MODULES, fix)
    elif members:
        if anyone_waits:
            _add_stand_ins(roster, key, members)
        order: dict[Backlog | None, int] = {member: n for n, member in enumerate(members)}
        for buffer_key in scales.keys() & {f"{mode}_{key}" for mode in MODES.values()}:
            places = [roster.places[id(scale)] for scale in scales[buffer_key]]
            places.sort(key=lambda place: order.get(place.backlog, -1))
            for buffers in _global_buffers():
                buffers[buffer_key][:] = [buffers[buffer_key][place.index] for place in places]
            for index, place in enumerate(places):
                place.move_to(index)


def _add_stand_ins(roster: _Roster, key: str, members: list[Backlog]) -> None:
    recipe, group = _autocast_arguments(key)
    parts = [(member, way) for member in members for way in slot_counts(member.state.tensors)]
    rows = [member.state.tensors[TENSOR_KEYS[way][1]][0].to("cuda") for member, way in parts]
    amaxes = torch.cat(rows)
    manager.reduce_tensor_across_group_op_max(amaxes, group)

    taken = {(place.backlog, place.buffer_key) for place in roster.places.values()}
    for (member, direction), row in zip(parts, amaxes.split([len(row) for row in rows])):
        buffer_key = f"{MODES[direction]}_{key}"
        if (member, buffer_key) not in taken:
            with torch.inference_mode(False):
                history = row.new_empty(recipe.amax_history_len, len(row))
                place = _Place.append(buffer_key, row.new_empty(len(row)), history)
            place.backlog, member.stand_ins[buffer_key] = member, place
            place.fill(member, row)
