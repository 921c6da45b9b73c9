"""Tell what kind of checkpoint a path is and whether it is complete, and open it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ..content.checkpoint import Checkpoint
from ..content.rank_items import unpack_rank_items
from ..content.tree import is_extra_state
from ..errors import CommandError, DamageError, StorageError
from ..locations import Location, list_folder, list_visible
from .dcp_folders import open_dcp
from .model_folders import is_one_of_several_shards, open_model_folder
from .single_files import open_file
from .state_files import state_files

# With this limit, a folder with hundreds of checkpoints is not read through for a suggestion.
_MOST_CANDIDATES = 8


def open_checkpoint(path: Location) -> Checkpoint:
    """Open the file or folder that a user has named. No weight is read yet."""
    checkpoint = _open(path)
    unpack_rank_items(checkpoint)
    return checkpoint


def _open(path: Location) -> Checkpoint:
    if not path.exists():
        cause = "is a link that leads nowhere" if path.is_symlink() else "does not exist"
        raise CommandError(f"{path} {cause}.")
    if path.is_dir():
        if checkpoint := open_folder(path):
            return checkpoint
        if inside := _best_inside(path):
            raise CommandError(f"{path} is not a checkpoint, but holds some: try {inside}.")
        raise CommandError(f"{path} holds no checkpoint.")
    if path.name == ".metadata" or path.suffix == ".distcp" or path.name.endswith(".index.json"):
        raise CommandError(f"{path} is one file of a checkpoint: name its folder, {path.parent}.")
    checkpoint = open_file(path)
    if is_one_of_several_shards(path):
        checkpoint.doubts.append(
            "Not checked: the model's other shards. Name their folder to read them all."
        )
    return checkpoint


def open_folder(folder: Location) -> Checkpoint | None:
    """The checkpoint that a folder is, if it is one."""
    if (folder / ".metadata").exists():
        return open_dcp(folder)
    if list_folder(folder, "__*.metadata"):
        raise CommandError(
            f"{folder} was saved with use_collectives=False, which is not supported."
        )
    if list_folder(folder, "*.distcp"):
        raise DamageError(
            f"{folder} is an unfinished checkpoint, as it has no .metadata: use an earlier one, or"
            " copy that hidden file too."
        )
    if checkpoint := open_model_folder(folder):
        return checkpoint
    # Trainer and Accelerate keep sharded state there, and DCP the shards that it consolidates.
    candidates = [*list_folder(folder, "pytorch_model_fsdp_*"), *list_folder(folder, "sharded")]
    models = [candidate for candidate in candidates if candidate.is_dir()]
    if len(models) > 1:
        raise CommandError(f"{folder} holds {len(models)} models: name one, such as {models[0]}.")
    return open_folder(models[0]) if models else None


def _best_inside(folder: Location) -> Location | None:
    """The newest checkpoint. One with FP8 state goes before whatever else a run has saved."""
    newest = None
    for path, checkpoint in itertools.islice(_checkpoints_in(folder), _MOST_CANDIDATES):
        if any(map(is_extra_state, checkpoint.values())) or state_files(path):
            return path
        newest = newest or path
    return newest


def _checkpoints_in(folder: Location, depth: int = 3) -> Iterator[tuple[Location, Checkpoint]]:
    """Those that open, here or a few folders down, from the highest number to the lowest."""
    for path in sorted(list_visible(folder), key=_by_step, reverse=True):
        try:
            checkpoint = open_folder(path) if path.is_dir() else open_file(path)
            if checkpoint:
                yield path, checkpoint
            elif depth > 1:
                yield from _checkpoints_in(path, depth - 1)
        except StorageError:
            raise
        except (CommandError, OSError):
            continue


def _by_step(path: Location) -> tuple[list[int], bool, bool, str]:
    numbers = [int(number) for number in re.findall(r"\d+", path.name)]
    return numbers, "model" in path.name, path.is_dir(), path.name
