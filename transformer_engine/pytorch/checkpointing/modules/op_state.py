"""Where a fusible operation keeps its FP8 state."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager
from .. import activity
from ..forms.legacy import to_pickle
from ..fp8_weights import fp8_parameters, has_delayed_scale, local
from ..packing import pack
from ..state import META_KEYS, MODES, State, Tensors, tensors_of
from .incoming import receive_load_in_place
from .lifecycle import FP8State, Progress
from .load import Load

# Of the forward slots, which alternate between inputs and weights.
_WEIGHT_SLOTS = slice(1, None, 2)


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

    def _delayed_weights(self) -> list[Any]:
        weights = map(local, fp8_parameters(self.module).values())
        return list(filter(has_delayed_scale, weights))

    def snapshot(self) -> State | None:
        if self._has_detached_shards():
            activity.warn_once_per_save("detached", _DETACHED)
        state, discarded = super().snapshot(), self.progress.discarded
        if state is None and discarded is not None:
            state = {**discarded, **pack(tensors_of(discarded), "cpu")}
            # Until the next FP8 pass, the optimizer casts FP8 weights with the discarded scales.
            for weight, scale in zip(self._delayed_weights(), _weight_scales(state)):
                scale.fill_(weight._quantizer.scale.item())
        return state

    def _has_detached_shards(self) -> bool:
        """A discard leaves FSDP2's shards with the old buffers, which are in no state dict."""
        if not self.has_fp8_weights():
            return False
        scales = self.buffers().get("scale_fwd")
        own = None if scales is None else scales.untyped_storage().data_ptr()
        return any(
            isinstance(parameter, DTensor)
            and has_delayed_scale(local(parameter))
            and local(parameter)._quantizer.scale.untyped_storage().data_ptr() != own
            for parameter in fp8_parameters(self.module).values()
        )

    def restore(self, state: State, load: Load, name: str, buffers: Tensors | None = None) -> None:
        weights, self.progress.was_loaded_discarded = self._delayed_weights(), False
        if weights and _was_discarded(state):
            self.module.reset_recipe_state(recipe=None)
            self.progress.discarded = {**state, **_initial_values(state)}
            self.progress.was_loaded_discarded = True
            self.note_restored(load, name)
        else:
            if self._has_detached_shards():
                load.warn_once("detached", _DETACHED)
            super().restore(state, load, name, buffers)
            self.progress.has_sharded_weights |= any(
                isinstance(p, DTensor) for p in self.module.parameters()
            )
        # After a discard, these scales are not in the buffers.
        for weight, scale in zip(weights, _weight_scales(state)):
            weight._quantizer.scale.copy_(scale)

    def needs_setup(self) -> bool:
        return super().needs_setup() or self.progress.was_loaded_discarded

    def before_fuser_forward(self, requires_grad: bool) -> None:
        """The fuser resets the recipe state when the recipe changes, but not after a load."""
        enabled = FP8GlobalStateManager.is_fp8_enabled()
        recipe = FP8GlobalStateManager.get_fp8_recipe() if enabled else None
        self.before_forward(lambda: self.module.reset_recipe_state(recipe=recipe), requires_grad)

    def before_reset(self, recipe: Recipe | None) -> None:
        """Called before the operation builds, keeps or discards its recipe states."""
        receive_load_in_place(self)
        progress = self.progress
        if recipe is not None and torch.is_inference_mode_enabled() and self.needs_setup():
            self.before_forward(lambda: self.module.reset_recipe_state(recipe=recipe), trains=False)
        elif recipe is not None:
            progress.discarded, progress.was_loaded_discarded = None, False
            self.withdraw()
        elif progress.was_loaded_discarded and progress.load is not None:
            # The uninterrupted run has gone on updating the discarded scales.
            if progress.loaded_at[0] != activity.counts.updates[0]:
                progress.load.warn_of_early_step(self.title(progress.name))
        else:
            self._discard()

    def _discard(self) -> None:
        # Go on saving a state, the one that the next FP8 pass starts from, so that a rollback to
        # this point resets a model that has trained since.
        progress, buffers = self.progress, self.buffers()
        state, discarded = progress.loaded, progress.discarded
        if state is None and buffers and not progress.provisional:
            state = {**self.describe(buffers), **buffers}
        if state is not None and state["recipe"]["name"] == "DelayedScaling":
            discarded = {**state, **_initial_values(state)}
            discarded.update(missed_updates=None, may_differ=False)
        # With the state goes the need for it.
        after = Progress(discarded=discarded)
        if progress.loaded is not None and progress.load and self._delayed_weights():
            # The weights keep the loaded scales, which have not joined the updates.
            if progress.has_sharded_weights:
                progress.load.warn_once("detached", _DETACHED)
            kept = {key: vars(progress)[key] for key in ("load", "name", "loaded_at")}
            after = Progress(discarded=discarded, was_loaded_discarded=True, **kept)
        vars(progress).update(vars(after))
        self.update_forward_hook()

    def after_reset(self) -> None:
        """Called when the operation has its recipe states, before it registers them."""
        if FP8GlobalStateManager.is_fp8_enabled():
            self.progress.running = True
            self.settle()
            self.update_forward_hook()
            self.warn_if_state_is_lacking()


_DETACHED = (
    "A pass outside FP8 has cut the sharded FP8 weights of a te.ops operation off from its FP8"
    " state, so this run will not resume exactly. Validate under te.autocast, or use te.Linear."
)


def _weight_scales(state: State) -> Any:
    return state["scale_fwd"][_WEIGHT_SLOTS] if "scale_fwd" in state else ()


def _initial_values(state: State) -> Tensors:
    return {
        key: torch.full(t.shape, float(t.dim() == 1), dtype=torch.float32, device="cpu")
        for key, t in tensors_of(state).items()
    }


def _was_discarded(state: State) -> bool:
    """No other state has a scale that has moved, and takes no part in updates."""
    takes_no_part = state["module"] is not None and state["missed_updates"] is None
    return takes_no_part and any(scale != 1 for scale in _weight_scales(state))
