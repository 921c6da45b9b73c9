"""Read the safetensors files of a model, and write one."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from .checkpoint import CommandError
from .tensors import Chunk, LazyTensor
from .torch_files import Progress

# Where DCP's writer notes each tensor's offsets in the whole one, whose shape it does not record.
_DCP_SHARDS = "DCP_SHARDING_INFO"
# What has been read from a file stays in memory until the file is closed.
_REOPEN_AFTER_BYTES = 2**24


class SafetensorsReader:
    """Collects the tensors of a model's files."""

    def __init__(self) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.metadata: dict[str, set[str]] = {}
        self.is_from_dcp = False
        self._file: Path | None = None
        self._bytes_read = 0

    def add(self, file: Path) -> None:
        try:
            self._open(file)
            metadata = self._handle.metadata() or {}
            shards = json.loads(metadata.get(_DCP_SHARDS, "{}"))
            for key, text in metadata.items():
                # The rest only describes how this file was written.
                if not key.startswith("DCP_") and not (key == "format" and text in ("pt", "dcp")):
                    self.metadata.setdefault(key, set()).add(text)
            self.is_from_dcp |= bool(shards)
            for key in self._handle.keys():
                view = self._handle.get_slice(key)
                shape = tuple(view.get_shape())
                offsets = tuple(shards[key]["saved_offsets"]) if shards else (0,) * len(shape)
                chunk = Chunk(offsets, shape, functools.partial(self._read, file, key))
                self._add(file, key, safetensors.torch._getdtype(view.get_dtype()), chunk)
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise CommandError(
                f"{file} is cut short, or its header is damaged ({error}): use another copy."
            ) from error

    def _add(self, file: Path, key: str, dtype: torch.dtype, chunk: Chunk) -> None:
        empty = LazyTensor(f"{key} in {file}", dtype, (0,) * len(chunk.shape), [])
        tensor = self.tensors.setdefault(key, empty)
        if any(other.offsets == chunk.offsets for other in tensor.filled_chunks()):
            if 0 not in chunk.shape:
                raise CommandError(
                    f"{tensor.name} is in {file.name} too: remove the files of other saves from"
                    " the folder."
                )
        tensor.chunks.append(chunk)
        ends = map(sum, zip(chunk.offsets, chunk.shape))
        tensor.shape = tuple(map(max, tensor.shape, ends))

    def _open(self, file: Path) -> None:
        self._handle = safetensors.safe_open(file, framework="pt")
        self._file, self._bytes_read = file, 0

    def _read(self, file: Path, key: str) -> torch.Tensor:
        if file != self._file or self._bytes_read > _REOPEN_AFTER_BYTES:
            self._open(file)
        tensor: torch.Tensor = self._handle.get_tensor(key)
        self._bytes_read += tensor.nbytes
        return tensor


@functools.cache
def can_hold(dtype: torch.dtype) -> bool:
    """It depends on the library's version."""
    try:
        safetensors.torch.save({"probe": torch.empty(1, dtype=dtype)})
    except (safetensors.SafetensorError, KeyError, ValueError):
        return False
    return True


def write_safetensors(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], file: Path, progress: Progress
) -> None:
    """`save_file` wants all tensors at once, so it gets blanks, which are then filled in the file.

    Memory that nothing has written to takes no room.
    """
    keys = list(tensors)
    steps = progress([tensors[key].nbytes for key in keys])
    blanks = {key: torch.empty(lazy.shape, dtype=lazy.dtype) for key, lazy in tensors.items()}
    file.touch()
    mode = file.stat().st_mode
    try:
        safetensors.torch.save_file(blanks, file, metadata={"format": "pt", **metadata})
    except (safetensors.SafetensorError, KeyError) as error:
        raise RuntimeError(error) from error
    # The library leaves a file that only its owner can read.
    file.chmod(mode)
    with file.open("r+b") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
        for position in steps:
            stream.seek(start + header[keys[position]]["data_offsets"][0])
            stream.write(tensors[keys[position]].load_bytes().numpy().data)
