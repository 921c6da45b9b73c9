"""Checksums by which the coordinator of a save tells whether ranks hold the same tensor."""

from __future__ import annotations

import zlib

import torch
from torch.distributed.tensor import DTensor

from ..layers.fp8_weights import is_quantized, local
from ..layers.weight_formats import defining_tensors, is_known

# Large tensors are summed in rows of so many bytes.
_ROW_BYTES = 2**14


@torch.no_grad()
def checksum(tensor: torch.Tensor) -> int | None:
    """A checksum of every value on this rank, or None for a tensor whose values we cannot read."""
    parts = _plain_parts(local(tensor))
    if parts is None:
        return None
    # The parts of a sharded tensor are added up, so each must also say which part it is.
    place = tensor.device_mesh.get_coordinate() if isinstance(tensor, DTensor) else None
    shards = [n for n, how in zip(place or (), _placements(tensor)) if not how.is_replicate()]
    result = zlib.crc32(repr(shards).encode())
    for part in parts:
        for summary in _summaries(part):
            result = zlib.crc32(summary.numpy(force=True).data, result)
    return result


def _placements(tensor: torch.Tensor) -> tuple[torch.distributed.tensor.Placement, ...]:
    return tensor.placements if isinstance(tensor, DTensor) else ()


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    if is_quantized(tensor):
        return defining_tensors(tensor) if is_known(tensor) else None
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [_plain_parts(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return None if None in inner else [part for parts in inner for part in parts or ()]
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    if has_own_dispatch or tensor.is_meta or not is_dense:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        return [tensor.as_subclass(torch.Tensor)]


def _summaries(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of a tensor's rows and columns, and the bytes that fill no row.

    So only a thousandth of a weight leaves the GPU, and a change in one value still shows.
    """
    if not tensor.numel():
        return []
    values = tensor.detach().resolve_conj().reshape(-1)
    if values.stride(0) != 1 or (values.storage_offset() * values.element_size()) % 8:
        values = values.clone(memory_format=torch.contiguous_format)
    data = values.view(torch.uint8)
    whole_rows = len(data) - len(data) % _ROW_BYTES
    if not whole_rows:
        return [data]
    rows = data[:whole_rows].view(torch.int64).view(-1, _ROW_BYTES // 8)
    sums = torch.cat([rows.sum(dim=0), rows.sum(dim=1)])
    return [torch.cat([sums.view(torch.uint8), data[whole_rows:]])]


def holder_of(tensor: torch.Tensor, rank: int, world_size: int) -> int | None:
    """The first of the ranks that hold one copy of a tensor between them.

    It is None if there can be no other copy to compare with, or if this rank has no part in it.
    """
    if not isinstance(tensor, DTensor):
        return rank
    mesh = tensor.device_mesh
    is_replicated = tuple(placement.is_replicate() for placement in tensor.placements)
    # Replicas are declared to be the same, but FP8 weights may have been cast with other scales.
    may_differ = mesh.size() < world_size or (any(is_replicated) and is_quantized(tensor))
    coordinate = mesh.get_coordinate()
    if not may_differ or coordinate is None:
        return None
    first = tuple(n if is_replica else 0 for n, is_replica in zip(coordinate, is_replicated))
    return int(mesh.mesh[first])
