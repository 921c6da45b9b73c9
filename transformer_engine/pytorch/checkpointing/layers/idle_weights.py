"""Register a loaded layer that has not run, before its FP8 weights are cast with a stale scale.

Such weights can change though their layer is idle: they may be tied to another layer's, train in
BF16, or have momentum. Every cast takes the layer's scale, and leaves an amax for the next update.
Not every cast is an optimizer's, so the layer is registered in the backward pass that precedes it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import FP8State, ranks_in_job
from ..job import counts, current_job
from ..scale_updates import places
from ..warnings import EARLY_STEP, warn_once
from . import fp8_weights, tied_weights
from .view import LayerView


class _Autocast(NamedTuple):
    """The recipe and the amax group of an autocast. Without a group, it reduces over the job."""

    recipe: Recipe
    group: places.Group

    def size(self) -> int:
        """The number of ranks in its group."""
        return places.size_of(self.group)

    def contains(self, other: _Autocast) -> bool:
        """Whether its group has every rank of the other's."""
        if self.group is None or other.group is None:
            return self.size() == ranks_in_job()
        ranks = set(dist.get_process_group_ranks(self.group))
        return ranks.issuperset(dist.get_process_group_ranks(other.group))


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
        autocast = _autocast_for(layer, backlog.state)
        if autocast is not None and registration.may_register_alone(autocast.group, has_gradients):
            _register(layer, backlog.state, autocast)
        elif has_gradients:
            left_behind.append(layer)
    return left_behind


def _autocast_for(layer: LayerView, state: FP8State) -> _Autocast | None:
    """The autocast under which the layer is meant to run, if it can be told from the others.

    A group keeps a place for the layer if its ranks have loaded the same scales. That is so in the
    layer's amax group and in any part of it, and not in a larger group.
    """
    autocasts = _autocasts_with_its_recipe(layer, state)
    if not autocasts or any(other.recipe != autocasts[0].recipe for other in autocasts[1:]):
        return None
    registration = layer.records.registration
    with_a_place = [other for other in autocasts if registration.reserved_in(other.group)]
    if not with_a_place:
        # Only a group that reduces nothing can take the layer, and that is the smallest.
        return min(autocasts, key=_Autocast.size)
    largest = max(with_a_place, key=_Autocast.size)
    return largest if all(map(largest.contains, with_a_place)) else None


def _autocasts_with_its_recipe(layer: LayerView, state: FP8State) -> list[_Autocast]:
    """All that the job has entered so far, even if they were disabled or ran another model."""
    arguments = manager.quantization_state.autocast_arguments
    built_with = layer.metas()[0]["recipe"]
    if built_with.custom():
        keys = [key for key, (recipe, _) in arguments.items() if recipe == built_with]
    else:
        keys = places.keys_of_recipe(state)
    return [_Autocast(*arguments[key]) for key in keys]


def _register(layer: LayerView, state: FP8State, autocast: _Autocast) -> None:
    """Do what the first FP8 pass would, short of running."""
    reduces_amaxes = state.recipe.get("reduce_amax", True)
    outer = manager.get_autocast_state()
    manager.set_autocast_state((True, False, autocast.recipe, autocast.group, False, False))
    try:
        # The set-up reads the gradient mode, which is off in a backward pass.
        with torch.enable_grad(), layer.setting_up_early():
            layer.set_up()
            tied_weights.restore(layer, in_pass=False)
            layer.records.registration.register_early(layer.metas(), reduces_amaxes)
    finally:
        manager.set_autocast_state(outer)
