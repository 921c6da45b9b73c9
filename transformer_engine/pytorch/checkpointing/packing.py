"""Keep a module's tensors in one storage, so that one transfer moves them all."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch._utils import _flatten_dense_tensors

from .host_memory import new_floats


def shared_storage(tensors: Collection[torch.Tensor]) -> torch.Tensor | None:
    """A flat view of the tensors, if they fill one storage from end to end."""
    first = next(iter(tensors))
    start = end = first.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            return None
        end += tensor.nbytes
    shape, base = ((end - start) // 4,), first._base
    # Making the view would take as long as all these checks.
    if base is not None and base.data_ptr() == start and base.shape == shape:
        if base.dtype == first.dtype and base.is_contiguous():
            return base
    if first.untyped_storage().nbytes() != end - start:
        return None
    return first.as_strided(shape, (1,))


def flatten(tensors: Collection[torch.Tensor]) -> torch.Tensor:
    """The values of float32 tensors in a row. It is a copy only if it has to be."""
    flat = shared_storage(tensors)
    return _flatten_dense_tensors(list(tensors)) if flat is None else flat


def unflatten(flat: torch.Tensor, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Views of one and two dimensions, in which `shared_storage` finds `flat` again."""
    views, offset = {}, 0
    for key, shape in shapes.items():
        is_matrix = len(shape) == 2
        views[key] = flat.as_strided(shape, (shape[1], 1) if is_matrix else (1,), offset)
        offset += shape[0] * shape[1] if is_matrix else shape[0]
    return views


def split_like(flat: torch.Tensor, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo `flatten`. Unlike views, the parts take their shape in place, and let `flat` go."""
    parts = flat.unsafe_split_with_sizes([tensor.numel() for tensor in tensors.values()])
    for part, tensor in zip(parts, tensors.values()):
        if tensor.ndim != 1:
            part.resize_as_(tensor)
    return dict(zip(tensors, parts))


def pack(tensors: dict[str, torch.Tensor], device: str) -> dict[str, torch.Tensor]:
    """Copy tensors into one new storage on a device."""
    return split_like(flatten(tensors.values()).to(device, copy=True), tensors)


def pack_with_values(
    tensors: dict[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], Sequence[float]]:
    """`pack` to the CPU, and that storage's values, which are quicker to read than a tensor."""
    source = flatten(tensors.values())
    values = new_floats(source.numel())
    flat = torch.frombuffer(values, dtype=torch.float32).copy_(source)
    return split_like(flat, tensors), values


def copy_into(buffers: dict[str, torch.Tensor], state: dict[str, torch.Tensor]) -> None:
    """Copy in place, as the global amax buffers and captured graphs refer to this memory.

    A history of another length is cut or padded at its end, as `adjust_amax_history_length` does.
    """
    sources = [state[key] for key in buffers]
    flat = shared_storage(buffers.values()) if buffers else None
    if flat is not None and all(s.shape == b.shape for s, b in zip(sources, buffers.values())):
        # From ordinary host memory, a copy returns once the source has been read.
        flat.copy_(flatten(sources), non_blocking=True)
        return
    for source, buffer in zip(sources, buffers.values()):
        if source.shape != buffer.shape:
            buffer.fill_(1 if buffer.dim() == 1 else 0)
            slots = min(source.shape[-1], buffer.shape[-1])
            source, buffer = source[..., -slots:], buffer[..., -slots:]
            source, buffer = source[: len(buffer)], buffer[: len(source)]
        buffer.copy_(source, non_blocking=True)
