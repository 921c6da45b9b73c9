"""Have the ranks of an amax group agree on the places of the layers that they have loaded.

The ranks reduce their amaxes as one vector, in which layers stand in the order of their first
passes. After a resume, ranks that route to different experts would disagree on that order. So they
meet: they find the loaded layers that all of them have, put those into one order, and give each one
that has not run yet a stand-in. Under a recipe that its layer never uses, a stand-in is harmless.

A meeting is a collective that stock does not make, so it is held only where every rank is certain
to come, whether it has loaded anything or not: before an update whose vector has grown. Upstream's
reduction, which follows, needs it to have grown on all of them. A layer that only some ranks have
loaded gets no stand-in, and so does not change what they reduce.

One rank has to come though its vector is empty: the one that routes to no expert in the first step
after a resume, as the others would wait for it for ever. `_is_expected` says how it knows.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import (
    TENSOR_KEYS,
    ExtraStateError,
    Tensors,
    describe_recipe,
    ranks_in_job,
    slot_counts,
)
from ..job import current_job
from ..warnings import OTHER_MODULES, warn_once
from . import places
from .backlog import Backlog
from .places import Group, Place

_FIX = (
    "Load the checkpoint on every rank: DDP's broadcast does not carry FP8 state. If the ranks hold"
    " different modules, run every module in the first step, or give each set its own amax group."
)


@dataclasses.dataclass
class Meeting:
    """What has happened under one autocast key since its last update."""

    # Whether this rank has been to the meeting already, ahead of the update.
    is_over: bool = False
    # The places that have been appended, in that order, and those of each loaded layer among them.
    new_places: list[Place] = dataclasses.field(default_factory=list)
    arrivals: dict[Backlog, list[Place]] = dataclasses.field(default_factory=dict)

    def is_empty(self) -> bool:
        """Whether an autocast has been entered, and nothing else has happened."""
        return not self.new_places and not self.is_over


@dataclasses.dataclass
class _Seat:
    """The places of one loaded layer in the order on which the ranks agree."""

    backlog: Backlog
    # Some rank may have more layers with this state than the others. Then it is not known which of
    # them is meant, and the stand-in is kept for the first of these to run.
    sharers: list[Backlog] = dataclasses.field(default_factory=list)


def enrol(backlog: Backlog) -> None:
    """Offer a loaded layer at the meetings from now on, until it registers."""
    current_job().backlogs[backlog] = None


def withdraw(backlog: Backlog) -> None:
    """Called when a layer that has not registered gives its backlog up."""
    current_job().backlogs.pop(backlog, None)


def note_training_autocast(recipe: Recipe, group: Group) -> None:
    """Called before an FP8 autocast is entered with gradients. It may be that no layer runs in it.

    Two kinds of autocast register no layer on any rank, and often name no amax group, so the ranks
    of that group need not be in them together: that of a recompute, and one around another.
    """
    job = current_job()
    if not job.backlogs:
        return
    # That module cannot be imported while upstream's tensors are, which import this package.
    from ...distributed import in_fp8_activation_recompute_phase

    if in_fp8_activation_recompute_phase():
        return
    if manager.is_fp8_enabled():
        outer_key = manager.get_unique_autocast_key(
            manager.get_fp8_recipe(), manager.get_fp8_group()
        )
        if outer_key in job.meetings and job.meetings[outer_key].is_empty():
            del job.meetings[outer_key]
    if recipe.delayed():
        key = manager.get_unique_autocast_key(recipe, group)
        if key not in job.known_keys:
            _meeting_for(key)


def note_new_place(place: Place, backlog: Backlog | None) -> None:
    """Called when a layer has made the vector longer. `backlog` is its own, if it was loaded."""
    meeting = _meeting_for(places.autocast_key_of(place.buffer_key))
    meeting.new_places.append(place)
    if backlog is not None:
        meeting.arrivals.setdefault(backlog, []).append(place)


def check_stand_in(place: Place, buffers: Tensors) -> None:
    """Called before a layer takes a stand-in, which may be shared and hold another's amaxes."""
    history = buffers[TENSOR_KEYS[place.direction][1]]
    if place.loaded_amaxes is not None and not place.loaded_amaxes.equal(history[0]):
        fix = "If only some ranks hold a second model, load that one after the first step."
        warn_once(OTHER_MODULES, fix, at=current_job().identity)


