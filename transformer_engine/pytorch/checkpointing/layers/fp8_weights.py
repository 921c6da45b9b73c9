"""Weights that are stored in FP8, and so depend on their module's scales."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ...quantized_tensor import QuantizedTensor
from ...tensor.float8_blockwise_tensor import Float8BlockQuantizer
from ...tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor
from ...tensor.grouped_tensor import GroupedTensor
from ...tensor.mxfp8_tensor import MXFP8Quantizer
from . import weight_formats


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, which is all of it unless it is a DTensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_quantized(value: object) -> bool:
    """Whether a value is a tensor, sharded or not, that is stored in FP8 or FP4."""
    return isinstance(value, torch.Tensor) and isinstance(local(value), QuantizedTensor)


def has_delayed_scale(weight: torch.Tensor) -> bool:
    """Whether a cast to a weight takes its scale from the module's FP8 state."""
    return isinstance(getattr(local(weight), "_quantizer", None), Float8Quantizer)


def finds_its_scale(weight: torch.Tensor) -> bool:
    """Whether a cast to a weight derives a scale for all of it from the largest value.

    Current scaling and NVFP4 do. Shards that are cast one by one then get different scales.
    """
    shard = local(weight)
    if not isinstance(shard, QuantizedTensor) or not weight_formats.is_known(shard):
        return False
    has_scale = bool(weight_formats.tensor_scales(shard))
    return has_scale and hasattr(shard._quantizer, "with_amax_reduction")


def shard_group(weight: torch.Tensor) -> dist.ProcessGroup | None:
    """Return the ranks over which FSDP2 gathers a weight, or None if this rank has all of it.

    FSDP2 gathers only the data, and reads all of it with this rank's per-tensor scale.
    """
    if not isinstance(weight, DTensor) or weight.device_mesh.get_coordinate() is None:
        return None
    for dimension, placement in enumerate(weight.placements):
        if not placement.is_replicate():
            is_split = weight.device_mesh.size(dimension) > 1
            return weight.device_mesh.get_group(dimension) if is_split else None
    return None


def address(value: object) -> int:
    """Return a number that a weight shares with its aliases, or 0 for a value without memory."""
    if isinstance(value, DTensor):
        value = value._local_tensor
    if isinstance(value, (QuantizedTensor, GroupedTensor)):
        value = next((data for data in value.get_data_tensors() if data is not None), None)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and isinstance(value, torch.Tensor):
        return value.data_ptr() if value.layout == torch.strided else 0
    return 0


def fp8_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return a module's direct parameters that are stored in FP8."""
    return [p for p in module._parameters.values() if p is not None and is_quantized(p)]


def delayed_weights(module: torch.nn.Module) -> list[Float8Tensor]:
    """Return this rank's parts of a module's weights that take their scales from the FP8 state."""
    return [local(weight) for weight in fp8_parameters(module) if has_delayed_scale(weight)]


def scale_inverses(module: torch.nn.Module) -> tuple[float, ...] | None:
    """Return what a module's weights were last cast with, which a save in high precision loses."""
    inverses = [weight._scale_inv.reshape(1) for weight in delayed_weights(module)]
    if not inverses or inverses[0].is_meta:
        return None
    values = tuple(torch.cat(inverses).tolist())
    return values if all(0 < value < math.inf for value in values) else None


@contextlib.contextmanager
def casting(module: torch.nn.Module, inverses: Sequence[float] | None) -> Iterator[None]:
    """Have weights cast as they were before the save, and leave no amax of that in the state.

    Args:
        module: The module whose weights are written inside the context.
        inverses: What `scale_inverses` returned at the save. Without, the present scales are used.
    """
    weights = delayed_weights(module)
    saved = []
    if inverses and len(inverses) == len(weights):
        saved = list(zip(weights, inverses))
    scales = [weight._quantizer.scale for weight in weights]
    amaxes = [weight._quantizer.amax for weight in weights]
    with _kept(scales + amaxes):
        for weight, inverse in saved:
            weight._quantizer.scale.fill_(1 / inverse)
        yield
    for weight, inverse in saved:
        # The reciprocal of a reciprocal may be off in the last bit.
        was_cast_with_it = (weight._scale_inv / inverse - 1).abs() < 1e-6
        weight._scale_inv.masked_fill_(was_cast_with_it, inverse)


def share_current_scales(module: torch.nn.Module) -> None:
    """Have the shards of a module's weights agree on their scale when they are cast.

    Upstream arranges the same, but only from the first forward pass on.
    """
    for parameter in fp8_parameters(module):
        group = shard_group(parameter)
        if group is not None and finds_its_scale(parameter):
            for storage in weight_formats.storages(local(parameter)):
                if getattr(storage, "amax_reduction_group", group) is None:
                    storage.amax_reduction_group = group


@contextlib.contextmanager
def sharing_scales_in_views(parameter: torch.Tensor) -> Iterator[None]:
    """Have a weight's shards agree on their scale also when a view of them is written.

    A view loses the weight's amax group, but has a copy of its quantizer. Every rank that holds a
    shard must write it inside the context.
    """
    group = shard_group(parameter)
    if group is None or not finds_its_scale(parameter):
        yield
        return
    shard: QuantizedTensor = local(parameter)
    quantizer = shard._quantizer
    shard._quantizer = quantizer.copy()
    shard._quantizer.with_amax_reduction = True
    shard._quantizer.amax_reduction_group = group
    try:
        yield
    finally:
        shard._quantizer = quantizer


def unchanged(parameters: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Undo every cast to these FP8 weights inside the context, and the amaxes that it leaves."""
    tensors: list[torch.Tensor] = []
    for parameter in parameters:
        weight: QuantizedTensor = local(parameter)
        for storage in weight_formats.storages(weight):
            tensors += filter(torch.is_tensor, storage.get_metadata().values())
        if has_delayed_scale(weight):
            tensors.append(weight._quantizer.amax)
    return _kept(tensors)


@contextlib.contextmanager
def _kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    copies = [(tensor, tensor.clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in copies:
            tensor.copy_(copy)


def survives_dequantizing(weight: QuantizedTensor) -> bool:
    """Whether a weight that is saved in high precision is cast to the same values at a load."""
    quantizer = weight._quantizer
    if has_delayed_scale(weight) or weight_formats.is_identity(weight):
        return True
    if isinstance(quantizer, Float8CurrentScalingQuantizer):
        # The largest value sets the scale. In both FP8 types, it is 7 times a power of two.
        largest = 7 * weight._scale_inv
        is_kept = abs(largest.to(weight.dtype).item() / largest.item() - 1) < 3e-7
        return quantizer.force_pow_2_scales or is_kept
    # With blocks of one row, the column-wise data is another rounding of the master weights.
    has_rows_only = not weight.get_usages().get("columnwise")
    if isinstance(quantizer, Float8BlockQuantizer):
        return quantizer.force_pow_2_scales and (has_rows_only or weight._is_2D_scaled)
    if isinstance(quantizer, MXFP8Quantizer):
        return has_rows_only or quantizer.with_2d_quantization
    return False


def renew_transpose(weight: torch.Tensor) -> None:
    """Make the transposed copy that a Float8Tensor keeps for backward agree with its data."""
    if isinstance(weight, Float8Tensor) and weight._transpose is not None:
        if not weight._transpose_invalid:
            weight._create_transpose()
