"""Loading quantized tensors from a ``torch.distributed.checkpoint`` (DCP).

If a tensor was saved with another sharding, DCP loads each piece with
``target.narrow(...).detach().copy_(piece)``. That needs ``narrow`` to give an independent, writable
view, which quantized tensors do not have: a slice is either a dequantized copy, or it shares the
scale of the whole tensor and has a strided transpose. So the pieces are collected, and the tensor
is written once, just as if it had been saved in one piece.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..constants import TE_DType_To_Torch
from ..quantized_tensor import QuantizedTensor
from .float8_tensor import Float8CurrentScalingQuantizer, Float8Tensor

# The range of each dimension that a piece covers
_Box = tuple[range, ...]

# Some storage readers load pieces on several threads.
_lock = threading.Lock()


def get_tensor_shard(tensor: QuantizedTensor) -> QuantizedTensor:
    """Alias of a tensor that can also be written piece by piece, through ``narrow``."""
    alias = tensor.detach()
    alias.narrow = _Region.create(tensor, tuple(map(range, tensor.shape))).narrow
    return alias


@torch.no_grad()
def unify_current_scale(param: DTensor) -> None:
    """Give the shards of a current-scaling weight one scale. All ranks must call this.

    FSDP2 gathers only FP8 data, and applies the local scale to all of it. But when loading values
    in high precision, each rank casts its shard with the amax of that shard.
    """
    shard: Any = param._local_tensor
    quantizer = shard._quantizer if isinstance(shard, Float8Tensor) else None
    if not isinstance(quantizer, Float8CurrentScalingQuantizer) or shard.device.type == "meta":
        return
    values = shard._data.view(TE_DType_To_Torch[shard._fp8_dtype])

    # The scale of an all-zero shard is arbitrary, so it must not win
    scale_inv = torch.where(values.float().any(), shard._scale_inv, 0).cuda()
    for dim, placement in enumerate(param.placements):
        if placement.is_shard():
            group = param.device_mesh.get_group(dim)
            torch.distributed.all_reduce(scale_inv, torch.distributed.ReduceOp.MAX, group)

    if scale_inv.item() not in (0, shard._scale_inv.item()):
        ratio = shard._scale_inv.item() / scale_inv.item()
        shard._data.copy_((values.float() * ratio).to(values.dtype).view(torch.uint8))
        shard._scale_inv.copy_(scale_inv)
        shard._reset_caches()


class _Region(torch.Tensor):
    """Write-only part of a quantized tensor. It has no data of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore
    target: QuantizedTensor
    box: _Box

    @classmethod
    def create(cls, target: QuantizedTensor, box: _Box) -> _Region:
        """The part of a tensor that is inside a box."""
        shape = [len(indices) for indices in box]
        region = torch.empty(shape, dtype=target.dtype, device="meta").as_subclass(cls)
        region.target, region.box = target, box
        return region

    def narrow(self, dim: int, start: Any, length: Any) -> _Region:
        """A smaller region."""
        box = list(self.box)
        box[dim] = box[dim][start : start + length]
        return self.create(self.target, tuple(box))

    def detach(self) -> _Region:
        """The same region."""
        return self

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> _Region:
        """Keep a piece, and write the tensor once all of its pieces are there."""
        with _lock:
            pieces = vars(self.target).setdefault("_dcp_pieces", {})
            if any(_overlap(box, self.box) for box in pieces):
                pieces.clear()  # They are left from a load that failed.
            if other.numel() > 0:
                pieces[self.box] = other
            if sum(piece.numel() for piece in pieces.values()) == self.target.numel():
                del self.target._dcp_pieces
                self.target.detach().copy_(_join(pieces, self.target), non_blocking=non_blocking)
        return self


def _overlap(first: _Box, second: _Box) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(first, second))


def _join(pieces: dict[_Box, Any], target: QuantizedTensor) -> torch.Tensor:
    """Join pieces in FP8 if they have the same scale, and otherwise in high precision."""
    first = next(iter(pieces.values()))
    keep_fp8 = all(
        isinstance(piece, Float8Tensor)
        and piece._data is not None
        and piece._fp8_dtype == first._fp8_dtype
        and torch.equal(piece._scale_inv, first._scale_inv)
        for piece in pieces.values()
    )
    dtype = torch.uint8 if keep_fp8 else first.dtype
    whole = torch.empty(target.shape, dtype=dtype, device=target.device)
    for box, piece in pieces.items():
        if keep_fp8:
            piece = piece._data
        elif isinstance(piece, QuantizedTensor):
            piece = piece.to(device=target.device).dequantize()
        whole[tuple(slice(indices.start, indices.stop) for indices in box)].copy_(piece)
    if not keep_fp8:
        return whole
    return Float8Tensor(
        shape=whole.shape,
        dtype=first.dtype,
        data=whole,
        fp8_scale_inv=first._scale_inv.to(whole.device),
        fp8_dtype=first._fp8_dtype,
        device=whole.device,
    )
