"""Read a DCP folder, which may be Megatron-Core's.

DCP's reader would run `.metadata` as a pickle, which fails on one from a newer PyTorch, and it
builds FP8 weights with Transformer Engine's libraries. So its items are read as records.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ...format.layout import (
    GROUPS_KEY,
    JOINED_KEY,
    LONE_SHARDS_KEY,
    SAVERS_KEY,
    Layout,
    rank_suffix,
)
from ...format.state import ExtraStateError
from ...format.unpickling import Record
from ..content.checkpoint import Checkpoint
from ..content.stored import Shape, dtype_of
from ..content.tensors import Chunk, LazyTensor
from ..content.tree import Keys, LazyObject, is_extra_state, name_of, nested
from ..errors import CommandError, DamageError
from ..locations import Location, list_folder, relative_path, size_of
from .indexes import file_in, lost_files
from .torch_files import FileUnpickler, read_item

# Megatron's layers and experts share a key: KEY/shard_OFFSETS_SHAPE, such as shard_1.3_2.8.
_MEGATRON_OBJECT = re.compile(r"(.*)/shard_(\d+(?:\.\d+)*)_([\d.]+)")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")


@dataclasses.dataclass
class _Place:
    """Where one item lies."""

    file: Location
    offset: int
    length: int
    is_transformed: bool

    def read(self) -> object:
        if self.is_transformed:
            raise CommandError(
                f"{self.file} is compressed or encrypted by a DCP extension: load the checkpoint,"
                " and save it without that."
            )
        return read_item(self.file, self.offset, self.length)


# The place of each item, by its key and its offsets in the whole tensor.
_Places = dict[tuple[str, Shape], _Place]


def open_dcp(folder: Location) -> Checkpoint:
    """Open a folder that has a `.metadata` file, and check that its other files are all there."""
    data = (folder / ".metadata").read_bytes()
    try:
        metadata = FileUnpickler(data).load()
    except Exception as error:
        raise DamageError(
            f"{folder}/.metadata is damaged, or is not DCP's: use another copy of the checkpoint."
        ) from error
    try:
        return _open(folder, metadata)
    except ExtraStateError as error:
        raise CommandError(f"{folder} cannot be read: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CommandError(
            f"{folder}/.metadata has a layout that this release does not know: it is from a much"
            " newer PyTorch, or is not DCP's."
        ) from error


def _open(folder: Location, metadata: Record) -> Checkpoint:
    places = _read_places(folder, metadata)
    # A rank that had nothing to write leaves an empty file, which the metadata does not name.
    files = sorted({*list_folder(folder, "*.distcp"), *_checked_files(folder, places)}, key=str)
    ranks = {match[1] for file in files if (match := _DATA_FILE.fullmatch(file.name))}
    checkpoint = Checkpoint("DCP", folder, None, [*files, folder / ".metadata"], len(ranks) or 1)
    described = metadata.state["state_dict_metadata"]
    values = {key: _value(folder, key, record, places) for key, record in described.items()}

    if any(map(_MEGATRON_OBJECT.fullmatch, values)):
        if not (folder / "metadata.json").exists():
            raise DamageError(
                f"{folder} is an unfinished Megatron-Core checkpoint, as it has no metadata.json:"
                " use an earlier one."
            )
        checkpoint.content = _megatron_content(values)
        checkpoint.from_megatron = True
        return checkpoint

    planner_data = metadata.state.get("planner_data")
    if planner_data is None and _seems_unflattened(values, places):
        raise CommandError(
            f"{folder} was saved with flatten_state_dict=False, which hides its keys."
        )
    paths = planner_data if isinstance(planner_data, Mapping) else {}
    checkpoint.content = nested(_with_keys(values, paths))
    checkpoint.layout_notes = {
        key: paths[key] for key in (SAVERS_KEY, LONE_SHARDS_KEY, JOINED_KEY) if key in paths
    }
    return checkpoint


def _read_places(folder: Location, metadata: Record) -> _Places:
    file_named = functools.cache(functools.partial(file_in, folder))
    places = {}
    for index, info in metadata.state["storage_data"].items():
        fields = info.state
        places[index.state["fqn"], _shape(index.state.get("offset"))] = _Place(
            file_named(fields["relative_path"]),
            fields["offset"],
            fields["length"],
            is_transformed=bool(fields.get("transform_descriptors")),
        )
    return places


def _shape(size: Record | Shape | None) -> Shape:
    if isinstance(size, Record):
        return tuple(size.arguments[0])
    return tuple(size or ())


def _value(folder: Location, key: str, record: Record, places: _Places) -> LazyObject | LazyTensor:
    if record.name.endswith(".BytesStorageMetadata"):
        return LazyObject(places[key, ()].read)
    chunks = []
    for chunk in record.state["chunks"]:
        offsets = _shape(chunk.state["offsets"])
        chunks.append(Chunk(offsets, _shape(chunk.state["sizes"]), places[key, offsets].read))
    properties = record.state["properties"].state
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    return LazyTensor(f"{key} in {folder}", dtype, _shape(record.state["size"]), chunks)


def _checked_files(folder: Location, places: _Places) -> Iterable[Location]:
    ends: dict[Location, int] = {}
    for place in places.values():
        ends[place.file] = max(ends.get(place.file, 0), place.offset + place.length)
    lost = [file for file, end in ends.items() if not file.is_file() or size_of(file) < end]
    if lost:
        names = [str(relative_path(file, folder)) for file in lost]
        raise lost_files(folder, names, "missing or cut short")
    return ends.keys()


def _seems_unflattened(values: Mapping[str, object], places: _Places) -> bool:
    """Without flattening, each nested dict is one pickled item, and no key names a state."""
    has_one_item_per_key = len(values) == len(places)
    has_objects = any(isinstance(value, LazyObject) for value in values.values())
    return has_one_item_per_key and has_objects and not any(map(is_extra_state, values))


def _with_keys(
    values: Mapping[str, object], paths: Mapping[str, Keys]
) -> list[tuple[Keys, object]]:
    """Each value's place in the state dict. Layout version 1 gets the suffixes of version 2."""
    layout = Layout.read(values, paths)
    found = [
        (_keys_of(key, paths), value)
        for key, value in values.items()
        if not key.startswith(f"{GROUPS_KEY}.")
    ]
    if GROUPS_KEY not in paths:
        return found
    for key, copies in layout.copies.items():
        groups = defaultdict(list)
        for rank, stored in copies.items():
            groups[stored].append(rank)
        *holders, last = _keys_of(key, paths)
        for stored, ranks in groups.items():
            suffix = rank_suffix(ranks, layout.world_size or 1)
            found.append(((*holders, f"{last}{suffix}"), values[stored]))
    return found


def _keys_of(key: str, paths: Mapping[str, Keys]) -> Keys:
    keys = paths.get(key)
    # A planner may have renamed the key, or keep other data there.
    if not isinstance(keys, tuple) or name_of(keys) != key:
        return (key,)
    return keys


def _megatron_content(values: Mapping[str, object]) -> dict[str, object]:
    """The offsets of a layer or expert go into its module's name."""
    content = {}
    states = []
    for key, value in values.items():
        match = _MEGATRON_OBJECT.fullmatch(key)
        if match and is_extra_state(match[1]) and isinstance(value, LazyObject):
            offsets = [int(offset) for offset in match[2].split(".")]
            states.append((match[1].removesuffix("._extra_state"), offsets, match[3], value))
        else:
            content[key] = value
    for module, offsets, shape, value in sorted(states, key=lambda state: state[:2]):
        name = module if shape == "1" else f"{module}{offsets}"
        content[f"{name}._extra_state"] = LazyObject(functools.partial(_first_in_list, value))
    return content


def _first_in_list(item: LazyObject) -> object:
    """Megatron stores each object in a list."""
    value = item.read()
    return value[0] if isinstance(value, list) and value else value
