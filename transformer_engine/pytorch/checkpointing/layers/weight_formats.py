"""How each quantized format lays a weight out in memory.

With that, a weight is cut, joined and copied as bytes, on any device and with no kernel. To support
a new format, describe it in a function here, and add that function to `_DESCRIPTIONS`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...quantized_tensor import QuantizedTensor, QuantizedTensorStorage
from ...tensor.storage.float8_blockwise_tensor_storage import Float8BlockwiseQTensorStorage
from ...tensor.storage.float8_tensor_storage import Float8TensorStorage
from ...tensor.storage.hybrid_tensor_storage import HybridQuantizedTensorStorage
from ...tensor.storage.identity_tensor_storage import IdentityTensorStorage
from ...tensor.storage.mxfp8_tensor_storage import MXFP8TensorStorage
from ...tensor.storage.nvfp4_tensor_storage import NVFP4TensorStorage

# One offset or one size for each dimension of a weight.
Index = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Grid:
    """An inner tensor that has one entry for each block of a weight's values.

    Attributes:
        attribute: Its name on the quantized tensor.
        block: The rows and columns of a block.
        is_transposed: Whether its rows stand for the weight's columns.
        padding: What its own two sizes are rounded up to a multiple of.
    """

    attribute: str
    block: tuple[int, int] = (1, 1)
    is_transposed: bool = False
    padding: tuple[int, int] = (1, 1)


@dataclasses.dataclass(frozen=True)
class Format:
    """The layout of one quantized tensor.

    Attributes:
        grids: Its data and its block scales. A tensor may lack the row-wise or column-wise ones.
        tensor_scales: The names of the scales that hold for all of its values.
        settings: What two tensors of a format must agree on for their bytes to mean the same.
        can_be_cut: False if the grids do not describe this tensor, which is then copied whole.
    """

    grids: tuple[Grid, ...]
    tensor_scales: tuple[str, ...] = ()
    settings: tuple[object, ...] = ()
    can_be_cut: bool = True


def _per_tensor(tensor: Float8TensorStorage) -> Format:
    # Beside row-wise data, the transpose is only a cache.
    has_rows = tensor._data is not None
    data = Grid("_data") if has_rows else Grid("_transpose", is_transposed=True)
    can_be_cut = has_rows or len(tensor.size()) == 2
    return Format((data,), ("_scale_inv",), (tensor._fp8_dtype,), can_be_cut)


def _block_scaled(tensor: Float8BlockwiseQTensorStorage) -> Format:
    if tensor._is_2D_scaled:
        row_scales = Grid("_rowwise_scale_inv", (128, 128), padding=(1, 4))
        column_scales = Grid("_columnwise_scale_inv", (128, 128), True, padding=(1, 4))
    else:
        row_scales = Grid("_rowwise_scale_inv", (1, 128), True, padding=(1, 4))
        column_scales = Grid("_columnwise_scale_inv", (128, 1), padding=(1, 4))
    column_data = Grid("_columnwise_data", is_transposed=True)
    return Format(
        (Grid("_rowwise_data"), row_scales, column_data, column_scales),
        settings=(tensor._fp8_dtype, tensor._is_2D_scaled),
        can_be_cut=len(tensor.size()) == 2,
    )


def _mxfp8(tensor: MXFP8TensorStorage) -> Format:
    return Format(
        (
            Grid("_rowwise_data"),
            Grid("_rowwise_scale_inv", (1, 32), padding=(128, 4)),
            Grid("_columnwise_data"),
            Grid("_columnwise_scale_inv", (32, 1), padding=(4, 128)),
        ),
        settings=(tensor._fp8_dtype, tensor._with_gemm_swizzled_scales),
        can_be_cut=len(tensor.size()) == 2 and not tensor._with_gemm_swizzled_scales,
    )


def _nvfp4(tensor: NVFP4TensorStorage) -> Format:
    has_other_layout = tensor._with_gemm_swizzled_scales or tensor._row_scaled_nvfp4
    return Format(
        (
            # A byte holds two values.
            Grid("_rowwise_data", (1, 2)),
            Grid("_rowwise_scale_inv", (1, 16), padding=(128, 4)),
            Grid("_columnwise_data", (2, 1), True),
            Grid("_columnwise_scale_inv", (16, 1), True, padding=(128, 4)),
        ),
        tensor_scales=("_amax_rowwise", "_amax_columnwise"),
        settings=(
            tensor._scale_dtype,
            tensor._nvfp4_e4m3_max,
            tensor._amax_rowwise is None and tensor._amax_columnwise is None,
            tensor._with_gemm_swizzled_scales,
            tensor._row_scaled_nvfp4,
        ),
        can_be_cut=len(tensor.shape) == 2 and not has_other_layout,
    )


def _identity(tensor: IdentityTensorStorage) -> Format:
    return Format((Grid("_hp_data"),), settings=(tensor._hp_data.dtype,))


_DESCRIPTIONS: dict[type, Callable[[Any], Format]] = {
    Float8TensorStorage: _per_tensor,
    Float8BlockwiseQTensorStorage: _block_scaled,
    MXFP8TensorStorage: _mxfp8,
    NVFP4TensorStorage: _nvfp4,
    IdentityTensorStorage: _identity,
}
_HYBRID_PARTS = ("rowwise_storage", "columnwise_storage")


def storages(weight: QuantizedTensor) -> list[QuantizedTensorStorage]:
    """Return the tensors of one format each that make up a weight. A hybrid weight has two."""
    if not isinstance(weight, HybridQuantizedTensorStorage):
        return [weight]
    parts = [getattr(weight, f"_{name}") for name in _HYBRID_PARTS]
    return [part for part in parts if part is not None]


def _class_of(storage: QuantizedTensorStorage) -> type | None:
    return next((known for known in _DESCRIPTIONS if isinstance(storage, known)), None)


def _format_of(storage: QuantizedTensorStorage) -> Format:
    known = _class_of(storage)
    assert known is not None
    return _DESCRIPTIONS[known](storage)


def _grids_of(storage: QuantizedTensorStorage) -> list[Grid]:
    grids = _format_of(storage).grids
    return [grid for grid in grids if getattr(storage, grid.attribute) is not None]


def _tensor_scale_names(storage: QuantizedTensorStorage) -> list[str]:
    names = _format_of(storage).tensor_scales
    return [name for name in names if getattr(storage, name) is not None]


def is_known(weight: QuantizedTensor) -> bool:
    """Whether a weight has a format that is described here, as most functions below require."""
    return all(_class_of(storage) is not None for storage in storages(weight))


def is_identity(weight: QuantizedTensor) -> bool:
    """Whether a weight only wraps values in high precision."""
    return isinstance(weight, IdentityTensorStorage)


def has_blocks(weight: QuantizedTensor) -> bool:
    """Whether a weight has block scales, in which case `narrow` dequantizes it or raises."""
    return any(grid.block != (1, 1) for storage in storages(weight) for grid in _grids_of(storage))


def tensor_scales(weight: QuantizedTensor) -> list[torch.Tensor]:
    """Return the scales that hold for all of a weight, on which its FSDP2 shards must agree."""
    scales = [
        getattr(storage, name)
        for storage in storages(weight)
        for name in _tensor_scale_names(storage)
    ]
    # NVFP4 may have an amax for each row instead.
    return [scale for scale in scales if scale.numel() == 1]


def _block_of(grid: Grid, dimensions: int) -> tuple[int, ...]:
    return grid.block if dimensions == 2 else (1,) * dimensions


def _entries(storage: Any, grid: Grid, start: Index, sizes: Index) -> torch.Tensor:
    """Return a view of a grid's entries for a region of the weight, in the weight's orientation."""
    entries = getattr(storage, grid.attribute)
    if not _format_of(storage).can_be_cut:
        return entries
    if grid.is_transposed:
        entries = entries.T
    for dimension, block in enumerate(_block_of(grid, len(sizes))):
        count = -(-sizes[dimension] // block)
        entries = entries.narrow(dimension, start[dimension] // block, count)
    return entries


def holds_whole_blocks(weight: QuantizedTensor, start: Index, sizes: Index) -> bool:
    """Whether a region of a weight cuts through none of its blocks."""
    if tuple(sizes) == tuple(weight.shape):
        return True
    for storage in storages(weight):
        if not _format_of(storage).can_be_cut:
            return False
        for grid in _grids_of(storage):
            blocks = _block_of(grid, len(sizes))
            for first, size, total, block in zip(start, sizes, weight.shape, blocks):
                ends_inside_a_block = size % block != 0 and first + size != total
                if first % block != 0 or ends_inside_a_block:
                    return False
    return True


def can_take_bytes(target: QuantizedTensor, source: torch.Tensor) -> bool:
    """Whether a tensor has the format of a weight, and every inner tensor that the weight has."""
    if not isinstance(source, QuantizedTensor) or len(storages(source)) != len(storages(target)):
        return False
    for ours, theirs in zip(storages(target), storages(source)):
        if _class_of(ours) is not _class_of(theirs):
            return False
        if _format_of(ours).settings != _format_of(theirs).settings:
            return False
        if not set(_grids_of(ours)) <= set(_grids_of(theirs)):
            return False
    return True


def tensor_scales_for(target: QuantizedTensor, source: QuantizedTensor) -> list[float]:
    """Return the values of the per-tensor scales that `copy_bytes` would give a weight."""
    return [
        value
        for ours, theirs in zip(storages(target), storages(source))
        for name in _tensor_scale_names(ours)
        for value in getattr(theirs, name).flatten().tolist()
    ]


def copy_bytes(
    target: QuantizedTensor, offsets: Index, source: QuantizedTensor, start: Index, sizes: Index
) -> None:
    """Copy a region of one weight into another, and the per-tensor scales with it.

    The caller has checked `can_take_bytes`, and `holds_whole_blocks` for both weights.

    Args:
        target: The weight to write.
        offsets: Where the region begins in the target.
        source: The weight to read, on any device.
        start: Where the region begins in the source.
        sizes: The region's shape.
    """
    for ours, theirs in zip(storages(target), storages(source)):
        for grid in _grids_of(ours):
            _entries(ours, grid, offsets, sizes).copy_(_entries(theirs, grid, start, sizes))
        for name in _tensor_scale_names(ours):
            scale = getattr(ours, name)
            scale.copy_(getattr(theirs, name).view_as(scale))


def defining_tensors(weight: QuantizedTensor) -> list[torch.Tensor]:
    """Return plain tensors that are equal for two weights exactly if those are the same.

    They are views without padding, and may not be contiguous. The format may be unknown.
    """
    if not is_known(weight):
        return [weight.dequantize().detach()]
    tensors = []
    origin = [0] * weight.dim()
    for storage in storages(weight):
        tensors += [_entries(storage, grid, origin, weight.shape) for grid in _grids_of(storage)]
        tensors += [getattr(storage, name) for name in _tensor_scale_names(storage)]
    return tensors


def copy_of_region(storage: Any, start: Index, sizes: Index, device: torch.device) -> Any:
    """Return a region of a weight as a quantized tensor with memory of its own on a device.

    The caller has checked `holds_whole_blocks`.
    """
    arguments = storage.get_metadata()
    if isinstance(storage, HybridQuantizedTensorStorage):
        for name in _HYBRID_PARTS:
            if arguments[name] is not None:
                arguments[name] = copy_of_region(arguments[name], start, sizes, device)
    else:
        copies = {}
        for name in _tensor_scale_names(storage):
            copies[name] = getattr(storage, name).to(device, copy=True)
        for grid in _grids_of(storage):
            copies[grid.attribute] = _copy_of_grid(storage, grid, start, sizes, device)
        for attribute, argument in storage._INNER_TENSORS:
            arguments[argument] = copies.get(attribute)
        if isinstance(storage, IdentityTensorStorage):
            arguments["hp_data"] = copies["_hp_data"]
    if isinstance(storage, QuantizedTensor):
        arguments.update(shape=torch.Size(sizes), dtype=storage.dtype, device=device)
    return type(storage)(**arguments)


def _copy_of_grid(
    storage: Any, grid: Grid, start: Index, sizes: Index, device: torch.device
) -> torch.Tensor:
    entries = _entries(storage, grid, start, sizes)
    if not _format_of(storage).can_be_cut:
        return entries.to(device, copy=True)
    if grid.is_transposed:
        entries = entries.T
    entries = entries.to(device, copy=True, memory_format=torch.contiguous_format)
    if grid.padding == (1, 1):
        return entries
    rows = -entries.size(0) % grid.padding[0]
    columns = -entries.size(1) % grid.padding[1]
    return torch.nn.functional.pad(entries, (0, columns, 0, rows))
