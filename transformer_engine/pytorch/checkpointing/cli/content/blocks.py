"""Read a tensor block by block, whatever chunks it was saved in, so that its size does not matter.

The blocks depend only on the tensor's shape. So two tensors can be read side by side, though their
ranks have split them differently. Checksums cover whole chunks, and are not compared here.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...format.unpickling import Record
from . import fp8_tensors
from .stored import Shape, as_stored, contiguous_strides, unwrapped
from .tensors import Chunk, LazyTensor, as_bits, as_slices, load_value, reading

# Given a start and a count, it returns that run of a chunk's flattened values.
_RunReader = Callable[[int, int], torch.Tensor]


@dataclasses.dataclass
class _Box:
    """A part of a tensor."""

    offsets: Shape
    shape: Shape


def read_blocks(tensor: LazyTensor, most_values: int) -> Iterator[torch.Tensor]:
    """The tensor's values in order, as flat blocks of at most `most_values`."""
    tensor.check_whole()
    chunks = dict(enumerate(tensor.filled_chunks()))
    readers: dict[int, _RunReader] = {}
    with reading(tensor.name):
        for box in _boxes(tensor.shape, most_values):
            parts = []
            for number, chunk in list(chunks.items()):
                overlap = _overlap(box, chunk)
                if overlap is None:
                    continue
                if number not in readers:
                    readers[number] = _run_reader(chunk, tensor.dtype)
                start = _position(overlap, chunk)
                count = math.prod(overlap.shape)
                parts.append((overlap, readers[number](start, count)))
                if start + count == math.prod(chunk.shape):
                    del chunks[number], readers[number]
            yield _assembled(box, parts, tensor.dtype)


def _boxes(shape: Shape, most_values: int) -> Iterator[_Box]:
    """Boxes that each lie in one run of the flattened tensor, and so of every chunk too."""
    if 0 in shape:
        return
    if not shape:
        yield _Box((), ())
        return
    strides = contiguous_strides(shape)
    split = next(dimension for dimension, stride in enumerate(strides) if stride <= most_values)
    step = most_values // strides[split]
    inner = shape[split + 1 :]
    for outer in itertools.product(*map(range, shape[:split])):
        for start in range(0, shape[split], step):
            size = min(step, shape[split] - start)
            yield _Box((*outer, start, *[0] * len(inner)), (*[1] * split, size, *inner))


def _overlap(box: _Box, chunk: Chunk) -> _Box | None:
    offsets = []
    shape = []
    for start, size, chunk_start, chunk_size in zip(
        box.offsets, box.shape, chunk.offsets, chunk.shape
    ):
        first = max(start, chunk_start)
        end = min(start + size, chunk_start + chunk_size)
        if first >= end:
            return None
        offsets.append(first)
        shape.append(end - first)
    return _Box(tuple(offsets), tuple(shape))


def _position(box: _Box, chunk: Chunk) -> int:
    """Where a box starts among the flattened values of the chunk that holds it."""
    dimensions = zip(box.offsets, chunk.offsets, contiguous_strides(chunk.shape))
    return sum((start - chunk_start) * stride for start, chunk_start, stride in dimensions)


def _assembled(
    box: _Box, parts: list[tuple[_Box, torch.Tensor]], dtype: torch.dtype
) -> torch.Tensor:
    if sum(len(values) for _, values in parts) < math.prod(box.shape):
        raise ValueError("its chunks leave a gap")
    if len(parts) == 1:
        return parts[0][1]
    block = torch.empty(box.shape, dtype=dtype)
    for part, values in parts:
        offsets = [start - box_start for start, box_start in zip(part.offsets, box.offsets)]
        as_bits(block)[as_slices(offsets, part.shape)] = as_bits(values).view(part.shape)
    return block.flatten()


def _run_reader(chunk: Chunk, dtype: torch.dtype) -> _RunReader:
    value = unwrapped(chunk.read())
    reader = _plain_reader(value, chunk, dtype) or _fp8_reader(value, chunk, dtype)
    if reader:
        return reader
    # The values of a transposed or block-scaled chunk do not lie in order, so it is read whole.
    values = load_value(value).reshape(chunk.shape).to(dtype).contiguous().flatten()
    return lambda start, count: values[start : start + count]


def _plain_reader(value: object, chunk: Chunk, dtype: torch.dtype) -> _RunReader | None:
    stored = as_stored(value)
    if stored is None or not stored.is_in_order() or stored.dtype != dtype:
        return None
    place = stored.source.file_range()
    if place is None or math.prod(stored.shape) != math.prod(chunk.shape):
        return None

    def read(start: int, count: int) -> torch.Tensor:
        first_byte = (stored.offset + start) * dtype.itemsize
        return place.read_part(first_byte, count * dtype.itemsize).view(dtype)

    return read


def _fp8_reader(value: object, chunk: Chunk, dtype: torch.dtype) -> _RunReader | None:
    """With one scale there are only 256 values, and looking them up is faster than converting."""
    if not isinstance(value, Record) or value.name not in fp8_tensors.PER_TENSOR:
        return None
    weight = fp8_tensors.parse(value)
    read_codes = _plain_reader(weight.data, chunk, torch.uint8)
    if read_codes is None or weight.is_transposed:
        return None
    codes = torch.arange(256, dtype=torch.uint8).view(weight.fp8_dtype)
    table = as_bits((codes.float() * load_value(weight.scales).reshape(())).to(dtype)).numpy()

    def read(start: int, count: int) -> torch.Tensor:
        return torch.from_numpy(np.take(table, read_codes(start, count).numpy())).view(dtype)

    return read
