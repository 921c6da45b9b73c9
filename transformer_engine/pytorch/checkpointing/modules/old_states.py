"""Fill in what the pickles of earlier releases did not record."""

from dataclasses import replace

from ..slots import slot_counts, used_slots
from ..state import TENSOR_KEYS, FP8State, Tensors
from .owner import Owner


def bring_up_to_date(state: FP8State, owner: Owner) -> FP8State:
    """The state as this release would have saved it."""
    if state.module is not None:
        return state
    if owner.kind == "GroupedLinear" and state.recipe["name"] == "DelayedScaling":
        if slot_counts(state.tensors) == owner.delayed_slot_counts():
            state = replace(state, tensors=_interleave_experts(state.tensors))
    return owner.mark_waiting_amaxes(state)


def _interleave_experts(tensors: Tensors) -> Tensors:
    """Before 2.3, the slots held all inputs, then all weights, then all outputs.

    Today they go expert by expert. A pickle does not tell 2.2 from 2.3, but no release writes to
    the output slots.
    """
    used = used_slots(tensors, "fwd")
    if used[2 * len(used) // 3 :].any() or not used[2::3].any():
        return tensors
    return {
        key: tensors[key].unflatten(-1, (kinds, -1)).transpose(-1, -2).flatten(-2)
        for kinds, keys in zip((3, 2), TENSOR_KEYS.values())
        for key in keys
    }
