"""Count the updates that a loaded layer misses, and make up for them.

Each autocast exit and each backward pass updates every registered layer, whether it ran or not, and
a layer registers in its first forward pass. A load cannot register it, as the live recipe and amax
group are not known yet. So the updates are counted, and the layer catches up when it registers.
"""

from __future__ import annotations

import os
import zlib

import torch
import transformer_engine_torch as tex

from ....common.recipe import DelayedScaling
from ... import quantization
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import TENSOR_KEYS, FP8State, Tensors, slot_counts
from ..job import counts, current_job
from ..warnings import UNREDUCED, warn_once
from . import places
from .buffers import copy_into, copy_to_host
from .places import Place

# The position of each direction in a pair of counts.
_POSITION = {"fwd": 0, "bwd": 1}


class Clock:
    """Says from when on the updates are those of a loaded model.

    Loads with no update between them share one clock. They resume one run, as the loads of a
    student and of its teacher do.
    """

    def __init__(self) -> None:
        self.made_at = list(counts.updates)
        self.started_at: list[int] | None = None
        # Whether these loads have put a registered layer back to a checkpoint.
        self.is_rollback = False

    @classmethod
    def of_present_load(cls, layer_has_run: bool) -> Clock:
        """Return the clock for a layer that is being loaded."""
        job = current_job()
        if job.clock is None or job.clock.made_at != counts.updates:
            job.clock = cls()
        # If another model is training already, its updates are not ours until ours runs too.
        if layer_has_run or not manager.quantization_state.global_amax_buffer:
            job.clock.start()
        return job.clock

    def start(self) -> None:
        """From now on, every update is one that the loaded layers would have had."""
        if self.started_at is None:
            self.started_at = list(counts.updates)


class Backlog:
    """The updates that a layer missed before it was saved, and since it was loaded.

    A place that is reserved for the layer can be its stand-in: it holds the loaded values, and
    takes the layer's updates and reductions until the layer runs.

    Args:
        state: The loaded state. Its tensors may be the layer's own buffers.
        clock: Without one, only the updates from before the save count.
        reserved: The places that are kept for the layer, by buffer key. Its `Registration` has the
            same dict.
    """

    def __init__(
        self, state: FP8State, clock: Clock | None, reserved: dict[str, list[Place]]
    ) -> None:
        self.state = state
        self.clock = clock
        self.reserved = reserved
        self.loaded_at = list(counts.updates)
        # On several ranks, this is the `fingerprint` of the state.
        self.fingerprint = 0
        # The buffer keys whose reserved places are stand-ins.
        self.stand_in_keys: set[str] = set()
        # The largest waiting amaxes of a group's ranks, by the group's identity and the direction.
        self.reduced_amaxes: dict[tuple[int, str], torch.Tensor] = {}
        # An operation registers its two directions one after the other.
        self.registered_directions: set[str] = set()

    def missed(self) -> tuple[int, ...]:
        """Return the numbers of forward and backward updates that the layer is behind by."""
        before_save = self.state.missed_updates or (0, 0)
        if self.clock is None or self.clock.started_at is None:
            return before_save
        since = map(max, self.loaded_at, self.clock.started_at)
        return tuple(n + now - then for n, now, then in zip(before_save, counts.updates, since))

    def is_counting(self) -> bool:
        """Whether the layer has yet to register, and updates count as missed."""
        is_started = self.clock is not None and self.clock.started_at is not None
        return is_started and not self.registered_directions

    def misses_a_reduction(self, key: str) -> bool:
        """Whether a missed update was to reduce amaxes that may differ between the ranks."""
        state = self.state
        may_differ = state.may_differ and state.world_size > 1 and state.same_on is None
        if not may_differ or state.per_rank or not any(self.missed()):
            return False
        recipe, group = places.recipe_and_group(key)
        is_known = any(group_id == id(group) for group_id, _ in self.reduced_amaxes)
        return not is_known and places.is_reduced(recipe.reduce_amax, group)

    def catch_up(self, buffer_key: str, buffers: Tensors) -> None:
        """Make the missed updates of one direction, in buffers that hold the loaded values."""
        direction = places.direction_of(buffer_key)
        count = self.missed()[_POSITION[direction]]
        if count == 0:
            return
        key = places.autocast_key_of(buffer_key)
        recipe, group = places.recipe_and_group(key)
        scale, history = (buffers[name] for name in TENSOR_KEYS[direction])
        reduced = self.reduced_amaxes.get((id(group), direction))
        if reduced is not None and len(reduced) == len(scale):
            history[0] = torch.fmax(history[0], reduced)
        elif self.misses_a_reduction(key) and history[0].any():
            warn_once(UNREDUCED, self.state.module, at=tuple(self.loaded_at))
        _replay(recipe, scale, history, direction == "fwd", count)

    def fill(self, place: Place) -> None:
        """Make a reserved place a stand-in: give it the loaded values and the missed updates."""
        buffers = place.tensors()
        copy_into(buffers, self.state.tensors)
        if place.is_shared:
            place.loaded_amaxes = buffers[TENSOR_KEYS[place.direction][1]][0].clone()
        self.catch_up(place.buffer_key, buffers)
        self.stand_in_keys.add(place.buffer_key)

    def record_in(self, snapshot: FP8State) -> None:
        """Bring the snapshot of the layer up to date."""
        # A model that has lain idle while another one trained takes no part in this run's updates.
        is_passed_by = not self.is_counting() and self.loaded_at != counts.updates
        missed = self.missed()
        snapshot.missed_updates = None if is_passed_by and not any(missed) else missed
        if not self.stand_in_keys:
            return
        # Other ranks may have run the layer meanwhile, which only its stand-ins show.
        stand_ins = [self._stand_in(key) for key in places.keys_of_recipe(snapshot)]
        stand_ins = [tensors for tensors in stand_ins if tensors]
        if len(stand_ins) == 1:
            snapshot.tensors = snapshot.tensors | copy_to_host(stand_ins[0])
            snapshot.missed_updates = (0, 0)
        elif stand_ins:
            snapshot.may_differ = True

    def _stand_in(self, key: str) -> Tensors:
        tensors: Tensors = {}
        for direction in slot_counts(self.state.tensors):
            buffer_key = places.buffer_key_for(direction, key)
            reserved = self.reserved.get(buffer_key)
            if buffer_key in self.stand_in_keys and reserved and reserved[0].is_current():
                tensors |= reserved[0].tensors()
        return tensors


