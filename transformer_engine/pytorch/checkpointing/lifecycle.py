"""Save and restore one module's FP8 state.

    constructed --load--> waiting --first FP8 forward--> running
                          (the saved recipe)             (the live recipe; a load applies at once)

Only a forward pass knows the live recipe and amax group. Until then the buffers that construction
or a load builds are provisional. The first FP8 forward withdraws them, lets the module set itself
up as if it were fresh, and then fits the loaded values into the buffers that it made.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import torch

from ..quantization import FP8GlobalStateManager, RecipeState
from .fitting import check_live_recipe, check_owner, kind_of, write
from .formats import chosen_format, decode, no_state, to_tensor
from .incoming import Incoming
from .load import Load
from .missed_updates import BACKLOG_KEY, Backlog, registration
from .packing import pack, pack_with_values
from .state import (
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
            self.set_provisional(
                {
                    way: RecipeState.create(recipe, mode=MODES[way], num_quantizers=count)
                    for way, count in slots.items()
                }
            )
            self.progress.provisional = True
            self._await_forward(True)

    # Saving

    def get_extra_state(self) -> State | torch.Tensor:
        """A finished snapshot of the state, in the chosen form."""
        state = self.snapshot()
        if state is None:
            return no_state()
        form = chosen_format()
        if form == "dict":
            return state
        return to_tensor(state) if form == "tensor" else self.to_pickle(state)

    def snapshot(self) -> State | None:
        """The state on the CPU, if the module has any. Starts no collective."""
        progress, buffers = self.progress, self.buffers()
        _synchronize(buffers)
        if progress.loaded is not None:
            state = self._held(progress.loaded)
            tensors, values = pack_with_values(tensors_of(state))
            state["recipe"] = dict(state["recipe"])
            state["missed_updates"] = progress.backlog and progress.backlog.counts()
            state["world_size"] = max(state["world_size"], world_size())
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
            "may_differ": not recipe.reduce_amax or (group is not None and group.size() < ranks),
            "per_rank": False,
        }

    def _held(self, loaded: State) -> State:
        """The loaded state, with whatever has been written to the buffers since."""
        held = dict(loaded)
        if self.progress.in_buffers:
            for key, buffer in self.buffers().items():
                if not self.progress.provisional:
                    # FP8 weights are tied to their buffers, which keep their own history length.
                    length = len(loaded[key])
                    buffer = torch.cat([buffer[:length], loaded[key][len(buffer) :].to(buffer)])
                held[key] = buffer
        return held

    # Loading

    def loading_state_first(self) -> Incoming:
        """The context in which to run `torch.nn.Module._load_from_state_dict`."""
        return Incoming(self)

    def set_extra_state(self, value: Any) -> None:
        """Check a saved state in any form, and apply it."""
        incoming = vars(self.module).get("_fp8_incoming")
        if incoming and incoming.value is value:
            # This is the call after the parameters. A cast to FP8 weights has written an amax.
            if incoming.state is not None and self.has_fp8_weights():
                self.restore(incoming.state, incoming.load, incoming.name)
            return
        load, name = (incoming.load, incoming.name) if incoming else (Load(), "")
        try:
            state = decode(value)
            if state is not None:
                buffers = self.buffers()
                state = check_owner(state, self.kind, self.delayed_slot_counts(), buffers)
                if state["module"] is None:
                    self._note_waiting_amaxes(state)
                load.warn_if_ranks_differed(state)
                self.restore(state, load, name, buffers)
        except ExtraStateError as error:
            raise self._refusal(name, error) from error
        if incoming:
            incoming.value, incoming.state = value, state

    def restore(self, state: State, load: Load, name: str, buffers: Tensors | None = None) -> None:
        """Apply a checked state, or keep it for the first FP8 forward pass."""
        progress, buffers = self.progress, buffers or self.buffers()
        _synchronize(buffers)
        missed = state["missed_updates"]
        backlog = None if missed is None else Backlog(missed, load.clock)
        if buffers and self.is_running():
            self._apply_to_running(state, load, backlog, buffers)
            progress.loaded = None
        else:
            self._apply_to_waiting(state, load, buffers)
            # The caller may reuse its tensors.
            own = self.buffers() if progress.provisional else pack(tensors_of(state), "cpu")
            progress.loaded = {**state, **own, "per_rank": False}
        _synchronize(buffers)
        progress.backlog, progress.load, progress.name = backlog, load, name
        self._await_forward(progress.loaded is not None)

        # A step that was abandoned after its forward pass leaves scales stashed for recompute.
        if stashes := FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer:
            position = self.metas().get("fwd", {}).get("global_fp8_buffer_pos_fwd_recompute")
            if position is not None and position < len(stashes):
                stashes[position].clear()

    def _apply_to_waiting(self, state: State, load: Load, buffers: Tensors) -> None:
        progress, slots = self.progress, slot_counts(state)
        if not progress.provisional and self.metas():
            progress.in_buffers = slots == slot_counts(buffers)
            if progress.in_buffers:
                write(state, buffers)
        elif state["recipe"]["name"] == "DelayedScaling" and slots == self.delayed_slot_counts():
            if buffers and all(state[key].shape == buffers[key].shape for key in buffers):
                write(state, buffers)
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
        if registered and backlog and any(backlog.saved):
            load.warn_if_updates_are_lost(state, registered[0])
        write(state, buffers)
        for meta in metas:
            meta.pop(BACKLOG_KEY, None)
            if backlog and not registered:
                meta[BACKLOG_KEY] = backlog

    # The first FP8 forward pass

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
            write(progress.constructed, buffers)
        progress.loaded, progress.constructed = None, {}
        self._await_forward(False)

    def _drop_provisional(self) -> None:
        if self.progress.provisional:
            self.set_provisional({})
        self.progress.provisional = self.progress.in_buffers = False

    def _await_forward(self, awaits: bool) -> None:
        # A plain attribute, so that every later forward pass pays for one look-up only.
        vars(self.module)["_fp8_awaits_forward"] = awaits

    def _refusal(self, name: str, cause: ExtraStateError) -> ExtraStateError:
        module = " ".join(filter(None, (type(self.module).__name__, name and repr(name))))
        return ExtraStateError(f"Cannot load FP8 state into {module}: {cause}")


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
