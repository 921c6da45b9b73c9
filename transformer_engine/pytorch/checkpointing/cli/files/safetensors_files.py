"""Read the safetensors files of a model, and write one.

A file is the length of its header in 8 bytes, the header as JSON, and the tensors' bytes. The
safetensors library cannot read from a URL or a part of a tensor, and writes all tensors at once.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..content.stored import FileRange, RangeSource, Shape, StoredTensor, contiguous_strides
from ..content.tensors import Chunk, LazyTensor
from ..errors import CommandError, DamageError
from ..locations import Location, read_range, size_of
from ..progress import Progress

_LENGTH_BYTES = 8
# The library refuses a longer one.
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
# Where DCP's writer notes each tensor's offsets in the whole one, whose shape it does not record.
_DCP_SHARDS = "DCP_SHARDING_INFO"

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
# PyTorch has had it since 2.8. Its elements are pairs of values, where the header counts each.
if hasattr(torch, "float4_e2m1fn_x2"):
    _DTYPES["F4"] = torch.float4_e2m1fn_x2
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class SafetensorsReader:
    """Collects the tensors of a model's files."""

    def __init__(self) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.metadata: dict[str, set[str]] = {}
        self.is_from_dcp = False

    def add(self, file: Location) -> None:
        """Read a file's header, and take in its tensors and its metadata."""
        try:
            entries, start = _read_header(file)
            metadata = entries.pop(_METADATA, None) or {}
            _check_extents(entries, size_of(file) - start)
            self._add_metadata(metadata)
            shards = json.loads(metadata.get(_DCP_SHARDS, "{}"))
            self.is_from_dcp |= bool(shards)
            for key in sorted(entries):
                part = _tensor(file, key, entries[key], start)
                if shards:
                    part.chunks[0].offsets = tuple(shards[key]["saved_offsets"])
                self._add_part(file, key, part)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise DamageError(
                f"{file} is cut short, or its header is damaged ({error}): use another copy."
            ) from error

    def _add_metadata(self, metadata: Mapping[str, str]) -> None:
        for key, text in metadata.items():
            is_usual_format = key == "format" and text in ("pt", "dcp")
            describes_only_the_file = key.startswith("DCP_") or is_usual_format
            if not describes_only_the_file:
                self.metadata.setdefault(key, set()).add(text)

    def _add_part(self, file: Location, key: str, part: LazyTensor) -> None:
        chunk = part.chunks[0]
        tensor = self.tensors.setdefault(key, part)
        if tensor is not part:
            is_taken = any(other.offsets == chunk.offsets for other in tensor.filled_chunks())
            if is_taken and 0 not in chunk.shape:
                raise CommandError(
                    f"{tensor.name} is in {file.name} too: remove the files of other saves from"
                    " the folder."
                )
            tensor.chunks.append(chunk)
        ends = map(sum, zip(chunk.offsets, chunk.shape))
        tensor.shape = tuple(map(max, tensor.shape, ends))


def _read_header(file: Location) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors' bytes start."""
    length = int.from_bytes(read_range(file, 0, _LENGTH_BYTES).numpy().tobytes(), "little")
    if length > _LONGEST_HEADER:
        raise ValueError(f"it is said to have {length} bytes")
    header = json.loads(read_range(file, _LENGTH_BYTES, length).numpy().tobytes())
    return header, _LENGTH_BYTES + length


def _check_extents(entries: Mapping[str, Any], size: int) -> None:
    """The tensors must fill the rest of the file, with no gap and no overlap."""
    position = 0
    for start, end in sorted(entry["data_offsets"] for entry in entries.values()):
        if start != position or end < start:
            raise ValueError(f"a tensor should start at {position}")
        position = end
    if position != size:
        raise ValueError(f"its tensors have {size} bytes, and should have {position}")


def _tensor(file: Location, key: str, entry: Mapping[str, Any], data_start: int) -> LazyTensor:
    start, end = entry["data_offsets"]
    shape: Shape = tuple(entry["shape"])
    opaque = None
    dtype = _DTYPES.get(entry["dtype"])
    is_in_pairs = entry["dtype"] == "F4"
    if dtype is None or (is_in_pairs and shape[-1] % 2):
        if not entry["dtype"].startswith(("F4", "F6_")):
            raise ValueError(f"{key} has the unknown dtype {entry['dtype']}")
        opaque = (entry["dtype"], shape)
        dtype = torch.uint8
        shape = (end - start,)
    elif is_in_pairs:
        shape = (*shape[:-1], shape[-1] // 2)
    if math.prod(shape) * dtype.itemsize != end - start:
        raise ValueError(f"the shape of {key} does not fit its bytes")
    source = RangeSource(FileRange(file, data_start + start, end - start))
    stored = StoredTensor(source, dtype, shape, contiguous_strides(shape))
    chunk = Chunk((0,) * len(shape), shape, lambda: stored)
    return LazyTensor(f"{key} in {file}", dtype, shape, [chunk], opaque)


def can_hold(dtype: torch.dtype) -> bool:
    """Whether safetensors has a name for a dtype."""
    return dtype in _DTYPE_NAMES


def write_safetensors(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], file: Path, progress: Progress
) -> None:
    """Write a file, with one tensor in memory at a time."""
    # With the widest dtypes first, each tensor starts at a multiple of its element size.
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)
    header: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    position = 0
    for key in keys:
        dtype, shape = _described(tensors[key])
        end = position + tensors[key].nbytes
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for number in progress.over([tensors[key].nbytes for key in keys]):
            stream.write(tensors[keys[number]].load_bytes().numpy().data)


def _described(tensor: LazyTensor) -> tuple[str, Shape]:
    """The dtype and the shape, as the header gives them."""
    if tensor.opaque:
        return tensor.opaque
    name = _DTYPE_NAMES[tensor.dtype]
    if name == "F4":
        return name, (*tensor.shape[:-1], 2 * math.prod(tensor.shape[-1:]))
    return name, tensor.shape
