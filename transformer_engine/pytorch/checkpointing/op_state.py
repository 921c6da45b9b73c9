"""Where a fusible operation keeps its FP8 state."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from ...common.recipe import Recipe
from ..quantization import FP8GlobalStateManager
from ..tensor.float8_tensor import Float8Quantizer
from .legacy import to_pickle
from .lifecycle import FP8State, Progress
from .packing import pack
from .state import META_KEYS, MODES, State, tensors_of


class OperationState(FP8State):
    """Each direction has its own ``fp8_meta``, and a pass outside FP8 discards both."""

    def metas(self) -> dict[str, dict[str, Any]]:
        metas = self.module._fp8_metas or {}
        return {way: metas[mode] for way, mode in MODES.items() if metas.get(mode)}

    def delayed_slot_counts(self) -> dict[str, int]:
        counts = {way: self.module.num_quantizers(mode) for way, mode in MODES.items()}
        return {way: count for way, count in counts.items() if count}

    def has_fp8_weights(self) -> bool:
        return getattr(self.module, "_with_quantized_weight", False)

    def is_running(self) -> bool:
        return self.progress.running

    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        metas: dict[str, Any] = dict.fromkeys(MODES.values())
        for way, built in recipe_states.items():
            metas[MODES[way]] = {META_KEYS[way]: built, "recipe": built.recipe, "fp8_group": None}
        # Without quantizers, reset_recipe_state builds everything anew.
        vars(self.module).update(_fp8_metas=metas if recipe_states else None, _quantizers=None)

    def to_pickle(self, state: State) -> torch.Tensor:
        custom = state["recipe"]["name"] == "CustomRecipe" and self.progress.loaded is None
        return to_pickle(state, [*self.metas().values()][0]["recipe"] if custom else None, None)

    def snapshot(self) -> State | None:
        if self.has_fp8_weights():
            self._warn_of_detached_weights()
        state, discarded = super().snapshot(), self.progress.discarded
        if state is None and discarded is not None:
            return {**discarded, **pack(tensors_of(discarded), "cpu")}
        return state

    def _warn_of_detached_weights(self) -> None:
        """A discard leaves FSDP2's shards with the old buffers, which are in no state dict."""
        scales = self.buffers().get("scale_fwd")
        for weight in self.module.parameters(recurse=False):
            quantizer = getattr(getattr(weight, "_local_tensor", None), "_quantizer", None)
            if isinstance(quantizer, Float8Quantizer) and (
                scales is None
                or quantizer.scale.untyped_storage().data_ptr()
                != scales.untyped_storage().data_ptr()
            ):
                warnings.warn(
                    "A pass outside FP8 has cut the sharded FP8 weights of a te.ops operation off"
                    " from its FP8 state, so this checkpoint will not resume exactly. Validate"
                    " under te.autocast, or use te.Linear.",
                    stacklevel=1,
                )

    def before_reset(self, recipe: Recipe | None) -> None:
        """Called before the operation builds, keeps or discards its recipe states."""
        progress = self.progress
        if recipe is not None:
            progress.discarded = None
            if self.module._fp8_awaits_forward:
                self.withdraw()
            return

        # Go on saving a state, the one that the next FP8 pass starts from, so that a rollback to
        # this point resets a model that has trained since.
        state, buffers = progress.loaded, self.buffers()
        if state is None and buffers and not progress.provisional:
            state = {**self.describe(buffers), **buffers}
        if state is not None and state["recipe"]["name"] == "DelayedScaling":
            fresh = {
                key: torch.full(t.shape, float(t.dim() == 1), dtype=torch.float32, device="cpu")
                for key, t in tensors_of(state).items()
            }
            progress.discarded = {**state, **fresh, "missed_updates": None, "may_differ": False}
        vars(self.module)["_fp8_progress"] = Progress(discarded=progress.discarded)
        self._await_forward(False)

    def after_reset(self) -> None:
        """Called when the operation has its recipe states, before it registers them."""
        if FP8GlobalStateManager.is_fp8_enabled():
            self.progress.running = True
            if self.module._fp8_awaits_forward:
                self.settle()
