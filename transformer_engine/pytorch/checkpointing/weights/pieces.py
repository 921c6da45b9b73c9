"""Put an FP8 weight together from the pieces that DCP reads.

DCP narrows its target and copies a piece into that. A part of a block-scaled tensor is only a
dequantized copy, and a part of a Float8Tensor shares the one scale with all other parts. So DCP is
given a stand-in, and the weight is written when it is complete.
"""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...tensor.float8_tensor import Float8Tensor
from ..entries.tensor_entry import planner_that_reads
from ..in_place.link import Link, after_link
from ..in_place.loads import expecting, watch
from ..modules.owner import Owner
from ..state import InexactResumeWarning
from .tensors import (
    address,
    fp8_parameters,
    has_current_scale,
    has_delayed_scale,
    is_quantized,
    local,
    sample,
)
from .transposes import renew_transpose

Offsets = tuple[int, ...]


@dataclasses.dataclass
class WrittenWeight:
    """An FP8 weight that DCP has loaded in place."""

    address: int
    sample: torch.Tensor
    # If the checkpoint has it in high precision: to be cast again, once the scale is known.
    values: torch.Tensor | None


@dataclasses.dataclass
class _Reading:
    """One planner's unfinished weights."""

    pieces: Any = dataclasses.field(default_factory=WeakIdKeyDictionary)
    warned: set[str] = dataclasses.field(default_factory=set)

    def warn_once(self, message: str, key: str) -> None:
        """Warn for the first weight only."""
        if message not in self.warned:
            warnings.warn(message.format(repr(key)), InexactResumeWarning, stacklevel=1)
            self.warned.add(message)


_readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
# For the FP8 weights in a state dict: the link of their module, and their name in it.
_links = WeakIdKeyDictionary()
# For each module, by name, until its state has been loaded too.
written_weights: weakref.WeakKeyDictionary[Any, dict[str, WrittenWeight]] = (
    weakref.WeakKeyDictionary()
)


@after_link.add
def _link_weights(owner: Owner, link: Link, state_dict: dict[str, Any], prefix: str) -> None:
    for name, parameter in fp8_parameters(owner.module).items() if owner.has_fp8_weights() else ():
        alias = state_dict.get(prefix + name, parameter)
        if alias is not parameter and address(alias) and not local(alias).is_inference():
            _links[local(alias)] = link, name


def shard_for_dcp(weight: Any, index: Any) -> torch.Tensor:
    """What DCP saves, or what it loads into."""
    planner = planner_that_reads()
    if planner is None:
        return weight
    reading = _readings.setdefault(planner, _Reading())
    return _Part.of(reading, weight, index.fqn, (0,) * weight.dim(), weight.shape)


