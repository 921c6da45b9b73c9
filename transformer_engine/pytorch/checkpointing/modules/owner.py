"""Take snapshots of a module's FP8 state, and move it through its phases."""

import abc
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch

from ...quantization import FP8GlobalStateManager
from ..hooks import After, Before
from ..packing import copy_to_gpu, copy_to_host
from ..slots import copy_into, slot_counts, used_slots
from ..state import TENSOR_KEYS, ExtraStateError, FP8State, Tensors, ranks_in_job
from .fitting import check_live_recipe
from .lifecycle import Lifecycle, Origin, Phase, outside_inference_mode
from .reading import buffers_in, describe, kind_of, live_recipe_name
from .session import build_recipe_states

before_snapshot = Before()  # (owner)
after_snapshot = After()  # (owner, state or None), returning the state to save
before_pass = Before()  # (owner), in a pass that `await_pass` has asked for
after_pass = After()  # (owner, whether it trains)
before_setup = Before()  # (owner)
after_apply = After()  # (owner, state)
after_fit = After()  # (owner, state), once the live recipe's buffers hold it


class Owner(abc.ABC):
    """A view of one module that has FP8 state. What must last is kept on the module."""

    # Over how many ranks the modules are spread, so that each holds only some of them.
    pipeline_stages: Callable[[], int] = staticmethod(lambda: 1)

    def __init__(self, module: Any) -> None:
        self.module, self.kind = module, kind_of(module.__class__)

    @abc.abstractmethod
    def metas(self) -> list[dict[str, Any]]:
        """Each ``fp8_meta`` that has a recipe state, the forward one first."""

    @abc.abstractmethod
    def delayed_slot_counts(self) -> dict[str, int] | None:
        """The slots that the module has under DelayedScaling, if known."""

    @abc.abstractmethod
    def has_fp8_weights(self) -> bool:
        """Whether the module's parameters are stored in FP8."""

    @abc.abstractmethod
    def is_provisional(self) -> bool:
        """Whether it has recipe states that no quantizer uses."""

    @abc.abstractmethod
    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        """Put each direction's recipe state where the module keeps it. With none, remove them."""

    def gathered_weight_slots(self) -> Container[int]:
        """Forward slots in which an amax may wait and still be the same on every rank."""
        return ()

    @property
    def lifecycle(self) -> Lifecycle:
        """The module's record. Only `enter` changes it."""
        return self.module._fp8_lifecycle

    @property
    def phase(self) -> Phase:
        """Where the module stands."""
        return self.lifecycle.phase

    def enter(self, phase: Phase, **record: Any) -> None:
        """Make a transition."""
        transitions = self.lifecycle.transitions + 1
        vars(self.module)["_fp8_lifecycle"] = Lifecycle(phase, transitions=transitions, **record)
        self.await_pass("setup", self.needs_setup())

    def needs_setup(self) -> bool:
        """Whether the buffers are not yet those of the live recipe."""
        return self.lifecycle.phase is Phase.WAITING or self.is_provisional()

    def await_pass(self, reason: str, wanted: bool) -> None:
        """Have passes call `begin_pass` while there is a reason. Others pay for one look-up."""
        reasons = self.module._fp8_awaits_pass
        if wanted != (reason in reasons):
            vars(self.module)["_fp8_awaits_pass"] = tuple({*reasons} ^ {reason})

    def buffers(self) -> Tensors:
        """The module's own scales and amax histories."""
        return {key: buffer for meta in self.metas() for key, buffer in buffers_in(meta).items()}

    def describe(self, tensors: Tensors) -> FP8State:
        """The state that the module has if its buffers hold these values."""
        return describe(
            self.metas()[0], self.kind, tensors, ranks_in_job() // self.pipeline_stages()
        )

    def title(self, name: str) -> str:
        """How a message names the module."""
        kind = type(self.module).__name__
        return f"{kind} {name!r}" if name and name != kind else kind

    def refusal(self, name: str, cause: ExtraStateError) -> ExtraStateError:
        """The error, with the module's name in it."""
        return ExtraStateError(f"Cannot load FP8 state into {self.title(name)}: {cause}")

    def snapshot(self) -> FP8State | None:
        """The state on the CPU, if the module has any. Starts no collective."""
        before_snapshot.run(self)
        state = self._read()
        for hook in after_snapshot:
            state = hook(self, state)
        return state

    def _read(self) -> FP8State | None:
        buffers = self.buffers()
        _synchronize(buffers)
        if self.lifecycle.phase is Phase.WAITING:
            state = self._waiting_state()
            ranks = max(state.world_size, ranks_in_job())
            state = replace(state, world_size=ranks, tensors=copy_to_host(state.tensors))
            return self.mark_waiting_amaxes(state) if buffers else state
        if not buffers:
            return None
        tensors = copy_to_host(buffers)
        if self.is_provisional() and not any(
            used_slots(tensors, d).any() for d in slot_counts(tensors)
        ):
            return None
        return self.mark_waiting_amaxes(self.describe(tensors))

    def mark_waiting_amaxes(self, state: FP8State) -> FP8State:
        """Amaxes that have not been reduced make ranks differ."""
        if not state.may_differ and state.has_waiting_amaxes(self.gathered_weight_slots()):
            return replace(state, may_differ=True)
        return state

    def _waiting_state(self) -> FP8State:
        """The loaded state, with whatever has been written to the buffers since."""
        state: Any = self.lifecycle.held
        buffers, loaded = self.buffers(), state.tensors
        if slot_counts(buffers) != slot_counts(loaded):
            return state
        if not self.is_provisional():
            # FP8 weights are tied to their buffers, which keep their own history length.
            buffers = {
                key: torch.cat([own[: len(loaded[key])], loaded[key][len(own) :].to(own)])
                for key, own in buffers.items()
            }
        return replace(state, tensors=buffers)

    def allocate(self) -> None:
        """Build provisional buffers if the module is constructed under delayed scaling."""
        manager = FP8GlobalStateManager
        if not self.metas() and (manager.is_fp8_enabled() or manager.with_fp8_parameters()):
            recipe, slots = manager.get_fp8_recipe(), self.delayed_slot_counts()
            if recipe.delayed() and slots:
                self.set_provisional(build_recipe_states(recipe, slots, "cuda"))
                self.enter(Phase.FRESH)

    def apply(self, state: FP8State, origin: Origin) -> None:
        """Apply a checked state, or wait with it for the first FP8 pass."""
        buffers, fits = self.buffers(), False
        _synchronize(buffers)
        if buffers and self.phase is Phase.RUNNING:
            fits = self._fit(state, origin)
            self.enter(Phase.RUNNING, origin=origin)
        else:
            with outside_inference_mode():
                self._wait_with(state, origin)
        _synchronize(buffers)
        after_apply.run(self, state)
        if fits:
            after_fit.run(self, state)

    def _wait_with(self, state: FP8State, origin: Origin) -> None:
        slots = slot_counts(state.tensors)
        if self.metas() and not self.is_provisional():
            if slots == slot_counts(buffers := self.buffers()):
                copy_into(buffers, state.tensors)
            own = copy_to_host(state.tensors)
        elif state.recipe["name"] == "DelayedScaling" and slots == self.delayed_slot_counts():
            recipe_states, own = origin.session.recipe_states(state), copy_to_gpu(state.tensors)
            for direction, built in recipe_states.items():
                scale_key, history_key = TENSOR_KEYS[direction]
                built.scale, built.amax_history = own[scale_key], own[history_key]
            self.set_provisional(recipe_states)
        else:
            self._drop_provisional()
            own = copy_to_host(state.tensors)
        self.enter(Phase.WAITING, held=replace(state, tensors=own, per_rank=False), origin=origin)

    def _fit(self, state: FP8State, origin: Origin) -> bool:
        buffers = self.buffers()
        live = (
            self.describe(buffers).recipe
            if buffers
            else {"name": live_recipe_name(self.metas()[0])}
        )
        fits = check_live_recipe(state, self.kind, live, buffers, origin.session)
        if fits:
            copy_into(buffers, state.tensors)
        return fits

    def begin_pass(self, set_up: Callable[[], None] | None, trains: bool) -> None:
        """Called by an awaited pass. `set_up` builds the live recipe's buffers."""
        before_pass.run(self)
        if set_up and self.needs_setup():
            # Later passes and loads write to what is built here.
            with outside_inference_mode():
                set_up()
        self.await_pass("setup", self.needs_setup())
        after_pass.run(self, trains)

    def begin_setup(self, bequeath: bool = False) -> None:
        """Drop provisional buffers, or leave them to be inherited, and keep their values."""
        if self.needs_setup():
            before_setup.run(self)
            if self.lifecycle.phase is Phase.WAITING:
                self.enter(Phase.WAITING, held=self._waiting_state(), origin=self.lifecycle.origin)
            else:
                self.enter(Phase.FRESH, constructed=self.buffers())
            if not bequeath:
                self._drop_provisional()

    def finish_setup(self) -> None:
        """Put the values into the buffers that the module has built."""
        state, origin, fits = self.lifecycle.held, self.lifecycle.origin, False
        if state and origin and self.metas():
            try:
                fits = self._fit(state, origin)
            except ExtraStateError as error:
                raise self.refusal(origin.name, error) from error
        elif slot_counts(self.lifecycle.constructed) == slot_counts(buffers := self.buffers()):
            copy_into(buffers, self.lifecycle.constructed)
        self.enter(Phase.RUNNING, origin=origin)
        if fits:
            after_fit.run(self, state)

    def _drop_provisional(self) -> None:
        if self.is_provisional():
            self.set_provisional({})


def _synchronize(buffers: Tensors) -> None:
    """Wait for every stream, as the last or the next step may run on any of them."""
    if buffers:
        torch.cuda.synchronize(next(iter(buffers.values())).get_device())
