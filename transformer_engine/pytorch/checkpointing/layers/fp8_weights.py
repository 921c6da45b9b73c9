"""Weights that are stored in FP8, and so depend on their module's scales."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from ...quantized_tensor import QuantizedTensor
from ...tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer, Float8Tensor
from ...tensor.grouped_tensor import GroupedTensor

# The pieces of a weight that DCP has read, by their offsets in it.
Pieces = dict[tuple[int, ...], torch.Tensor]


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_quantized(value: object) -> bool:
    """Whether a value is a tensor, sharded or not, that is stored in FP8 or FP4."""
    return isinstance(value, torch.Tensor) and isinstance(local(value), QuantizedTensor)


def has_delayed_scale(weight: torch.Tensor) -> bool:
    """Whether a cast to a weight takes its scale from the module's FP8 state."""
    return isinstance(getattr(local(weight), "_quantizer", None), Float8Quantizer)


def has_current_scale(weight: torch.Tensor) -> bool:
    """Whether a cast to a weight finds one scale for all of it."""
    return isinstance(getattr(local(weight), "_quantizer", None), Float8CurrentScalingQuantizer)


def address(value: object) -> int:
    """A number that a weight shares with its aliases, or 0 if it is no tensor with memory."""
    if isinstance(value, DTensor):
        value = value._local_tensor
    if isinstance(value, (QuantizedTensor, GroupedTensor)):
        value = next((data for data in value.get_data_tensors() if data is not None), None)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and isinstance(value, torch.Tensor):
        return value.data_ptr() if value.layout == torch.strided else 0
    return 0


def fp8_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's own parameters that are stored in FP8."""
    return [p for p in module._parameters.values() if p is not None and is_quantized(p)]


def delayed_weights(module: torch.nn.Module) -> list[Float8Tensor]:
    """This rank's parts of those parameters that take their scales from the FP8 state."""
    return [local(weight) for weight in fp8_parameters(module) if has_delayed_scale(weight)]


def scale_inverses(module: torch.nn.Module) -> tuple[float, ...] | None:
    """What a module's weights were last cast with, which a save in high precision loses."""
    inverses = [weight._scale_inv.reshape(1) for weight in delayed_weights(module)]
    values = tuple(torch.cat(inverses).tolist()) if inverses and not inverses[0].is_meta else ()
    return values if values and all(0 < value < math.inf for value in values) else None


@contextlib.contextmanager
def casting(module: torch.nn.Module, inverses: Sequence[float] | None) -> Iterator[None]:
    """Have weights cast as they were before the save, and leave no amax of that in the state."""
    weights = delayed_weights(module)
    saved = list(zip(weights, inverses)) if inverses and len(inverses) == len(weights) else []
    with _kept(t for w in weights for t in (w._quantizer.scale, w._quantizer.amax)):
        for weight, inverse in saved:
            weight._quantizer.scale.fill_(1 / inverse)
        yield
    for weight, inverse in saved:
        # Two reciprocals may be off in the last bit.
        own = weight._scale_inv
        own.masked_fill_((own / inverse - 1).abs() < 1e-6, inverse)


def share_current_scales(module: torch.nn.Module) -> None:
    """FSDP2 gathers shards under one scale, but has them agree on it only from the first pass."""
    for parameter in fp8_parameters(module):
        if isinstance(parameter, DTensor) and has_current_scale(parameter):
            shard: Float8Tensor = local(parameter)
            for dimension, placement in enumerate(parameter.placements):
                if placement.is_shard() and shard.amax_reduction_group is None:
                    shard.amax_reduction_group = parameter.device_mesh.get_group(dimension)


