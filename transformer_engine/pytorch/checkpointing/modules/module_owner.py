"""The FP8 state of a `TransformerEngineBaseModule`."""

from collections.abc import Container
from typing import Any

import torch

from ...distributed import is_fp8_activation_recompute_enabled
from ...jit import no_torch_dynamo
from ...quantization import CustomRecipeState, FP8GlobalStateManager
from ...tensor.float8_tensor import Float8Quantizer
from .fitting import ATTENTION
from .lifecycle import Phase
from .owner import Owner


class ModuleOwner(Owner):
    """One ``fp8_meta`` holds both directions."""

    @property
    def phase(self) -> Phase:
        # A fresh module's first FP8 pass makes no call, which torch.compile could not trace.
        phase = self.lifecycle.phase
        has_run = phase is Phase.FRESH and "fp8_max_fwd" in self.module.fp8_meta
        return Phase.RUNNING if has_run else phase

    def metas(self) -> list[dict[str, Any]]:
        return [self.module.fp8_meta] if "scaling_fwd" in self.module.fp8_meta else []

    def delayed_slot_counts(self) -> dict[str, int] | None:
        num_gemms = self.module.fp8_meta.get("num_gemms")
        return None if num_gemms is None else {"fwd": 3 * num_gemms, "bwd": 2 * num_gemms}

    def has_fp8_weights(self) -> bool:
        return self.module.primary_weights_in_fp8

    def is_provisional(self) -> bool:
        return "scaling_fwd" in self.module.fp8_meta and not self.module.quantizers["scaling_fwd"]

    def set_provisional(self, recipe_states: dict[str, Any]) -> None:
        meta = self.module.fp8_meta
        for key in ("scaling_fwd", "scaling_bwd", "recipe"):
            meta.pop(key, None)
        for direction, built in recipe_states.items():
            meta[f"scaling_{direction}"], meta["recipe"] = built, built.recipe
        self.module.fast_setattr("fp8_meta_tensors_initialized", False)

    def can_inherit_buffers(self) -> bool:
        """Whether this pass would build buffers of the same kind, on the same device."""
        devices = {buffer.device for buffer in self.buffers().values()}
        is_delayed = FP8GlobalStateManager.get_fp8_recipe().delayed() and self.kind != ATTENTION
        return is_delayed and devices == {torch.empty(0, device="cuda").device}

    def gathered_weight_slots(self) -> Container[int]:
        # Under FSDP2, the backward pass casts the gathered weight again, which leaves its amax.
        module = self.module
        if module.primary_weights_in_fp8 or module.tp_size > 1:
            return ()
        if not isinstance(module.fp8_meta.get("scaling_fwd"), CustomRecipeState):
            return range(1, 3 * module.fp8_meta.get("num_gemms", 0), 3)
        quantizers = module.quantizers["scaling_fwd"]
        delayed = [n for n, q in enumerate(quantizers) if isinstance(q, Float8Quantizer)]
        return [slot for slot, n in enumerate(delayed) if n % 3 == 1]


@no_torch_dynamo()
def begin_pass(module: Any, num_gemms: int, uses_fp8: bool) -> None:
    """Called by `init_fp8_metadata` while the module awaits a pass."""
    owner = ModuleOwner(module)

    def set_up() -> None:
        owner.begin_setup(bequeath=owner.can_inherit_buffers())
        reasons = module._fp8_awaits_pass
        vars(module).update(fp8_initialized=False, _fp8_awaits_pass=())
        try:
            module.init_fp8_metadata(num_gemms)
        finally:
            vars(module)["_fp8_awaits_pass"] = reasons
        owner.finish_setup()

    trains = torch.is_grad_enabled() or is_fp8_activation_recompute_enabled()
    owner.begin_pass(set_up if uses_fp8 else None, trains)
