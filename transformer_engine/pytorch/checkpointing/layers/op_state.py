"""The FP8 state of a fusible operation."""

import torch

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ...quantization import RecipeState
from ..format.state import MODES, FP8State
from ..scale_updates.buffers import Meta
from .fp8_weights import delayed_weights
from .layer_state import LayerState, outside_inference_mode


class OperationState(LayerState):
    """Each direction has its own ``fp8_meta``, and a pass outside FP8 discards both.

    FP8 weights go on using the discarded scales, so those are parked, saved and loaded until the
    next FP8 pass. Under FSDP2 that pass takes them up again, as the shards stay tied to them.
    """

    def metas(self) -> list[Meta]:
        metas = self.status.parked[0] if self.status.parked else self.module._fp8_metas
        return [meta for meta in metas.values() if meta] if metas else []

    def delayed_slot_counts(self) -> dict[str, int]:
        counts = {direction: self.module.num_quantizers(mode) for direction, mode in MODES.items()}
        return {direction: count for direction, count in counts.items() if count}

    def has_fp8_weights(self) -> bool:
        return vars(self.module).get("_with_quantized_weight", False)

    def has_run(self) -> bool:
        return self.status.has_run

    def is_provisional(self) -> bool:
        return self.module._fp8_metas is not None and self.module._quantizers is None

    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        metas: dict[str, Meta | None] = dict.fromkeys(MODES.values())
        for direction, built in recipe_states.items():
            meta = {f"scaling_{direction}": built, "recipe": built.recipe, "fp8_group": None}
            metas[MODES[direction]] = meta
        # Without quantizers, reset_recipe_state builds everything anew.
        vars(self.module).update(_fp8_metas=metas if recipe_states else None, _quantizers=None)

    def set_up(self) -> None:
        recipe = manager.get_fp8_recipe() if manager.is_fp8_enabled() else None
        # Later passes and loads write to what is built here.
        with outside_inference_mode():
            self.module.reset_recipe_state(recipe=recipe)

    def apply(self, state: FP8State | None, is_sync: bool) -> None:
        is_discarded = state is not None and _was_discarded(state)
        has_weights = is_discarded and bool(delayed_weights(self.module))
        super().apply(state if has_weights or not is_discarded else None, is_sync)
        # The fuser resets the recipe state when the recipe changes, but not after a load.
        self.status.awaits_setup |= has_weights or self.status.is_discarded
        self.status.is_discarded = has_weights
        self._unpark()

    def register_early(self, recipe: Recipe, group: torch.distributed.ProcessGroup | None) -> None:
        is_discarded, self.status.is_discarded = self.status.is_discarded, False
        super().register_early(recipe, group)
        self.status.is_discarded, self.status.awaits_setup = is_discarded, True

    def begin_pass(self, requires_grad: bool) -> None:
        """Called by the fuser, unless this is one more training pass."""
        status, enabled = self.status, manager.is_fp8_enabled()
        # An operation may have no state to set up, and causes updates even outside FP8.
        if requires_grad or enabled:
            self.start_clock()
        if status.awaits_setup:
            self.set_up()
        if enabled and self.buffers() and not manager.fp8_graph_capturing():
            self.begin_delayed_pass(torch.is_grad_enabled())
        elif requires_grad or enabled:
            status.awaits_delayed_pass = False

    def begin_reset(self, recipe: Recipe | None) -> None:
        """Called before the operation builds, keeps or discards its recipe states."""
        status, module = self.status, self.module
        if recipe is None:
            if module._quantizers is not None and delayed_weights(module):
                status.parked, status.is_discarded = (module._fp8_metas, module._quantizers), True
            elif not status.parked:
                self._forget()
            return
        if torch.is_inference_mode_enabled() and status.awaits_setup:
            self.set_up()
        # In a pass, the weights do not show that they are sharded.
        if status.is_discarded and not getattr(module, "_is_fsdp_managed_module", False):
            self._forget()
        status.is_discarded = False
        self._unpark()
        self.begin_setup()

    def finish_reset(self) -> None:
        """Called when the operation has its recipe states, before it registers them."""
        if manager.is_fp8_enabled():
            self.finish_setup()
            self.status.has_run = True
            self.note_fp8_pass()
        elif self.status.waiting is not None:
            self.wait_with(self.status.waiting)

    def _unpark(self) -> None:
        if self.status.parked:
            vars(self.module).update(zip(("_fp8_metas", "_quantizers"), self.status.parked))
            self.status.parked = None

    def _forget(self) -> None:
        status = self.status
        status.waiting = status.backlog = status.parked = status.frozen = None
        status.load_without_state = status.amaxes_before_evaluation = None
        status.awaits_setup = status.has_run = status.is_copy = False
        # Its empty state will not say whether it trains.
        status.trains = status.may_train = False
        self.set_provisional({})


def _was_discarded(state: FP8State) -> bool:
    if state.trains is not None or "scale_fwd" not in state.tensors:
        return bool(state.discarded)
    # Up to dcp.3, no other state had a weight's scale that had moved, and took no part in updates.
    return state.missed_updates is None and bool((state.tensors["scale_fwd"][1::2] != 1).any())
