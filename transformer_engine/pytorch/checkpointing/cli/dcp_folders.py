"""Read a DCP folder, which may be Megatron-Core's, and write one.

DCP's reader would run `.metadata` as a pickle, which fails on one from a newer PyTorch, and it
builds FP8 weights with Transformer Engine's libraries. So its items are read as records.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..format.layout import GROUPS_KEY, Layout, rank_suffix
from ..format.state import ExtraStateError
from ..format.unpickling import Record
from .checkpoint import (
    Checkpoint,
    CommandError,
    Keys,
    LazyObject,
    file_in,
    is_extra_state,
    leaves,
    name_of,
    nested,
)
from .tensors import Chunk, LazyTensor, Shape, as_lazy, dtype_of
from .torch_files import FileUnpickler, Progress, read_item, write_torch_file

# Megatron's layers and experts share a key: KEY/shard_OFFSETS_SHAPE, such as shard_1.3_2.8.
_MEGATRON_OBJECT = re.compile(r"(.*)/shard_(\d+(?:\.\d+)*)_([\d.]+)")
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")


@dataclasses.dataclass
class _Place:
    file: Path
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


def open_dcp(folder: Path) -> Checkpoint:
    data = (folder / ".metadata").read_bytes()
    try:
        metadata = FileUnpickler(data).load()
    except Exception as error:
        raise CommandError(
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


def _open(folder: Path, metadata: Record) -> Checkpoint:
    places: dict[tuple[str, Shape], _Place] = {}
    for index, info in metadata.state["storage_data"].items():
        fields = info.state
        places[index.state["fqn"], _shape(index.state.get("offset"))] = _Place(
            file_in(folder, fields["relative_path"]),
            fields["offset"],
            fields["length"],
            bool(fields.get("transform_descriptors")),
        )
    files = _checked_files(folder, list(places.values()))
    # A rank that had nothing to write leaves an empty file, which the metadata does not name.
    files = sorted({*files, *folder.glob("*.distcp")})
    ranks = {match[1] for file in files if (match := _DATA_FILE.fullmatch(file.name))}
    stored = metadata.state["state_dict_metadata"]
    values = {key: _value(folder, key, record, places) for key, record in stored.items()}
    checkpoint = Checkpoint("DCP", folder, None, [*files, folder / ".metadata"], len(ranks) or 1)

    if any(map(_MEGATRON_OBJECT.fullmatch, values)):
        if not (folder / "metadata.json").exists():
            raise CommandError(
                f"{folder} is an unfinished Megatron-Core checkpoint, as it has no metadata.json:"
                " use an earlier one."
            )
        checkpoint.content, checkpoint.from_megatron = _megatron_content(values), True
        return checkpoint
    planner_data = metadata.state.get("planner_data")
    if planner_data is None and len(values) == len(places) and not any(map(is_extra_state, values)):
        if any(isinstance(value, LazyObject) for value in values.values()):
            raise CommandError(
                f"{folder} was saved with flatten_state_dict=False, which hides its keys."
            )
    paths = planner_data if isinstance(planner_data, Mapping) else {}
    checkpoint.content = nested(_with_keys(values, paths))
    return checkpoint


def _shape(size: Record | Shape | None) -> Shape:
    return tuple(size.arguments[0] if isinstance(size, Record) else size or ())


def _value(
    folder: Path, key: str, record: Record, places: Mapping[tuple[str, Shape], _Place]
) -> LazyObject | LazyTensor:
    if record.name.endswith(".BytesStorageMetadata"):
        return LazyObject(places[key, ()].read)
    boxes = [(_shape(c.state["offsets"]), _shape(c.state["sizes"])) for c in record.state["chunks"]]
    chunks = [Chunk(offsets, shape, places[key, offsets].read) for offsets, shape in boxes]
    properties = record.state["properties"].state
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    return LazyTensor(f"{key} in {folder}", dtype, _shape(record.state["size"]), chunks)


def _checked_files(folder: Path, places: list[_Place]) -> list[Path]:
    ends: dict[Path, int] = {}
    for place in places:
        ends[place.file] = max(ends.get(place.file, 0), place.offset + place.length)
    for file, end in ends.items():
        if not file.is_file() or file.stat().st_size < end:
            raise CommandError(
                f"{folder} is incomplete, as {file.relative_to(folder)} is missing or cut short:"
                " copy it again, or use an earlier checkpoint."
            )
    return list(ends)


def _with_keys(
    values: Mapping[str, object], paths: Mapping[str, Keys]
) -> list[tuple[Keys, object]]:
    """Each value's place in the state dict. Layout version 1 gets the keys of the present one."""

    def keys_of(key: str, suffix: str = "") -> Keys:
        keys = paths.get(key)
        # A planner may have renamed the key, or keep other data there.
        if not isinstance(keys, tuple) or name_of(keys) != key:
            keys = (key,)
        return (*keys[:-1], f"{keys[-1]}{suffix}") if suffix else keys

    layout = Layout.read(values, paths)
    found = [(keys_of(k), v) for k, v in values.items() if not k.startswith(f"{GROUPS_KEY}.")]
    for key, copies in layout.copies.items() if GROUPS_KEY in paths else ():
        groups = defaultdict(list)
        for rank, stored in copies.items():
            groups[stored].append(rank)
        for stored, ranks in groups.items():
            found.append((keys_of(key, rank_suffix(ranks, layout.world_size or 1)), values[stored]))
    return found


