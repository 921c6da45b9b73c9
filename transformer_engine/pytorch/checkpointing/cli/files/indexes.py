"""What the readers of folders share: the files that an index names, and errors for lost ones."""

from __future__ import annotations

from pathlib import PurePosixPath

from ..errors import DamageError
from ..locations import Location

FIX = "copy it again, or use an earlier checkpoint."


def file_in(folder: Location, relative: str) -> Location:
    """The file that an index names. It may be in a subfolder, but not outside the checkpoint."""
    path = PurePosixPath(relative)
    leads_outside = path.is_absolute() or ".." in path.parts
    return folder / (path.name if leads_outside else path)


def incomplete(folder: Location, cause: str) -> DamageError:
    """The error for a folder that lacks a part of its checkpoint."""
    return DamageError(f"{folder} is incomplete, as {cause}: {FIX}")


def lost_files(folder: Location, names: list[str], what_happened: str) -> DamageError:
    """The error that names every file that is lost, so that one copy can mend them all."""
    verb = "is" if len(names) == 1 else "are"
    return incomplete(folder, f"{', '.join(sorted(names))} {verb} {what_happened}")
