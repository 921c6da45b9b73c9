"""Open a folder of weights as Transformers, Accelerate and DCP's safetensors writer save them."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import defaultdict

from ..content.checkpoint import Checkpoint
from ..content.states import job_size
from ..errors import CommandError, DamageError
from ..locations import Location, list_visible, relative_path
from .indexes import FIX, file_in, incomplete, lost_files
from .safetensors_files import SafetensorsReader
from .single_files import open_file

# model-00001-of-00003.safetensors. DCP's writer puts the rank, counted from 1, in front.
_SHARD = re.compile(
    r"(?:shard-(?P<rank>\d{1,6})-)?(?P<model>.*)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})\.\w+"
)
# The names and suffixes of a model's files, in the order in which loaders look for them.
_MODEL_FILES = (("*", ".safetensors"), ("*pytorch_model*", ".bin"), ("adapter_model*", ".bin"))


def is_one_of_several_shards(file: Location) -> bool:
    """Whether a file's name says that its model has other files."""
    match = _SHARD.fullmatch(file.name)
    return match is not None and bool(match["rank"] or int(match["total"]) > 1)


def open_model_folder(folder: Location) -> Checkpoint | None:
    """The model or models in a folder, if it has any."""
    for stem, suffix in _MODEL_FILES:
        models = _open_models(folder, stem, suffix)
        if not models:
            continue
        first = next(iter(models.values()))
        if len(models) == 1:
            return first
        # Accelerate saves several models into one folder.
        return dataclasses.replace(
            first,
            content={name: model.content for name, model in models.items()},
            models=models,
            doubts=[doubt for model in models.values() for doubt in model.doubts],
        )
    return None


def _open_models(folder: Location, stem: str, suffix: str) -> dict[str, Checkpoint]:
    indexes = {
        index.name.removesuffix(f"{suffix}.index.json"): index
        for index in list_visible(folder, f"*{suffix}.index.json")
    }
    files_of = defaultdict(list, {name: _indexed_files(index) for name, index in indexes.items()})
    indexed = {file for files in files_of.values() for file in files}
    for file in list_visible(folder, stem + suffix):
        match = _SHARD.fullmatch(file.name)
        name = match["model"] if match else file.stem
        # What an index does not name is left over from another save.
        if file not in indexed and name not in indexes:
            files_of[name].append(file)
    models = {name: _open_model(folder, files, name in indexes) for name, files in files_of.items()}
    for name, index in indexes.items():
        models[name].files.append(index)
    return models


def _indexed_files(index: Location) -> list[Location]:
    folder = index.parent
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = sorted((file_in(folder, name) for name in names), key=str)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{index} is damaged, or is no index of shards: {FIX}") from error
    if not files:
        raise DamageError(f"{index} names no shard: {FIX}")
    if lost := [str(relative_path(file, folder)) for file in files if not file.is_file()]:
        raise lost_files(folder, lost, "missing")
    return files


def _open_model(folder: Location, files: list[Location], has_index: bool) -> Checkpoint:
    reader = SafetensorsReader()
    if files[0].suffix == ".safetensors":
        for file in files:
            reader.add(file)
        for key, tensor in reader.tensors.items():
            if tensor.has_holes():
                raise incomplete(folder, f"the file with one rank's part of {key} is missing")
        checkpoint = Checkpoint("safetensors", folder, reader.tensors, files)
        checkpoint.metadata = reader.metadata
    else:
        checkpoint = Checkpoint("torch.save", folder, _joined_dicts(files), files)
    shards = [match for file in files if (match := _SHARD.fullmatch(file.name))]
    if shards and not has_index:
        _check_numbers(checkpoint, shards, reader.is_from_dcp)
        if reader.is_from_dcp and all(match["rank"] for match in shards):
            _check_ranks(checkpoint, {int(match["rank"]) for match in shards})
    return checkpoint


def _joined_dicts(files: list[Location]) -> dict[object, object]:
    content = {}
    for file in files:
        shard = open_file(file).content
        if not isinstance(shard, dict):
            raise CommandError(f"{file} holds no dict of tensors: name the file itself.")
        content.update(shard)
    return content


def _check_numbers(checkpoint: Checkpoint, shards: list[re.Match[str]], is_from_dcp: bool) -> None:
    """Without an index, the files' names say how many there are."""
    total = max(int(match["total"]) for match in shards)
    present = {int(match["number"]) for match in shards}
    if len(present) >= total:
        return
    cause = f"it has {len(present)} of the {total} shards of {shards[0]['model']}"
    if not is_from_dcp:
        raise incomplete(checkpoint.path, cause)
    checkpoint.doubts.append(
        f"Not checked: whether a file is lost, as {cause}. DCP skips a number that it was given no"
        " tensor for."
    )


def _check_ranks(checkpoint: Checkpoint, ranks: set[int]) -> None:
    """DCP's files do not record how many ranks wrote them, and a rank with no data writes none."""
    size = job_size(checkpoint)
    last = max(ranks)
    checkpoint.ranks = last
    # Of the tensors that all ranks hold, DCP gives the first to the first rank.
    if 1 not in ranks:
        raise incomplete(checkpoint.path, "the first rank's files, shard-00001-*, are missing")
    if size is not None and size > last:
        raise DamageError(
            f"{checkpoint.path} seems incomplete, as a job of {size} ranks saved it and there is no"
            f" file shard-{size:05}-*: copy it again. If that rank had nothing to write, cut"
            " shard-00001- from the first rank's file names."
        )
    if absent := sorted(set(range(1, last)) - ranks):
        checkpoint.doubts.append(
            f"Not checked: whether shard-{absent[0]:05}-* is lost, or that rank had nothing to"
            " write."
        )
    if size is None:
        checkpoint.doubts.append(
            f"Not checked: whether files after shard-{last:05}-* are lost. These do not record how"
            " many ranks saved them."
        )
