"""What a trainer saves in a step's folder beside the weights, such as optimizer.pt."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..content.checkpoint import Checkpoint
from ..content.rank_items import unpack_rank_items
from ..errors import DamageError
from ..locations import Location, is_real_folder, list_folder, list_visible, relative_path, size_of
from .readers import open_folder
from .single_files import check_was_written, first_bytes, open_file
from .torch_files import TORCH_SUFFIXES, ZIP_MAGIC, read_item

# Accelerate's random states are torch.save files too.
_SUFFIXES = (*TORCH_SUFFIXES, ".pkl")


@dataclasses.dataclass
class Companions:
    """The rest of a folder. Each is listed by its path within the folder."""

    checkpoints: dict[str, Checkpoint] = dataclasses.field(default_factory=dict)
    # Checkpoints that do not open.
    damaged: dict[str, DamageError] = dataclasses.field(default_factory=dict)
    # Whatever is no checkpoint, such as a config or a tokenizer.
    others: dict[str, Location] = dataclasses.field(default_factory=dict)


def open_companions(folder: Location, checkpoint: Checkpoint) -> Companions:
    """Open all else in the folder that the user has named, of which `checkpoint` is the weights."""
    companions = Companions()
    if not folder.is_dir():
        return companions
    used = {*checkpoint.files}
    for model in checkpoint.models.values():
        used.update(model.files)
    for path in _candidates(folder, used):
        name = str(relative_path(path, folder))
        try:
            companion = _open_companion(path)
        except DamageError as error:
            companions.damaged[name] = error
            continue
        if companion:
            unpack_rank_items(companion)
            companions.checkpoints[name] = companion
        else:
            companions.others[name] = path
    return companions


def _candidates(folder: Location, used: set[Location]) -> Iterator[Location]:
    """Each other DCP folder, and each other file, at any depth."""
    for path in list_visible(folder):
        if path in used:
            continue
        if not is_real_folder(path):
            yield path
            continue
        data_files = list_folder(path, "*.distcp")
        if data_files and used.isdisjoint(data_files):
            yield path
        else:
            yield from _candidates(path, used)


def _open_companion(path: Location) -> Checkpoint | None:
    if is_real_folder(path):
        return open_folder(path)
    if not path.is_file():
        return None
    if path.suffix == ".safetensors":
        return open_file(path)
    if path.suffix not in _SUFFIXES:
        return None
    start = first_bytes(path)
    check_was_written(path, start)
    if not start.startswith(ZIP_MAGIC):
        return None
    # Unlike the weights, it may be a single object, as Trainer's training_args.bin is.
    return Checkpoint("torch.save", path, read_item(path, 0, size_of(path)), [path])
