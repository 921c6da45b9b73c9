"""Keep a module's tensors in one storage, so that one transfer moves them all."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch._utils import _flatten_dense_tensors


def shared_storage(tensors: Collection[torch.Tensor]) -> torch.Tensor | None:
    """A flat view of the tensors, if they fill one storage from end to end."""
    first = next(iter(tensors))
    start = end = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            return None
        end += tensor.nbytes
    if first.untyped_storage().nbytes() != end - start:
        return None
    return first.as_strided(((end - start) // 4,), (1,))


def flatten(tensors: Collection[torch.Tensor]) -> torch.Tensor:
    """The values of float32 tensors in a row. It is a copy only if it has to be."""
    flat = shared_storage(tensors)
    return _flatten_dense_tensors(list(tensors)) if flat is None else flat


def unflatten(flat: torch.Tensor, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Views of one and two dimensions. Splitting and reshaping would take twice as long."""
    views, offset = {}, 0
    for key, shape in shapes.items():
        is_matrix = len(shape) == 2
        views[key] = flat.as_strided(shape, (shape[1], 1) if is_matrix else (1,), offset)
        offset += shape[0] * shape[1] if is_matrix else shape[0]
    return views


def pack(tensors: dict[str, torch.Tensor], device: str) -> dict[str, torch.Tensor]:
    """Copy tensors into one new storage on a device."""
    flat = flatten(tensors.values()).to(device, copy=True)
    return unflatten(flat, {key: tensor.shape for key, tensor in tensors.items()})
