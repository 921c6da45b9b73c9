"""Tensors that are read when they are needed, from the chunks that ranks have saved."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ...format.state import MAX_STATE_BYTES
from ...format.unpickling import Record
from ..errors import CommandError, DamageError, is_out_of_memory
from . import fp8_tensors
from .stored import SUBCLASS, Shape, as_stored, dtype_of, unwrapped
from .tree import LazyObject

# No form of FP8 state is nested deeper.
_DEEPEST_STATE = 3
# Any value can be copied or compared as the integer of its size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass
class Chunk:
    """A part of a tensor that one rank saved."""

    offsets: Shape
    shape: Shape
    # Returns a tensor, a `StoredTensor`, or the record of a tensor.
    read: Callable[[], object]


@dataclasses.dataclass(eq=False)
class LazyTensor:
    """A whole tensor. If its chunks are FP8 weights, it stands for their dequantized values."""

    # What to call it in an error.
    name: str
    dtype: torch.dtype
    shape: Shape
    chunks: list[Chunk]
    # If PyTorch lacks its dtype, it is read as bytes. These are its dtype and shape in safetensors.
    opaque: tuple[str, Shape] | None = None

    @classmethod
    def whole(
        cls, name: str, dtype: torch.dtype, shape: Sequence[int], read: Callable[[], object]
    ) -> LazyTensor:
        """A tensor of one chunk, which `read` returns."""
        return cls(name, dtype, tuple(shape), [Chunk((0,) * len(shape), tuple(shape), read)])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def filled_chunks(self) -> list[Chunk]:
        """The chunks that hold a value. A rank may have had none."""
        return [chunk for chunk in self.chunks if 0 not in chunk.shape]

    def has_holes(self) -> bool:
        """Whether the chunks are too few to make up the tensor."""
        return sum(math.prod(chunk.shape) for chunk in self.chunks) < math.prod(self.shape)

    def check_whole(self) -> None:
        """Refuse a tensor that has holes."""
        if self.has_holes():
            raise DamageError(f"{self.name} lacks some of its shards: use another checkpoint.")

    def part(self, chunk: Chunk) -> LazyTensor:
        """One of its chunks, as a tensor by itself."""
        part = LazyTensor.whole(self.name, self.dtype, chunk.shape, chunk.read)
        part.opaque = self.opaque
        return part

    def load(self) -> torch.Tensor:
        """All of its values, dequantized if they are stored in FP8."""
        self.check_whole()
        chunks = self.filled_chunks()
        with reading(self.name):
            if len(chunks) == 1:
                return self._values(chunks[0])
            whole = torch.empty(self.shape, dtype=self.dtype)
            for chunk in chunks:
                place = as_slices(chunk.offsets, chunk.shape)
                as_bits(whole)[place] = as_bits(self._values(chunk))
            return whole

    def _values(self, chunk: Chunk) -> torch.Tensor:
        return load_value(chunk.read()).reshape(chunk.shape).to(self.dtype)

    def load_bytes(self) -> torch.Tensor:
        """Its values as a file holds them."""
        values = as_bits(self.load()).contiguous()
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what goes wrong with the record of a tensor into an error that names the tensor."""
    try:
        yield
    except fp8_tensors.Unsupported as error:
        raise CommandError(f"{name} {error}") from error
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise DamageError(
            f"{name} cannot be read ({error}): use another copy of the checkpoint."
        ) from error


def as_slices(offsets: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of a part of a tensor."""
    return tuple(slice(start, start + size) for start, size in zip(offsets, shape))


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view with integers in place of the values. PyTorch can do little with its newest dtypes."""
    return tensor.view(_INTEGERS.get(tensor.dtype.itemsize, tensor.dtype))


def is_tensor(value: object) -> bool:
    """Whether a value is a tensor of any kind, even one that cannot be read here."""
    if isinstance(value, Record):
        is_torchs = value.name.startswith(("torch._utils._rebuild_", SUBCLASS))
        return is_torchs or fp8_tensors.is_quantized(value)
    return isinstance(value, (LazyTensor, torch.Tensor))


def as_lazy(name: str, value: object) -> LazyTensor:
    """A tensor of any kind as a plain one. Raises `Unsupported` if that is not possible."""
    value = unwrapped(value)
    if isinstance(value, LazyTensor):
        return value
    if isinstance(value, torch.Tensor):
        return LazyTensor.whole(name, value.dtype, value.shape, lambda: value)
    if stored := as_stored(value):
        return LazyTensor.whole(name, stored.dtype, stored.shape, lambda: stored)
    assert isinstance(value, Record)
    weight = fp8_tensors.parse(value)
    return LazyTensor.whole(name, dtype_of(weight.dtype), weight.shape, lambda: value)


def load_value(value: object) -> torch.Tensor:
    """The values of what `Chunk.read` returns, dequantized if they are stored in FP8."""
    value = unwrapped(value)
    if isinstance(value, torch.Tensor):
        return value
    if stored := as_stored(value):
        return stored.load()
    if not isinstance(value, Record):
        raise TypeError(f"it is a {type(value).__name__}, and not a tensor")
    weight = fp8_tensors.parse(value)
    data = load_value(weight.data)
    return weight.dequantize(data, load_value(weight.scales), dtype_of(weight.dtype))


def materialized(name: str, value: object, depth: int = 0) -> object:
    """A small value, such as an `_extra_state`, with real tensors in place of their records."""
    if isinstance(value, LazyObject):
        value = value.read()
    if depth > _DEEPEST_STATE:
        return value
    if isinstance(value, dict):
        return {key: materialized(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(materialized(name, item, depth + 1) for item in value)
    if isinstance(value, Record) and value.name == "_io.BytesIO":
        # Protocol 2 writes empty bytes as a call.
        data = value.saved_state[0] if isinstance(value.saved_state, tuple) else None
        return io.BytesIO(data if isinstance(data, bytes) else b"")
    return _loaded_if_small(name, value) if is_tensor(value) else value


def _loaded_if_small(name: str, value: object) -> object:
    try:
        tensor = as_lazy(name, value)
    except fp8_tensors.Unsupported:
        return value
    return tensor.load() if tensor.nbytes <= MAX_STATE_BYTES else value
