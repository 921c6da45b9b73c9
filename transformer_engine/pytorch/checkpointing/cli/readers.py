"""Tell what kind of checkpoint a path is, and open it."""

from __future__ import annotations

import re
from pathlib import Path

from . import shards
from .checkpoint import Checkpoint, Entries, Unreadable, read_bytes
from .dcp_folder import open_dcp
from .safetensors_file import open_safetensors
from .torch_archive import open_torch_file

# What torch.save wrote first, before it wrote zip files.
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def open_checkpoint(path: Path) -> Checkpoint:
    if not path.exists():
        raise Unreadable(f"{path} does not exist.")
    if path.is_dir():
        if checkpoint := _open_folder(path):
            return checkpoint
        if inside := _newest_inside(path):
            raise Unreadable(f"{path} is not a checkpoint, but holds some: try {inside}.")
        raise Unreadable(f"{path} holds no checkpoint.")
    if path.name == ".metadata" or path.suffix == ".distcp":
        raise Unreadable(f"{path} is one file of a DCP checkpoint: name its folder, {path.parent}.")
    checkpoint = _open_file(path)
    checkpoint.is_one_shard = shards.is_one_of_several(path)
    return checkpoint


def _open_file(path: Path) -> Checkpoint:
    start = read_bytes(path, 0, 32) if path.is_file() else b""
    if start.startswith(b"PK\x03\x04"):
        return open_torch_file(path)
    if start[8:9] == b"{":
        return open_safetensors(path)
    if _OLD_TORCH_MAGIC in start:
        raise Unreadable(f"{path} has torch.save's format from before 1.6, which is not supported.")
    raise Unreadable(f"{path} is not a DCP folder, a torch.save file or a safetensors file.")


def _open_folder(folder: Path) -> Checkpoint | None:
    if (folder / ".metadata").exists():
        return open_dcp(folder)
    if any(folder.glob("__*.metadata")):
        raise Unreadable(f"{folder} was saved with use_collectives=False, which is not supported.")
    if any(folder.glob("*.distcp")):
        raise Unreadable(
            f"{folder} is an unfinished checkpoint, as it has no .metadata: use an earlier one."
        )
    for stem, suffix in (("*", ".safetensors"), ("pytorch_model*", ".bin")):
        shards.check_complete(folder, suffix)
        if files := sorted(folder.glob(stem + suffix)):
            return _open_files(files)
    # Where Trainer and Accelerate keep sharded state.
    models = sorted(folder.glob("pytorch_model_fsdp_*/"))
    if len(models) > 1:
        raise Unreadable(f"{folder} holds {len(models)} models: name one, such as {models[0]}.")
    return _open_folder(models[0]) if models else None


def _open_files(files: list[Path]) -> Checkpoint:
    opened = [(shards.model_of(file), _open_file(file)) for file in files]
    # Accelerate saves several models into one folder, and their keys may be the same.
    owners = {(model, name) for model, checkpoint in opened for name in checkpoint.entries}
    several_models = len(owners) > len({name for _, name in owners})
    entries: Entries = {}
    for model, checkpoint in opened:
        for name, readers in checkpoint.entries.items():
            entries[f"{model}:{name}" if several_models else name] = readers
    return Checkpoint(opened[0][1].kind, entries)


def _newest_inside(folder: Path, depth: int = 3) -> Path | None:
    """The checkpoint with the highest number that opens, here or a few folders down."""

    def age(path: Path) -> tuple[list[int], bool, str]:
        return [*map(int, re.findall(r"\d+", path.name))], "model" in path.name, path.name

    for path in sorted(folder.iterdir(), key=age, reverse=True):
        try:
            if path.is_file() and _open_file(path):
                return path
            if path.is_dir() and _open_folder(path):
                return path
            if path.is_dir() and depth > 1 and (inside := _newest_inside(path, depth - 1)):
                return inside
        except (Unreadable, OSError):
            continue
    return None
