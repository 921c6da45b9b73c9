"""Take a snapshot of a layer's FP8 state, and apply one. A layer is a module or an operation.

Only a forward pass knows the live recipe and amax group. So a load into a layer that has not run
in FP8 leaves its state waiting, and the buffers that it or the construction builds are provisional.
The first FP8 pass lets the layer set itself up as if it were new, and then fits the loaded values
into the buffers that it has. From then on the layer is running, and a load applies at once.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ...quantization import RecipeState
from ..format.forms import decode
from ..format.state import (
    MODES,
    TENSOR_KEYS,
    ExtraStateError,
    FP8State,
    Tensors,
    build_recipe,
    describe_recipe,
    history_length,
    ranks_in_job,
    recipe_name,
    slot_counts,
    this_rank,
    used_slots,
)
from ..format.stock_pickles import interleave_experts
from ..job import Load, Moment, counts, is_update_due, moment
from ..scale_updates import catch_up, evaluation
from ..scale_updates.buffers import (
    Meta,
    buffers_in,
    copy_into,
    copy_to_gpu,
    copy_to_host,
    reset,
    synchronize,
)
from ..scale_updates.catch_up import BACKLOG, POSITIONS, Backlog, Clock
from ..warnings import EARLY_STEP, EVALUATED, LOST_RANKS, NO_STATE, OTHER_RECIPE, warn_once
from . import fp8_weights

if TYPE_CHECKING:
    from ...module.base import TransformerEngineBaseModule
    from ...ops import BasicOperation
    from ...quantized_tensor import Quantizer

Layer: TypeAlias = "TransformerEngineBaseModule | BasicOperation"
Answer = TypeVar("Answer")

ATTENTION = "DotProductAttention"
# Under current scaling, attention's delayed slots are the last of its full 9 and 6.
_MIXED_ATTENTION_SLOTS = {"fwd": 3, "bwd": 2}
# Kinds of layer whose slots mean the same.
_SAME_LAYOUT = {"LayerNormLinear": "Linear"}
STASH = "global_fp8_buffer_pos_fwd_recompute"

# Every living layer, in the order of construction.
layers: weakref.WeakKeyDictionary[Layer, None] = weakref.WeakKeyDictionary()
_waiting_with_fp8_weights: weakref.WeakKeyDictionary[Layer, None] = weakref.WeakKeyDictionary()
_running_without_state: weakref.WeakKeyDictionary[Layer, None] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Status:
    """What a layer remembers beside its buffers."""

    # Whether the next pass must call `begin_pass`, and the next delayed one `begin_delayed_pass`.
    awaits_setup: bool = False
    awaits_delayed_pass: bool = True

    # The state that waits for the first FP8 pass. Buffers that hold it too have the last word.
    waiting: FP8State | None = None
    # While a new layer sets itself up: its provisional buffers, which a user may have written.
    constructed: Tensors | None = None

    # Of the latest load: the layer's name in it, and its moment.
    name: str = ""
    loaded_at: Moment | None = None
    loads: int = 0
    is_sync: bool = False
    was_given_state: bool = False
    has_state_without_weights: bool = False
    weight_scale_inv: tuple[float, ...] | None = None
    # Set by a load that had no key for the state, until a recipe needs some.
    load_without_state: Load | None = None
    has_run_without_state: bool = False
    # A layer is left out if it is given only its own empty entry, or if it is frozen after one load
    # and passed over by the next, as by that of an adapter.
    was_loaded_frozen: bool = False
    is_left_out: bool = False
    clock: Clock | None = None
    backlog: Backlog | None = None

    # Whether it has run in FP8 with gradients, or was only loaded with the state of one that had.
    trains: bool = False
    may_train: bool = False
    amaxes_before_evaluation: torch.Tensor | None = None
    kept_evaluation: bool = False

    # As in stock, no update reaches a copy of a registered layer. A load lets it train again.
    is_copy: bool = False
    frozen: str | None = None

    # Of an operation. A pass outside FP8 discards its state, which its FP8 weights go on using.
    has_run: bool = False
    is_discarded: bool = False
    parked: tuple[dict[str, Meta | None], dict[str, list[Quantizer]]] | None = None


class LayerState(abc.ABC):
    """A view of one layer's FP8 state. What must last is in the layer's `Status`."""

    def __init__(self, module: Layer) -> None:
        self.module, self.kind = module, _kind_of(module.__class__)
        self.status: Status = module._fp8_status

    @abc.abstractmethod
    def metas(self) -> list[Meta]:
        """Each ``fp8_meta`` that has a recipe state, the forward one first."""

    @abc.abstractmethod
    def delayed_slot_counts(self) -> dict[str, int] | None:
        """The slots that the layer has under DelayedScaling, if known."""

    @abc.abstractmethod
    def has_fp8_weights(self) -> bool:
        """Whether the layer's parameters are stored in FP8."""

    @abc.abstractmethod
    def has_run(self) -> bool:
        """Whether an FP8 pass has set the layer up."""

    @abc.abstractmethod
    def is_provisional(self) -> bool:
        """Whether it has recipe states that no quantizer uses."""

    @abc.abstractmethod
    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        """Put each direction's recipe state where the layer keeps it. With none, remove them."""

    @abc.abstractmethod
    def set_up(self) -> None:
        """Build the buffers of the live recipe, and put a waiting state into them."""

    def gathered_weight_slots(self) -> Container[int]:
        """Forward slots in which an amax may wait and still be the same on every rank."""
        return ()

    def buffers(self) -> Tensors:
        """The layer's own scales and amax histories."""
        return {key: buffer for meta in self.metas() for key, buffer in buffers_in(meta).items()}

    def is_running(self) -> bool:
        """Whether the buffers are those of the live recipe."""
        return self.status.waiting is None and self.has_run()

    def has_frozen_weights(self) -> bool:
        """Whether none of the layer's own parameters trains."""
        return not any(p is not None and p.requires_grad for p in self.module._parameters.values())

    def title(self) -> str:
        """How a message names the layer."""
        kind, name = type(self.module).__name__, self.status.name
        return f"{kind} {name!r}" if name else kind

    def set_name(self, name: str) -> None:
        """Called before a load, with the layer's name in the state dict. Messages use it."""
        self.status.name = name

    def load_count(self) -> int:
        """A number that rises whenever the layer is given a state, or reset by an empty one."""
        return self.status.loads

    def was_loaded(self) -> bool:
        """Whether a checkpoint has been loaded into the layer, with or without FP8 state."""
        return self.status.clock is not None

    def is_waiting(self) -> bool:
        """Whether a loaded state waits for the first FP8 pass."""
        return self.status.waiting is not None

    def allocate(self) -> None:
        """Build provisional buffers if the layer is constructed under delayed scaling."""
        if not self.metas() and (manager.is_fp8_enabled() or manager.with_fp8_parameters()):
            recipe, slots = manager.get_fp8_recipe(), self.delayed_slot_counts()
            if recipe.delayed() and slots:
                self.set_provisional(_build_recipe_states(recipe, slots, "cuda"))
                self.status.awaits_setup = True

    # Saving

    def snapshot(self) -> FP8State | None:
        """The state on the CPU, if the layer has any. Starts no collective."""
        status, buffers = self.status, self.buffers()
        if not buffers and status.waiting is None:
            return None
        synchronize(buffers)
        if status.waiting is None:
            state = self._describe(copy_to_host(buffers))
            if self.is_provisional():
                if not any(used_slots(state.tensors, way).any() for way in slot_counts(buffers)):
                    return None
        else:
            state = self._with_buffers(status.waiting)
            state.tensors, state.missed_updates = copy_to_host(state.tensors), None
            state.same_on = state.same_on if state.world_size == ranks_in_job() else None
        if status.backlog and not status.backlog.has_registered and not status.frozen:
            status.backlog.record_in(state)
        if status.amaxes_before_evaluation is not None and "amax_history_fwd" in state.tensors:
            state.tensors["amax_history_fwd"][0] = status.amaxes_before_evaluation
        if buffers and state.has_waiting_amaxes(self.gathered_weight_slots()):
            state.may_differ, state.same_on = True, None
        state.update_is_due = (is_update_due() and state.missed_updates is not None) or None
        state.world_size, state.per_rank = ranks_in_job(), False
        state.rank = this_rank() if state.may_differ else None
        state.trains, state.frozen = status.trains or status.may_train, status.frozen
        state.discarded = status.is_discarded or None
        has_weights = self.has_fp8_weights()
        state.weight_scale_inv = fp8_weights.scale_inverses(self.module) if has_weights else None
        return state

    def _describe(self, tensors: Tensors) -> FP8State:
        meta, direction = self.metas()[0], "fwd" if "scale_fwd" in tensors else "bwd"
        recipe_state = meta[f"scaling_{direction}"]
        inner_recipe = getattr(recipe_state, "_inner_delayed_scaling_recipe", None)
        recipe, group = catch_up.registration(meta) or (
            inner_recipe or meta.get("recipe") or recipe_state.recipe,
            meta.get("fp8_group"),
        )
        settings = describe_recipe(recipe)
        settings.update(amax_history_len=history_length(tensors), name=self._recipe_name())
        missed = (0, 0) if POSITIONS in meta and not self.status.frozen else None
        differs = not recipe.reduce_amax or (group is not None and group.size() < _holders())
        state = FP8State(self.kind, settings, missed, ranks_in_job(), differs, False, tensors)
        state.same_on = _range_of(group) if group and differs and recipe.reduce_amax else None
        return state

    def _recipe_name(self) -> str:
        """The name of the user's recipe. Attention keeps one of its own making beside it."""
        meta = self.metas()[0]
        recipe = meta.get("recipe") or meta["scaling_fwd"].recipe
        return recipe_name(recipe if recipe.custom() else meta.get("global_recipe", recipe))

    def _with_buffers(self, waiting: FP8State) -> FP8State:
        """A copy of the waiting state, with whatever has been written to the buffers since."""
        state, buffers, loaded = copy.copy(waiting), self.buffers(), waiting.tensors
        if slot_counts(buffers) == slot_counts(loaded):
            state.tensors = buffers
            if history_length(buffers) != history_length(loaded):
                # FP8 weights are tied to their buffers, which keep their own history length.
                state.tensors = {
                    key: torch.cat([own[: len(loaded[key])], loaded[key][len(own) :].to(own)])
                    for key, own in buffers.items()
                }
        return state

    # Loading

    def load(self, value: object, is_sync: bool = False) -> None:
        """Decode a saved state, check it, and apply it. A refused one changes nothing.

        A sync takes the state of another layer in this run, as a teacher takes its student's. It
        changes the values, and not whether this layer trains or takes part in updates.
        """
        with self._naming_the_layer():
            if (state := decode(value)) is not None:
                state = self._checked(state)
                # Inside an autocast, this run is still to make that update.
                if state.update_is_due and state.missed_updates and not is_sync:
                    forward, backward = state.missed_updates
                    state.missed_updates = forward + (not is_update_due()), backward
            self.apply(state, is_sync)

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except ExtraStateError as error:
            raise ExtraStateError(f"Cannot load FP8 state into {self.title()}: {error}") from error

    def _checked(self, state: FP8State) -> FP8State:
        """Refuse another layer's state, as far as that can be told without the live recipe."""
        kind, slots, own = state.module, slot_counts(state.tensors), self.delayed_slot_counts()
        if kind and _SAME_LAYOUT.get(kind, kind) != _SAME_LAYOUT.get(self.kind, self.kind):
            raise _foreign(f"was saved by a {kind}")
        is_delayed = state.recipe["name"] == "DelayedScaling"
        if is_delayed and own not in (None, slots) and slots != slot_counts(self.buffers()):
            if self.kind != ATTENTION or slots != _MIXED_ATTENTION_SLOTS:
                raise _foreign(f"has the slots {slots}, and this module has {own}")
        if kind is None:
            # Stock recorded less.
            if self.kind == "GroupedLinear" and is_delayed and slots == own:
                state = interleave_experts(state)
            state.may_differ |= state.has_waiting_amaxes(self.gathered_weight_slots())
            state.module, state.world_size = self.kind, max(state.world_size, ranks_in_job())
        if state.may_be_another_ranks():
            warn_once(LOST_RANKS, self.title())
        return state

    def apply(self, state: FP8State | None, is_sync: bool) -> None:
        """Apply a checked state, or wait with it for the first FP8 pass. None resets the layer."""
        status, buffers = self.status, self.buffers()
        synchronize(buffers)
        is_running = bool(buffers) and self.is_running()
        applies = state is not None and is_running and self._recipe_name() == state.recipe["name"]
        if state is not None and any(state.missed_updates or ()) and state.update_is_due:
            # Its amaxes have yet to be reduced, which the next pass does.
            applies &= ranks_in_job() == 1
        fits = applies and state is not None and self._fits_live_recipe(state, moment())
        with outside_inference_mode():
            if state is None:
                self._start_anew()
            elif fits:
                copy_into(buffers, state.tensors)
            elif not applies:
                self.wait_with(state)
        self._note_load(state, is_sync)
        if state is not None:
            self._open_backlog(status.waiting or state)
            if applies:
                self._resume_updates(state)
        synchronize(buffers)

    def _start_anew(self) -> None:
        # FP8 weights always have scales, so these were saved in high precision.
        if fp8_weights.delayed_weights(self.module):
            return
        self.status.waiting = self.status.backlog = None
        if self.is_provisional():
            self.set_provisional({})
        reset(self.buffers())
        for meta in self.metas():
            meta.pop(BACKLOG, None)
            catch_up.vacate(meta)

    def wait_with(self, state: FP8State) -> None:
        """Keep a state until the first FP8 pass. Meanwhile, buffers that fit it hold it."""
        slots, buffers = slot_counts(state.tensors), self.buffers()
        if self.metas() and not self.is_provisional():
            own = copy_to_host(state.tensors)
            if slots == slot_counts(buffers):
                copy_into(buffers, own)
                own = buffers if history_length(buffers) == history_length(own) else own
            for meta in self.metas():
                catch_up.vacate(meta)
        elif state.recipe["name"] == "DelayedScaling" and slots == self.delayed_slot_counts():
            settings = {**state.recipe, "amax_history_len": history_length(state.tensors)}
            templates = _recipe_states_without_buffers((*settings.items(),), (*slots.items(),))
            recipe_states = {way: copy.copy(template) for way, template in templates.items()}
            own = copy_to_gpu(state.tensors)
            for direction, built in recipe_states.items():
                built.scale, built.amax_history = (own[key] for key in TENSOR_KEYS[direction])
            self.set_provisional(recipe_states)
        else:
            own = copy_to_host(state.tensors)
            self.set_provisional({})
        self.status.waiting = dataclasses.replace(state, tensors=own)
        self.status.awaits_setup = True
        if self.has_fp8_weights():
            _waiting_with_fp8_weights[self.module] = None

    def _note_load(self, state: FP8State | None, is_sync: bool) -> None:
        status = self.status
        status.loads, status.loaded_at, status.is_sync = status.loads + 1, moment(), is_sync
        status.awaits_delayed_pass, status.has_state_without_weights = True, True
        status.was_given_state, status.has_run_without_state = state is not None, False
        status.load_without_state = status.amaxes_before_evaluation = None
        status.was_loaded_frozen, status.is_left_out = self.has_frozen_weights(), False
        status.weight_scale_inv = state.weight_scale_inv if state else None
        was_frozen = status.frozen or status.is_copy
        status.frozen = state.frozen if state else None
        if state and was_frozen:
            status.frozen = state.frozen or "until_trained"
        status.is_copy = status.kept_evaluation = False
        if not is_sync:
            if state is None or state.trains is False:
                status.trains = status.may_train = False
            elif status.clock is None and not self.has_run():
                status.may_train = True
            status.clock = Clock.of_present_load(self.has_run())
        # A step that was abandoned after its forward pass leaves scales stashed for recompute.
        for meta in self.metas():
            if STASH in meta and catch_up.has_place(meta):
                manager.quantization_state.fp8_tensors_recompute_buffer[meta[STASH]].clear()
            else:
                meta.pop(STASH, None)

    def load_own_entry(self, value: object) -> None:
        """Load an entry that was taken from this very layer.

        NeMo Automodel hands a new layer its own empty entry back where a checkpoint has none.
        """
        is_new = not self.status.loads and not self.metas()
        self.load(value)
        if is_new and self.status.waiting is None:
            self.status.is_left_out = True

    def note_passed_over(self) -> None:
        """Called for a load that has neither weights nor state for the layer, as an adapter's."""
        if self.has_frozen_weights() and not self.status.was_loaded_frozen:
            self.status.is_left_out = True

    def note_subclass_load(self, has_weights: bool) -> None:
        """Called when a subclass has loaded its extra state, which it does after any weights."""
        self.status.has_state_without_weights = not has_weights

    def note_load_without_state(self, load: Load | None = None) -> None:
        """Remember to warn, should the layer turn out to need a state that it was not given.

        `load` is the call of `load_state_dict`, in which no layer may turn out to have weights.
        Leave it out where weights are known to have been loaded.
        """
        status = self.status
        load = load or Load(has_weights=True)
        # A user may load the state apart, and its weights next.
        if not (status.has_state_without_weights and status.loaded_at == load.moment):
            status.load_without_state, status.awaits_delayed_pass = load, True
            status.weight_scale_inv, status.was_given_state = None, False
            if self.is_running():
                _running_without_state[self.module] = None
            status.clock = status.clock or Clock.of_present_load(self.has_run())

    def casting_weights(self) -> contextlib.AbstractContextManager[None]:
        """For writing the weights that belong to the state that has just been loaded."""
        self.status.has_state_without_weights = False
        if self.has_fp8_weights():
            fp8_weights.share_current_scales(self.module)
            # Otherwise the amax of the cast is all that the next scale can come from.
            if self.status.was_given_state:
                return fp8_weights.casting(self.module, self.status.weight_scale_inv)
        return contextlib.nullcontext()

    def _open_backlog(self, state: FP8State) -> None:
        """Count the updates that the layer misses until it registers."""
        status, earlier = self.status, self.status.backlog
        if self.metas() and catch_up.is_updated(self.metas()[0]):
            return
        if state is not status.waiting:
            state = dataclasses.replace(state, tensors=copy_to_host(state.tensors))
        takes_part = state.missed_updates is not None and not state.frozen
        if earlier and earlier.is_counting() and (takes_part or status.is_sync):
            if slot_counts(earlier.state.tensors) == slot_counts(state.tensors):
                earlier.restart(state)
                return
        status.backlog = None
        if status.is_sync:
            if any(state.missed_updates or ()):
                status.backlog = Backlog(state, Clock())
        elif takes_part and status.clock:
            status.backlog = Backlog(state, status.clock)
            if not any(POSITIONS in meta for meta in self.metas()):
                catch_up.enrol(status.backlog, earlier)

    def _fits_live_recipe(self, state: FP8State, loaded_at: Moment | None) -> bool:
        """Warn about what has changed since the save, and return whether the state fits."""
        buffers, saved, attention = self.buffers(), state.recipe, self.kind == ATTENTION
        live = self._describe(buffers).recipe if buffers else {"name": self._recipe_name()}
        slots, live_slots = slot_counts(state.tensors), slot_counts(buffers)
        if saved == live and slots == live_slots:
            return True
        changes = [
            f"{key} was {saved[key]}, and is {value}"
            for key, value in live.items()
            if saved.get(key, value) != value and (attention or key not in ("fp8_dpa", "fp8_mha"))
        ]
        built_in = "CustomRecipe" not in (saved["name"], live["name"])
        fits = slots == live_slots or (attention and built_in and slots.keys() == live_slots.keys())
        if buffers and not fits and saved["name"] == live["name"]:
            raise _foreign(f"has the slots {slots}, and this module has {live_slots}")
        if not buffers or (saved["name"] != live["name"] and not fits):
            # The uninterrupted run may change its recipe here too, and then stock says as much.
            cause = "; ".join(changes) or "it has no delayed scaling any more"
            warn_once(OTHER_RECIPE, cause, at=loaded_at, category=UserWarning)
        elif changes:
            warn_once(OTHER_RECIPE, "; ".join(changes), at=loaded_at)
        return fits

    def _resume_updates(self, state: FP8State) -> None:
        """Have updates reach the layer, now that its buffers hold a state, if they did then."""
        status, missed = self.status, state.missed_updates
        for meta in self.metas():
            meta.pop(BACKLOG, None)
            if catch_up.is_updated(meta) and (missed is not None or status.is_sync):
                if any(missed or ()) and (registered := catch_up.registration(meta)):
                    catch_up.replay(registered[0], buffers_in(meta), missed or (0, 0))
            elif POSITIONS in meta and not catch_up.has_place(meta):
                # An evaluation on one rank must not change what that rank reduces.
                status.frozen = status.frozen or "until_trained"
            else:
                catch_up.vacate(meta)
            if status.frozen:
                catch_up.freeze(meta)
            if status.backlog and not status.backlog.has_registered:
                meta[BACKLOG] = status.backlog

    # Passes

    def begin_setup(self, keeps_buffers: bool = False) -> None:
        """Drop provisional buffers, or leave them to be inherited, and keep their values."""
        status = self.status
        if status.waiting is not None:
            status.waiting = self._with_buffers(status.waiting)
        elif self.is_provisional():
            status.constructed = self.buffers()
        if self.is_provisional() and not keeps_buffers:
            self.set_provisional({})

    def finish_setup(self) -> None:
        """Put the values into the buffers that the layer has built for the live recipe."""
        status, state, buffers = self.status, self.status.waiting, self.buffers()
        fits = False
        if state is not None and self.metas():
            with self._naming_the_layer():
                fits = self._fits_live_recipe(state, status.loaded_at)
        elif status.constructed and slot_counts(status.constructed) == slot_counts(buffers):
            copy_into(buffers, status.constructed)
        status.waiting = status.constructed = None
        status.awaits_setup = False
        if state is not None and fits:
            copy_into(buffers, state.tensors)
            self._resume_updates(state)
        elif state is not None:
            status.backlog = status.frozen = None

    def note_fp8_pass(self) -> None:
        """Called when an FP8 pass under any recipe has set the layer up."""
        status = self.status
        status.awaits_delayed_pass = True
        self.start_clock()
        if manager.is_fp8_calibration():
            # It is there to find the scales.
            status.load_without_state = None
        self.warn_if_state_is_needed()

    def start_clock(self) -> None:
        """Called when a layer runs, as its model then is the one that trains."""
        for clock in (self.status.clock, self.status.backlog and self.status.backlog.clock):
            if clock:
                clock.start()

    def warn_if_state_is_needed(self) -> None:
        """Called when a layer that may have been loaded without state is about to use some."""
        load = self.status.load_without_state
        if load is not None and (buffers := self.buffers()):
            if self.kind != ATTENTION or self._describe(buffers).recipe["fp8_dpa"]:
                # A teacher may be given bare weights at every step.
                if load.has_weights and not self.status.has_run_without_state:
                    warn_once(NO_STATE, self.title(), at=load.moment)
                    self.status.has_run_without_state = True
                self.status.load_without_state = None

    def begin_delayed_pass(self, trains: bool) -> None:
        """Called before a pass under delayed scaling registers the layer, unless it is routine."""
        status = self.status
        if trains and not status.trains:
            if status.kept_evaluation:
                warn_once(EVALUATED, self.title(), at=status.loaded_at)
            status.trains = True
            evaluation.undo(self)
        if status.awaits_delayed_pass:
            self.warn_if_state_is_needed()
            self._register(trains)
        if not trains and not self.module.training and (status.trains or status.may_train):
            evaluation.note_pass(self)

    def _register(self, trains: bool) -> None:
        status, metas = self.status, self.metas()
        if status.is_copy:
            status.frozen = "always" if trains else status.frozen or "until_trained"
        elif status.frozen == "until_trained" and trains:
            status.frozen = None
            for meta in metas:
                meta.pop(POSITIONS, None)
        status.awaits_delayed_pass = status.frozen == "until_trained"
        for meta in metas:
            # Back from another recipe, it has new buffers.
            if catch_up.has_place(meta) and not catch_up.is_updated(meta):
                catch_up.vacate(meta)
            manager.add_fp8_tensors_to_global_buffer(meta)

    def register_early(self, recipe: Recipe, group: catch_up.Group) -> None:
        """Do what the first FP8 pass would, short of running."""
        outer = manager.get_autocast_state()
        manager.set_autocast_state((True, False, recipe, group, False, False))
        try:
            self.set_up()
            for meta in self.metas():
                manager.add_fp8_tensors_to_global_buffer(meta)
        finally:
            manager.set_autocast_state(outer)


