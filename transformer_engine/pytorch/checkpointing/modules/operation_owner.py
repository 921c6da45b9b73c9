"""The FP8 state of a fusible operation."""

from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager
from ..activity import moment
from ..hooks import After, Before
from ..packing import copy_to_host
from ..save_warning import warn_once_per_save
from ..slots import MODES
from ..state import FP8State
from ..weights.tensors import fp8_parameters, has_delayed_scale, local
from .lifecycle import Origin, Phase
from .owner import Owner

before_reset = Before()  # (owner)
after_discard = After()  # (owner)

_DETACHED = (
    "A pass outside FP8 has cut the sharded FP8 weights of a te.ops operation off from its FP8"
    " state, so this run will not resume exactly. Validate under te.autocast, or use te.Linear."
)


class OperationOwner(Owner):
    """Each direction has its own ``fp8_meta``, and a pass outside FP8 discards both.

    A discarded operation goes on saving a state: the one that its next FP8 pass starts from, so
    that a rollback resets a model that has trained since, with the scales that its FP8 weights
    still use. It keeps its origin for as long as those scales are loaded ones.
    """

    def metas(self) -> list[dict[str, Any]]:
        return [meta for meta in (self.module._fp8_metas or {}).values() if meta]

    def delayed_slot_counts(self) -> dict[str, int]:
        counts = {direction: self.module.num_quantizers(mode) for direction, mode in MODES.items()}
        return {direction: count for direction, count in counts.items() if count}

    def has_fp8_weights(self) -> bool:
        return getattr(self.module, "_with_quantized_weight", False)

    def is_provisional(self) -> bool:
        return self.module._fp8_metas is not None and self.module._quantizers is None

    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        metas: dict[str, Any] = dict.fromkeys(MODES.values())
        for direction, built in recipe_states.items():
            meta = {f"scaling_{direction}": built, "recipe": built.recipe, "fp8_group": None}
            metas[MODES[direction]] = meta
        # Without quantizers, reset_recipe_state builds everything anew.
        vars(self.module).update(_fp8_metas=metas if recipe_states else None, _quantizers=None)

    def needs_setup(self) -> bool:
        return super().needs_setup() or self._was_loaded_discarded()

    def _was_loaded_discarded(self) -> bool:
        return self.phase is Phase.DISCARDED and self.lifecycle.origin is not None

    def _delayed_weights(self) -> list[Any]:
        return list(filter(has_delayed_scale, map(local, fp8_parameters(self.module).values())))

    def _read(self) -> FP8State | None:
        if self._has_detached_shards():
            warn_once_per_save("detached", _DETACHED)
        held = self.lifecycle.held
        if self.phase is not Phase.DISCARDED or held is None:
            return super()._read()
        state = replace(held, tensors=copy_to_host(held.tensors))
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

    def apply(self, state: FP8State, origin: Origin) -> None:
        weights = self._delayed_weights()
        if weights and _was_saved_discarded(state):
            self.enter(Phase.FRESH)
            self.module.reset_recipe_state(recipe=None)
            self.enter(Phase.DISCARDED, held=_with_initial_values(state), origin=origin)
        else:
            if self._has_detached_shards():
                origin.session.warn_once("detached", _DETACHED)
            super().apply(state, origin)
        # After a discard, these scales are not in the buffers.
        for weight, scale in zip(weights, _weight_scales(state)):
            weight._quantizer.scale.copy_(scale)

    def before_fuser_forward(self, requires_grad: bool) -> None:
        """The fuser resets the recipe state when the recipe changes, but not after a load."""
        enabled = FP8GlobalStateManager.is_fp8_enabled()
        recipe = FP8GlobalStateManager.get_fp8_recipe() if enabled else None
        self.begin_pass(lambda: self.module.reset_recipe_state(recipe=recipe), requires_grad)

    def begin_reset(self, recipe: Recipe | None) -> None:
        """Called before the operation builds, keeps or discards its recipe states."""
        before_reset.run(self)
        if recipe is None:
            self._discard()
        elif torch.is_inference_mode_enabled() and self.needs_setup():
            self.begin_pass(lambda: self.module.reset_recipe_state(recipe=recipe), trains=False)
        elif self.phase is Phase.DISCARDED:
            self.enter(Phase.FRESH)
        else:
            self.begin_setup()

    def finish_reset(self) -> None:
        """Called when the operation has its recipe states, before it registers them."""
        held, origin = self.lifecycle.held, self.lifecycle.origin
        if FP8GlobalStateManager.is_fp8_enabled():
            if self.phase is not Phase.RUNNING:
                self.finish_setup()
        elif held and origin:
            self._wait_with(held, origin)

    def _discard(self) -> None:
        state, origin = self.lifecycle.held, self.lifecycle.origin
        if origin and self.phase is Phase.DISCARDED:
            # The uninterrupted run has gone on updating the discarded scales.
            if origin.session.moment[0] != moment()[0]:
                origin.session.warn_once(
                    "early step",
                    f"The FP8 weights of {self.title(origin.name)} have not been used in FP8 since"
                    " the resume, and their scales have missed updates, so the resume is not exact."
                    " Run every module in FP8 in the first step.",
                )
            return
        if self.phase is not Phase.WAITING or not self._delayed_weights():
            origin = None
        # In a pass, the weights do not show that they are sharded.
        elif origin and getattr(self.module, "_is_fsdp_managed_module", False):
            origin.session.warn_once("detached", _DETACHED)
        if state is None and not self.is_provisional() and (buffers := self.buffers()):
            state = self.describe(buffers)
        if state is not None and state.recipe["name"] == "DelayedScaling":
            if self.phase is not Phase.DISCARDED:
                state = replace(_with_initial_values(state), missed_updates=None, may_differ=False)
                self._drop_provisional()
                self.enter(Phase.DISCARDED, held=state, origin=origin)
        elif self.phase is not Phase.FRESH or self.is_provisional():
            self._drop_provisional()
            self.enter(Phase.FRESH)
        after_discard.run(self)


def _weight_scales(state: FP8State) -> Any:
    """The forward slots alternate between inputs and weights."""
    return state.tensors["scale_fwd"][1::2] if "scale_fwd" in state.tensors else ()


def _with_initial_values(state: FP8State) -> FP8State:
    tensors = {
        key: torch.full(t.shape, float(t.dim() == 1), dtype=torch.float32, device="cpu")
        for key, t in state.tensors.items()
    }
    return replace(state, tensors=tensors)


def _was_saved_discarded(state: FP8State) -> bool:
    """No other state has a scale that has moved, and takes no part in updates."""
    takes_no_part = state.module is not None and state.missed_updates is None
    return takes_no_part and any(scale != 1 for scale in _weight_scales(state))