class _Part(torch.Tensor):
    """A part of a weight, with no memory. It has the methods that a storage reader calls."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    place: tuple[_Reading, Any, str]
    offsets: Offsets

    @classmethod
    def of(cls, reading: _Reading, weight: Any, key: str, offsets: Offsets, shape: Any) -> _Part:
        """The part of a weight at these offsets."""
        part = torch.empty(shape, dtype=weight.dtype, device="meta").as_subclass(cls)
        part.place, part.offsets = (reading, weight, key), offsets
        return part

    def narrow(self, dim: int, start: int, length: int) -> _Part:
        """A smaller part."""
        offsets, shape = list(self.offsets), list(self.shape)
        offsets[dim], shape[dim] = offsets[dim] + start, length
        return self.of(*self.place, tuple(offsets), shape)

    def detach(self) -> _Part:
        """The same part."""
        return self

    def copy_(self, other: torch.Tensor, *_: Any, **__: Any) -> _Part:
        """Keep a piece, and write the weight once it has them all."""
        reading, weight, key = self.place
        pieces = reading.pieces.setdefault(weight, {})
        if self.offsets in pieces:
            # These are left from a load that failed.
            pieces.clear()
        pieces[self.offsets] = other
        if sum(piece.numel() for piece in pieces.values()) >= weight.numel():
            del reading.pieces[weight]
            _write(weight, pieces, reading, key)
        return self


@torch.no_grad()
def _write(weight: Any, pieces: dict[Offsets, Any], reading: _Reading, key: str) -> None:
    link, name = _links.get(weight, (None, ""))
    first, values = next(iter(pieces.values())), None
    if all(isinstance(tensor, Float8Tensor) for tensor in (weight, *pieces.values())):
        is_exact = _join_fp8(weight, pieces)
    elif all(type(piece) is type(weight) for piece in pieces.values()):
        on_device = {offsets: piece.to(weight.device) for offsets, piece in pieces.items()}
        wanted = _join(
            weight, {at: p.dequantize(dtype=torch.float32) for at, p in on_device.items()}
        )
        is_alike = len(pieces) == 1 and first.get_usages() == weight.get_usages()
        if is_alike:
            weight.copy_(first)
        else:
            _cast_alone(weight, wanted)
        is_exact = weight.dequantize(dtype=torch.float32).equal(wanted)
    else:
        values = _join(
            weight, {at: p.dequantize() if is_quantized(p) else p for at, p in pieces.items()}
        )
        _cast_alone(weight, values)
        needs_scale = has_delayed_scale(weight) or has_current_scale(weight)
        is_exact = needs_scale or not _has_flushed_values(weight, values)
        values = values if needs_scale else None
        if link is None and has_delayed_scale(weight):
            reading.warn_once(
                "FP8 weights such as {} are cast from high precision before their scales are"
                " loaded, which rounds them. Load into the model's own state dict, not into a"
                " copy.",
                key,
            )
    if not is_exact:
        reading.warn_once(
            "The shards of FP8 weights such as {} were saved with different scales. They are"
            " rounded to the scales that fit this layout, so the resume is not exact.",
            key,
        )
    if link is not None and (module := link.module()) is not None:
        written = WrittenWeight(address(weight), sample(weight), values)
        written_weights.setdefault(module, {})[name] = written
        link.weights_were_read_into = True
        watch(link)
        expecting.add(module)


def _has_flushed_values(weight: Any, values: torch.Tensor) -> bool:
    """DCP hands a part of a block-scaled tensor over dequantized, like a high-precision weight.

    Only the former comes through a cast almost unchanged, and should have come through unchanged.
    """
    changed = (weight.dequantize(dtype=torch.float32).to(values) != values).sum().item()
    return 0 < changed < values.count_nonzero().item() / 4


def _join(weight: Any, pieces: dict[Offsets, torch.Tensor]) -> torch.Tensor:
    whole = next(iter(pieces.values())).new_empty(weight.shape)
    for offsets, piece in pieces.items():
        whole[tuple(slice(n, n + size) for n, size in zip(offsets, piece.shape))] = piece
    return whole


def _join_fp8(weight: Float8Tensor, pieces: dict[Offsets, Float8Tensor]) -> bool:
    """Bring the pieces to the one scale that fits them all. Returns whether they had it."""
    inverse = max(piece._scale_inv.item() for piece in pieces.values())
    dtype = torch.float8_e5m2 if weight._fp8_dtype.name.endswith("E5M2") else torch.float8_e4m3fn
    data, is_exact = {}, True
    for offsets, piece in pieces.items():
        data[offsets] = piece._data
        if piece._scale_inv.item() != inverse or piece._fp8_dtype != weight._fp8_dtype:
            values = piece.dequantize(dtype=torch.float32) / inverse
            limit = torch.finfo(dtype).max
            data[offsets], is_exact = values.clamp(-limit, limit).to(dtype).view(torch.uint8), False
    weight._data.copy_(_join(weight, data))
    weight._scale_inv.fill_(inverse)
    renew_transpose(weight)
    return is_exact


def _cast_alone(weight: Any, values: torch.Tensor) -> None:
    """Ranks read their weights in different orders, so this cast must start no collective."""
    quantizer = weight._quantizer.copy()
    if getattr(quantizer, "with_amax_reduction", False):
        quantizer.with_amax_reduction = False
    quantizer.set_usage(**weight.get_usages())
    quantizer.update_quantized(values.to(weight.device), weight.detach())
