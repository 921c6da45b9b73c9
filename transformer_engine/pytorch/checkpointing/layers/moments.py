"""Load the moments that FusedAdam keeps in FP8 or FP16 without rounding them again."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .fp8_weights import local

if TYPE_CHECKING:
    from ...optimizers import FusedAdam


# The scale that a load derives is at most so many steps of FP32 from the one that was saved.
_SCALE_OFFSETS = (0, 1, -1, 2, -2, 3, -3)


def load_moment(optimizer: FusedAdam, param: torch.Tensor, name: str, values: torch.Tensor) -> None:
    """Give FusedAdam one moment of one parameter, exactly as it was when it was saved.

    Args:
        optimizer: The optimizer that is being loaded.
        param: The parameter that the moment belongs to.
        name: The moment's key in the optimizer's state, such as "exp_avg".
        values: Its values in FP32, from the state dict.
    """
    dtype = optimizer.name_to_dtype_map[name]
    if dtype not in (torch.uint8, torch.float16):
        optimizer.set_scaled_state(param, name, values)
    elif not values.any():
        optimizer._initialize_state(param, name, zero_buffer=True)
    else:
        # That method overwrites its argument.
        optimizer.set_scaled_state(param, name, values.clone())
        _find_saved_scale(optimizer, param, name, values)


def _find_saved_scale(
    optimizer: FusedAdam, param: torch.Tensor, name: str, values: torch.Tensor
) -> None:
    """A state dict holds the products of the stored values and their scale, and not the scale.

    FusedAdam derives the scale from the largest product, which may be off in its last bits.
    """
    scale = optimizer._scales[param][name]
    if optimizer.name_to_dtype_map[name] == torch.uint8:
        scale = local(optimizer.state[param][name])._scale_inv  # type: ignore[attr-defined]
    bits = scale.view(torch.int32)
    derived = bits.clone()
    values = values.to(scale.device)
    for offset in _SCALE_OFFSETS:
        bits.copy_(derived + offset)
        if optimizer.get_unscaled_state(param, name).equal(values):
            return
    # The values were saved in another precision, so the derived scale is the best one.
    bits.copy_(derived)
