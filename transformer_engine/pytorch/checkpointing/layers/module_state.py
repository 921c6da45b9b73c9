"""The FP8 state of a `TransformerEngineBaseModule`."""

from collections.abc import Callable, Container, Iterable

import torch

from ...distributed import is_fp8_activation_recompute_enabled
from ...jit import no_torch_dynamo
from ...quantization import CustomRecipeState, RecipeState
from ...quantization import FP8GlobalStateManager as manager
from ...tensor.float8_tensor import Float8Quantizer
from ..scale_updates.buffers import Meta
from .layer_state import ATTENTION, Layer, LayerState, layers, outside_inference_mode


class ModuleState(LayerState):
    """One ``fp8_meta`` holds both directions."""

    def metas(self) -> list[Meta]:
        return [self.module.fp8_meta] if "scaling_fwd" in self.module.fp8_meta else []

    def delayed_slot_counts(self) -> dict[str, int] | None:
        num_gemms = self.module.fp8_meta.get("num_gemms")
        return None if num_gemms is None else {"fwd": 3 * num_gemms, "bwd": 2 * num_gemms}

    def has_fp8_weights(self) -> bool:
        return self.module.primary_weights_in_fp8

    def has_run(self) -> bool:
        # A new module's first FP8 pass makes no call of ours, which torch.compile could not trace.
        return "fp8_max_fwd" in self.module.fp8_meta and not self.is_provisional()

    def is_provisional(self) -> bool:
        return "scaling_fwd" in self.module.fp8_meta and not self.module.quantizers["scaling_fwd"]

    def set_provisional(self, recipe_states: dict[str, RecipeState]) -> None:
        meta = self.module.fp8_meta
        for key in ("scaling_fwd", "scaling_bwd", "recipe"):
            meta.pop(key, None)
        for direction, built in recipe_states.items():
            meta[f"scaling_{direction}"], meta["recipe"] = built, built.recipe
        self.module.fast_setattr("fp8_meta_tensors_initialized", False)

    def set_up(self, num_gemms: int | None = None) -> None:
        devices = {buffer.device for buffer in self.buffers().values()}
        is_delayed = manager.get_fp8_recipe().delayed() and self.kind != ATTENTION
        # Later passes and loads write to what is built here.
        with outside_inference_mode():
            self.begin_setup(is_delayed and devices == {torch.empty(0, device="cuda").device})
            self.module.fast_setattr("fp8_initialized", False)
            self.status.awaits_setup = False
            try:
                self.module.init_fp8_metadata(num_gemms or self.module.fp8_meta["num_gemms"])
            finally:
                self.status.awaits_setup = True
            self.finish_setup()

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
def set_up(module: Layer, num_gemms: int) -> None:
    """Called by an FP8 pass while the module awaits its set-up."""
    ModuleState(module).set_up(num_gemms)


@no_torch_dynamo()
def begin_delayed_pass(module: Layer) -> None:
    """Called by a pass under delayed scaling, unless it is one more training pass."""
    trains = torch.is_grad_enabled() or is_fp8_activation_recompute_enabled()
    ModuleState(module).begin_delayed_pass(trains)


def set_aside_waiting_states(callables: Iterable[object]) -> Callable[[], None]:
    """Keep loaded states out of the warm-up of CUDA graph capture. The result puts them back."""
    waiting = []
    for model in callables:
        modules: Iterable[Layer] = model.modules() if isinstance(model, torch.nn.Module) else ()
        for layer in modules:
            if layer in layers and (own := layer._fp8_state()).status.awaits_setup:
                own.begin_setup()
                if own.status.waiting is not None:
                    waiting.append((own, own.snapshot()))

    def put_back() -> None:
        for own, state in waiting:
            own.apply(state, own.status.is_sync)

    return put_back
