"""Give the layers of a model their delayed-scaling state before any forward pass."""

from __future__ import annotations

import torch

from ....common.recipe import DelayedScaling, Recipe
from ..format.state import TENSOR_KEYS, FP8State, describe_recipe, ranks_in_job, slot_counts
from ..scale_updates.buffers import copy_into, copy_to_host
from .view import LayerView, is_layer, outside_inference_mode
from .waiting import wait_with


def initialize_fp8_state(model: torch.nn.Module, recipe: Recipe) -> None:
    """Give every layer of a model FP8 state of its final size, without a forward pass.

    A new layer has no state, so its entry in a state dict is empty until it has run. Call this
    where a loader needs entries of the saved size, and cannot be given :class:`TELoadPlanner`. It
    changes no result, keeps any state that a layer has, and starts no collective.

    .. code-block:: python

        te.initialize_fp8_state(model, recipe)
        state_dict = model.state_dict()
        dcp.load(state_dict, checkpoint_id=path)
        model.load_state_dict(state_dict)

    Parameters
    ----------
    model : torch.nn.Module
        The model, which may be sharded or on the meta device.
    recipe : transformer_engine.common.recipe.Recipe
        The recipe that it will train with. For any but ``DelayedScaling``, nothing is done.
    """
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"initialize_fp8_state needs the recipe that the model trains with, but got {recipe!r}."
        )
    if not recipe.delayed():
        return
    for module in model.modules():
        if is_layer(module):
            _initialize(module._fp8_state(), recipe)  # type: ignore[operator]


def _initialize(layer: LayerView, recipe: DelayedScaling) -> None:
    slots = layer.delayed_slot_counts()
    buffers = layer.buffers()
    if not slots or layer.is_waiting() or (buffers and layer.has_run()):
        return
    # FP8 weights belong to the kind of recipe that they were built for.
    if layer.has_fp8_weights() and layer.metas() and layer.recipe_name() != "DelayedScaling":
        return
    with outside_inference_mode():
        state = _initial_state(layer.kind, recipe, slots)
        if slot_counts(buffers) == slots:
            copy_into(state.tensors, copy_to_host(buffers))
        with layer.receiving(state):
            wait_with(layer, state, is_initial=True)


def _initial_state(kind: str, recipe: DelayedScaling, slots: dict[str, int]) -> FP8State:
    tensors = {}
    for direction, count in slots.items():
        scale_key, history_key = TENSOR_KEYS[direction]
        tensors[scale_key] = torch.ones(count, dtype=torch.float32, device="cpu")
        tensors[history_key] = tensors[scale_key].new_zeros(recipe.amax_history_len, count)
    return FP8State(
        module=kind,
        recipe={**describe_recipe(recipe), "name": "DelayedScaling"},
        missed_updates=None,
        world_size=ranks_in_job(),
        may_differ=False,
        per_rank=False,
        tensors=tensors,
        trains=False,
    )
