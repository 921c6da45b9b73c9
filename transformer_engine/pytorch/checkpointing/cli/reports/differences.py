"""How two values differ: tensors, FP8 states, and everything else."""

from __future__ import annotations

import dataclasses
import math
import reprlib

import numpy as np
import torch

from ...format.state import FP8State
from ...format.unpickling import Record
from ..content.blocks import read_blocks
from ..content.slots import Slot, slots_of
from ..content.tensors import LazyTensor, as_bits

# What a state records of its module's training. The rest says who saved it, and is not compared.
_TRAINING_FIELDS = (
    "missed_updates",
    "update_is_due",
    "is_copy",
    "discarded",
    "weight_scale_inv",
    "tied_weights",
)


@dataclasses.dataclass
class Difference:
    """One thing that differs. The fields are the keys of its JSON."""

    name: str
    # "weight", "moment", "slot" or "value".
    kind: str
    detail: str
    # The largest difference between two values, and that divided by the largest magnitude. They
    # are None where no number measures it.
    largest: float | None = None
    relative: float | None = None


@dataclasses.dataclass
class _Distance:
    """Sums up how far two tensors are apart, block by block."""

    size: int = 0
    changed: int = 0
    largest: float = 0
    magnitude: float = 0

    def add(self, one: torch.Tensor, other: torch.Tensor) -> None:
        self.size += len(one)
        changed = None
        if one.dtype == other.dtype:
            changed = as_bits(one).numpy() != as_bits(other).numpy()
            if not changed.any():
                return
        one = _as_numbers(one)
        other = _as_numbers(other)
        if changed is None:
            changed = ((one != other) & ~(one.isnan() & other.isnan())).numpy()
        self.changed += int(np.count_nonzero(changed))
        largest = _magnitude(one - other)
        if not math.isfinite(largest):
            # An infinity or a NaN that both have is no difference.
            mask = torch.from_numpy(changed)
            one = one.where(mask, 0)
            other = other.where(mask, 0)
            largest = _magnitude(one - other)
        self.largest = max(self.largest, largest if math.isfinite(largest) else math.inf)
        self.magnitude = max(self.magnitude, _magnitude(one), _magnitude(other))

    def difference(self, name: str, kind: str, detail: str) -> Difference:
        if not math.isfinite(self.largest):
            return Difference(name, kind, f"{detail}, some of them not finite")
        relative = self.largest / self.magnitude if self.largest else 0
        return Difference(name, kind, detail, self.largest, relative)


def _as_numbers(values: torch.Tensor) -> torch.Tensor:
    """The values in a dtype in which PyTorch can subtract them without overflow."""
    if values.dtype.is_complex or values.dtype == torch.float64:
        return values
    if not values.dtype.is_floating_point:
        return values.double()
    # Pairs of 4-bit values cannot be converted, so the distance is that of their bytes.
    is_packed = str(values.dtype).endswith("_x2")
    return as_bits(values).float() if is_packed else values.float()


def _magnitude(values: torch.Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    least, most = torch.aminmax(values.abs() if values.is_complex() else values)
    return max(most.item(), -least.item())


def compare_tensors(
    name: str, kind: str, one: LazyTensor, other: LazyTensor, block_bytes: int
) -> list[Difference]:
    """Nothing if the two have the same dtype, shape and bits, and otherwise their difference."""
    if one.shape != other.shape:
        return [Difference(name, kind, f"shape {list(one.shape)} against {list(other.shape)}")]
    distance = _Distance()
    step = block_bytes // max(one.dtype.itemsize, other.dtype.itemsize)
    for blocks in zip(read_blocks(one, step), read_blocks(other, step)):
        distance.add(*blocks)
    detail = f"{distance.changed:,} of {distance.size:,} values"
    if one.dtype != other.dtype:
        detail += f", {one.dtype} against {other.dtype}".replace("torch.", "")
    elif not distance.changed:
        return []
    return [distance.difference(name, kind, detail)]


def compare_states(module: str, one: FP8State | None, other: FP8State | None) -> list[Difference]:
    """A difference for each slot and each setting in which two states of a module differ."""
    if one is None or other is None:
        if one is other:
            return []
        return [Difference(module, "slot", f"FP8 state only in {'A' if one else 'B'}")]
    differences = _compare_settings(module, one, other)
    shapes = [{key: list(t.shape) for key, t in state.tensors.items()} for state in (one, other)]
    if shapes[0] != shapes[1]:
        return [*differences, Difference(module, "slot", "other slots, or another history length")]
    # Stock's state does not name its class, which the names of the slots depend on.
    kind = one.module or other.module
    slots = [slots_of(dataclasses.replace(state, module=kind), module) for state in (one, other)]
    for pair in zip(*slots):
        differences += _compare_slots(module, *pair)
    return differences


def _compare_settings(module: str, one: FP8State, other: FP8State) -> list[Difference]:
    # Old releases saved fewer of the recipe's settings.
    pairs = {key: (one.recipe[key], other.recipe[key]) for key in one.recipe if key in other.recipe}
    # Stock recorded nothing of a module's training.
    if one.module and other.module:
        pairs |= {
            key: (getattr(one, key, None), getattr(other, key, None)) for key in _TRAINING_FIELDS
        }
    return [
        difference
        for key, pair in pairs.items()
        for difference in compare_values(f"{module}: {key}", *pair)
    ]


def _compare_slots(module: str, one: Slot, other: Slot) -> list[Difference]:
    scales = _Distance()
    scales.add(torch.tensor([one.scale]), torch.tensor([other.scale]))
    amaxes = _Distance()
    amaxes.add(one.history, other.history)
    parts = []
    if scales.changed:
        parts.append(f"scale {one.scale:.6g} against {other.scale:.6g}")
    if amaxes.changed:
        parts.append(f"{amaxes.changed:,} of {amaxes.size:,} amaxes")
    if not parts:
        return []
    name = f"{module}: {one.name}"
    both = [distance.difference(name, "slot", ", ".join(parts)) for distance in (scales, amaxes)]
    return [max(both, key=size_of_difference)]


def compare_values(name: str, one: object, other: object) -> list[Difference]:
    """The difference between two values that have nothing inside them, if there is one."""
    one = _comparable(one)
    other = _comparable(other)
    are_both_nan = one != one and other != other
    if one == other or are_both_nan:
        return []
    difference = Difference(name, "value", f"{reprlib.repr(one)} against {reprlib.repr(other)}")
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        # A random generator's integers may be too large for a float.
        if max(abs(one), abs(other)) < 1e300 and one == one and other == other:
            difference.largest = abs(one - other)
            difference.relative = abs(one - other) / max(abs(one), abs(other))
    return [difference]


def _comparable(value: object) -> object:
    """Each file has record classes of its own, so those are compared by their names."""
    if isinstance(value, Record):
        return f"{value.name}()"
    if isinstance(value, type) and issubclass(value, Record):
        return value.name
    return value


def size_of_difference(difference: Difference) -> float:
    """What differences are sorted by. One that no number measures counts as the largest."""
    return math.inf if difference.relative is None else difference.relative
