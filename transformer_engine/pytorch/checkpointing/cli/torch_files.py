"""Read and write the zip files of `torch.save`, one storage at a time. DCP's items are such too.

`torch.load` would import and run what a file names, which for FP8 weights needs a GPU driver, and
it ignores checksums. So objects are read as records, and written back as the same calls.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import io
import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import torch

from ..format.unpickling import Archive, Record, RecordUnpickler, record_class
from .checkpoint import Checkpoint, CommandError, LazyObject, is_extra_state, leaves
from .tensors import STORAGE_DTYPES, LazyTensor, Storage, as_lazy

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK_BYTES = 2**19
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}

# Given the sizes in bytes of some pieces of work, it yields their positions as it reports on them.
Progress = Callable[[Sequence[int]], Iterable[int]]


class _Window(io.RawIOBase):
    """A range of a file. It keeps none open, as a checkpoint may have thousands."""

    def __init__(self, file: Path, start: int, length: int) -> None:
        self.file, self.start, self.length, self.position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, (0, self.position, self.length)[whence] + offset)
        return self.position

    def readall(self) -> bytes:
        return self.read(max(0, self.length - self.position)) or b""

    def readinto(self, buffer: WriteableBuffer) -> int:
        with self.file.open("rb") as file:
            file.seek(self.start + self.position)
            count = file.readinto(memoryview(buffer)[: max(0, self.length - self.position)])
        self.position += count
        return count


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
        return self.find_class(owner.module, f"{_qualified_name(owner)}.{arguments[1]}")


def _qualified_name(record: type[Record]) -> str:
    return record.name.removeprefix(f"{record.module}.")


class _ArchiveUnpickler(FileUnpickler):
    """Gives each storage the means to read itself."""

    def __init__(self, window: _Window) -> None:
        self.members = _Members(window)
        super().__init__(self.members.archive.read("data.pkl"))

    def persistent_load(self, pid: Iterable[object]) -> Storage:
        storage = Storage(*pid)
        name = f"data/{storage.arguments[2]}"
        storage.nbytes = self.members.archive.members[name].file_size
        storage.read = functools.partial(self.members.read, name)
        return self.members.storages.setdefault(name, storage)


class _Members:
    def __init__(self, window: _Window) -> None:
        self.file, self.archive = window.file, Archive(window)  # type: ignore[arg-type]
        self.storages: dict[str, Storage] = {}
        # Many tensors may be views of one buffer.
        self.kept: dict[str, torch.Tensor] = {}

    def read(self, name: str, keep: bool) -> torch.Tensor:
        if name in self.kept:
            return self.kept[name]
        data = torch.empty(self.archive.members[name].file_size, dtype=torch.uint8)
        try:
            with self.archive.open(name) as member:
                for block in data.split(_BLOCK_BYTES):
                    memoryview(block.numpy())[:] = member.read(len(block))
        # A changed header has zipfile try a decompressor or a password, each with its own errors.
        except Exception as error:
            if _is_from_the_system(error):
                raise
            raise damaged_file(self.file, "a tensor's bytes fail their checksum") from error
        if keep:
            self.kept = {name: data}
        return data


def _is_from_the_system(error: Exception) -> bool:
    """bz2 reports bad data as an OSError without a number."""
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and bool(error.errno))


def damaged_file(file: Path, cause: str) -> CommandError:
    return CommandError(f"{file} is damaged, as {cause}: use another copy of the checkpoint.")


def read_item(file: Path, offset: int, length: int) -> object:
    """What `torch.save` has written into a part of a file."""
    try:
        unpickler = _ArchiveUnpickler(_Window(file, offset, length))
        content = unpickler.load()
    except Exception as error:
        if _is_from_the_system(error):
            raise
        cause = f"the bytes at {offset} fail their checksum, or are not what torch.save writes"
        raise damaged_file(file, cause) from error
    # It would keep the storages in a cycle, and their bytes with them.
    unpickler.members.storages = {}
    return content


def open_torch_file(path: Path) -> Checkpoint:
    try:
        is_whole = zipfile.is_zipfile(path)
    except zipfile.BadZipFile:
        is_whole = False
    if not is_whole:
        raise CommandError(f"{path} is unfinished or cut short: use another copy.")
    try:
        unpickler = _ArchiveUnpickler(_Window(path, 0, path.stat().st_size))
        content = unpickler.load()
        found = leaves(content, lambda key, _: is_extra_state(key))
        has_state = any(keys and is_extra_state(keys[-1]) for keys, _ in found)
    except (NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged_file(path, f"its zip archive is broken ({error})") from error
    except Exception as error:
        raise CommandError(
            f"{path} is a zip file, but not a state dict from torch.save."
        ) from error
    if not has_state:
        is_collection = isinstance(content, Record) and (content.items or content.elements)
        if not (is_collection or isinstance(content, (dict, list, tuple))):
            raise CommandError(f"{path} holds a single object, and not a state dict.")
        if any(name.startswith("transformer_engine.pytorch.module.") for name in unpickler.classes):
            raise CommandError(
                f"{path} holds a whole pickled model, and not a state dict: load it, and save its"
                " state_dict()."
            )
    return Checkpoint("torch.save", path, content, [path])


class _RecordPickler(pickle._Pickler):
    """The C pickler would insist on importing each class."""

    write: Callable[[bytes], object]
    memoize: Callable[[object], None]

    def __init__(self, file: IO[bytes]) -> None:
        # What torch.save uses, and all that weights_only=True reads.
        super().__init__(file, protocol=2)
        # Each storage, and the name of its member.
        self.storages: dict[Storage, str] = {}

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Storage):
            return None
        _, kind, _, _, count = value.arguments
        key = self.storages.setdefault(value, str(len(self.storages)))
        return "storage", kind, key, "cpu", count

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        super().save(obj.read() if isinstance(obj, LazyObject) else obj, save_persistent_id)  # type: ignore[misc]

    def save_global(self, obj: object, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, Record)):
            super().save_global(obj, name)  # type: ignore[misc]
            return
        outer, _, name = _qualified_name(obj).rpartition(".")
        if outer:
            self.save_reduce(getattr, (record_class(obj.module, outer), name), obj=obj)  # type: ignore[attr-defined]
        else:
            self.write(pickle.GLOBAL + f"{obj.module}\n{name}\n".encode())
            self.memoize(obj)

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, (LazyTensor, torch.Tensor)):
            return _reduced(as_lazy("a tensor", obj))
        if not isinstance(obj, Record):
            return NotImplemented
        function, arguments = obj.function, obj.arguments
        if function is None and obj.keywords:
            function = record_class("copyreg", "__newobj_ex__")
            arguments = type(obj), arguments, obj.keywords
        elif function is None:
            function, arguments = copyreg.__newobj__, (type(obj), *arguments)  # type: ignore[attr-defined]
        elements = iter(obj.elements) if obj.elements else None
        items = iter(obj.items.items()) if obj.items else None
        return function, arguments, obj.saved_state, elements, items


def _reduced(tensor: LazyTensor) -> tuple[object, tuple[object, ...]]:
    """What PyTorch pickles for a contiguous tensor."""
    shape, name = tensor.shape, _STORAGE_NAMES.get(tensor.dtype)
    kind = getattr(torch, name) if name else torch.UntypedStorage
    storage = Storage("storage", kind, None, None, math.prod(shape) if name else tensor.nbytes)
    storage.nbytes, storage.read = tensor.nbytes, lambda _: tensor.load_bytes()
    strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    arguments: tuple[object, ...] = storage, 0, shape, strides, False, collections.OrderedDict()
    if name:
        return torch._utils._rebuild_tensor_v2, arguments
    return torch._utils._rebuild_tensor_v3, (*arguments, tensor.dtype)


def write_torch_file(content: object, file: str | IO[bytes], progress: Progress) -> None:
    """`torch.save` wants all tensors at once, so this feeds its zip writer itself."""
    pickler = _RecordPickler(pickled := io.BytesIO())
    pickler.dump(content)
    storages = list(pickler.storages.items())
    with torch.serialization._open_zipfile_writer(file) as archive:
        for name, data in (("data.pkl", pickled.getvalue()), ("byteorder", b"little")):
            archive.write_record(name, data, len(data))
        for position in progress([storage.nbytes for storage, _ in storages]):
            storage, key = storages[position]
            archive.write_record(
                f"data/{key}", _from_its_start(storage.read(False)), storage.nbytes
            )


def _from_its_start(data: torch.Tensor) -> torch.UntypedStorage:
    return (data.clone() if data.storage_offset() else data).untyped_storage()
