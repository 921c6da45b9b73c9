"""Tell what kind of checkpoint a path is and whether it is complete, and open it."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import Checkpoint, CommandError, file_in, is_extra_state
from .dcp_folders import open_dcp
from .safetensors_files import SafetensorsReader
from .states import job_size, values_in
from .torch_files import open_torch_file

# What torch.save wrote first, before it wrote zip files.
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# model-00001-of-00003.safetensors. DCP's writer puts the rank, counted from 1, in front.
_SHARD = re.compile(r"(?:shard-(\d{1,6})-)?(.*)-(\d{1,6})-of-(\d{1,6})\.\w+")
# What te.save_fp8_state writes on each rank.
STATE_FILE = re.compile(r"fp8_state_([0-9]+)\.pt")
_MODEL_FILES = (("*", ".safetensors"), ("*pytorch_model*", ".bin"), ("adapter_model*", ".bin"))
# So that a folder with hundreds of checkpoints is not read through for a suggestion.
_MOST_CANDIDATES = 8
_FIX = "copy it again, or use an earlier checkpoint."


def open_checkpoint(path: Path) -> Checkpoint:
    if not path.exists():
        cause = "is a link that leads nowhere" if path.is_symlink() else "does not exist"
        raise CommandError(f"{path} {cause}.")
    if path.is_dir():
        if checkpoint := _open_folder(path):
            return checkpoint
        if inside := _best_inside(path):
            raise CommandError(f"{path} is not a checkpoint, but holds some: try {inside}.")
        raise CommandError(f"{path} holds no checkpoint.")
    if path.name == ".metadata" or path.suffix == ".distcp" or path.name.endswith(".index.json"):
        raise CommandError(f"{path} is one file of a checkpoint: name its folder, {path.parent}.")
    checkpoint = _open_file(path)
    if (match := _SHARD.fullmatch(path.name)) and (match[1] or int(match[4]) > 1):
        checkpoint.doubts.append(
            "Not checked: the model's other shards. Name their folder to read them all."
        )
    return checkpoint


def state_files(folder: Path) -> dict[int, Path]:
    """The files of `te.save_fp8_state`, by rank."""
    matches = (STATE_FILE.fullmatch(file.name) for file in folder.glob("*.pt"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def _open_file(path: Path) -> Checkpoint:
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(32)
    if start.startswith(b"PK\x03\x04"):
        return open_torch_file(path)
    if start[8:9] == b"{":
        reader = SafetensorsReader()
        reader.add(path)
        # By itself, a rank's part of a tensor is a whole one.
        content = {key: tensor.part(tensor.chunks[0]) for key, tensor in reader.tensors.items()}
        return Checkpoint("safetensors", path, content, [path], metadata=reader.metadata)
    if _OLD_TORCH_MAGIC in start:
        raise CommandError(
            f"{path} has torch.save's format from before 1.6: load it, and save it again."
        )
    if start.startswith(b"version https://git-lfs"):
        raise CommandError(f"{path} is only a Git LFS pointer: run git lfs pull.")
    raise CommandError(f"{path} is not a DCP folder, a torch.save file or a safetensors file.")


def _open_folder(folder: Path) -> Checkpoint | None:
    if (folder / ".metadata").exists():
        return open_dcp(folder)
    if any(folder.glob("__*.metadata")):
        raise CommandError(
            f"{folder} was saved with use_collectives=False, which is not supported."
        )
    if any(folder.glob("*.distcp")):
        raise CommandError(
            f"{folder} is an unfinished checkpoint, as it has no .metadata: use an earlier one, or"
            " copy that hidden file too."
        )
    for stem, suffix in _MODEL_FILES:
        if checkpoint := _open_models(folder, stem, suffix):
            return checkpoint
    # Where Trainer and Accelerate keep sharded state, and DCP the shards that it consolidates.
    models = sorted(filter(Path.is_dir, [*folder.glob("pytorch_model_fsdp_*"), folder / "sharded"]))
    if len(models) > 1:
        raise CommandError(f"{folder} holds {len(models)} models: name one, such as {models[0]}.")
    return _open_folder(models[0]) if models else None


def _open_models(folder: Path, stem: str, suffix: str) -> Checkpoint | None:
    """Accelerate saves several models into one folder."""
    indexes = {
        index.name.removesuffix(f"{suffix}.index.json"): index
        for index in _visible(folder, f"*{suffix}.index.json")
    }
    models = defaultdict(list, {name: _indexed_files(index) for name, index in indexes.items()})
    indexed = {file for files in models.values() for file in files}
    for file in _visible(folder, stem + suffix):
        name = match[2] if (match := _SHARD.fullmatch(file.name)) else file.stem
        # What an index does not name is left over from another save.
        if file not in indexed and name not in indexes:
            models[name].append(file)
    opened = {name: _open_model(folder, files, name in indexes) for name, files in models.items()}
    for name, index in indexes.items():
        opened[name].files.append(index)
    if len(opened) < 2:
        return next(iter(opened.values()), None)
    return dataclasses.replace(
        next(iter(opened.values())),
        content={name: model.content for name, model in opened.items()},
        models=opened,
        doubts=[doubt for model in opened.values() for doubt in model.doubts],
    )


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a file named ._NAME beside each one that it copies."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = sorted(file_in(index.parent, name) for name in names)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CommandError(f"{index} is damaged, or is no index of shards: {_FIX}") from error
    if not files:
        raise CommandError(f"{index} names no shard: {_FIX}")
    for file in files:
        if not file.is_file():
            raise _incomplete(index.parent, f"{file.relative_to(index.parent)} is missing")
    return files


def _incomplete(folder: Path, cause: str) -> CommandError:
    return CommandError(f"{folder} is incomplete, as {cause}: {_FIX}")


def _open_model(folder: Path, files: list[Path], has_index: bool) -> Checkpoint:
    reader, content = SafetensorsReader(), {}
    is_safetensors = files[0].suffix == ".safetensors"
    for file in files:
        if is_safetensors:
            reader.add(file)
        elif isinstance(shard := _open_file(file).content, dict):
            content.update(shard)
        else:
            raise CommandError(f"{file} holds no dict of tensors: name the file itself.")
    for key, tensor in reader.tensors.items():
        if tensor.has_holes():
            raise _incomplete(folder, f"the file with one rank's part of {key} is missing")
    kind = "safetensors" if is_safetensors else "torch.save"
    checkpoint = Checkpoint(
        kind, folder, content or reader.tensors, files, metadata=reader.metadata
    )
    shards = [match for file in files if (match := _SHARD.fullmatch(file.name))]
    if shards and not has_index:
        _check_numbers(checkpoint, shards, reader.is_from_dcp)
        if reader.is_from_dcp and all(match[1] for match in shards):
            _check_ranks(checkpoint, {int(match[1]) for match in shards})
    return checkpoint


def _check_numbers(checkpoint: Checkpoint, shards: list[re.Match[str]], is_from_dcp: bool) -> None:
    """Without an index, the files' names say how many there are."""
    total, present = max(int(match[4]) for match in shards), {int(match[3]) for match in shards}
    if len(present) >= total:
        return
    cause = f"it has {len(present)} of the {total} shards of {shards[0][2]}"
    if not is_from_dcp:
        raise _incomplete(checkpoint.path, cause)
    checkpoint.doubts.append(
        f"Not checked: whether a file is lost, as {cause}. DCP skips a number that it was given no"
        " tensor for."
    )


