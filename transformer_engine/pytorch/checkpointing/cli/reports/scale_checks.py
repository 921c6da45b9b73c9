"""Tell whether the scales of an FP8 state follow from its amax histories."""

from __future__ import annotations

import math

import torch

from .....common.recipe import Format
from ...format.state import FP8State
from ..content.slots import Slot, slots_of

# A scale may be this many times larger or smaller than its history gives.
_TOLERANCE = 4
# An update drops the oldest amax of a full history after it has used it. That may have been a
# spike, which leaves a scale that is right, and yet smaller than the rest of the history gives.
_TOLERANCE_AFTER_A_SPIKE = 256


def non_finite_slots(state: FP8State, module: str) -> list[str]:
    """The names of the slots that hold an infinity or a NaN."""
    if all(tensor.isfinite().all() for tensor in state.tensors.values()):
        return []
    return [slot.name for slot in slots_of(state, module) if not _is_finite(slot)]


def far_scales(state: FP8State, module: str) -> list[str]:
    """A phrase for each slot whose scale is far from the one that its history gives."""
    recipe = state.recipe
    # The functions of a custom recipe are not saved, and nor was the recipe before release 2.0.
    is_known = (
        recipe["name"] == "DelayedScaling"
        and recipe.get("fp8_format") in Format.__members__
        and recipe.get("amax_compute_algo") in ("max", "most_recent")
        and recipe.get("scaling_factor_compute_algo") is None
    )
    if not is_known:
        return []
    found = []
    for slot in slots_of(state, module):
        expected = _expected_scale(slot, state)
        if expected is None:
            continue
        may_have_lost_a_spike = recipe["amax_compute_algo"] == "max" and slot.history[1] != 0
        lowest = expected / (_TOLERANCE_AFTER_A_SPIKE if may_have_lost_a_spike else _TOLERANCE)
        if not lowest <= slot.scale <= expected * _TOLERANCE:
            found.append(
                f"the {slot.name} scale is {slot.scale:.3g}, and its history gives {expected:.3g}"
            )
    return found


def _is_finite(slot: Slot) -> bool:
    return math.isfinite(slot.scale) and bool(slot.history.isfinite().all())


def _expected_scale(slot: Slot, state: FP8State) -> float | None:
    # Row 0 is in no scale yet.
    history = slot.history[1:]
    if len(history) == 0 or not _is_finite(slot):
        return None
    amax = float(history.max() if state.recipe["amax_compute_algo"] == "max" else history[-1])
    if amax == 0:
        return None
    limits = Format[state.recipe["fp8_format"]].value
    largest_value = limits.max_fwd if slot.direction == "fwd" else limits.max_bwd
    scale = largest_value / amax / 2 ** state.recipe.get("margin", 0)
    return min(scale, torch.finfo(torch.float32).max)
