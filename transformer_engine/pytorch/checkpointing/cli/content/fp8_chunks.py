"""FP8 weights whose chunks are each an FP8 tensor, with a scale of its own."""

from __future__ import annotations

import torch

from ...format.unpickling import Record
from . import fp8_tensors
from .stored import unwrapped
from .tensors import Chunk, LazyTensor, as_lazy, load_value


def is_stored_in_fp8(tensor: LazyTensor) -> bool:
    """Whether a tensor is an FP8 weight. DCP's metadata has only the dtype that it stands for."""
    chunks = tensor.filled_chunks()
    return bool(chunks) and fp8_tensors.is_quantized(chunks[0].read())


def common_cast(tensor: LazyTensor) -> tuple[torch.dtype, float] | None:
    """The FP8 dtype and the factor that dequantizes it, if all chunks were cast with one scale."""
    casts = set()
    for chunk in tensor.filled_chunks():
        record = unwrapped(chunk.read())
        if not isinstance(record, Record) or record.name not in fp8_tensors.PER_TENSOR:
            return None
        weight = fp8_tensors.parse(record)
        casts.add((weight.fp8_dtype, load_value(weight.scales).item()))
    return casts.pop() if len(casts) == 1 else None


def joined_in_fp8(tensor: LazyTensor) -> Record | None:
    """The record of one FP8 weight with the values of all chunks, if there can be one."""
    chunks = tensor.filled_chunks()
    records = [record for chunk in chunks if isinstance(record := chunk.read(), Record)]
    if tensor.has_holes() or len(records) < len(chunks):
        return None
    if len(records) == 1:
        return records[0]
    if common_cast(tensor) is None:
        return None
    weights = [fp8_tensors.parse(record) for record in records]
    if any(weight.is_transposed for weight in weights):
        return None
    parts = [
        Chunk(chunk.offsets, chunk.shape, as_lazy(tensor.name, weight.data).load)
        for chunk, weight in zip(chunks, weights)
    ]
    data = LazyTensor(tensor.name, torch.uint8, tensor.shape, parts)
    fp8_dtype, scale, dtype = records[0].arguments[1:4]
    return type(records[0])(data, fp8_dtype, scale, dtype, torch.Size(tensor.shape))
