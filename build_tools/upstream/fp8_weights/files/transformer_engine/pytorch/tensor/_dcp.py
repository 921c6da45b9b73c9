"""Loading FP8 weights that ``torch.distributed.checkpoint`` (DCP) has stored in several pieces.

DCP copies each piece into a slice of the weight. But a slice of a quantized tensor is not an
independent view: it is a dequantized copy, or it shares the scale of the whole tensor and has a
strided transpose. So the pieces are collected, and the weight is written once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.tensor import DTensor

from ..quantized_tensor import QuantizedTensor
from .float8_blockwise_tensor import Float8BlockwiseQTensor
from .float8_tensor import Float8CurrentScalingQuantizer, Float8Tensor


class _Piece(torch.Tensor):
    """Keeps the tensor that a storage reader copies into it, whether that is quantized or not."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    content: torch.Tensor

    def detach(self) -> _Piece:
        """Return the same piece."""
        return self

    def copy_(self, other: torch.Tensor, *_args: Any, **_kwargs: Any) -> _Piece:
        """Keep a reference to the tensor."""
        self.content = other
        return self


@dataclass
class _Weight:
    """This rank's part of an FP8 weight, and the pieces that have been read, by their offsets."""

    target: QuantizedTensor
    is_sharded: bool
    num_pieces: int
    pieces: dict[torch.Size, torch.Tensor] = field(default_factory=dict)


class FP8WeightLoadPlanner(DefaultLoadPlanner):
    """Writes each weight with per-tensor or FP8 block scaling as a whole."""

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """Find the FP8 weights, and check that the checkpoint has all of their values."""
        plan = super().finish_plan(new_plan)
        sizes: dict[str, list[int]] = {}
        for item in plan.items:
            sizes.setdefault(item.dest_index.fqn, []).append(math.prod(item.lengths))

        assert self.metadata is not None
        self._weights: dict[str, _Weight] = {}
        for key, value in self.state_dict.items():
            target = value._local_tensor if isinstance(value, DTensor) else value
            is_fp8 = isinstance(target, (Float8Tensor, Float8BlockwiseQTensor))
            if not is_fp8 or key not in self.metadata.state_dict_metadata:
                continue
            piece_sizes = sizes.get(key, [])
            if sum(piece_sizes) != target.numel():
                raise ValueError(
                    f"The checkpoint holds {sum(piece_sizes)} of the {target.numel()} values of"
                    f" {key} that this rank needs. It is incomplete."
                )
            self._weights[key] = _Weight(target, target.size() != value.size(), len(piece_sizes))
        return plan

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        """Have a piece of an FP8 weight read without changing the weight."""
        if read_item.dest_index.fqn not in self._weights:
            return super().resolve_tensor(read_item)
        return torch.empty(read_item.lengths, device="meta").as_subclass(_Piece)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Write an FP8 weight once its last piece has been read."""
        super().commit_tensor(read_item, tensor)
        key = read_item.dest_index.fqn
        if key not in self._weights:
            return
        weight = self._weights[key]
        weight.pieces[read_item.dest_offsets] = cast(_Piece, tensor).content
        if len(weight.pieces) == weight.num_pieces:
            _write(key, weight)
            self._weights.pop(key, None)


@torch.no_grad()
def _write(key: str, weight: _Weight) -> None:
    values = _join(weight.pieces, weight.target)

    # FSDP2 gathers the data of all shards under one scale, but each rank would compute its own
    has_current_scaling = isinstance(weight.target._quantizer, Float8CurrentScalingQuantizer)
    if weight.is_sharded and has_current_scaling and not isinstance(values, Float8Tensor):
        raise ValueError(
            f"{key} is sharded and uses current scaling, so it can only be loaded from FP8 values"
            " with one scale. Load this checkpoint into an unsharded model, and save it again."
        )
    weight.target.detach().copy_(values)


def _join(pieces: dict[torch.Size, Any], target: QuantizedTensor) -> torch.Tensor:
    """Join the pieces in FP8 if they have the same scale, and otherwise in high precision."""
    first = next(iter(pieces.values()))
    if len(pieces) == 1:
        return first
    keep_fp8 = all(
        isinstance(piece, Float8Tensor)
        and piece._data is not None
        and piece._fp8_dtype == first._fp8_dtype
        and torch.equal(piece._scale_inv, first._scale_inv)
        for piece in pieces.values()
    )
    dtype = torch.uint8 if keep_fp8 else first.dtype
    whole = torch.empty(target.shape, dtype=dtype, device=target.device)
    for offsets, piece in pieces.items():
        region = whole[tuple(slice(n, n + size) for n, size in zip(offsets, piece.shape))]
        if keep_fp8:
            region.copy_(piece._data)
        elif isinstance(piece, QuantizedTensor):
            region.copy_(piece.to(device=target.device).dequantize())
        else:
            region.copy_(piece)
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
