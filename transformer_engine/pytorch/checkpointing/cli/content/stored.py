"""The bytes of a plain tensor in a file, and how they make up the tensor."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...format.unpickling import PersistentId, Record
from ..errors import damaged_file
from ..locations import Location, block_bytes, read_into, read_range
from .fp8_tensors import Unsupported

Shape = tuple[int, ...]

STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}
SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_TYPED_STORAGE = "torch._utils._rebuild_tensor_v2"
_PLAIN = (_TYPED_STORAGE, "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


@dataclasses.dataclass(eq=False)
class FileRange:
    """Bytes that lie in a file as they are. The methods return them as uint8."""

    file: Location
    start: int
    nbytes: int
    # Their CRC-32, if the file has one.
    checksum: int | None = None

    def read_part(self, start: int, length: int) -> torch.Tensor:
        """Some of the bytes. A part cannot be compared with the checksum."""
        return read_range(self.file, self.start + start, length)

    def read_all(self) -> torch.Tensor:
        """All of the bytes, once they have been compared with the checksum."""
        # PyTorch aligns its memory, so glibc may fail to use a freed block of the same size again.
        data = torch.from_numpy(np.empty(self.nbytes, np.uint8))
        # Remote storage returns a copy of what it is asked for, so it is not asked for all at once.
        step = 8 * block_bytes(self.file)
        for start in range(0, self.nbytes, step):
            read_into(self.file, self.start + start, data[start : start + step].numpy())
        if self.checksum is not None:
            self._check(zlib.crc32(data.numpy().data))
        return data

    def blocks(self) -> Iterator[torch.Tensor]:
        """The bytes in blocks, each of which overwrites the last. The checksum is compared last."""
        step = block_bytes(self.file)
        buffer = torch.empty(min(step, self.nbytes), dtype=torch.uint8)
        checksum = 0
        for start in range(0, self.nbytes, step):
            block = buffer[: self.nbytes - start]
            read_into(self.file, self.start + start, block.numpy())
            if self.checksum is not None:
                checksum = zlib.crc32(block.numpy().data, checksum)
            yield block
        if self.checksum is not None:
            self._check(checksum)

    def _check(self, checksum: int) -> None:
        if checksum != self.checksum:
            raise damaged_file(self.file, "a tensor's bytes fail their checksum")


class Source:
    """The bytes behind one or more tensors. Subclasses say where they come from."""

    nbytes: int

    def read(self, keep: bool = False) -> torch.Tensor:
        """All of them, as uint8. `keep` says that other parts of them will be wanted next."""
        raise NotImplementedError

    def file_range(self) -> FileRange | None:
        """Where they lie, if they can be read in parts."""
        return None


class RangeSource(Source):
    """Bytes whose place in a file is known."""

    def __init__(self, place: FileRange) -> None:
        self.place = place
        self.nbytes = place.nbytes

    def read(self, keep: bool = False) -> torch.Tensor:
        return self.place.read_all()

    def file_range(self) -> FileRange:
        return self.place


class ComputedSource(Source):
    """Bytes that a function makes when they are needed."""

    def __init__(self, nbytes: int, compute: Callable[[], torch.Tensor]) -> None:
        self.nbytes = nbytes
        self.compute = compute

    def read(self, keep: bool = False) -> torch.Tensor:
        return self.compute()


class Storage(PersistentId):
    """The record of a storage. Its arguments are those that `torch.save` gives it."""

    source: Source


@dataclasses.dataclass(eq=False)
class StoredTensor:
    """A plain tensor, as a view of bytes that have not been read."""

    source: Source
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    # Where it starts in the source, counted in elements.
    offset: int = 0
    # A view may stand for the conjugate or the negative of its storage.
    is_conjugate: bool = False
    is_negative: bool = False

    def is_in_order(self) -> bool:
        """Whether its values lie in the source as they are, one after the other."""
        if self.is_conjugate or self.is_negative:
            return False
        dimensions = zip(self.shape, self.strides, contiguous_strides(self.shape))
        return all(size == 1 or stride == usual for size, stride, usual in dimensions)

    def load(self) -> torch.Tensor:
        """Read its values."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype)
        is_part = math.prod(self.shape) * self.dtype.itemsize < self.source.nbytes
        values = self.source.read(keep=is_part).view(self.dtype)
        tensor = values.as_strided(self.shape, self.strides, self.offset)
        if self.is_conjugate:
            tensor = tensor.conj_physical()
        return -tensor if self.is_negative else tensor


def contiguous_strides(shape: Shape) -> Shape:
    """The strides of a tensor whose values lie one after the other."""
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def dtype_of(record: type[Record]) -> torch.dtype:
    """The dtype that a pickle names, by itself or by a class of storage."""
    name = record.name.removeprefix("torch.")
    dtype = STORAGE_DTYPES.get(name, vars(torch).get(name))
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"a tensor of {record.name}")
    return dtype


def unwrapped(value: object) -> object:
    """The record of a tensor, without the parameter or plain subclass around it."""
    if not isinstance(value, Record):
        return value
    if value.name in _PARAMETERS:
        return unwrapped(value.arguments[0])
    if value.name == SUBCLASS and value.arguments[0].name in _PLAIN:
        rebuild, _, arguments = value.arguments[:3]
        return rebuild(*arguments)
    return value


def as_stored(value: object) -> StoredTensor | None:
    """The plain tensor that a value stands for. None if it is anything else, such as FP8."""
    value = unwrapped(value)
    if isinstance(value, StoredTensor):
        return value
    if not isinstance(value, Record) or value.name not in _PLAIN:
        return None
    storage, offset, shape, strides = value.arguments[:4]
    dtype = dtype_of(storage.arguments[1] if value.name == _TYPED_STORAGE else value.arguments[6])
    flags = value.arguments[-1] if isinstance(value.arguments[-1], dict) else {}
    return StoredTensor(
        storage.source,
        dtype,
        tuple(shape),
        tuple(strides),
        offset,
        is_conjugate=bool(flags.get("conj")),
        is_negative=bool(flags.get("neg")),
    )
