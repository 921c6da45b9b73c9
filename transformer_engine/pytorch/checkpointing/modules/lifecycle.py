"""Save and restore one module's FP8 state.

    constructed --load--> waiting --first FP8 forward--> running
                          (the saved recipe)             (the live recipe; a load applies at once)

Only a forward pass knows the live recipe and amax group. Until then the buffers that construction
or a load builds are provisional. The first FP8 forward withdraws them, lets the module set itself
up as if it were fresh, and then fits the loaded values into the buffers that it made.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch

from ...export import is_in_onnx_export_mode
from ...quantization import FP8GlobalStateManager, RecipeState
from .. import activity, callers
from ..entries.link import Link
from ..entries.saved_state import wrap
from ..entries.state_tensor import MissingState, StateTensor
from ..forms.codec import decode, is_absent, is_native, no_state, to_tensor
from ..forms.switch import chosen_format
from ..fp8_weights import is_sharded, warn_if_dequantizing_loses_scales
from ..packing import copy_into, pack, pack_with_values
from ..state import (
    FORMAT_VERSION,
    META_KEYS,
    MODES,
    TENSOR_KEYS,
    ExtraStateError,
    State,
    Tensors,
    describe_recipe,
    has_waiting_amaxes,
    history_length,
    recipe_name,
    slot_counts,
    tensors_of,
    used_slots,
    world_size,
)
from .fitting import ATTENTION, check_live_recipe, check_owner, kind_of
from .hazards import warn_of_hazards
from .incoming import Incoming, check_loaded_weights, has_unchecked_weights, receive_load_in_place
from .load import Load
from .missed_updates import BACKLOG_KEY, Backlog
from .roster import REGISTERED_SCALE_KEY, is_updated, registration, stand_in_values

_STASH_KEY = "global_fp8_buffer_pos_fwd_recompute"


@dataclasses.dataclass
class Lack:
    """A load that has given a module no FP8 state."""

    load: Load
    name: str
    is_key_missing: bool
    # Whether the module has trained since any moment at which it had no state.
    had_state: bool


@dataclasses.dataclass
class Progress:
    """Where a module stands in the diagram above."""

    provisional: bool = False
    # Operations only: whether one is running, and what it saves after it has discarded its state.
    running: bool = False
    discarded: State | None = None
    # The buffers from construction, while the module sets itself up.
    constructed: Tensors = dataclasses.field(default_factory=dict)
    # The loaded state, while the module is waiting.
    loaded: State | None = None
    # Whether the buffers hold it too. If so, they have the last word.
    in_buffers: bool = False
    backlog: Backlog | None = None
    load: Load | None = None
    name: str = ""
    loaded_at: tuple[int, ...] = ()
    lack: Lack | None = None
    # Whether the updates go to other buffers than the module's, as they do for a deep copy.
    must_register_anew: bool = False
    # Operations only: whether the loaded state is from after a discard.
    was_loaded_discarded: bool = False
    has_sharded_weights: bool = False


class FP8State(abc.ABC):
    """A view of one module. What must last is kept on the module, so that it is copied with it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.kind = kind_of(module.__class__)
        if "_fp8_progress" not in vars(module):
            vars(module)["_fp8_progress"] = Progress()
        self.progress: Progress = module._fp8_progress

    @abc.abstractmethod
    def metas(self) -> dict[str, dict[str, Any]]:
        """The ``fp8_meta`` of each direction that has a recipe state."""

    @abc.abstractmethod
    def delayed_slot_counts(self) -> dict[str, int] | None:
        """The slots that the module has under DelayedScaling, if known."""

    @abc.abstractmethod
    def has_fp8_weights(self) -> bool:
        """Whether the module's parameters are stored in FP8."""

    @abc.abstractmethod
    def is_running(self) -> bool:
        """Whether an FP8 forward pass has set the module up."""

    @abc.abstractmethod
    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        """Put recipe states where the module keeps them, or with none, remove them."""

    @abc.abstractmethod
    def to_pickle(self, state: State) -> torch.Tensor:
        """The state as earlier releases saved it for this kind of module."""

    def gathered_weight_slots(self) -> Container[int]:
        """Forward slots in which an amax may wait and still be the same on every rank."""
        return ()

    def buffers(self) -> Tensors:
        """The module's own scales and amax histories."""
        buffers = {}
        for way, meta in self.metas().items():
            recipe_state = meta[META_KEYS[way]]
            scale = getattr(recipe_state, "scale", None)
            if scale is not None:
                scale_key, history_key = TENSOR_KEYS[way]
                buffers[scale_key], buffers[history_key] = scale, recipe_state.amax_history
        return buffers

    # Construction

    def allocate(self) -> None:
        """Build provisional buffers if the module is constructed under delayed scaling."""
        manager = FP8GlobalStateManager
        if self.metas() or not (manager.is_fp8_enabled() or manager.with_fp8_parameters()):
            return
        recipe, slots = manager.get_fp8_recipe(), self.delayed_slot_counts()
        if recipe.delayed() and slots:
            self.set_provisional({
                way: RecipeState.create(recipe, mode=MODES[way], num_quantizers=count)
                for way, count in slots.items()
            })
            self.progress.provisional = True
            self.update_forward_hook()

    # Saving

    def get_extra_state(self) -> State | torch.Tensor:
        """A finished snapshot of the state, in the chosen form."""
        receive_load_in_place(self)
        check_loaded_weights(self.module, is_last_check=False)
        state = self.snapshot()
        warn_of_hazards(self, has_state=state is not None)
        if state is None:
            return no_state()
        form = chosen_format() or "dict"
        if form == "dict":
            return state
        return to_tensor(state) if form == "tensor" else self.to_pickle(state)

    def make_entry(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Turn the state that the module has just put into a state dict into what DCP can load."""
        key = f"{prefix}_extra_state"
        value: Any = state_dict.get(key)
        # Only a tensor can take any checkpoint, and a new model's state dict is there to be loaded.
        if is_native(value) and self._is_new() and chosen_format() is None:
            value = to_tensor(value)
        if is_native(value):
            state_dict[key] = wrap(value)
            entry = state_dict[key][1]
        elif _is_bytes(value) and not is_in_onnx_export_mode():
            entry = state_dict[key] = value.as_subclass(StateTensor)
        else:
            return
        if self.delayed_slot_counts():
            link = Link(self.module, prefix[:-1] or type(self.module).__name__)
            link.attach(entry)
            link.watch_weights(state_dict, prefix)
            if self._is_new() and callers.is_loading_pretrained():
                self.note_lack(Load.of(self.module), link.name, is_key_missing=False)
            if (
                self.has_fp8_weights()
                and self.is_running()
                and callers.will_dequantize(self._is_sharded())
            ):
                warn_if_dequantizing_loses_scales(self.module, link.name)

    def _is_sharded(self) -> bool:
        return any(map(is_sharded, self.module._parameters.values()))

    def _is_new(self) -> bool:
        progress = self.progress
        return not self.is_running() and progress.load is None and progress.discarded is None

    def snapshot(self) -> State | None:
        """The state on the CPU, if the module has any. Starts no collective."""
        progress, buffers = self.progress, self.buffers()
        _synchronize(buffers)
        if progress.loaded is not None:
            state = self._waiting_state(progress.loaded)
            tensors, values = pack_with_values(tensors_of(state))
        elif buffers:
            state = self.describe(buffers)
            tensors, values = pack_with_values(buffers)
        else:
            return None
        state.update(tensors)
        if progress.loaded is None or progress.in_buffers:
            self._note_waiting_amaxes(state, values)
        if progress.provisional and progress.loaded is None and _is_untouched(state):
            return None
        return state

    def _waiting_state(self, loaded: State) -> State:
        state, backlog = self._held(loaded), self.progress.backlog
        state["recipe"] = dict(state["recipe"])
        state["missed_updates"] = backlog and backlog.counts()
        state["world_size"] = max(state["world_size"], world_size())
        # Other ranks may have run this module meanwhile.
        stand_ins = backlog and stand_in_values(FP8GlobalStateManager, backlog, state["recipe"])
        if stand_ins and len(stand_ins) == 1:
            state.update(stand_ins[0], missed_updates=(0, 0))
        elif stand_ins:
            state["may_differ"] = True
        return state

    def _note_waiting_amaxes(self, state: State, values: Sequence[float] = ()) -> None:
        if not state["may_differ"]:
            state["may_differ"] = has_waiting_amaxes(state, self.gathered_weight_slots(), values)

    def describe(self, buffers: Tensors) -> State:
        """The plain values of the state in the module's buffers."""
        way = "fwd" if "scale_fwd" in buffers else "bwd"
        meta = self.metas()[way]
        registered = registration(FP8GlobalStateManager, meta)
        recipe, group = registered or (
            getattr(meta[META_KEYS[way]], "_inner_delayed_scaling_recipe", None)
            or meta.get("recipe")
            or meta[META_KEYS[way]].recipe,
            meta.get("fp8_group"),
        )
        description = describe_recipe(recipe)
        description["amax_history_len"] = history_length(buffers)
        description["name"] = _recipe_name(meta)
        ranks, backlog = world_size(), self.progress.backlog
        up_to_date = registered or FP8GlobalStateManager.get_buffer_info() in meta
        return {
            "version": FORMAT_VERSION,
            "module": self.kind,
            "recipe": description,
            "missed_updates": (0, 0) if up_to_date else backlog and backlog.counts(),
            "world_size": ranks,
            "may_differ": not recipe.reduce_amax or _is_partial(group, ranks),
            "per_rank": False,
        }

    def _held(self, loaded: State) -> State:
        """The loaded state, with whatever has been written to the buffers since."""
        held = dict(loaded)
        if self.progress.in_buffers:
            self._warn_of_early_step(loaded)
            for key, buffer in self.buffers().items():
                if not self.progress.provisional:
                    # FP8 weights are tied to their buffers, which keep their own history length.
                    length = len(loaded[key])
                    buffer = torch.cat([buffer[:length], loaded[key][len(buffer) :].to(buffer)])
                held[key] = buffer
        return held

    def _warn_of_early_step(self, loaded: State) -> None:
        progress, history = self.progress, self.buffers().get("amax_history_fwd")
        if self.has_fp8_weights() and progress.load and progress.backlog and history is not None:
            if progress.backlog.counts()[0] and not history[0].cpu().equal(
                loaded["amax_history_fwd"][0].cpu()
            ):
                progress.load.warn_of_early_step(self.title(progress.name))

    # Loading

    def loading_state_first(self) -> Incoming:
        """The context in which to run `torch.nn.Module._load_from_state_dict`."""
        return Incoming(self)

    def set_extra_state(self, value: Any) -> None:
        """Check a saved state in any form, and apply it."""
        incoming = vars(self.module).get("_fp8_incoming")
        if incoming is None:
            Incoming(self).load_without_weights(value)
        elif incoming.value is not value:
            incoming.state = self.take(value, incoming.load, incoming.name)
            incoming.value = value

    def take(self, value: Any, load: Load, name: str) -> State | None:
        """Decode, check and apply a state. Returns it, unless the value holds none."""
        try:
            state = decode(value.plain() if isinstance(value, StateTensor) else value)
            if state is None:
                self.note_lack(load, name, isinstance(value, MissingState) or is_absent(value))
                return None
            buffers = self.buffers()
            state = check_owner(state, self.kind, self.delayed_slot_counts(), buffers)
            if state["module"] is None:
                self._note_waiting_amaxes(state)
            load.warn_if_ranks_differed(state)
            self.restore(state, load, name, buffers)
        except ExtraStateError as error:
            raise self._refusal(name, error) from error
        load.has_state = True
        return state

    def note_lack(self, load: Load, name: str, is_key_missing: bool) -> None:
        """Remember to warn, should the module turn out to need the state that it was not given."""
        if self.is_running():
            load.start_clock()
        if self.delayed_slot_counts() and self.progress.loaded_at != activity.moment():
            load.has_weights_without_key |= is_key_missing and bool(self.module._parameters)
            had_state = self.is_running() and bool(self.buffers())
            self._set_lack(Lack(load, name, is_key_missing, had_state))
            if had_state:
                activity.visit_at_next_autocast(self.module)

    def _set_lack(self, lack: Lack | None) -> None:
        self.progress.lack = lack
        vars(self.module)["_fp8_lacks_state"] = lack is not None

    def warn_if_state_is_lacking(self) -> None:
        """Called when an FP8 pass of the module is set up."""
        lack, buffers = self.progress.lack, self.buffers()
        if lack is None:
            return
        lack.load.clock.start()
        if not buffers or (
            self.kind == ATTENTION and not self.describe(buffers)["recipe"]["fp8_dpa"]
        ):
            return
        if lack.is_key_missing:
            is_lost = lack.load.has_weights_without_key
        else:
            # Beside others that have state, an empty one says that this module had not run yet.
            is_lost = lack.had_state or not lack.load.has_state
        # Calibration is there to find the scales.
        if is_lost and not FP8GlobalStateManager.is_fp8_calibration():
            lack.load.warn_of_lacking_state(self.title(lack.name))
        self._set_lack(None)

    def before_optimizer_step(self) -> None:
        """Called until that autocast."""
        receive_load_in_place(self)

    def before_autocast(self, recipe: Any) -> None:
        """Called at the first autocast after a state dict was taken or loaded."""
        receive_load_in_place(self, is_last_chance=True)
        check_loaded_weights(self.module, is_last_check=True)
        self.update_forward_hook()
        lack = self.progress.lack
        if lack is not None and lack.had_state and recipe and (recipe.delayed() or recipe.custom()):
            self.warn_if_state_is_lacking()

    def restore(self, state: State, load: Load, name: str, buffers: Tensors | None = None) -> None:
        """Apply a checked state, or keep it for the first FP8 forward pass."""
        progress, buffers = self.progress, buffers or self.buffers()
        _synchronize(buffers)
        if self.is_running():
            load.start_clock()
        roster, missed = FP8GlobalStateManager.quantization_state.roster, state["missed_updates"]
        backlog = None if missed is None else Backlog(missed, load.clock)
        if buffers and self.is_running():
            self._apply_to_running(state, load, backlog, buffers)
            progress.loaded = None
            # CUDA graph capture sets a module up, and does not register it.
            if backlog and FP8GlobalStateManager.get_buffer_info() not in self.metas().popitem()[1]:
                roster.enrol(self.module, backlog, {**state, **pack(tensors_of(state), "cpu")})
        else:
            with outside_inference_mode():
                self._apply_to_waiting(state, load, buffers)
                # The caller may reuse its tensors.
                own = self.buffers() if progress.provisional else pack(tensors_of(state), "cpu")
            progress.loaded = {**state, **own, "per_rank": False}
            if backlog:
                roster.enrol(self.module, backlog, progress.loaded)
        _synchronize(buffers)
        progress.backlog = backlog
        self.note_restored(load, name)

        # A step that was abandoned after its forward pass leaves scales stashed for recompute.
        meta = self.metas().get("fwd", {})
        if _STASH_KEY in meta and is_updated(FP8GlobalStateManager, meta):
            FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer[
                meta[_STASH_KEY]
            ].clear()
        else:
            meta.pop(_STASH_KEY, None)

    def note_restored(self, load: Load, name: str) -> None:
        """Called when a load has given the module a state."""
        progress = self.progress
        progress.load, progress.name, progress.loaded_at = load, name, activity.moment()
        vars(self.module)["_fp8_loads"] = getattr(self.module, "_fp8_loads", 0) + 1
        self._set_lack(None)
        self.update_forward_hook()

    def _apply_to_waiting(self, state: State, load: Load, buffers: Tensors) -> None:
        progress, slots = self.progress, slot_counts(state)
        if not progress.provisional and self.metas():
            progress.in_buffers = slots == slot_counts(buffers)
            if progress.in_buffers:
                copy_into(buffers, state)
        elif state["recipe"]["name"] == "DelayedScaling" and slots == self.delayed_slot_counts():
            if buffers and all(state[key].shape == buffers[key].shape for key in buffers):
                copy_into(buffers, state)
            else:
                self.set_provisional(load.build_recipe_states(state))
            progress.provisional = progress.in_buffers = True
        else:
            self._drop_provisional()

    def _apply_to_running(
        self, state: State, load: Load, backlog: Backlog | None, buffers: Tensors
    ) -> None:
        metas = list(self.metas().values())
        live = self.describe(buffers)["recipe"] if buffers else {"name": _recipe_name(metas[0])}
        if not check_live_recipe(state, self.kind, live, buffers, load):
            return
        registered = registration(FP8GlobalStateManager, metas[0])
        if not is_updated(FP8GlobalStateManager, metas[0]):
            registered = None
            self.progress.must_register_anew = FP8GlobalStateManager.get_buffer_info() in metas[0]
        if registered and backlog and any(backlog.saved):
            load.warn_if_updates_are_lost(state, registered[0])
        copy_into(buffers, state)
        for meta in metas:
            meta.pop(BACKLOG_KEY, None)
            if backlog and not registered:
                meta[BACKLOG_KEY] = backlog

    # The first FP8 forward pass

    def needs_setup(self) -> bool:
        """Whether the buffers are not yet those of the live recipe."""
        return self.progress.loaded is not None or self.progress.provisional

    def before_forward(self, set_up: Callable[[], None] | None, trains: bool) -> None:
        """Have `set_up` build the live recipe's buffers, and put the loaded values into them."""
        receive_load_in_place(self)
        check_loaded_weights(self.module, is_last_check=True)
        if set_up and self.needs_setup():
            # Later passes and loads write to what is built here.
            with outside_inference_mode():
                set_up()
        # An evaluation on one rank must not change what that rank reduces.
        manager = FP8GlobalStateManager
        if self.progress.must_register_anew and trains and manager.is_fp8_enabled():
            self.progress.must_register_anew = False
            for meta in self.metas().values():
                meta.pop(manager.get_buffer_info(), None)
                meta.pop(REGISTERED_SCALE_KEY, None)
            for meta in () if manager.fp8_graph_capturing() else self.metas().values():
                manager.add_fp8_tensors_to_global_buffer(meta)
        self.update_forward_hook()

    def withdraw(self) -> None:
        """Take the values out of the buffers, before the module sets itself up."""
        progress = self.progress
        if progress.loaded is not None:
            progress.loaded = self._held(progress.loaded)
        elif progress.provisional:
            progress.constructed = self.buffers()
        self._drop_provisional()

    def settle(self) -> None:
        """Put the values back, after the module has set itself up."""
        progress, buffers = self.progress, self.buffers()
        if progress.loaded is not None and progress.load is not None and self.metas():
            progress.load.clock.start()
            try:
                self._apply_to_running(progress.loaded, progress.load, progress.backlog, buffers)
            except ExtraStateError as error:
                raise self._refusal(progress.name, error) from error
        elif slot_counts(progress.constructed) == slot_counts(buffers):
            copy_into(buffers, progress.constructed)
        progress.loaded, progress.constructed = None, {}

    def _drop_provisional(self) -> None:
        if self.progress.provisional:
            self.set_provisional({})
        self.progress.provisional = self.progress.in_buffers = False

    def update_forward_hook(self, expects_load: bool = False) -> None:
        """A plain attribute, so that every later forward pass pays for one look-up only."""
        is_needed = expects_load or self.needs_setup() or self.progress.must_register_anew
        vars(self.module)["_fp8_awaits_forward"] = is_needed or has_unchecked_weights(self.module)

    def title(self, name: str) -> str:
        """How a message names the module."""
        kind = type(self.module).__name__
        return f"{kind} {name!r}" if name and name != kind else kind

    def _refusal(self, name: str, cause: ExtraStateError) -> ExtraStateError:
        return ExtraStateError(f"Cannot load FP8 state into {self.title(name)}: {cause}")


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Make tensors that can be written to later. The gradient mode stays as it is."""
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield


def _is_bytes(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor  # pylint: disable=unidiomatic-typecheck
    return is_plain and value.dtype == torch.uint8 and value.dim() == 1


def _is_partial(group: Any, ranks: int) -> bool:
    """Whether an amax group lacks some of the ranks that hold a module."""
    return group is not None and group.size() < ranks // callers.pipeline_stages()


def _recipe_name(meta: dict[str, Any]) -> str:
    recipe = meta.get("recipe") or meta["scaling_fwd"].recipe
    # Attention keeps a recipe of its own making beside the user's.
    return recipe_name(recipe if recipe.custom() else meta.get("global_recipe", recipe))


def _synchronize(buffers: Tensors) -> None:
    """Wait for every stream, as the last or the next step may run on any of them."""
    for buffer in buffers.values():
        torch.cuda.synchronize(buffer.get_device())
        break


def _is_untouched(state: State) -> bool:
    return not any(used_slots(state, way).any() for way in slot_counts(state))
