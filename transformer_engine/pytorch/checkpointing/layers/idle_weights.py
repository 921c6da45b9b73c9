"""Register a loaded layer that has not run, before its FP8 weights are cast with a stale scale.

Such weights can change though their layer is idle: they may be tied to another layer's, train in
BF16, or have momentum. Every cast takes the layer's scale, and leaves an amax for the next update.
Not every cast is an optimizer's, so the layer is registered in the backward pass that precedes it.
"""

from __future__ import annotations

import torch

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import FP8State
from ..job import counts, current_job
from ..scale_updates import places
from ..warnings import EARLY_STEP, warn_once
from . import fp8_weights, tied_weights
from .view import LayerView


def before_backward_update() -> None:
    """Called for each backward update, when this step's forward passes are over."""
    job = current_job()
    # There may be a backward update for each layer.
    if job.idle_with_fp8_weights and job.idle_weights_seen_at != counts.updates[0]:
        job.idle_weights_seen_at = counts.updates[0]
        _register_idle_layers()


def before_optimizer_step() -> None:
    """Called for each optimizer step. It warns if a layer's weights are cast all the same."""
    if not current_job().idle_with_fp8_weights:
        return
    for layer in _register_idle_layers():
        warn_once(EARLY_STEP, layer.title(), at=layer.records.last_load.at)


def _register_idle_layers() -> list[LayerView]:
    """Returns the layers that are behind, have gradients, and cannot be registered."""
    idle_layers = current_job().idle_with_fp8_weights
    left_behind = []
    for module in list(idle_layers):
        layer: LayerView = module._fp8_state()  # type: ignore[operator]
        registration = layer.records.registration
        backlog = registration.backlog
        weights = [p for p in module.parameters(False) if fp8_weights.has_delayed_scale(p)]
        if backlog is None or not any(weight.requires_grad for weight in weights):
            del idle_layers[module]
            continue
        forward_updates, _ = backlog.missed()
        # The values of a stand-in will replace the layer's own, and with them the amax of a cast.
        if forward_updates == 0 and not backlog.stand_in_keys:
            continue
        has_gradients = any(weight.grad is not None for weight in weights)
        autocasts = _autocasts_for(layer, backlog.state)
        if len(autocasts) == 1 and registration.may_register_alone(autocasts[0][1], has_gradients):
            _register(layer, *autocasts[0])
        elif has_gradients:
            left_behind.append(layer)
    return left_behind


def _autocasts_for(layer: LayerView, state: FP8State) -> list[tuple[Recipe, places.Group]]:
    """The recipes and groups so far under which the layer may be meant to run."""
    autocasts = manager.quantization_state.autocast_arguments
    built_with = layer.metas()[0]["recipe"]
    if built_with.custom():
        return [(recipe, group) for recipe, group in autocasts.values() if recipe == built_with]
    return [autocasts[key] for key in places.keys_of_recipe(state)]


def _register(layer: LayerView, recipe: Recipe, group: places.Group) -> None:
    """Do what the first FP8 pass would, short of running."""
    outer = manager.get_autocast_state()
    manager.set_autocast_state((True, False, recipe, group, False, False))
    try:
        # The set-up reads the gradient mode, which is off in a backward pass.
        with torch.enable_grad(), layer.setting_up_early():
            layer.set_up()
            tied_weights.restore(layer, in_pass=False)
            layer.records.registration.register_early(layer.metas())
    finally:
        manager.set_autocast_state(outer)
