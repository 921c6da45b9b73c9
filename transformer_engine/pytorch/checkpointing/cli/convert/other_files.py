"""What `convert` does with the rest of a source folder. It names each thing, copied or not."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..content.checkpoint import Checkpoint
from ..files.state_files import STATE_FILE
from ..files.torch_files import TORCH_SUFFIXES
from ..locations import Location, download, is_inside, is_real_folder, list_folder, relative_path

# A loader might take these in place of the converted weights.
_WEIGHTS = re.compile(
    r"(.*\.safetensors|(.*pytorch|adapter)_model.*\.bin)(\.index.*\.json)?|pytorch_model_fsdp_\d+"
)
_COPIED = "Copied unchanged: {}."
_LEFT_OUT = "Left out of the source folder: {}."
_UNCONVERTED = "Left out, as they hold other weights, each to convert by itself: {}."


def carry_over(
    source: Location, checkpoint: Checkpoint, target: Path, kind: str, keeps_state: bool
) -> list[str]:
    """Copy a model's config and tokenizer, and a trainer's state, if the target is a folder.

    `kind` is the target's format. Returns sentences on what was copied, and on what was not.
    """
    if not source.is_dir():
        return []
    notes = defaultdict(list)
    for path in _unused(source, set(checkpoint.files)):
        # from_pretrained wants the weights, and what stands beside them, at the top.
        moves_up = kind == "pretrained" and is_inside(path, checkpoint.path)
        copy = target / relative_path(path, checkpoint.path if moves_up else source)
        parts = list(_with_content(path))
        if not target.is_dir():
            sentence = _LEFT_OUT
        elif any(_WEIGHTS.fullmatch(part.name) for part in parts):
            sentence = _UNCONVERTED
        elif copy.exists() or not all(_is_wanted(part, kind, keeps_state) for part in parts):
            sentence = _LEFT_OUT
        else:
            sentence = _COPIED
            for part in parts:
                _copy(part, copy / relative_path(part, path))
        notes[sentence].append(f"{relative_path(path, source)}{'/' if path.is_dir() else ''}")
    return [sentence.format(", ".join(names)) for sentence, names in notes.items()]


def _unused(folder: Location, used: set[Location]) -> Iterator[Location]:
    """The files that were not read, and the folders in which none was."""
    for path in list_folder(folder):
        if path in used:
            continue
        if any(is_inside(file, path) for file in used):
            yield from _unused(path, used)
        else:
            yield path


def _with_content(path: Location) -> Iterator[Location]:
    yield path
    if is_real_folder(path):
        for child in list_folder(path):
            yield from _with_content(child)


def _copy(path: Location, copy: Path) -> None:
    if path.is_dir():
        copy.mkdir(parents=True, exist_ok=True)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        download(path, copy)


def _is_wanted(path: Location, kind: str, keeps_state: bool) -> bool:
    if not path.is_file():
        # A hidden folder, such as .git, may hold the old weights once more.
        return is_real_folder(path) and not path.name.startswith(".")
    if keeps_state:
        return True
    if kind == "dcp":
        return not STATE_FILE.fullmatch(path.name)
    # Only a resume needs a trainer's state.
    return path.suffix not in (*TORCH_SUFFIXES, ".distcp")
