"""Write to a local path or a URL, so that the destination is whole or absent."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import CommandError, StorageError, is_out_of_memory
from ..locations import Location, Url, is_inside, remove, upload
from ..progress import Progress

_PREFIX = ".te-checkpoint-"


def check_destination(source: Location, destination: Location) -> None:
    """Refuse a destination that exists, that cannot be made, or that would change the source."""
    if destination.exists() or destination.is_symlink():
        raise CommandError(f"{destination} exists already: name a new destination.")
    if isinstance(destination, Path) and not destination.parent.is_dir():
        raise CommandError(f"{destination.parent} is no folder: create it first.")
    if is_inside(_without_links(destination), _without_links(source)):
        raise CommandError(f"{destination} is inside the source: name a place outside {source}.")


def _without_links(location: Location) -> Location:
    # Path.resolve raises an error for links that lead in a circle.
    return Path(os.path.realpath(location)) if isinstance(location, Path) else location


@contextlib.contextmanager
def staged(destination: Location, progress: Progress) -> Iterator[Path]:
    """A local place to write to, which becomes the destination once all of it is written."""
    parent = destination.parent if isinstance(destination, Path) else Path(tempfile.gettempdir())
    try:
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as stage:
            target = Path(stage, destination.name)
            yield target
            files = [path for path in (target, *target.rglob("*")) if path.is_file()]
            if isinstance(destination, Url):
                _check_is_still_free(destination)
                _upload_all(files, target, destination, progress)
            else:
                _flush(files)
                _check_is_still_free(destination)
                target.rename(destination)
    # PyTorch's writer reports a full disk as a RuntimeError.
    except (OSError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise CommandError(
            f"{destination} was not written: {error}. Check the free space and the permissions in"
            f" {parent}."
        ) from error


def _check_is_still_free(destination: Location) -> None:
    if destination.exists() or destination.is_symlink():
        raise CommandError(f"{destination} has appeared meanwhile: name a new destination.")


def _flush(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _upload_all(files: list[Path], target: Path, destination: Url, progress: Progress) -> None:
    """Object storage cannot rename a folder, so the file that makes it a checkpoint goes last."""
    files.sort(key=lambda file: file.name == ".metadata" or file.suffix == ".safetensors")
    started = []
    try:
        for position in progress.over([file.stat().st_size for file in files], " uploaded"):
            file = files[position]
            started.append(
                destination if file == target else destination / file.relative_to(target)
            )
            upload(file, started[-1])
    except BaseException:
        for copy in reversed(started):
            # The error that ended the upload is the one to report.
            with contextlib.suppress(StorageError):
                remove(copy)
        raise
