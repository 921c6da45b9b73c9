"""Keep a state until the layer's first FP8 pass. Meanwhile, buffers that fit it hold its values.

Users and frameworks read and write those buffers, and FP8 weights are cast with their scales.
"""

from __future__ import annotations

import copy
import functools

import torch

from ....common.recipe import Recipe
from ...quantization import RecipeState
from ..format.state import (
    MODES,
    TENSOR_KEYS,
    FP8State,
    Tensors,
    build_recipe,
    history_length,
    slot_counts,
)
from ..scale_updates.buffers import copy_into, copy_to_gpu, copy_to_host
from .view import LayerView


def wait_with(layer: LayerView, state: FP8State, is_initial: bool = False) -> FP8State:
    """Have a layer keep a state, and return what it keeps, which shares no tensor with `state`.

    Args:
        layer: A layer in any phase.
        state: A checked state.
        is_initial: Whether it comes from `initialize_fp8_state`, and not from a load.
    """
    is_delayed = state.recipe["name"] == "DelayedScaling"
    kept = copy.copy(state)
    if layer.metas() and not layer.is_provisional():
        kept.tensors = _hold_in_live_buffers(layer.buffers(), state.tensors)
    elif is_delayed and slot_counts(state.tensors) == layer.delayed_slot_counts():
        kept.tensors = _hold_in_provisional_buffers(layer, state)
    else:
        kept.tensors = copy_to_host(state.tensors)
        layer.set_provisional({})
    layer.records.lifecycle.wait(kept, is_initial)
    return kept


def _hold_in_live_buffers(buffers: Tensors, tensors: Tensors) -> Tensors:
    """Quantizers use these buffers, so they cannot be replaced by ones of the right size."""
    on_host = copy_to_host(tensors)
    if slot_counts(buffers) != slot_counts(tensors):
        return on_host
    copy_into(buffers, on_host)
    return buffers if history_length(buffers) == history_length(tensors) else on_host


def _hold_in_provisional_buffers(layer: LayerView, state: FP8State) -> Tensors:
    settings = {**state.recipe, "amax_history_len": history_length(state.tensors)}
    templates = _templates(tuple(settings.items()), tuple(slot_counts(state.tensors).items()))
    buffers = copy_to_gpu(state.tensors)
    recipe_states = {}
    for direction, template in templates.items():
        scale_key, history_key = TENSOR_KEYS[direction]
        recipe_state = copy.copy(template)
        recipe_state.scale = buffers[scale_key]
        recipe_state.amax_history = buffers[history_key]
        recipe_states[direction] = recipe_state
    layer.set_provisional(recipe_states)
    return buffers


def as_it_stands(waiting: FP8State, buffers: Tensors) -> FP8State:
    """Return a copy of a waiting state, with whatever has been written to the buffers since."""
    state = copy.copy(waiting)
    loaded = waiting.tensors
    if slot_counts(buffers) != slot_counts(loaded):
        return state
    if history_length(buffers) == history_length(loaded):
        state.tensors = buffers
        return state
    # FP8 weights are tied to their buffers, which keep their history length until the first pass.
    state.tensors = {
        key: torch.cat([buffer[: len(loaded[key])], loaded[key][len(buffer) :].to(buffer)])
        for key, buffer in buffers.items()
    }
    return state


def build_recipe_states(
    recipe: Recipe, slots: dict[str, int], device: str
) -> dict[str, RecipeState]:
    """Return a new recipe state for each direction in `slots`."""
    return {
        direction: RecipeState.create(
            recipe, mode=MODES[direction], num_quantizers=count, device=device
        )
        for direction, count in slots.items()
    }


# Building a recipe is slow, and the layers of a model have the same one.
@functools.lru_cache
def _templates(
    settings: tuple[tuple[str, object], ...], slots: tuple[tuple[str, int], ...]
) -> dict[str, RecipeState]:
    return build_recipe_states(build_recipe(dict(settings)), dict(slots), "meta")
