"""Find the ``_extra_state`` values in each kind of checkpoint, and read nothing else."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from ..planners.ranks import LAYOUT_KEY, RankLayout, group_key
from ..state import ExtraStateError, check_size, damaged

_MAX_SAFETENSORS_HEADER = 100_000_000


class Unreadable(Exception):
    """The path is no checkpoint that can be read. The message is one sentence."""


@dataclasses.dataclass
class Checkpoint:
    kind: str
    # For each key: a reader of its value, or several where groups of ranks differed.
    entries: dict[str, list[Callable[[], Any]]]
    ranks: int = 1
    layout: RankLayout | None = None


def open_checkpoint(path: Path) -> Checkpoint:
    if not path.exists():
        raise Unreadable(f"{path} does not exist.")
    if path.is_dir():
        return _open_folder(path)
    if path.name == ".metadata" or path.suffix == ".distcp":
        raise Unreadable(f"{path} is one file of a DCP checkpoint: name its folder, {path.parent}.")
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
    if start.startswith(b"PK\x03\x04"):
        return _open_torch_file(path)
    if start[8:] == b"{":
        return Checkpoint("safetensors", _safetensors_entries(path))
    raise Unreadable(f"{path} is not a DCP folder, a torch.save file or a safetensors file.")


def _open_folder(folder: Path) -> Checkpoint:
    if (folder / ".metadata").exists():
        return _open_dcp(folder)
    if any(folder.glob("__*.metadata")):
        raise Unreadable(f"{folder} was saved with use_collectives=False, which is not supported.")
    if any(folder.glob("*.distcp")):
        raise Unreadable(
            f"{folder} is an unfinished checkpoint, as it has no .metadata: use an earlier one."
        )
    if shards := sorted(folder.glob("*.safetensors")):
        entries = {k: v for shard in shards for k, v in _safetensors_entries(shard).items()}
        return Checkpoint("safetensors", entries)
    inside = [metadata.parent for metadata in folder.glob("*/.metadata")]
    inside = inside or [
        file for file in folder.iterdir() if file.suffix in (".pt", ".pth", ".ckpt")
    ]
    if inside:
        raise Unreadable(f"{folder} is not a checkpoint, but holds some: try {max(inside)}.")
    raise Unreadable(f"{folder} holds no checkpoint.")


def _is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2].startswith("_extra_state")


class _MetadataUnpickler(pickle.Unpickler):
    """Admits the records that DCP writes, so that inspecting a checkpoint runs none of its code."""

    _RECORD_MODULES = tuple(f"torch.distributed.checkpoint.{m}" for m in ("metadata", "filesystem"))

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local"):
            return PurePosixPath
        if (module, name) == ("torch.serialization", "_get_layout"):
            return str
        if module == "torch" or module in self._RECORD_MODULES:
            found = vars(importlib.import_module(module)).get(name)
            is_record = dataclasses.is_dataclass(found) or name == "_MEM_FORMAT_ENCODING"
            if is_record or found is torch.Size or isinstance(found, torch.dtype):
                return found
        return _Opaque


class _Opaque:
    """Stands in for any class or function that a checkpoint names."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _open_dcp(folder: Path) -> Checkpoint:
    try:
        metadata: Metadata = _MetadataUnpickler(
            io.BytesIO((folder / ".metadata").read_bytes())
        ).load()
        places = {index.fqn: place for index, place in metadata.storage_data.items()}
        ends: dict[str, int] = {}
        for place in metadata.storage_data.values():
            name = Path(place.relative_path).name
            ends[name] = max(ends.get(name, 0), place.offset + place.length)
        layout = RankLayout.read(metadata)
        entries: dict[str, list[Callable[[], Any]]] = {}
        for key in metadata.state_dict_metadata:
            if _is_extra_state(key) and not key.startswith(f"{LAYOUT_KEY}."):
                groups = range(len(layout.groups.get(key, [()])) if layout else 1)
                sources = [places[group_key(key, group)] for group in groups]
                entries[key] = [functools.partial(_read_item, folder, p) for p in sources]
    except (ExtraStateError, OSError) as error:
        raise Unreadable(f"{folder} cannot be read: {error}") from error
    except Exception as error:
        raise Unreadable(f"{folder}/.metadata is damaged, or is not DCP's.") from error
    for name, end in ends.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size < end:
            raise Unreadable(f"{folder} is incomplete, as {name} is missing or cut short.")
    if metadata.planner_data is None and not entries and len(places) == len(metadata.storage_data):
        raise Unreadable(f"{folder} was saved with flatten_state_dict=False, which hides its keys.")
    ranks = layout.world_size if layout else len({name.rpartition("_")[0] for name in ends})
    return Checkpoint("DCP", entries, ranks, layout)


def _read_item(folder: Path, place: Any) -> Any:
    if getattr(place, "transform_descriptors", None):
        raise ExtraStateError("it is compressed or encrypted by a DCP extension")
    data = _read_bytes(folder / Path(place.relative_path).name, place.offset, place.length)
    try:
        with torch.serialization.safe_globals([io.BytesIO]):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise damaged("its bytes are not tensors and plain values") from error


def _read_bytes(path: Path, offset: int, length: int) -> bytes:
    check_size(length)
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _open_torch_file(path: Path) -> Checkpoint:
    if not zipfile.is_zipfile(path):
        raise Unreadable(f"{path} is unfinished or cut short.")
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [(_Opaque, name) for name in unknown if name != "_io.BytesIO"]
        with torch.serialization.safe_globals([io.BytesIO, *stand_ins]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        found = dict(_walk(content, "", set()))
    except Exception as error:
        raise Unreadable(f"{path} is a zip file, but not a state dict from torch.save.") from error
    if not isinstance(content, (Mapping, list, tuple)):
        raise Unreadable(f"{path} holds a single object, and not a state dict.")
    return Checkpoint("torch.save", {k: [functools.partial(found.get, k)] for k in found})


def _walk(content: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(content, (Mapping, list, tuple)) and id(content) not in seen:
        seen.add(id(content))
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            if _is_extra_state(key):
                yield f"{prefix}{key}", value
            else:
                yield from _walk(value, f"{prefix}{key}.", seen)


def _safetensors_entries(path: Path) -> dict[str, list[Callable[[], Any]]]:
    def read(dtype: str, start: int, end: int) -> torch.Tensor:
        if dtype != "U8" and end > start:
            raise damaged(f"it has dtype {dtype}, not U8")
        data = bytearray(_read_bytes(path, 8 + length + start, end - start))
        return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)

    length = int.from_bytes(_read_bytes(path, 0, 8), "little")
    try:
        header = json.loads(_read_bytes(path, 8, min(length, _MAX_SAFETENSORS_HEADER)))
        header.pop("__metadata__", None)
        spans = {key: (entry["dtype"], *entry["data_offsets"]) for key, entry in header.items()}
        size = path.stat().st_size - 8 - length
        complete = all(0 <= start <= end <= size for _, start, end in spans.values())
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unreadable(f"{path} is not a safetensors file, or its header is damaged.") from error
    if not complete:
        raise Unreadable(f"{path} is unfinished or cut short.")
    return {k: [functools.partial(read, *span)] for k, span in spans.items() if _is_extra_state(k)}