def _check_ranks(checkpoint: Checkpoint, ranks: set[int]) -> None:
    """DCP's files do not record how many ranks wrote them, and a rank with no data writes none."""
    size, checkpoint.ranks = job_size(checkpoint), max(ranks)
    # Of the tensors that all ranks hold, DCP gives the first to the first rank.
    if 1 not in ranks:
        raise _incomplete(checkpoint.path, "the first rank's files, shard-00001-*, are missing")
    if size is not None and size > max(ranks):
        raise CommandError(
            f"{checkpoint.path} seems incomplete, as a job of {size} ranks saved it and there is no"
            f" file shard-{size:05}-*: copy it again. If that rank had nothing to write, cut"
            " shard-00001- from the first rank's file names."
        )
    if absent := sorted({*range(1, max(ranks))} - ranks):
        checkpoint.doubts.append(
            f"Not checked: whether shard-{absent[0]:05}-* is lost, or that rank had nothing to"
            " write."
        )
    if size is None:
        checkpoint.doubts.append(
            f"Not checked: whether files after shard-{max(ranks):05}-* are lost. These do not"
            " record how many ranks saved them."
        )


def _best_inside(folder: Path) -> Path | None:
    """The newest checkpoint. One with FP8 state goes before whatever else a run has saved."""
    newest = None
    for path, checkpoint in itertools.islice(_checkpoints_in(folder), _MOST_CANDIDATES):
        if any(map(is_extra_state, values_in(checkpoint.content))) or state_files(path):
            return path
        newest = newest or path
    return newest


def _checkpoints_in(folder: Path, depth: int = 3) -> Iterator[tuple[Path, Checkpoint]]:
    """Those that open, here or a few folders down, from the highest number to the lowest."""

    def age(path: Path) -> tuple[list[int], bool, bool, str]:
        numbers = [*map(int, re.findall(r"\d+", path.name))]
        return numbers, "model" in path.name, os.path.isdir(path), path.name

    for path in sorted(_visible(folder, "*"), key=age, reverse=True):
        try:
            if checkpoint := _open_folder(path) if path.is_dir() else _open_file(path):
                yield path, checkpoint
            elif depth > 1:
                yield from _checkpoints_in(path, depth - 1)
        except (CommandError, OSError):
            continue
