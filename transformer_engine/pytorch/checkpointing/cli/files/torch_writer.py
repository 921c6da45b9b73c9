"""Write a `torch.save` file, one storage at a time. Records become the calls that they were."""

from __future__ import annotations

import collections
import copyreg
import io
import math
import pickle
from collections.abc import Callable
from typing import IO, Any

import torch

from ...format.unpickling import Record, record_class
from ..content.stored import (
    STORAGE_DTYPES,
    ComputedSource,
    Storage,
    StoredTensor,
    contiguous_strides,
)
from ..content.tensors import LazyTensor, as_lazy
from ..content.tree import LazyObject
from ..errors import CommandError
from ..progress import Progress
from .torch_files import qualified_name

_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


def write_torch_file(content: object, file: str | IO[bytes], progress: Progress) -> None:
    """Save content to a path or a stream.

    `torch.save` wants all tensors at once, so this feeds its zip writer itself.
    """
    pickled = io.BytesIO()
    pickler = _RecordPickler(pickled)
    pickler.dump(content)
    storages = list(pickler.storages.items())
    with torch.serialization._open_zipfile_writer(file) as archive:
        for name, data in (("data.pkl", pickled.getvalue()), ("byteorder", b"little")):
            archive.write_record(name, data, len(data))
        for position in progress.over([storage.source.nbytes for storage, _ in storages]):
            storage, key = storages[position]
            source = storage.source
            archive.write_record(f"data/{key}", _from_its_start(source.read()), source.nbytes)


def _from_its_start(data: torch.Tensor) -> torch.UntypedStorage:
    """The writer takes a storage, and writes it from its first byte."""
    return (data.clone() if data.storage_offset() else data).untyped_storage()


class _RecordPickler(pickle._Pickler):
    """The C pickler would insist on importing each class."""

    write: Callable[[bytes], object]
    memoize: Callable[[object], None]

    def __init__(self, file: IO[bytes]) -> None:
        # Protocol 2 is what torch.save uses, and all that weights_only=True reads.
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
        if isinstance(obj, LazyObject):
            obj = obj.read()
        super().save(obj, save_persistent_id)  # type: ignore[misc]

    def save_global(self, obj: object, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, Record)):
            super().save_global(obj, name)  # type: ignore[misc]
            return
        outer, _, name = qualified_name(obj).rpartition(".")
        if outer:
            arguments = (record_class(obj.module, outer), name)
            self.save_reduce(getattr, arguments, obj=obj)  # type: ignore[attr-defined]
        else:
            self.write(pickle.GLOBAL + f"{obj.module}\n{name}\n".encode())
            self.memoize(obj)

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, (LazyTensor, StoredTensor, torch.Tensor)):
            return _tensor_call(as_lazy("a tensor", obj))
        if not isinstance(obj, Record):
            return NotImplemented
        function, arguments = _record_call(obj)
        elements = iter(obj.elements) if obj.elements else None
        items = iter(obj.items.items()) if obj.items else None
        return function, arguments, obj.saved_state, elements, items


def _record_call(record: Record) -> tuple[object, tuple[object, ...]]:
    """The function that makes the object, and its arguments."""
    if record.function is not None:
        return record.function, record.arguments
    if record.keywords:
        function = record_class("copyreg", "__newobj_ex__")
        return function, (type(record), record.arguments, record.keywords)
    return copyreg.__newobj__, (type(record), *record.arguments)  # type: ignore[attr-defined]


def _tensor_call(tensor: LazyTensor) -> tuple[object, tuple[object, ...]]:
    """What PyTorch pickles for a contiguous tensor."""
    if tensor.opaque:
        raise CommandError(
            f"{tensor.name} is {tensor.opaque[0]}, for which this PyTorch has no dtype: name a"
            " destination that ends in .safetensors."
        )
    class_name = _STORAGE_NAMES.get(tensor.dtype)
    if class_name:
        kind = getattr(torch, class_name)
        storage = Storage("storage", kind, None, None, math.prod(tensor.shape))
    else:
        storage = Storage("storage", torch.UntypedStorage, None, None, tensor.nbytes)
    storage.source = ComputedSource(tensor.nbytes, tensor.load_bytes)
    strides = contiguous_strides(tensor.shape)
    hooks: dict[object, object] = collections.OrderedDict()
    arguments = (storage, 0, tensor.shape, strides, False, hooks)
    if class_name:
        return torch._utils._rebuild_tensor_v2, arguments
    return torch._utils._rebuild_tensor_v3, (*arguments, tensor.dtype)