def _megatron_content(values: Mapping[str, object]) -> dict[str, object]:
    """The offsets of a layer or expert go into its module's name."""
    content, states = {}, []
    for key, value in values.items():
        match = _MEGATRON_OBJECT.fullmatch(key)
        if match and is_extra_state(match[1]) and isinstance(value, LazyObject):
            offsets = [*map(int, match[2].split("."))]
            states.append((match[1].removesuffix("._extra_state"), offsets, match[3], value))
        else:
            content[key] = value
    for name, offsets, shape, value in sorted(states, key=lambda state: state[:2]):
        key = f"{name}{'' if shape == '1' else offsets}._extra_state"
        content[key] = LazyObject(functools.partial(_first_in_list, value))
    return content


def _first_in_list(item: LazyObject) -> object:
    """Megatron stores each object in a list."""
    value = item.read()
    return value[0] if isinstance(value, list) and value else value


def write_dcp(content: object, folder: Path, progress: Progress, keep_fp8: bool) -> None:
    """Write the content of a DCP folder, shard by shard as it was."""
    # It takes half as long to import as PyTorch does, and nothing else here needs it.
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import WriteItemType

    paths: dict[str, Keys] = {}
    metadata = dcp.Metadata({}, planner_data=paths)
    values: dict[MetadataIndex, object] = {}
    sizes = []
    for keys, value in leaves(content):
        key = name_of(keys)
        if isinstance(value, LazyObject):
            paths[key], metadata.state_dict_metadata[key] = keys, dcp.BytesStorageMetadata()
            values[MetadataIndex(key)] = value
            sizes.append(0)
        elif isinstance(value, (LazyTensor, torch.Tensor)):
            tensor, boxes = as_lazy(key, value), []
            for number, chunk in enumerate(tensor.chunks):
                offsets, part = torch.Size(chunk.offsets), tensor.part(chunk)
                boxes.append(dcp.ChunkStorageMetadata(offsets, torch.Size(chunk.shape)))
                index = MetadataIndex(key, offsets, number)
                values[index] = LazyObject(chunk.read) if keep_fp8 else part
                sizes.append(part.nbytes)
            properties, size = TensorProperties(dtype=tensor.dtype), torch.Size(tensor.shape)
            paths[key] = keys
            metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, size, boxes)
    steps = iter(progress(sizes))

    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item: dcp.WriteItem) -> io.BytesIO:
            next(steps)
            write_torch_file(values[write_item.index], data := io.BytesIO(), _silently)
            return data

    # The writer keeps every tensor of a file until it closes the file, but streams bytes.
    plan = dcp.SavePlan([dcp.WriteItem(index, WriteItemType.BYTE_IO) for index in values])
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(plan)])
    writer.finish(metadata, [writer.write_data(plan, Planner()).wait()])
    next(steps, None)


def _silently(sizes: Sequence[int]) -> range:
    return range(len(sizes))