def is_layer(module: torch.nn.Module) -> bool:
    """Whether a module is one of Transformer Engine's that can have FP8 state."""
    return module in layers


def living_layers() -> list[Layer]:
    """Safe on the thread of an `async_save`, beside which layers may be built."""
    return [module for reference in layers.keyrefs() if (module := reference()) is not None]


def before_fp8_autocast(recipe: Recipe) -> None:
    """A layer that a CUDA graph has captured makes no call of its own."""
    if _running_without_state and (recipe.delayed() or recipe.custom()):
        for module in list(_running_without_state):
            module._fp8_state().warn_if_state_is_needed()
            del _running_without_state[module]


def before_optimizer_step() -> None:
    """The step casts FP8 weights with their layers' scales, which must not be behind."""
    counts.optimizer_steps += 1
    for module in list(_waiting_with_fp8_weights) if _waiting_with_fp8_weights else ():
        own: LayerState = module._fp8_state()
        state, backlog = own.status.waiting, own.status.backlog
        weights = [p for p in module.parameters(False) if fp8_weights.has_delayed_scale(p)]
        if state is None or backlog is None or not any(p.requires_grad for p in weights):
            del _waiting_with_fp8_weights[module]
        elif backlog.counts()[0]:
            arguments = manager.quantization_state.autocast_arguments
            live = [arguments[key] for key in catch_up.keys_of_recipe(state)]
            if (recipe := own.metas()[0]["recipe"]).custom():
                live = [pair for pair in arguments.values() if pair[0] == recipe]
            if len(live) == 1 and catch_up.may_register_alone(backlog, live[0][1]):
                own.register_early(*live[0])
            elif any(weight.grad is not None for weight in weights):
                warn_once(EARLY_STEP, own.title(), at=own.status.loaded_at)


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Make tensors that can be written to later. The gradient mode stays as it is."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def cached_by_class(function: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """A parametrized module has a class of its own, by which `functools.cache` would keep it."""
    answers: weakref.WeakKeyDictionary[type, Answer] = weakref.WeakKeyDictionary()

    def cached(cls: type) -> Answer:
        answer = answers.get(cls)
        return answers.setdefault(cls, function(cls)) if answer is None else answer

    return cached


@cached_by_class
def _kind_of(cls: type) -> str:
    """The Transformer Engine class that a layer extends, such as "Linear" or "ops.BasicLinear"."""
    base = next(c for c in cls.__mro__ if c.__module__.startswith("transformer_engine."))
    return f"ops.{base.__name__}" if ".ops." in base.__module__ else base.__name__


def _holders() -> int:
    """The number of ranks that have any one layer. Megatron-Core's stages hold different ones."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is None or not megatron.model_parallel_is_initialized():
        return ranks_in_job()
    return ranks_in_job() // megatron.get_pipeline_model_parallel_world_size()


def _range_of(group: torch.distributed.ProcessGroup) -> tuple[int, int, int] | None:
    """The groups of a device mesh are ranges, which a header has room for."""
    ranks = torch.distributed.get_process_group_ranks(group)
    bounds = ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1
    return bounds if ranks == [*range(*bounds)] else None


def _build_recipe_states(
    recipe: Recipe, slots: dict[str, int], device: str
) -> dict[str, RecipeState]:
    return {
        way: RecipeState.create(recipe, mode=MODES[way], num_quantizers=count, device=device)
        for way, count in slots.items()
    }


# Building a recipe is slow, and the layers of a model have the same one.
@functools.lru_cache
def _recipe_states_without_buffers(
    settings: tuple[tuple[str, object], ...], slots: tuple[tuple[str, int], ...]
) -> dict[str, RecipeState]:
    return _build_recipe_states(build_recipe(dict(settings)), dict(slots), "meta")


def _foreign(cause: str) -> ExtraStateError:
    return ExtraStateError(
        f"the state {cause}. Build the model and its recipe as they were saved, or remove this"
        " _extra_state key to load the module without FP8 state."
    )
