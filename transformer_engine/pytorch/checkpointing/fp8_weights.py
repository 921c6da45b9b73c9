"""Weights that are stored in FP8, as `quantized_model_init` makes them."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..distributed import _get_module_fsdp_state
from ..quantized_tensor import QuantizedTensor
from ..tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer
from .activity import warn_once_per_save


def local(tensor: torch.Tensor) -> Any:
    """This rank's part of a tensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_sharded(tensor: Any) -> bool:
    """Whether several ranks hold parts of a tensor."""
    return isinstance(tensor, DTensor) and tensor.device_mesh.size() > 1


def is_quantized(tensor: Any) -> bool:
    """Whether a local tensor is stored in FP8 or FP4."""
    return isinstance(tensor, QuantizedTensor)


def has_delayed_scale(weight: Any) -> bool:
    """Whether a cast to a local tensor takes its scale from the module's FP8 state."""
    return isinstance(getattr(weight, "_quantizer", None), Float8Quantizer)


def has_current_scale(weight: Any) -> bool:
    """Whether a cast to a local tensor finds one scale for all of it."""
    return isinstance(getattr(weight, "_quantizer", None), Float8CurrentScalingQuantizer)


def address(tensor: torch.Tensor) -> int:
    """A number that a weight shares with its aliases, or 0 if it has no memory."""
    tensor = local(tensor)
    if is_quantized(tensor):
        tensor = next((data for data in tensor.get_data_tensors() if data is not None), None)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return 0
    return tensor.data_ptr()


def fp8_parameters(module: Any) -> dict[str, torch.Tensor]:
    """A module's own parameters that are stored in FP8."""
    return {name: p for name, p in module._parameters.items() if is_quantized(local(p))}


@torch.no_grad()
def sample(weight: torch.Tensor, size: int = 4096) -> torch.Tensor:
    """Enough of a local tensor's values to tell whether it has changed."""
    values = (weight.dequantize(dtype=torch.float32) if is_quantized(weight) else weight).flatten()
    return values[:: len(values) // size | 1].to(torch.float32, copy=True)


def share_current_scale(parameter: torch.Tensor) -> None:
    """FSDP2 gathers shards under one scale, but has them agree on it only from the first pass."""
    weight = local(parameter)
    if isinstance(parameter, DTensor) and has_current_scale(weight):
        mesh = parameter.device_mesh
        for dimension, placement in enumerate(parameter.placements):
            if placement.is_shard() and weight.amax_reduction_group is None:
                weight.amax_reduction_group = mesh.get_group(dimension)


def warn_if_dequantizing_loses_scales(module: Any, name: str) -> None:
    """Called when a module's FP8 weights are to be saved in high precision."""
    for weight in map(local, fp8_parameters(module).values()):
        if has_delayed_scale(weight):
            product = weight._scale_inv.item() * weight._quantizer.scale.item()
            comes_back = abs(product - 1) < 3e-7
        elif has_current_scale(weight) and not weight._quantizer.force_pow_2_scales:
            # The largest value sets the scale. In both formats, it is 7 times a power of two.
            largest = 7 * weight._scale_inv
            comes_back = abs(largest.to(weight.dtype).item() / largest.item() - 1) < 3e-7
        else:
            # A cast finds scales of its own, which give the same values if they are powers of two.
            is_mxfp8 = type(weight).__name__ == "MXFP8Tensor"
            comes_back = is_mxfp8 or getattr(weight._quantizer, "force_pow_2_scales", False)
        if not comes_back:
            warn_once_per_save(
                "dequantized",
                f"FP8 weights such as those of {name!r} are being saved in high precision, without"
                " the scale that they were cast with, so they will be rounded anew when they are"
                " loaded. Save a sharded state dict with dcp.save, or with dcp.async_save and"
                " async_stager=DefaultStager(): a FileSystemWriter stages by dequantizing.",
            )


def renew_transpose(weight: Any) -> None:
    """Make the transposed copy that a Float8Tensor keeps agree with its data."""
    if has_transpose(weight):
        weight._create_transpose()


def has_transpose(weight: Any) -> bool:
    """Whether a Float8Tensor keeps a transposed copy, which the next pass will use."""
    return getattr(weight, "_transpose", None) is not None and not weight._transpose_invalid


def gathered_copy(module: Any, parameter: Any) -> tuple[Any, int]:
    """The whole weight that FSDP2 keeps between passes, if any, and this shard's first row."""
    try:
        group = _get_module_fsdp_state(module)._fsdp_param_group
    except RuntimeError:
        return None, 0
    for shard in group.fsdp_params if group and not group._reshard_after_forward else ():
        if shard.sharded_param is parameter:
            first_row = shard.mesh_info.shard_mesh_rank * shard.padded_sharded_param_size[0]
            return getattr(shard, "_unsharded_param", None), first_row
    return None, 0
