"""Read the files of `torch.save`, one storage at a time. DCP's items are such files too.

`torch.load` would import and run what a file names, which for FP8 weights needs a GPU driver, and
it ignores checksums. So objects are read as records.
"""

from __future__ import annotations

import functools
import zipfile
import zlib
from collections.abc import Collection, Iterable

from ...format.unpickling import Record, RecordUnpickler
from ..content.checkpoint import Checkpoint
from ..content.stored import Storage
from ..content.tree import is_extra_state, leaves
from ..errors import CommandError, DamageError, damaged_file, is_from_the_system
from ..locations import Location, size_of
from .archives import Member, TorchArchive

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
ZIP_MAGIC = b"PK\x03\x04"


class FileUnpickler(RecordUnpickler):
    """Reads whatever a user's file holds, and not only FP8 state."""

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        if name == "getattr" and module in ("builtins", "__builtin__"):
            return functools.partial(self._attribute, self.classes[f"{module}.{name}"])
        return found

    def _attribute(self, function: type[Record], *arguments: object) -> object:
        """Before protocol 4, a nested class is an attribute of the outer. It must be a class."""
        owner = arguments[0]
        if not (isinstance(owner, type) and issubclass(owner, Record)):
            return function(*arguments)
        return self.find_class(owner.module, f"{qualified_name(owner)}.{arguments[1]}")


def qualified_name(record: type[Record]) -> str:
    """The name of a class within its module."""
    return record.name.removeprefix(f"{record.module}.")


class _ArchiveUnpickler(FileUnpickler):
    """Gives each storage the means to read itself."""

    def __init__(self, archive: TorchArchive) -> None:
        archive.check_version_members()
        super().__init__(archive.read("data.pkl"))
        self.archive = archive
        self.storages: dict[str, Storage] = {}

    def persistent_load(self, pid: Iterable[object]) -> Storage:
        storage = Storage(*pid)
        name = f"data/{storage.arguments[2]}"
        storage.source = Member(self.archive, name)
        return self.storages.setdefault(name, storage)


def read_item(file: Location, offset: int, length: int) -> object:
    """What `torch.save` has written into a part of a file."""
    try:
        return _ArchiveUnpickler(TorchArchive(file, offset, length)).load()
    except Exception as error:
        if is_from_the_system(error):
            raise
        cause = f"the bytes at {offset} fail their checksum, or are not what torch.save writes"
        raise damaged_file(file, cause) from error


def open_torch_file(path: Location) -> Checkpoint:
    """Open a file that starts as a zip archive does, and must hold a state dict."""
    archive = _open_archive(path)
    try:
        unpickler = _ArchiveUnpickler(archive)
        content = unpickler.load()
        found = leaves(content, lambda key, _: is_extra_state(key))
        has_state = any(keys and is_extra_state(keys[-1]) for keys, _ in found)
    except (NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged_file(path, f"its zip archive is broken ({error})") from error
    except Exception as error:
        if isinstance(error, DamageError) or is_from_the_system(error):
            raise
        raise CommandError(
            f"{path} is a zip file, but not a state dict from torch.save."
        ) from error
    if not has_state:
        _check_is_state_dict(path, content, unpickler.classes)
    return Checkpoint("torch.save", path, content, [path])


def _open_archive(path: Location) -> TorchArchive:
    try:
        return TorchArchive(path, 0, size_of(path))
    except Exception as error:
        if is_from_the_system(error):
            raise
        raise DamageError(
            f"{path} is unfinished or cut short, or its zip directory is damaged: use another copy."
        ) from error


def _check_is_state_dict(path: Location, content: object, classes: Collection[str]) -> None:
    is_collection = isinstance(content, Record) and bool(content.items or content.elements)
    if not (is_collection or isinstance(content, (dict, list, tuple))):
        raise CommandError(f"{path} holds a single object, and not a state dict.")
    if any(name.startswith("transformer_engine.pytorch.module.") for name in classes):
        raise CommandError(
            f"{path} holds a whole pickled model, and not a state dict: load it, and save its"
            " state_dict()."
        )