def unchanged(parameters: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Undo every cast to these FP8 weights, and the amaxes that it leaves."""
    tensors: list[torch.Tensor] = []
    for parameter in parameters:
        weight: QuantizedTensor = local(parameter)
        tensors += filter(torch.is_tensor, weight.get_metadata().values())
        tensors += [weight._quantizer.amax] if has_delayed_scale(weight) else []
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
    if has_delayed_scale(weight) or getattr(weight._quantizer, "force_pow_2_scales", False):
        return True
    if has_current_scale(weight):
        # The largest value sets the scale. In both formats, it is 7 times a power of two.
        largest = 7 * weight._scale_inv
        return abs(largest.to(weight.dtype).item() / largest.item() - 1) < 3e-7
    return type(weight).__name__ == "MXFP8Tensor"


def renew_transpose(weight: torch.Tensor) -> None:
    """Make the transposed copy that a Float8Tensor keeps for backward agree with its data."""
    if isinstance(weight, Float8Tensor) and weight._transpose is not None:
        if not weight._transpose_invalid:
            weight._create_transpose()


@torch.no_grad()
def write_pieces(weight: QuantizedTensor, pieces: Pieces) -> tuple[bool, torch.Tensor | None]:
    """Put a weight together. Returns whether it has kept its values, and any to be cast again.

    Those are high-precision values, once the scale is known. DCP cannot write piece by piece: a
    part of a Float8Tensor shares its scale with all other parts, and a part of a block-scaled
    tensor is only a dequantized copy.
    """
    first: QuantizedTensor = next(iter(pieces.values()))
    if all(isinstance(tensor, Float8Tensor) for tensor in (weight, *pieces.values())):
        return _join_fp8(weight, pieces), None
    if all(type(piece) is type(weight) for piece in pieces.values()):
        wanted = _join(weight, {at: p.to(weight.device).float() for at, p in pieces.items()})
        if len(pieces) == 1 and first.get_usages() == weight.get_usages():
            weight.copy_(first)
        else:
            _cast_alone(weight, wanted)
        return weight.float().equal(wanted), None
    plain = {at: p.dequantize() if is_quantized(p) else p for at, p in pieces.items()}
    _cast_alone(weight, values := _join(weight, plain))
    if has_delayed_scale(weight) or has_current_scale(weight):
        return True, values
    # Only a part of a block-scaled tensor comes through a cast almost unchanged, and it should
    # have come through unchanged.
    changed = (weight.float().to(values) != values).sum().item()
    return not 0 < changed < values.count_nonzero().item() / 4, None


def _join(weight: torch.Tensor, pieces: Pieces) -> torch.Tensor:
    whole = next(iter(pieces.values())).new_empty(weight.shape)
    for offsets, piece in pieces.items():
        whole[tuple(slice(n, n + size) for n, size in zip(offsets, piece.shape))] = piece
    return whole


def _join_fp8(weight: Float8Tensor, pieces: dict[tuple[int, ...], Float8Tensor]) -> bool:
    """Bring the pieces to the one scale that fits them all. Returns whether they had it."""
    inverse = max(piece._scale_inv.item() for piece in pieces.values())
    dtype = torch.float8_e5m2 if weight._fp8_dtype.name.endswith("E5M2") else torch.float8_e4m3fn
    data, is_exact = {}, True
    for offsets, piece in pieces.items():
        data[offsets] = piece._data
        if piece._scale_inv.item() != inverse or piece._fp8_dtype != weight._fp8_dtype:
            limit = torch.finfo(dtype).max
            values = (piece.float() / inverse).clamp(-limit, limit)
            data[offsets], is_exact = values.to(dtype).view(torch.uint8), False
    weight._data.copy_(_join(weight, data))
    weight._scale_inv.fill_(inverse)
    renew_transpose(weight)
    return is_exact


def _cast_alone(weight: QuantizedTensor, values: torch.Tensor) -> None:
    """Ranks read their weights in different orders, so this cast must start no collective."""
    quantizer = weight._quantizer.copy()
    if getattr(quantizer, "with_amax_reduction", False):
        quantizer.with_amax_reduction = False
    quantizer.set_usage(**weight.get_usages())
    quantizer.update_quantized(values.to(weight.device), weight.detach())
