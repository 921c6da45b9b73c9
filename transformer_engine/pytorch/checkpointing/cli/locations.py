"""Where a checkpoint is: at a local path, or at an fsspec URL."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np
import torch

from .errors import DamageError, StorageError

# A local block stays in the processor's cache while it is checked. A remote one costs a request.
_LOCAL_BLOCK_BYTES = 2**20
_REMOTE_BLOCK_BYTES = 2**23
_PASSWORD = re.compile(r"(://[^/:@]*:)[^/@]*@")


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """A file or folder in fsspec's storage, with those methods of `Path` that reading needs."""

    # The path within the file system.
    path: str
    # The URL as messages show it.
    text: str = dataclasses.field(compare=False)
    file_system: Any = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str | PurePath) -> Url:
        return Url(f"{self.path}/{name}", f"{self.text}/{name}", self.file_system)

    @property
    def parent(self) -> Url:
        return Url(self.path.rpartition("/")[0], self.text.rpartition("/")[0], self.file_system)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.path).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix

    def info(self) -> dict[str, Any]:
        """What the storage knows of it. The dict is empty if it does not exist."""
        # fsspec's own exists() and isfile() answer False when the storage cannot be reached.
        with _accessing(self), contextlib.suppress(FileNotFoundError):
            return self.file_system.info(self.path)
        return {}

    def exists(self) -> bool:
        return bool(self.info())

    def is_dir(self) -> bool:
        return self.info().get("type") == "directory"

    def is_file(self) -> bool:
        return self.info().get("type") == "file"

    def is_symlink(self) -> bool:
        return False

    def iterdir(self) -> list[Url]:
        with _accessing(self):
            paths = [path.rstrip("/") for path in self.file_system.ls(self.path, detail=False)]
        # An object store may list a marker for the folder itself.
        return [self / PurePosixPath(path).name for path in paths if path != self.path]

    def read_bytes(self) -> bytes:
        with _accessing(self):
            return self.file_system.cat_file(self.path)


Location = Path | Url


@contextlib.contextmanager
def _accessing(url: object) -> Iterator[None]:
    """Each storage library has errors of its own, with no common base class."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise StorageError(
            f"{url} cannot be accessed ({type(error).__name__}: {error}). Check the URL, the"
            " credentials and the network."
        ) from error


def locate(text: str) -> Location:
    """The location that a user has typed."""
    if "://" not in text:
        return Path(text)
    # Local paths do not need it, and it takes a while to import.
    import fsspec.implementations.local

    shown = _PASSWORD.sub(r"\1***@", text).rstrip("/")
    try:
        # A cached file system would remember old listings.
        file_system, path = fsspec.core.url_to_fs(text, skip_instance_cache=True)
    except Exception as error:
        raise StorageError(f"{shown} cannot be opened: {str(error).rstrip('.')}.") from error
    if isinstance(file_system, fsspec.implementations.local.LocalFileSystem):
        return Path(path)
    return Url(path.rstrip("/"), shown, file_system)


def relative_path(location: Location, folder: Location) -> PurePosixPath:
    """The way from a folder to something in it. Raises ValueError if it is not in there."""
    return _pure_path(location).relative_to(_pure_path(folder))


def is_inside(location: Location, folder: Location) -> bool:
    """Whether a location is the folder, or in it. Links are not followed."""
    if isinstance(location, Url) and isinstance(folder, Url):
        if type(location.file_system) is not type(folder.file_system):
            return False
    elif isinstance(location, Url) or isinstance(folder, Url):
        return False
    return _pure_path(location).is_relative_to(_pure_path(folder))


def _pure_path(location: Location) -> PurePosixPath:
    return PurePosixPath(location.path if isinstance(location, Url) else location)


def list_folder(folder: Location, pattern: str = "*") -> list[Location]:
    """What is directly in a folder and has a name that fits the pattern, in order of names."""
    found = [path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]
    return sorted(found, key=str)


def list_visible(folder: Location, pattern: str = "*") -> list[Location]:
    """`list_folder` without hidden names. macOS leaves a ._NAME beside each file that it copies."""
    return [path for path in list_folder(folder, pattern) if not path.name.startswith(".")]


def is_real_folder(location: Location) -> bool:
    """Whether it is a folder and no link, which may lead in a circle or to a whole data set."""
    return location.is_dir() and not location.is_symlink()


def size_of(file: Location) -> int:
    """The size of a file in bytes."""
    return file.info()["size"] if isinstance(file, Url) else file.stat().st_size


def block_bytes(file: Location) -> int:
    """How many bytes to read at a time from this file."""
    return _REMOTE_BLOCK_BYTES if isinstance(file, Url) else _LOCAL_BLOCK_BYTES


def read_range(file: Location, start: int, length: int) -> torch.Tensor:
    """A part of a file, as uint8. No file stays open, as a checkpoint may have thousands."""
    data = torch.empty(length, dtype=torch.uint8)
    read_into(file, start, data.numpy())
    return data


def read_into(file: Location, start: int, buffer: np.ndarray) -> None:
    """Fill an array of bytes from a place in a file."""
    if len(buffer) == 0:
        return
    if isinstance(file, Url):
        with _accessing(file):
            data = file.file_system.cat_file(file.path, start=start, end=start + len(buffer))
            buffer[: len(data)] = np.frombuffer(data, np.uint8)
        count = len(data)
    else:
        with file.open("rb") as stream:
            stream.seek(start)
            count = stream.readinto(buffer.data)
    if count < len(buffer):
        raise DamageError(f"{file} is cut short: use another copy of the checkpoint.")


def download(file: Location, copy: Path) -> None:
    """Copy a file to a local path."""
    if isinstance(file, Url):
        with _accessing(file):
            file.file_system.get_file(file.path, str(copy))
    else:
        shutil.copyfile(file, copy)


def upload(file: Path, copy: Url) -> None:
    """Copy a local file to remote storage."""
    with _accessing(copy):
        # Object stores have no folders, and theirs would be a request to create the bucket.
        is_object_store = hasattr(copy.file_system, "split_path")
        if not is_object_store:
            copy.file_system.makedirs(copy.parent.path, exist_ok=True)
        copy.file_system.put_file(str(file), copy.path)


def remove(file: Url) -> None:
    """Delete a remote file."""
    with _accessing(file):
        file.file_system.rm_file(file.path)
