"""Keep a module's four buffers in one storage, so that a save copies them with no kernel."""

import math
from typing import Any

import torch

from ....common.recipe import DelayedScaling
from ...quantization import DelayedScalingRecipeState
from ..packing import unflatten
from ..slots import MODES
from ..state import TENSOR_KEYS


def offer_packed_buffers(fp8_meta: dict[str, Any], recipe: Any) -> None:
    """Called before a module first builds its recipe states, which inherit these buffers."""
    if not isinstance(recipe, DelayedScaling) or "scaling_fwd" in fp8_meta:
        return
    shapes: dict[str, tuple[int, ...]] = {}
    for (scale_key, history_key), per_gemm in zip(TENSOR_KEYS.values(), (3, 2)):
        slots = per_gemm * fp8_meta["num_gemms"]
        shapes[scale_key], shapes[history_key] = (slots,), (recipe.amax_history_len, slots)
    size = sum(map(math.prod, shapes.values()))
    views = unflatten(torch.zeros(size, dtype=torch.float32, device="cuda"), shapes)
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        offer = DelayedScalingRecipeState(recipe, mode=MODES[direction], device="cpu")
        offer.scale, offer.amax_history = views[scale_key].fill_(1), views[history_key]
        fp8_meta[f"scaling_{direction}"] = offer
