"""Decide when a layer registers for the updates of its scales, and where it then stands.

Once a layer has a place in the ranks' reduction, no load takes it away. A load that the layer has
to wait with only keeps the updates from it, and the place stays reserved until its next pass.
"""

from __future__ import annotations

import dataclasses

from ...quantization import FP8GlobalStateManager as manager
from ..format.state import MODES, FP8State, ranks_in_job, slot_counts
from ..job import current_job, is_in_training_autocast
from . import places, roster
from .backlog import Backlog, Clock, fingerprint
from .buffers import Meta, copy_into
from .places import POSITIONS, Group, Place

# Upstream registers an ``fp8_meta`` without its layer. Until then, this key leads to the record.
_LINK = "registration"


@dataclasses.dataclass(eq=False)
class Registration:
    """How a layer takes part in updates. Its methods take the layer's ``fp8_meta`` dicts."""

    # A copy of a registered layer registers at its first pass with gradients, and not before. One
    # rank may evaluate a copy alone, which must not change what that rank reduces.
    is_copy: bool = False
    # Whether it stays a copy, though its checkpoint is of a layer that was about to register.
    is_held_back: bool = False
    # Whether it was registered without a pass, under a recipe and group that a pass has to confirm.
    is_early: bool = False
    # The size of that group, until the pass. It outlasts an operation's reset, as its weights do.
    early_group_size: int | None = None
    # The clock of the latest load, which any pass of the layer starts, even if it has no state.
    clock: Clock | None = None
    backlog: Backlog | None = None
    # By buffer key: the places that the layer has left, and those that a meeting has added for it.
    reserved: dict[str, list[Place]] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # In a copy of an ``fp8_meta``, the link becomes None.
        return type(None), ()

    # Loads

    def note_checkpoint(self, metas: list[Meta], layer_has_run: bool) -> None:
        """Called when the layer is loaded from a checkpoint, whatever that holds for it."""
        self.clock = Clock.of_present_load(layer_has_run)
        self.is_held_back = False
        self.early_group_size = None
        if any(map(places.places_of, metas)):
            self.clock.is_rollback = True

    def was_loaded(self) -> bool:
        """Whether a checkpoint has been loaded into the layer, with or without FP8 state."""
        return self.clock is not None

    def note_empty_state(self, metas: list[Meta]) -> None:
        """Called when the layer has been reset. No update reaches it until its next pass."""
        self._set_backlog(None)
        self._leave_places(metas)
        self.attach(metas)

    def note_whose_state(self, state: FP8State, is_graphed: bool) -> None:
        """Called for a state from a checkpoint, which says whether its layer was a copy."""
        # Only a layer that every rank of its group evaluates is registered without training.
        was_a_teacher = state.trains is False and state.missed_updates is not None
        stays_a_copy = self.is_copy and not was_a_teacher
        # The replay of a CUDA graph does not report that it has gradients.
        self.is_copy = (stays_a_copy or bool(state.is_copy)) and not is_graphed

    def note_new_layers_state(self, metas: list[Meta]) -> None:
        """Called for a checkpoint of a layer that was no copy, and had not run in FP8.

        That layer would register at its first pass. On several ranks a copy cannot, because one
        rank may evaluate it alone.
        """
        if ranks_in_job() == 1:
            self.release_copy(metas)
        self.is_held_back = self.is_copy

    def departs_from_its_checkpoint(self) -> bool:
        """Whether the run was rolled back to where this copy was a layer whose scales updated."""
        is_rollback = self.clock is not None and self.clock.is_rollback
        return self.is_copy and self.is_held_back and is_rollback

    def keeps_its_places(self, metas: list[Meta], state: FP8State, is_sync: bool) -> bool:
        """Whether a running layer stays registered when its buffers take a state."""
        takes_part = is_sync or (state.missed_updates is not None and not self.is_copy)
        return takes_part and all(map(places.is_updated, metas))

    def catch_up_in_place(self, metas: list[Meta], state: FP8State) -> None:
        """Make the updates that a state is behind by, in a layer that stays registered."""
        self._set_backlog(None)
        if not any(state.missed_updates or ()):
            return
        backlog = Backlog(state, None, {})
        for meta in metas:
            for place in places.places_of(meta):
                backlog.catch_up(place.buffer_key, place.tensors())

    def open_backlog(
        self, metas: list[Meta], state: FP8State, kept: FP8State, is_sync: bool, is_frozen: bool
    ) -> None:
        """Count the updates that a loaded layer misses until it registers.

        Args:
            metas: The layer's ``fp8_meta`` dicts.
            state: The loaded state, on the CPU.
            kept: The same state in tensors that the caller of the load cannot change.
            is_sync: Whether the state is another layer's in this run, which changes the values,
                and not whether this layer takes part in updates.
            is_frozen: Whether none of the layer's weights trains.
        """
        self._leave_places(metas)
        clock = self._clock_for(state, is_sync)
        if clock is None and not any(state.missed_updates or ()):
            self._set_backlog(None)
        else:
            self._set_backlog(Backlog(kept, clock, self.reserved))
        self.attach(metas)
        backlog = self.backlog
        if backlog is None or clock is None:
            return
        if ranks_in_job() > 1:
            backlog.fingerprint = fingerprint(state, is_frozen)
            roster.enrol(backlog)
        for reserved in self.reserved.values():
            is_its_own = len(reserved) == 1 and not reserved[0].is_shared
            if is_its_own and backlog.is_counting() and reserved[0].fits(state.tensors):
                backlog.fill(reserved[0])

    def _clock_for(self, state: FP8State, is_sync: bool) -> Clock | None:
        earlier = self.backlog
        if is_sync:
            return None if earlier is None else earlier.clock
        if state.missed_updates is None or state.is_copy:
            return None
        return earlier.clock if earlier is not None and earlier.is_counting() else self.clock

    def _set_backlog(self, backlog: Backlog | None) -> None:
        if self.backlog is not None:
            roster.withdraw(self.backlog)
        self.backlog = backlog

    def _leave_places(self, metas: list[Meta]) -> None:
        for meta in metas:
            if POSITIONS not in meta:
                continue
            for place in places.places_of(meta):
                place.vacate()
                self.reserved[place.buffer_key] = [place]
            del meta[POSITIONS]
        self.is_early = False

    def drop_backlog(self) -> None:
        """Called when the live recipe has no use for the loaded state."""
        self._set_backlog(None)

    def forget(self) -> None:
        """Called when an operation discards its state. On stock too, it then registers anew."""
        self._set_backlog(None)
        self.reserved.clear()
        self.is_copy = False
        self.is_early = False

    # Copies

    def note_copied(self, metas: list[Meta], was_a_copy: bool, behind: FP8State | None) -> None:
        """Called on the new record of a layer that has been copied or unpickled.

        Args:
            metas: The copy's ``fp8_meta`` dicts.
            was_a_copy: Whether the original was a copy that had not trained.
            behind: The original's state, if it had missed updates. The copy misses no more.
        """
        self.is_copy = was_a_copy or any(POSITIONS in meta for meta in metas)
        for meta in metas:
            meta.pop(POSITIONS, None)
            meta.pop(_LINK, None)
        if behind is not None:
            self.backlog = Backlog(behind, None, self.reserved)
        self.attach(metas)

    def note_loaded_original(self) -> None:
        """The run may go on with a copy of a loaded layer, so the copy's pass starts the clock."""
        self.clock = current_job().clock

    def note_lost_places(self, metas: list[Meta]) -> None:
        """A layer that was registered before a reset of the global state is treated as a copy."""
        if metas and POSITIONS in metas[0] and not places.places_of(metas[0]):
            self.is_copy = True

    def release_copy(self, metas: list[Meta]) -> None:
        """Let a copy register, since it trains."""
        if self.is_copy:
            self.is_copy = False
            self._leave_places(metas)
            self.attach(metas)

    # Passes

    def attach(self, metas: list[Meta]) -> None:
        """Prepare for upstream's next attempt to register the layer."""
        for meta in metas:
            if POSITIONS in meta:
                continue
            if self.is_copy:
                # Upstream passes over a layer that has positions, and these match no buffer.
                meta[POSITIONS] = []
                for direction in MODES:
                    if f"scaling_{direction}" in meta:
                        meta[POSITIONS] += [0, places.buffer_key_for(direction, "")]
            elif self.backlog is not None or self.reserved:
                meta[_LINK] = self

    def start_clock(self) -> None:
        """Called when the layer runs, as its model then is the one that trains."""
        if self.clock is not None:
            self.clock.start()
        if self.backlog is not None and self.backlog.clock is not None:
            self.backlog.clock.start()

    def register(self, metas: list[Meta]) -> None:
        """Register the layer under the open autocast, unless it is registered or is a copy."""
        self.early_group_size = None
        # A layer that is back from another recipe has new buffers, which no update reaches.
        has_new_buffers = any(places.places_of(m) and not places.is_updated(m) for m in metas)
        if self.is_early or has_new_buffers:
            self._leave_places(metas)
        self.attach(metas)
        for meta in metas:
            if POSITIONS not in meta:
                _use_open_autocast(meta)
                manager.add_fp8_tensors_to_global_buffer(meta)

    def may_register_alone(self, group: Group, is_certain_to_train: bool) -> bool:
        """Whether a loaded layer can register on this rank, and leave the reduction as it is.

        A shared place may be meant for another layer, so only one that trains may take it.
        """
        assert self.backlog is not None
        state = self.backlog.state
        if self.is_copy and not is_certain_to_train:
            return False
        if not places.is_reduced(state.recipe.get("reduce_amax", True), group):
            return True
        place = self.reserved_in(group)
        return place is not None and (is_certain_to_train or not place.is_shared)

    def reserved_in(self, group: Group) -> Place | None:
        """Return the forward place that an amax group keeps for a loaded layer, if it has one."""
        assert self.backlog is not None
        for key in places.keys_of_recipe(self.backlog.state):
            reserved = self.reserved.get(places.buffer_key_for("fwd", key))
            if reserved and reserved[0].is_current() and places.recipe_and_group(key)[1] is group:
                return reserved[0]
        return None

    def register_early(self, metas: list[Meta], reduces_amaxes: bool) -> None:
        """Register a layer that has not run. Its first pass may move it to another group."""
        self.release_copy(metas)
        self.register(metas)
        self.is_early = True
        if reduces_amaxes:
            self.early_group_size = places.size_of(manager.get_fp8_group())

    def was_early_in_a_smaller_group(self) -> bool:
        """Whether the open autocast shows that updates have left out ranks of the layer's group."""
        if self.early_group_size is None:
            return False
        return self.early_group_size < places.size_of(manager.get_fp8_group())

    def _take_places(self, meta: Meta) -> None:
        buffer_keys = meta[POSITIONS][1::2]
        self.start_clock()
        backlog = self.backlog
        if backlog is not None and backlog.clock is not None and is_in_training_autocast():
            key = places.autocast_key_of(buffer_keys[0])
            if backlog.misses_a_reduction(key) and buffer_keys[0] not in self.reserved:
                roster.meet_early(key)
        for buffer_key in buffer_keys:
            self._take_place(meta, buffer_key).give_to(meta[POSITIONS])
        if backlog is not None:
            backlog.registered_directions.update(map(places.direction_of, buffer_keys))
            if backlog.registered_directions >= slot_counts(backlog.state.tensors).keys():
                self.backlog = None

    def _take_place(self, meta: Meta, buffer_key: str) -> Place:
        buffers = places.buffers_for(meta, buffer_key)
        backlog = self.backlog
        reserved = self.reserved.pop(buffer_key, None)
        place = reserved.pop(0) if reserved and reserved[0].fits(buffers) else None
        if backlog is not None:
            if place is not None and buffer_key in backlog.stand_in_keys:
                roster.check_stand_in(place, buffers)
                copy_into(buffers, place.tensors())
            else:
                backlog.catch_up(buffer_key, buffers)
        if place is None:
            place = Place.append(buffer_key, *buffers.values())
            roster.note_new_place(place, backlog)
        else:
            place.put(*buffers.values())
        return place


def after_registration(meta: Meta) -> None:
    """Called when upstream has appended a layer's buffers to the global ones."""
    for buffer_key in meta[POSITIONS][1::2]:
        places.remove_last(buffer_key)
    registration: Registration = meta.pop(_LINK, None) or Registration()
    registration._take_places(meta)


def _use_open_autocast(meta: Meta) -> None:
    """A layer may still have the recipe and the group of its original, or of an early guess."""
    recipe = manager.get_fp8_recipe()
    group = manager.get_fp8_group()
    meta["fp8_group"] = group
    if meta["recipe"].delayed():
        # Under another kind of recipe, attention has a delayed one of its own making.
        meta["recipe"] = recipe if recipe.delayed() else meta["recipe"]
        key = manager.get_unique_autocast_key(meta["recipe"], group)
        manager.quantization_state.autocast_arguments.setdefault(key, (meta["recipe"], group))