def meet_early(key: str) -> None:
    """Go to the next meeting now, for a layer that needs other ranks' amaxes before its pass.

    The layer must be about to make the vector longer, in an autocast that ends with an update.
    """
    meeting = _meeting_for(key)
    if not meeting.is_over:
        meeting.is_over = True
        _meet(key, meeting)


def before_update(forward: bool, trains_only_loaded_layers: Callable[[], bool]) -> None:
    """Hold the meetings that are due.

    Args:
        forward: The direction of the update.
        trains_only_loaded_layers: Says whether every layer that can train here has been loaded.
    """
    job = current_job()
    direction = "fwd" if forward else "bwd"
    for key, meeting in list(job.meetings.items()):
        has_grown = any(place.direction == direction for place in meeting.new_places)
        if meeting.is_empty() and forward:
            del job.meetings[key]
            if _is_expected(key) and trains_only_loaded_layers():
                job.known_keys.add(key)
                _meet(key, meeting)
        elif has_grown or meeting.is_over:
            del job.meetings[key]
            job.known_keys.add(key)
            if not meeting.is_over:
                _meet(key, meeting)


def _is_expected(key: str) -> bool:
    """Whether a checkpoint says that this rank reduced under a key, in a job like this one.

    That alone could be a model that this rank has loaded for itself. But then the model that the
    job does train would be there too, and not loaded, which is why the caller checks for one.
    """
    recipe, _ = places.recipe_and_group(key)
    settings = describe_recipe(recipe).items()
    return any(
        backlog.state.world_size == ranks_in_job() and settings <= backlog.state.recipe.items()
        for backlog in current_job().backlogs
        if _is_idle(backlog, key)
    )


def _meeting_for(key: str) -> Meeting:
    meetings = current_job().meetings
    if key not in meetings:
        meetings[key] = Meeting()
    return meetings[key]


def _meet(key: str, meeting: Meeting) -> None:
    recipe, group = places.recipe_and_group(key)
    # A meeting reads its results on the host, which the capture of a CUDA graph does not allow.
    if not places.is_reduced(recipe.reduce_amax, group) or torch.cuda.is_current_stream_capturing():
        return
    offered = [b for b in current_job().backlogs if b in meeting.arrivals or _is_idle(b, key)]
    (most_offered,) = _largest([len(offered)], group)
    if most_offered == 0:
        return
    seats = _common_seats(offered, most_offered, meeting, group)
    has_strays = _compare_the_rest(seats, offered, meeting, group)
    if seats:
        _share_waiting_amaxes(seats, meeting, group)
        _arrange(seats, key, meeting)
    if has_strays:
        # With an autocast for each layer, each would bring the same warning at its own meeting.
        warn_once(OTHER_MODULES, _FIX, at=current_job().identity)


def _is_idle(backlog: Backlog, key: str) -> bool:
    """Whether a loaded layer has no place under a key, though it would be registered by now."""
    has_place = any(places.autocast_key_of(buffer_key) == key for buffer_key in backlog.reserved)
    return backlog.is_counting() and not has_place


def _largest(numbers: list[int], group: Group) -> list[int]:
    """For each position, the largest number that any rank of the group has there."""
    tensor = torch.tensor(numbers, dtype=torch.int64, device="cuda")
    manager.reduce_tensor_across_group_op_max(tensor, group)
    return tensor.tolist()


