"""Find the ``_extra_state`` tensors in a safetensors file."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import torch

from ..validation import MAX_STATE_BYTES, damaged
from .checkpoint import Checkpoint, Entries, Unreadable, is_extra_state, module_name, read_bytes
from .records import Record

_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {
    "U8": torch.uint8,
    # An export may cast every value of a state dict.
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def open_safetensors(path: Path) -> Checkpoint:
    length = int.from_bytes(read_bytes(path, 0, 8), "little")
    try:
        header = json.loads(read_bytes(path, 8, min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        spans = {key: (entry["dtype"], *entry["data_offsets"]) for key, entry in header.items()}
        size = path.stat().st_size - 8 - length
        complete = all(0 <= start <= end <= size for _, start, end in spans.values())
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unreadable(f"{path} is not a safetensors file, or its header is damaged.") from error
    if not complete:
        raise Unreadable(f"{path} is unfinished or cut short.")
    entries: Entries = {
        module_name(key): [functools.partial(_read, path, dtype, 8 + length + start, end - start)]
        for key, (dtype, start, end) in spans.items()
        if is_extra_state(key)
    }
    return Checkpoint("safetensors", entries)


def _read(path: Path, dtype: str, offset: int, length: int) -> torch.Tensor | Record:
    if not length:
        return torch.empty(0)
    if dtype not in _DTYPES or length > MAX_STATE_BYTES:
        return Record()
    if length % _DTYPES[dtype].itemsize:
        raise damaged(f"{length} bytes are no whole number of {dtype} values")
    return torch.frombuffer(bytearray(read_bytes(path, offset, length)), dtype=_DTYPES[dtype])
