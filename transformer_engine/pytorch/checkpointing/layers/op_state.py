"""The FP8 state of a fusible operation.

Each direction has its own ``fp8_meta``, and upstream discards both in a pass outside FP8. In two
cases they are parked instead, and go on being saved and loaded until the next FP8 pass:

- The pass is an evaluation of an operation that trains, which leaves no trace.
- FP8 weights go on using the discarded scales. Under FSDP2 the next FP8 pass takes those up again,
  as the shards stay tied to them. Elsewhere it starts anew, as on stock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ...quantization import RecipeState
from .. import migrations
from ..format.state import MODES, FP8State, Values
from ..scale_updates.buffers import Meta
from . import passes
from .fp8_weights import delayed_weights
from .layer_state import LayerState
from .lifecycle import Phase
from .records import Parked
from .view import outside_inference_mode
from .waiting import wait_with


class OperationState(LayerState):
    """`LayerView` describes the methods that have no docstring here."""

    def _recipe_states(self) -> Parked:
        """The operation's metas and quantizers, whether they are parked or not."""
        module = self.module
        # A pass that torch.compile has traced may have built new ones without a call of ours.
        if self.records.parked is not None and module._fp8_metas is None:
            return self.records.parked
        return Parked(module._fp8_metas, module._quantizers, is_discarded=False)

    def metas(self) -> list[Meta]:
        metas = self.module._fp8_metas
        if metas is None and self.records.parked is not None:
            metas = self.records.parked.metas
        return [meta for meta in metas.values() if meta] if metas else []

    def delayed_slot_counts(self) -> dict[str, int]:
        counts = {direction: self.module.num_quantizers(mode) for direction, mode in MODES.items()}
        return {direction: count for direction, count in counts.items() if count}

    def has_fp8_weights(self) -> bool:
        return vars(self.module).get("_with_quantized_weight", False)

    def has_run(self) -> bool:
        return self.records.lifecycle.phase is Phase.RUNNING

    def is_provisional(self) -> bool:
        metas, quantizers, _ = self._recipe_states()
        return metas is not None and quantizers is None

    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        metas: dict[str, Meta | None] = dict.fromkeys(MODES.values())
        for direction, recipe_state in recipe_states.items():
            metas[MODES[direction]] = {
                f"scaling_{direction}": recipe_state,
                "recipe": recipe_state.recipe,
                "fp8_group": None,
            }
        # Without quantizers, reset_recipe_state builds everything anew.
        vars(self.module).update(_fp8_metas=metas if recipe_states else None, _quantizers=None)

    def set_up(self) -> None:
        recipe = manager.get_fp8_recipe() if manager.is_fp8_enabled() else None
        # Later passes and loads write to what is built here.
        with outside_inference_mode():
            self.module.reset_recipe_state(recipe=recipe)

    # Loads and copies

    def has_use_for(self, state: FP8State) -> bool:
        return not _was_discarded(state) or bool(delayed_weights(self.module))

    @contextlib.contextmanager
    def receiving(self, state: FP8State | None) -> Iterator[None]:
        was_parked = self._unpark() is not None
        is_discarded = state is not None and _was_discarded(state)
        try:
            yield
        finally:
            # The fuser may still take the operation to be outside FP8, where it has no quantizers.
            if was_parked or is_discarded:
                self._park(is_discarded)

    @contextlib.contextmanager
    def setting_up_early(self) -> Iterator[None]:
        parked = self._unpark()
        try:
            yield
        finally:
            # The next pass may be outside FP8 without the fuser's resetting the operation for it.
            self._park(is_discarded=parked is not None and parked.is_discarded)

    def restore_parked(self, plain: Values) -> None:
        if plain.get("parked"):
            self.records.parked = Parked(*plain["parked"])
        elif plain.get("is_discarded"):
            self._park(is_discarded=True)

    # Passes

    def begin_pass(self, requires_grad: bool) -> None:
        """Called by the fuser before a pass that is not routine, in FP8 or not."""
        in_fp8 = manager.is_fp8_enabled()
        # An operation may have no state to set up, and causes updates even outside FP8.
        causes_updates = requires_grad or in_fp8
        if causes_updates:
            self.records.registration.start_clock()
        # The fuser resets the recipe states when the recipe changes, but not after a load.
        if self._needs_reset(in_fp8):
            self.set_up()
        if in_fp8 and self.buffers():
            if not manager.fp8_graph_capturing():
                passes.begin_delayed_pass(self, torch.is_grad_enabled())
        elif causes_updates and self.records.parked is None:
            self.records.lifecycle.note_pass(is_routine=True)

    def _needs_reset(self, in_fp8: bool) -> bool:
        parked = self.records.parked
        if parked is None:
            return self.records.lifecycle.awaits_setup
        return in_fp8 or not (parked.is_discarded or self._is_evaluated())

    def _is_evaluated(self) -> bool:
        """Whether this pass is an evaluation of an operation that trains."""
        is_evaluation = not self.module.training and not torch.is_grad_enabled()
        return is_evaluation and self.records.training.may_train()

    def begin_reset(self, recipe: Recipe | None) -> None:
        """Called before the operation builds or keeps its recipe states, or discards them."""
        if recipe is None:
            self._leave_fp8()
            return
        has_values = self.records.lifecycle.awaits_setup or self.records.parked is not None
        if torch.is_inference_mode_enabled() and has_values:
            self.set_up()
        parked = self._unpark()
        # In a pass, the weights do not show that they are sharded.
        is_sharded = getattr(self.module, "_is_fsdp_managed_module", False)
        if parked is not None and parked.is_discarded and not is_sharded:
            self._forget()
        passes.begin_setup(self)

    def finish_reset(self) -> None:
        """Called when the operation has its recipe states, before it registers them."""
        lifecycle = self.records.lifecycle
        if manager.is_fp8_enabled():
            passes.finish_setup(self)
            passes.note_fp8_pass(self)
        elif lifecycle.waiting is not None:
            # This was no pass: CUDA graphs reset an operation outside any autocast.
            wait_with(self, lifecycle.waiting, is_initial=lifecycle.phase is Phase.INITIALIZED)

    def _leave_fp8(self) -> None:
        parked = self._unpark()
        was_discarded = parked is not None and parked.is_discarded
        has_state = self.is_waiting() or bool(self.buffers())
        if has_state and self._is_evaluated() and not was_discarded:
            self._park(is_discarded=False)
        elif self.module._quantizers is not None and delayed_weights(self.module):
            self._park(is_discarded=True)
        else:
            self._forget()

    def _park(self, is_discarded: bool) -> None:
        module = self.module
        self.records.parked = Parked(module._fp8_metas, module._quantizers, is_discarded)
        vars(module).update(_fp8_metas=None, _quantizers=None)
        self.records.lifecycle.expect_pass()

    def _unpark(self) -> Parked | None:
        """Give the operation its recipe states back, and return how they were parked, if at all."""
        parked = self.records.parked
        if parked is not None:
            metas, quantizers, _ = self._recipe_states()
            vars(self.module).update(_fp8_metas=metas, _quantizers=quantizers)
            self.records.parked = None
        return parked

    def _forget(self) -> None:
        records = self.records
        records.lifecycle.start_anew()
        records.registration.forget()
        records.training.forget()
        records.last_load.note_first_use(has_missed_state=False)
        self.set_provisional({})


def _was_discarded(state: FP8State) -> bool:
    if state.trains is None and "scale_fwd" in state.tensors:
        return migrations.looks_discarded(state.tensors["scale_fwd"], state.missed_updates)
    return bool(state.discarded)