def _common_seats(
    offered: list[Backlog], most_offered: int, meeting: Meeting, group: Group
) -> list[_Seat]:
    """Find the layers that every rank offers, in the order in which the first rank loaded them."""
    by_state: dict[int, list[Backlog]] = defaultdict(list)
    for backlog in offered:
        by_state[backlog.fingerprint].append(backlog)
    proposal = list(by_state) if dist.get_rank(group) == 0 else []
    proposal = _largest(proposal + [0] * (most_offered - len(proposal)), group)

    numbers = [len(by_state.get(fingerprint, ())) for fingerprint in proposal]
    extremes = _largest(numbers + [-number for number in numbers], group)
    order_of_arrival = {backlog: position for position, backlog in enumerate(meeting.arrivals)}
    seats = []
    for position, fingerprint in enumerate(proposal):
        backlogs = by_state.get(fingerprint, [])
        most = extremes[position]
        fewest = -extremes[most_offered + position]
        if most == fewest:
            seats += [_Seat(backlog) for backlog in backlogs]
            continue
        arrived = sorted(order_of_arrival.keys() & backlogs, key=order_of_arrival.__getitem__)
        idle = [backlog for backlog in backlogs if backlog not in order_of_arrival]
        seats += [_Seat(backlog, idle) for backlog in (arrived + idle)[:fewest]]
    return seats


def _compare_the_rest(
    seats: list[_Seat], offered: list[Backlog], meeting: Meeting, group: Group
) -> bool:
    """Return whether any rank has run a loaded layer that another has not loaded.

    Raise if the vectors would have different lengths, as upstream's reduction would then hang.
    """
    seated = {seat.backlog for seat in seats}
    has_strays = any(backlog in meeting.arrivals and backlog not in seated for backlog in offered)
    seated_places = {place for backlog in seated for place in meeting.arrivals.get(backlog, ())}
    others = [place for place in meeting.new_places if place not in seated_places]
    length = sum(sum(slot_counts(place.tensors()).values()) for place in others)
    facts = _largest([length, -length, int(has_strays), int(meeting.is_over)], group)
    longest, negated_shortest, any_has_strays, any_came_early = facts
    if longest != -negated_shortest and not any_came_early:
        raise ExtraStateError(
            "The ranks of an amax group have loaded FP8 state for different modules, and have run"
            f" others. {_FIX}"
        )
    return bool(any_has_strays)


def _share_waiting_amaxes(seats: list[_Seat], meeting: Meeting, group: Group) -> None:
    """Reduce the amaxes that were waiting at the save, for the updates that have been missed."""
    parts = []
    rows = []
    for seat in seats:
        tensors = seat.backlog.state.tensors
        for direction in slot_counts(tensors):
            row = tensors[TENSOR_KEYS[direction][1]][0].to("cuda")
            # The loaded tensors of a layer that has run may be its buffers, with newer amaxes.
            rows.append(torch.zeros_like(row) if seat.backlog in meeting.arrivals else row)
            parts.append((seat, direction))
    amaxes = torch.cat(rows)
    manager.reduce_tensor_across_group_op_max(amaxes, group)
    for (seat, direction), row in zip(parts, amaxes.split([len(row) for row in rows])):
        for backlog in [seat.backlog, *seat.sharers]:
            backlog.reduced_amaxes[id(group), direction] = row


def _arrange(seats: list[_Seat], key: str, meeting: Meeting) -> None:
    """Put the seats' places before the other new ones, which keep their order."""
    ordered = []
    for seat in seats:
        ordered += meeting.arrivals.get(seat.backlog) or _add_stand_ins(seat, key)
    seated = set(ordered)
    ordered += [place for place in meeting.new_places if place not in seated]
    for direction in TENSOR_KEYS:
        places.rearrange([place for place in ordered if place.direction == direction])


def _add_stand_ins(seat: _Seat, key: str) -> list[Place]:
    recipe, _ = places.recipe_and_group(key)
    added = []
    for direction, slots in slot_counts(seat.backlog.state.tensors).items():
        buffer_key = places.buffer_key_for(direction, key)
        with torch.inference_mode(False):
            history = torch.empty(
                recipe.amax_history_len, slots, dtype=torch.float32, device="cuda"
            )
            place = Place.append(buffer_key, history.new_empty(slots), history)
        place.is_shared = len(seat.sharers) > 1
        seat.backlog.fill(place)
        reserved = seat.backlog.reserved.setdefault(buffer_key, [])
        reserved.append(place)
        # The sharers hold the same list, so a place that one of them takes is gone for the others.
        for backlog in seat.sharers:
            backlog.reserved[buffer_key] = reserved
            backlog.stand_in_keys.add(buffer_key)
        added.append(place)
    return added
