"""Tensors that are read when they are needed, from the records that `torch.save` leaves."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Callable, Sequence

import torch

from ..format.state import MAX_STATE_BYTES
from ..format.unpickling import PersistentId, Record
from . import fp8_tensors
from .checkpoint import CommandError, LazyObject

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
_PLAIN = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"

Shape = tuple[int, ...]


class Storage(PersistentId):
    """The bytes behind one or more tensors. Its arguments are those that `torch.save` gives it."""

    nbytes: int
    # Returns them as uint8. The argument says whether other parts of them will be wanted next.
    read: Callable[[bool], torch.Tensor]


@dataclasses.dataclass
class Chunk:
    """The part of a tensor that one rank saved."""

    offsets: Shape
    shape: Shape
    # Returns a tensor, or the record of one.
    read: Callable[[], object]


@dataclasses.dataclass(eq=False)
class LazyTensor:
    # What to call it in an error.
    name: str
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]

    @classmethod
    def whole(
        cls, name: str, dtype: torch.dtype, shape: Sequence[int], read: Callable[[], object]
    ) -> LazyTensor:
        return cls(name, dtype, tuple(shape), [Chunk((0,) * len(shape), tuple(shape), read)])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def filled_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if 0 not in chunk.shape]

    def has_holes(self) -> bool:
        return sum(math.prod(chunk.shape) for chunk in self.chunks) < math.prod(self.shape)

    def part(self, chunk: Chunk) -> LazyTensor:
        return LazyTensor.whole(self.name, self.dtype, chunk.shape, chunk.read)

    def load(self) -> torch.Tensor:
        """All of its values, dequantized if they are stored in FP8."""
        if self.has_holes():
            raise CommandError(f"{self.name} lacks some of its shards: use another checkpoint.")
        chunks = self.filled_chunks()
        try:
            if len(chunks) == 1:
                return self._values(chunks[0])
            whole = torch.empty(self.shape, dtype=self.dtype)
            for chunk in chunks:
                place = tuple(slice(n, n + size) for n, size in zip(chunk.offsets, chunk.shape))
                whole[place] = self._values(chunk)
            return whole
        except fp8_tensors.Unsupported as error:
            raise CommandError(f"{self.name} {error}") from error
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CommandError(
                f"{self.name} cannot be read ({error}): use another copy of the checkpoint."
            ) from error

    def _values(self, chunk: Chunk) -> torch.Tensor:
        return _tensor(chunk.read()).reshape(chunk.shape).to(self.dtype)

    def load_bytes(self) -> torch.Tensor:
        """Its values as a file holds them."""
        values = self.load().contiguous()
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def dtype_of(record: type[Record]) -> torch.dtype:
    """The dtype that a pickle names, by itself or by a class of storage."""
    name = record.name.removeprefix("torch.")
    dtype = STORAGE_DTYPES.get(name, vars(torch).get(name))
    if not isinstance(dtype, torch.dtype):
        raise fp8_tensors.Unsupported(f"a tensor of {record.name}")
    return dtype


def unwrapped(value: object) -> object:
    """The record of a tensor, without the parameter or plain subclass around it."""
    if isinstance(value, Record) and value.name in _PARAMETERS:
        return unwrapped(value.arguments[0])
    if isinstance(value, Record) and value.name == _SUBCLASS and value.arguments[0].name in _PLAIN:
        return value.arguments[0](*value.arguments[2])
    return value


def is_tensor(value: object) -> bool:
    """Whether a value is a tensor of any kind, even one that cannot be read here."""
    if isinstance(value, Record):
        is_torchs = value.name.startswith(("torch._utils._rebuild_", _SUBCLASS))
        return is_torchs or fp8_tensors.is_quantized(value)
    return isinstance(value, (LazyTensor, torch.Tensor))


def as_lazy(name: str, value: object) -> LazyTensor:
    """A tensor of any kind as a plain one. Raises `Unsupported` if it is not possible."""
    value = unwrapped(value)
    if isinstance(value, LazyTensor):
        return value
    if isinstance(value, torch.Tensor):
        return LazyTensor.whole(name, value.dtype, value.shape, lambda: value)
    assert isinstance(value, Record)
    if value.name in _PLAIN:
        return LazyTensor.whole(name, _plain_dtype(value), value.arguments[2], lambda: value)
    weight = fp8_tensors.parse(value)
    return LazyTensor.whole(name, dtype_of(weight.dtype), weight.shape, lambda: value)


def _plain_dtype(record: Record) -> torch.dtype:
    is_typed = record.name == _PLAIN[0]
    return dtype_of(record.arguments[0].arguments[1] if is_typed else record.arguments[6])


def _tensor(value: object) -> torch.Tensor:
    value = unwrapped(value)
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, Record):
        raise TypeError(f"it is a {type(value).__name__}, and not a tensor")
    if value.name not in _PLAIN:
        weight = fp8_tensors.parse(value)
        return weight.dequantize(
            _tensor(weight.data), _tensor(weight.scales), dtype_of(weight.dtype)
        )
    storage, offset, shape, strides = value.arguments[:4]
    dtype = _plain_dtype(value)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    is_part = math.prod(shape) * dtype.itemsize < storage.nbytes
    tensor = storage.read(is_part).view(dtype).as_strided(shape, strides, offset)
    # A view may stand for the conjugate or the negative of its storage.
    flags = value.arguments[-1] if isinstance(value.arguments[-1], dict) else {}
    tensor = tensor.conj_physical() if flags.get("conj") else tensor
    return -tensor if flags.get("neg") else tensor


def materialized(name: str, value: object, depth: int = 0) -> object:
    """An `_extra_state` with real tensors in it. What no FP8 state holds stays a record."""
    if isinstance(value, LazyObject):
        value = value.read()
    # No form of FP8 state is nested deeper.
    if depth > 3:
        return value
    if isinstance(value, dict):
        return {key: materialized(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(materialized(name, item, depth + 1) for item in value)
    if isinstance(value, Record) and value.name == "_io.BytesIO":
        # Protocol 2 writes empty bytes as a call.
        data = value.saved_state[0] if isinstance(value.saved_state, tuple) else None
        return io.BytesIO(data if isinstance(data, bytes) else b"")
    if not is_tensor(value):
        return value
    try:
        tensor = as_lazy(name, value)
    except fp8_tensors.Unsupported:
        return value
    return tensor.load() if tensor.nbytes <= MAX_STATE_BYTES else value


def first_chunk_is_fp8(tensor: LazyTensor) -> bool:
    """DCP's metadata has only the dtype that FP8 weights stand for."""
    return any(fp8_tensors.is_quantized(chunk.read()) for chunk in tensor.filled_chunks()[:1])


def joined_in_fp8(tensor: LazyTensor) -> Record | None:
    """The record of one FP8 weight with the values of all chunks, if there can be one."""
    chunks = tensor.filled_chunks()
    records = [record for chunk in chunks if isinstance(record := chunk.read(), Record)]
    if tensor.has_holes() or len(records) < len(chunks):
        return None
    if len(records) == 1:
        return records[0]
    if not all(record.name in fp8_tensors.PER_TENSOR for record in records):
        return None
    weights = [fp8_tensors.parse(record) for record in records]
    casts = {(_tensor(w.scales).item(), w.fp8_dtype, w.is_transposed) for w in weights}
    if len(casts) > 1 or weights[0].is_transposed:
        return None
    parts = [
        Chunk(chunk.offsets, chunk.shape, as_lazy(tensor.name, weight.data).load)
        for chunk, weight in zip(chunks, weights)
    ]
    data = LazyTensor(tensor.name, torch.uint8, tensor.shape, parts)
    return type(records[0])(data, *records[0].arguments[1:4], torch.Size(tensor.shape))
