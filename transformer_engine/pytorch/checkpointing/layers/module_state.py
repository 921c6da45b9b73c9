"""The FP8 state of a `TransformerEngineBaseModule`."""

from __future__ import annotations

from collections.abc import Container

import torch

from ...quantization import CustomRecipeState, FP8GlobalStateManager, RecipeState
from ...tensor.float8_tensor import Float8Quantizer
from ..scale_updates.buffers import SLOTS_PER_GEMM, Meta
from . import passes
from .layer_state import LayerState
from .view import ATTENTION, outside_inference_mode

# The position of the weight among the forward slots of one product.
_WEIGHT_SLOT = 1


class ModuleState(LayerState):
    """One ``fp8_meta`` holds both directions. `LayerView` describes the methods."""

    def metas(self) -> list[Meta]:
        return [self.module.fp8_meta] if "scaling_fwd" in self.module.fp8_meta else []

    def delayed_slot_counts(self) -> dict[str, int] | None:
        num_gemms = self.module.fp8_meta.get("num_gemms")
        if num_gemms is None:
            return None
        return {"fwd": SLOTS_PER_GEMM["fwd"] * num_gemms, "bwd": SLOTS_PER_GEMM["bwd"] * num_gemms}

    def has_fp8_weights(self) -> bool:
        return self.module.primary_weights_in_fp8

    def has_run(self) -> bool:
        # The lifecycle does not hear of a first pass that torch.compile has traced.
        return "fp8_max_fwd" in self.module.fp8_meta and not self.is_provisional()

    def is_provisional(self) -> bool:
        return "scaling_fwd" in self.module.fp8_meta and not self.module.quantizers["scaling_fwd"]

    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        meta = self.module.fp8_meta
        for key in ("scaling_fwd", "scaling_bwd", "recipe"):
            meta.pop(key, None)
        for direction, recipe_state in recipe_states.items():
            meta[f"scaling_{direction}"] = recipe_state
            meta["recipe"] = recipe_state.recipe
        self.module.fast_setattr("fp8_meta_tensors_initialized", False)

    def set_up(self, num_gemms: int | None = None) -> None:
        # Later passes and loads write to what is built here.
        with outside_inference_mode():
            passes.begin_setup(self, keeps_buffers=self._can_inherit_buffers())
            self.module.fast_setattr("fp8_initialized", False)
            with self.records.lifecycle.setting_up():
                self.module.init_fp8_metadata(num_gemms or self.module.fp8_meta["num_gemms"])
            passes.finish_setup(self)

    def _can_inherit_buffers(self) -> bool:
        """Upstream's new recipe states take over old buffers of their shape, on any device."""
        if self.kind == ATTENTION or not FP8GlobalStateManager.get_fp8_recipe().delayed():
            return False
        devices = {buffer.device for buffer in self.buffers().values()}
        return devices == {torch.empty(0, device="cuda").device}

    def gathered_weight_slots(self) -> Container[int]:
        # Under FSDP2, the backward pass casts the gathered weight again, which leaves its amax.
        module = self.module
        if module.primary_weights_in_fp8 or module.tp_size > 1:
            return ()
        per_gemm = SLOTS_PER_GEMM["fwd"]
        if not isinstance(module.fp8_meta.get("scaling_fwd"), CustomRecipeState):
            return range(_WEIGHT_SLOT, per_gemm * module.fp8_meta.get("num_gemms", 0), per_gemm)
        # Under a CustomRecipe, only the delayed quantizers have slots.
        quantizers = module.quantizers["scaling_fwd"]
        delayed = [n for n, q in enumerate(quantizers) if isinstance(q, Float8Quantizer)]
        return [slot for slot, n in enumerate(delayed) if n % per_gemm == _WEIGHT_SLOT]
