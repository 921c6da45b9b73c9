"""What `convert` does with the rest of a source folder. It names each thing, copied or not."""

from __future__ import annotations

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import Checkpoint
from .readers import STATE_FILE

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
# A loader might take these in place of the converted weights.
_WEIGHTS = re.compile(
    r"(.*\.safetensors|(.*pytorch|adapter)_model.*\.bin)(\.index.*\.json)?|pytorch_model_fsdp_\d+"
)
_COPIED = "Copied unchanged: {}."
_LEFT_OUT = "Left out of the source folder: {}."
_UNCONVERTED = "Left out, as they hold other weights, each to convert by itself: {}."


def carry_over(
    source: Path, checkpoint: Checkpoint, target: Path, kind: str, keeps_state: bool
) -> list[str]:
    """Copy a model's config and tokenizer, and a trainer's state, if the target is a folder."""
    notes = defaultdict(list)
    used = {*checkpoint.files}
    holders = {folder for file in used for folder in file.parents}
    for path in _unused(source, used, holders) if source.is_dir() else ():
        # from_pretrained wants the weights, and what stands beside them, at the top.
        moves_up = kind == "pretrained" and checkpoint.path in path.parents
        copy = target / path.relative_to(checkpoint.path if moves_up else source)
        parts = [path, *path.rglob("*")] if _is_real_folder(path) else [path]
        if not target.is_dir():
            sentence = _LEFT_OUT
        elif any(_WEIGHTS.fullmatch(part.name) for part in parts):
            sentence = _UNCONVERTED
        elif copy.exists() or not all(_is_wanted(part, kind, keeps_state) for part in parts):
            sentence = _LEFT_OUT
        else:
            sentence = _COPIED
            for part in parts:
                new = copy / part.relative_to(path)
                (new if part.is_dir() else new.parent).mkdir(parents=True, exist_ok=True)
                if part.is_file():
                    shutil.copyfile(part, new)
        notes[sentence].append(f"{path.relative_to(source)}{'/' if path.is_dir() else ''}")
    return [sentence.format(", ".join(names)) for sentence, names in notes.items()]


def _unused(folder: Path, used: set[Path], holders: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path in holders:
            yield from _unused(path, used, holders)
        elif path not in used:
            yield path


def _is_real_folder(path: Path) -> bool:
    """A link to a folder may lead in a circle, or to a whole data set."""
    return path.is_dir() and not path.is_symlink()


def _is_wanted(path: Path, kind: str, keeps_state: bool) -> bool:
    if not path.is_file():
        # Such as .git, which holds the old weights once more.
        return _is_real_folder(path) and not path.name.startswith(".")
    if keeps_state:
        return True
    if kind == "dcp":
        return not STATE_FILE.fullmatch(path.name)
    # Only a resume needs a trainer's state.
    return path.suffix not in (*TORCH_SUFFIXES, ".distcp")
