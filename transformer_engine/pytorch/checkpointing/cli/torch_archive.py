"""Read the zip file that `torch.save` writes, and only those of its tensors that are asked for."""

from __future__ import annotations

import functools
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from ..validation import MAX_STATE_BYTES, damaged
from .checkpoint import Checkpoint, Entries, Unreadable, is_extra_state, module_name
from .records import Record, RecordUnpickler, children

_DTYPES = {
    "torch.ByteStorage": torch.uint8,
    "torch.FloatStorage": torch.float32,
    # An export may cast every value of a state dict.
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
}


class Archive:
    def __init__(self, file: Path | IO[bytes]) -> None:
        self.zip = zipfile.ZipFile(file)
        self.members = {info.filename.partition("/")[2]: info for info in self.zip.infolist()}
        unpickler = RecordUnpickler(io.BytesIO(self._member("data.pkl")))
        self.content = unpickler.load()
        self.classes = set(unpickler.classes)

    def _member(self, name: str) -> bytes:
        info = self.members[name]
        # torch.save leaves the checksum 0 if it was told not to compute one.
        if getattr(info, "CRC", None) == 0:
            del info.CRC
        return self.zip.read(info)

    def read(self, value: Any) -> Any:
        """A part of the content, with real tensors in it."""
        try:
            return self._build(value)
        except Exception as error:
            raise damaged("its bytes fail their checksum, or are not what it declares") from error

    def _build(self, value: Any, depth: int = 0) -> Any:
        # No form of FP8 state is nested deeper, even in Megatron's list.
        if depth > 4:
            return value
        if isinstance(value, dict):
            return {key: self._build(item, depth + 1) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(self._build(item, depth + 1) for item in value)
        if not isinstance(value, Record):
            return value
        if value.name == "_io.BytesIO":
            data = value.state[0]
            # Protocol 2 writes empty bytes as a call.
            return io.BytesIO(data if isinstance(data, bytes) else b"")
        if value.name == "torch._tensor._rebuild_from_type_v2":
            return self._build(value.arguments[0](*value.arguments[2]), depth + 1)
        if value.name == "torch._utils._rebuild_tensor_v2":
            return self._tensor(value)
        return value

    def _tensor(self, record: Record) -> torch.Tensor | Record:
        storage, offset, shape, strides = record.arguments[:4]
        _, kind, key = storage.arguments[:3]
        if 0 in shape:
            return torch.empty(0)
        if kind.name not in _DTYPES or self.members[f"data/{key}"].file_size > MAX_STATE_BYTES:
            return record
        values = torch.frombuffer(bytearray(self._member(f"data/{key}")), dtype=_DTYPES[kind.name])
        return values.as_strided(shape, strides, offset)


def open_torch_file(path: Path) -> Checkpoint:
    if not zipfile.is_zipfile(path):
        raise Unreadable(f"{path} is unfinished or cut short.")
    try:
        archive = Archive(path)
        found = dict(_walk(archive.content, "", set()))
    except zipfile.BadZipFile as error:
        raise Unreadable(f"{path} is damaged: {error}.") from error
    except Exception as error:
        raise Unreadable(f"{path} is a zip file, but not a state dict from torch.save.") from error
    if not found:
        content = archive.content
        is_collection = isinstance(content, Record) and (content.items or content.elements)
        if not (is_collection or isinstance(content, (dict, list, tuple))):
            raise Unreadable(f"{path} holds a single object, and not a state dict.")
        if any(name.startswith("transformer_engine.pytorch.module.") for name in archive.classes):
            raise Unreadable(f"{path} holds a whole pickled model, and not a state dict.")
    entries: Entries = {
        module_name(key): [functools.partial(archive.read, value)] for key, value in found.items()
    }
    return Checkpoint("torch.save", entries)


def _walk(content: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(content) not in seen:
        seen.add(id(content))
        for key, value in children(content):
            if is_extra_state(key):
                yield f"{prefix}{key}", value
            else:
                yield from _walk(value, f"{prefix}{_key_text(key)}.", seen)


def _key_text(key: Any) -> str:
    """A key that is an object, such as an enum, is shown by what it was built from."""
    return "-".join(map(_key_text, key.arguments)) if isinstance(key, Record) else str(key)
