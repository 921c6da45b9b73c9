"""The files that `te.save_fp8_state` writes beside a checkpoint, one for each rank."""

from __future__ import annotations

import re

from ..content.states import job_size
from ..locations import Location, list_folder
from .torch_files import open_torch_file

STATE_FILE = re.compile(r"fp8_state_([0-9]+)\.pt")


def state_files(folder: Location) -> dict[int, Location]:
    """Those in a folder, by rank. There are none in what is no folder."""
    if not folder.is_dir():
        return {}
    files = {}
    for file in list_folder(folder, "*.pt"):
        if match := STATE_FILE.fullmatch(file.name):
            files[int(match[1])] = file
    return dict(sorted(files.items()))


def missing_state_files(files: dict[int, Location]) -> str | None:
    """A sentence on the ranks that have no file, if there are any."""
    if not files:
        return None
    size = max(max(files) + 1, job_size(open_torch_file(files[min(files)])) or 1)
    if len(files) == size:
        return None
    first = next(rank for rank in range(size) if rank not in files)
    return (
        f"Missing: the FP8 state of {size - len(files)} of {size} ranks, such as"
        f" fp8_state_{first}.pt."
    )
