"""Find the ``_extra_state`` items in a DCP folder, which may be Megatron-Core's."""

from __future__ import annotations

import dataclasses
import functools
import io
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..planners.ranks import LAYOUT_KEY, RankLayout, group_key
from ..state import ExtraStateError
from ..validation import MAX_STATE_BYTES, damaged
from .checkpoint import Checkpoint, Entries, Unreadable, is_extra_state, module_name, read_bytes
from .records import Record, load_records
from .torch_archive import Archive

# Megatron's layers and experts share a key: KEY/shard_OFFSETS_SHAPE, such as shard_1.3_2.8.
_MEGATRON_OBJECT = re.compile(r"(.*)/shard_(\d+(?:\.\d+)*)_([\d.]+)")


@dataclasses.dataclass
class _Place:
    file: Path
    offset: int
    length: int
    transformed: bool


def open_dcp(folder: Path) -> Checkpoint:
    data = (folder / ".metadata").read_bytes()
    try:
        records = load_records(data)
    except Exception as error:
        raise Unreadable(f"{folder}/.metadata is damaged, or is not DCP's.") from error
    try:
        return _open(folder, SimpleNamespace(**records.state))
    except ExtraStateError as error:
        raise Unreadable(f"{folder} cannot be read: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unreadable(
            f"{folder}/.metadata has a layout that this release does not know: it is from a much"
            " newer PyTorch, or is not DCP's."
        ) from error


def _open(folder: Path, metadata: Any) -> Checkpoint:
    stored = [(i.state["fqn"], _place(folder, p.state)) for i, p in metadata.storage_data.items()]
    files = _check_files(folder, [place for _, place in stored])
    places, keys = dict(stored), list(metadata.state_dict_metadata)
    layout = RankLayout.read(metadata)
    ranks = layout.world_size if layout else len({file.name.rpartition("_")[0] for file in files})
    if objects := list(filter(None, map(_MEGATRON_OBJECT.fullmatch, keys))):
        if not (folder / "metadata.json").exists():
            raise Unreadable(
                f"{folder} is an unfinished Megatron-Core checkpoint, as it has no metadata.json:"
                " use an earlier one."
            )
        return Checkpoint("DCP", _megatron_entries(objects, places), ranks, from_megatron=True)

    entries: Entries = {}
    for key in keys:
        if is_extra_state(key) and not key.startswith(f"{LAYOUT_KEY}."):
            groups = range(len(layout.groups.get(key, [()])) if layout else 1)
            sources = [places[group_key(key, group)] for group in groups]
            entries[module_name(key)] = [functools.partial(_read_item, p) for p in sources]
        elif "._extra_state." in key and not key.startswith(f"{LAYOUT_KEY}."):
            # DCP has flattened a dict, which Transformer Engine never gives it.
            entries[key.partition("._extra_state.")[0]] = [Record]
    if metadata.planner_data is None and not entries and len(places) == len(stored):
        raise Unreadable(f"{folder} was saved with flatten_state_dict=False, which hides its keys.")
    return Checkpoint("DCP", entries, ranks, layout)


def _place(folder: Path, fields: dict[str, Any]) -> _Place:
    file = folder / Path(fields["relative_path"]).name
    transformed = bool(fields.get("transform_descriptors"))
    return _Place(file, fields["offset"], fields["length"], transformed)


def _check_files(folder: Path, places: list[_Place]) -> list[Path]:
    ends: dict[Path, int] = {}
    for place in places:
        ends[place.file] = max(ends.get(place.file, 0), place.offset + place.length)
    for file, end in ends.items():
        if not file.is_file() or file.stat().st_size < end:
            raise Unreadable(f"{folder} is incomplete, as {file.name} is missing or cut short.")
    return list(ends)


def _megatron_entries(objects: list[re.Match[str]], places: dict[str, _Place]) -> Entries:
    found = [
        (module_name(match[1]), [*map(int, match[2].split("."))], match[3], places[match[0]])
        for match in objects
        if is_extra_state(match[1])
    ]
    return {
        f"{name}{'' if shape == '1' else offsets}": [functools.partial(_read_object, place)]
        for name, offsets, shape, place in sorted(found, key=lambda entry: entry[:2])
    }


def _read_object(place: _Place) -> Any:
    """Megatron stores each object in a list."""
    value = _read_item(place)
    return value[0] if isinstance(value, list) and value else value


def _read_item(place: _Place) -> Any:
    if place.transformed:
        raise ExtraStateError("it is compressed or encrypted by a DCP extension")
    if place.length > MAX_STATE_BYTES:
        return Record()
    data = read_bytes(place.file, place.offset, place.length)
    try:
        archive = Archive(io.BytesIO(data))
    except Exception as error:
        raise damaged("its bytes are not what torch.save writes") from error
    return archive.read(archive.content)
