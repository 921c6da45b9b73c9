"""Decide whether a decoded state belongs to a layer, and whether it fits the live recipe."""

from __future__ import annotations

from ..format.state import ExtraStateError, FP8State, Tensors, Values, ranks_in_job, slot_counts
from ..format.stock_pickles import interleave_experts
from ..job import Moment
from ..warnings import OTHER_RECIPE, warn_once
from . import lost_ranks
from .view import ATTENTION, LayerView

# Under current scaling, attention's delayed slots are the last of its full 9 and 6.
_MIXED_ATTENTION_SLOTS = {"fwd": 3, "bwd": 2}
# The slots of these kinds of layer mean the same as those of another kind.
_SAME_LAYOUT = {"LayerNormLinear": "Linear"}
_SETTINGS_OF_ATTENTION = ("fp8_dpa", "fp8_mha")


def refusal(layer: LayerView, error: ExtraStateError) -> ExtraStateError:
    """Return an error about a state, with the name of the layer that refuses it."""
    return ExtraStateError(f"Cannot load FP8 state into {layer.title()}: {error}")


def checked(layer: LayerView, state: FP8State) -> FP8State:
    """Refuse another layer's state, as far as that can be told without the live recipe.

    Returns the state, with what stock did not record filled in.
    """
    kind = state.module
    if kind and _SAME_LAYOUT.get(kind, kind) != _SAME_LAYOUT.get(layer.kind, layer.kind):
        raise _foreign(f"was saved by a {kind}")
    if state.recipe["name"] == "DelayedScaling":
        _check_slots(layer, slot_counts(state.tensors))
    if kind is None:
        state = _completed(layer, state)
    if state.may_differ:
        lost_ranks.check(state, layer.title())
    return state


def _check_slots(layer: LayerView, slots: dict[str, int]) -> None:
    expected = layer.delayed_slot_counts()
    if expected is None or slots == expected or slots == slot_counts(layer.buffers()):
        return
    if layer.kind != ATTENTION or slots != _MIXED_ATTENTION_SLOTS:
        raise _foreign(f"has the slots {slots}, and this module has {expected}")


def _completed(layer: LayerView, state: FP8State) -> FP8State:
    """Stock's pickles name neither their kind of layer nor their ranks."""
    is_delayed = state.recipe["name"] == "DelayedScaling"
    has_all_experts = slot_counts(state.tensors) == layer.delayed_slot_counts()
    if layer.kind == "GroupedLinear" and is_delayed and has_all_experts:
        state = interleave_experts(state)
    state.may_differ |= state.has_waiting_amaxes(layer.gathered_weight_slots())
    state.module = layer.kind
    state.world_size = max(state.world_size, ranks_in_job())
    return state


def fits_live_recipe(
    layer: LayerView, buffers: Tensors, state: FP8State, loaded_at: Moment | None
) -> bool:
    """Warn about what has changed since the save, and return whether the buffers can take a state.

    Args:
        layer: A layer that an FP8 pass has set up.
        buffers: Its buffers, which are none under a recipe without state.
        state: The checked state. If it cannot fit its own kind of recipe, this raises.
        loaded_at: The moment of the load, for which each warning is given once.
    """
    saved = state.recipe
    live: Values = {"name": layer.recipe_name()}
    if buffers:
        live = layer.describe(layer.recipe_and_group()[0], buffers)
    slots = slot_counts(state.tensors)
    live_slots = slot_counts(buffers)
    if saved == live and slots == live_slots:
        return True

    # Under each built-in recipe, attention has some of the same slots.
    is_built_in = "CustomRecipe" not in (saved["name"], live["name"])
    shares_slots = layer.kind == ATTENTION and is_built_in and slots.keys() == live_slots.keys()
    fits = slots == live_slots or shares_slots
    if buffers and not fits and saved["name"] == live["name"]:
        raise _foreign(f"has the slots {slots}, and this module has {live_slots}")
    changes = _changes(saved, live, is_attention=layer.kind == ATTENTION)
    if not fits:
        # The uninterrupted run may change its recipe here too, and then stock says as much.
        cause = changes or "it has no delayed scaling any more"
        warn_once(OTHER_RECIPE, cause, at=loaded_at, category=UserWarning)
    elif changes:
        warn_once(OTHER_RECIPE, changes, at=loaded_at)
    return fits


def _changes(saved: Values, live: Values, is_attention: bool) -> str:
    return "; ".join(
        f"{key} was {saved[key]}, and is {value}"
        for key, value in live.items()
        if saved.get(key, value) != value and (is_attention or key not in _SETTINGS_OF_ATTENTION)
    )


def _foreign(cause: str) -> ExtraStateError:
    return ExtraStateError(
        f"the state {cause}. Build the model and its recipe as they were saved, or remove this"
        " _extra_state key to load the module without FP8 state."
    )
