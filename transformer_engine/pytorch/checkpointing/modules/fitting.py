"""Decide whether a saved state belongs to a module, and fit it into the module's buffers."""

from __future__ import annotations

import functools
from typing import Any

from ..forms.legacy import interleave_experts
from ..state import ExtraStateError, State, Tensors, slot_counts
from .load import Load

ATTENTION = "DotProductAttention"
# Under current scaling, attention's delayed slots are the last of its full 9 and 6.
_MIXED_ATTENTION_SLOTS = {"fwd": 3, "bwd": 2}
# Kinds of module whose slots mean the same.
_SAME_LAYOUT = {"LayerNormLinear": "Linear"}


@functools.cache
def kind_of(cls: type) -> str:
    """The Transformer Engine class that a module extends, such as "Linear" or "ops.BasicLinear"."""
    base = next(c for c in cls.__mro__ if c.__module__.startswith("transformer_engine."))
    return f"ops.{base.__name__}" if ".ops." in base.__module__ else base.__name__


def check_owner(state: State, kind: str, slots: dict[str, int] | None, buffers: Tensors) -> State:
    """Refuse another module's state, as far as that can be told without the live recipe.

    `slots` are those that the module has under DelayedScaling. Returns the state in today's order.
    """
    saved_kind, saved_slots = state["module"], slot_counts(state)
    if saved_kind and _SAME_LAYOUT.get(saved_kind, saved_kind) != _SAME_LAYOUT.get(kind, kind):
        raise _foreign(f"was saved by a {saved_kind}")
    if state["recipe"]["name"] != "DelayedScaling" or slots is None:
        return state
    if saved_slots == slots:
        return interleave_experts(state) if kind == "GroupedLinear" and not saved_kind else state
    if saved_slots == slot_counts(buffers):
        return state
    if kind == ATTENTION and saved_slots == _MIXED_ATTENTION_SLOTS:
        return state
    raise _foreign(f"has the slots {saved_slots}, and this module has {slots}")


def check_live_recipe(
    state: State, kind: str, live: dict[str, Any], buffers: Tensors, load: Load
) -> bool:
    """Warn about what has changed since the save, and return whether the state fits."""
    saved, attention = state["recipe"], kind == ATTENTION
    slots, live_slots = slot_counts(state), slot_counts(buffers)
    if saved == live and slots == live_slots:
        return True
    changes = {
        key: f"{key} was {saved[key]}, and is {value}"
        for key, value in live.items()
        if saved.get(key, value) != value and (attention or key not in ("fp8_dpa", "fp8_mha"))
    }
    built_in = "CustomRecipe" not in (saved["name"], live["name"])
    fits = slots == live_slots or (attention and built_in and slots.keys() == live_slots.keys())
    if buffers and not fits and "name" not in changes:
        raise _foreign(f"has the slots {slots}, and this module has {live_slots}")
    if changes or not fits:
        load.warn_once(
            "name" if "name" in changes else tuple(changes),
            "The FP8 recipe is not the one that the checkpoint was saved with:"
            f" {'; '.join(changes.values()) or 'it has no delayed scaling any more'}. The live"
            " recipe wins, and the saved scales are kept where it has a place for them. The run"
            " will differ from an uninterrupted one.",
        )
    return fits


def _foreign(cause: str) -> ExtraStateError:
    return ExtraStateError(
        f"the state {cause}. Build the model and its recipe as they were saved, or remove this"
        " _extra_state key and pass strict=False to start this module from fresh scales."
    )
