"""Load the moments that FusedAdam keeps in FP8 or FP16 without rounding them again."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .fp8_weights import local

if TYPE_CHECKING:
    from ...optimizers import FusedAdam


def load_moment(optimizer: FusedAdam, param: torch.Tensor, name: str, values: torch.Tensor) -> None:
    """A state dict holds the products of the stored values and their scale, and not the scale.

    The load derives the scale from the largest product, which may be off in its last bits.
    """
    dtype = optimizer.name_to_dtype_map[name]
    if dtype not in (torch.uint8, torch.float16):
        optimizer.set_scaled_state(param, name, values)
    elif not values.any():
        optimizer._initialize_state(param, name, zero_buffer=True)
    else:
        # This overwrites its argument.
        optimizer.set_scaled_state(param, name, values.clone())
        scale = optimizer._scales[param][name]
        if dtype == torch.uint8:
            scale = local(optimizer.state[param][name])._scale_inv  # type: ignore[attr-defined]
        derived, values = scale.view(torch.int32).clone(), values.to(scale.device)
        # If none fits, the values were saved in another precision, and keep the derived scale.
        for offset in (0, 1, -1, 2, -2, 3, -3, 0):
            scale.view(torch.int32).copy_(derived + offset)
            if optimizer.get_unscaled_state(param, name).equal(values):
                break