def fingerprint(state: FP8State, is_frozen: bool = False) -> int:
    """Return a positive number by which ranks can tell that they have loaded the same layer.

    It covers the scales and the amaxes of the last update, on which the ranks of an amax group
    agree. Names would not do: one rank may load two models that have the same names, and ranks may
    have different names for the experts that they reduce together.

    Args:
        state: A state on the CPU.
        is_frozen: Whether the layer's weights are frozen. That tells a teacher from a model that
            has the same state, as all have before their first update.
    """
    checksum = 2 * is_frozen + bool(state.trains)
    for tensor in state.tensors.values():
        values = tensor.numpy()
        # Row 0 of a history has not been reduced yet.
        reduced = values if values.ndim == 1 else values[1:][-1:]
        checksum = zlib.crc32(reduced.tobytes(), checksum)
    return checksum + 1


def _replay(
    recipe: DelayedScaling, scale: torch.Tensor, history: torch.Tensor, forward: bool, count: int
) -> None:
    """Do what `count` updates do to a layer that does not run, without their collectives."""
    has_scale_function = callable(recipe.scaling_factor_compute_algo)
    has_function = has_scale_function or callable(recipe.amax_compute_algo)
    if has_function or int(os.getenv("NVTE_UNFUSED_FP8_UPDATE", "0")):
        largest = quantization.get_fp8_max(recipe, forward)
        # Once the history has stopped changing, only a function of the user's changes the scales.
        for _ in range(count if has_scale_function else min(count, len(history) + 1)):
            quantization._amax_and_scale_update(history, scale, largest, recipe)
        return
    # This kernel leaves a slot alone if it has no new amax, so one call stands for any number.
    dtype = quantization.get_fp8_te_dtype(recipe, forward)
    tex.fused_amax_and_scale_update_after_reduction(
        history[0].clone(), [history], [scale], recipe.amax_compute_algo, dtype, recipe.margin
    )
