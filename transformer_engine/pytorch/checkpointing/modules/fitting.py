"""Check that a state fits the module that it is loaded into, the live recipe, and this rank."""

from typing import Any

from ..slots import slot_counts
from ..state import ExtraStateError, FP8State, Tensors
from .session import LoadSession

ATTENTION = "DotProductAttention"
# Under current scaling, attention's delayed slots are the last of its full 9 and 6.
_MIXED_ATTENTION_SLOTS = {"fwd": 3, "bwd": 2}
# Kinds of module whose slots mean the same.
_SAME_LAYOUT = {"LayerNormLinear": "Linear"}

# What to do about state that differs between ranks, the best first.
REMEDIES_FOR_RANKS = [
    "Reducing amaxes over all ranks, and saving before an FP8 evaluation, keeps the ranks alike."
]


def check_module(state: FP8State, kind: str, slots: dict[str, int] | None, own: Tensors) -> None:
    """Refuse another module's state, as far as that can be told without the live recipe.

    `slots` are those that the module has under DelayedScaling, and `own` its present buffers.
    """
    saved_kind, saved_slots = state.module, slot_counts(state.tensors)
    if saved_kind and _SAME_LAYOUT.get(saved_kind, saved_kind) != _SAME_LAYOUT.get(kind, kind):
        raise _foreign(f"was saved by a {saved_kind}")
    if state.recipe["name"] != "DelayedScaling" or slots in (None, saved_slots):
        return
    is_mixed_attention = kind == ATTENTION and saved_slots == _MIXED_ATTENTION_SLOTS
    if saved_slots != slot_counts(own) and not is_mixed_attention:
        raise _foreign(f"has the slots {saved_slots}, and this module has {slots}")


def check_ranks(state: FP8State, session: LoadSession) -> None:
    """Warn about a state that may be another rank's."""
    if state.may_be_another_ranks():
        session.warn_once(
            "ranks",
            "This FP8 state may have differed between the ranks that saved it (amaxes were not"
            " reduced over all ranks, or were waiting for the next reduction). A full state dict or"
            " a default DCP checkpoint holds one rank's copy, so the resume may not be exact."
            f" {' '.join(REMEDIES_FOR_RANKS)}",
        )


def check_live_recipe(
    state: FP8State, kind: str, live: dict[str, Any], buffers: Tensors, session: LoadSession
) -> bool:
    """Warn about what has changed since the save, and return whether the state fits."""
    saved, attention = state.recipe, kind == ATTENTION
    slots, live_slots = slot_counts(state.tensors), slot_counts(buffers)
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
        session.warn_once(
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
