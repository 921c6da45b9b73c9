"""Put a quantized weight together from the pieces that a load has read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ...constants import TE_DType_To_Torch
from ...quantized_tensor import QuantizedTensor
from ...tensor.float8_tensor import Float8Tensor
from . import weight_formats
from .fp8_weights import renew_transpose
from .weight_formats import Index


def region(tensor: torch.Tensor, start: Index, sizes: Index) -> torch.Tensor:
    """Return a view of the part of a plain tensor that has this start and this shape."""
    return tensor[tuple(slice(first, first + size) for first, size in zip(start, sizes))]


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a weight.

    Attributes:
        offsets: Where it begins in the weight.
        sizes: Its shape.
        source: The plain or quantized tensor that holds it.
        start: Where it begins in the source.
    """

    offsets: Index
    sizes: Index
    source: torch.Tensor
    start: Index

    def values(self, device: torch.device) -> torch.Tensor:
        """Return it as a plain tensor on a device, without rounding."""
        source = self.source.detach()
        if isinstance(source, QuantizedTensor):
            source = source.to(device).dequantize(dtype=torch.float32)
        return region(source, self.start, self.sizes).to(device)


def cover(weight: torch.Tensor, pieces: Sequence[Piece]) -> bool:
    """Whether these pieces, which do not overlap, are all of a weight."""
    return sum(math.prod(piece.sizes) for piece in pieces) >= weight.numel()


def have_format_of(weight: QuantizedTensor, pieces: Sequence[Piece]) -> bool:
    """Whether the pieces were saved in a weight's format, so that it should come back exactly."""
    return all(type(piece.source) is type(weight) for piece in pieces)


@torch.no_grad()
def write_bytes(weight: QuantizedTensor, pieces: Sequence[Piece]) -> bool:
    """Give a weight the bytes and the scales of its pieces. Return False if they do not fit it."""
    sources: list[QuantizedTensor] = [piece.source for piece in pieces]
    if not all(weight_formats.can_take_bytes(weight, source) for source in sources):
        return False
    scales = [weight_formats.tensor_scales_for(weight, source) for source in sources]
    if any(other != scales[0] for other in scales[1:]):
        return False
    for piece in pieces:
        if not weight_formats.holds_whole_blocks(weight, piece.offsets, piece.sizes):
            return False
        if not weight_formats.holds_whole_blocks(piece.source, piece.start, piece.sizes):
            return False
    for piece in pieces:
        weight_formats.copy_bytes(weight, piece.offsets, piece.source, piece.start, piece.sizes)
    renew_transpose(weight)
    return True


@torch.no_grad()
def joined(weight: QuantizedTensor, pieces: Sequence[Piece]) -> torch.Tensor:
    """Return the values that the pieces give a weight, as a plain tensor on its device."""
    parts = [piece.values(weight.device) for piece in pieces]
    is_one_type = all(part.dtype == parts[0].dtype for part in parts)
    whole = parts[0].new_empty(weight.shape, dtype=parts[0].dtype if is_one_type else torch.float32)
    for piece, part in zip(pieces, parts):
        region(whole, piece.offsets, piece.sizes).copy_(part)
    return whole


@torch.no_grad()
def cast(weight: QuantizedTensor, values: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    """Quantize values into a weight.

    Args:
        weight: This rank's part of the weight.
        values: Plain values of its shape.
        group: The ranks that cast their shards now, to one scale. With None, it is no collective.
    """
    quantizer = weight._get_quantizer().copy()
    if hasattr(quantizer, "with_amax_reduction"):
        quantizer.with_amax_reduction = group is not None
        quantizer.amax_reduction_group = group
    quantizer.set_usage(**weight.get_usages())
    # The alias has the same memory, but no amax group of its own.
    alias = weight.detach()
    if weight_formats.is_identity(weight):
        alias.copy_(values)
    else:
        quantizer.update_quantized(values, alias)


@torch.no_grad()
def cast_with_scale(weight: Float8Tensor, values: torch.Tensor, scale_inverse: float) -> None:
    """Quantize values into a weight with a given scale, and leave its module's amax alone."""
    dtype = TE_DType_To_Torch[weight._fp8_dtype]
    limit = torch.finfo(dtype).max
    scaled = (values.float() / scale_inverse).clamp(-limit, limit)
    weight._data.copy_(scaled.to(dtype).view(torch.uint8))
    weight._scale_inv.fill_(scale_inverse)
    renew_transpose(weight)
