"""Take a snapshot of a layer's FP8 state. It changes nothing, and starts no collective."""

from __future__ import annotations

import sys

import torch.distributed as dist

from ..format.state import FP8State, Tensors, ranks_in_job, slot_counts, this_rank, used_slots
from ..job import is_update_due
from ..scale_updates.buffers import copy_to_host, synchronize
from ..scale_updates.places import POSITIONS
from . import fp8_weights, tied_weights
from .view import LayerView
from .waiting import as_it_stands


def snapshot(layer: LayerView) -> FP8State | None:
    """Return a layer's state on the CPU, or None if it has none."""
    buffers = layer.buffers()
    waiting = layer.records.lifecycle.waiting
    if not buffers and waiting is None:
        return None
    synchronize(buffers)
    if waiting is not None:
        state = _of_waiting(waiting, buffers)
    else:
        state = _of_buffers(layer, buffers)
        if layer.is_provisional() and not _is_used(state.tensors):
            return None
    _add_updates(state, layer)
    _add_ranks(state, layer, has_buffers=bool(buffers))
    _add_weights(state, layer)
    return state


def _of_waiting(waiting: FP8State, buffers: Tensors) -> FP8State:
    state = as_it_stands(waiting, buffers)
    state.tensors = copy_to_host(state.tensors)
    state.missed_updates = None
    if state.world_size != ranks_in_job():
        state.same_on = None
    return state


def _of_buffers(layer: LayerView, buffers: Tensors) -> FP8State:
    recipe, group = layer.recipe_and_group()
    is_registered = POSITIONS in layer.metas()[0] and not layer.records.registration.is_copy
    has_small_group = group is not None and group.size() < _ranks_with_the_layer()
    return FP8State(
        module=layer.kind,
        recipe=layer.describe(recipe, buffers),
        missed_updates=(0, 0) if is_registered else None,
        world_size=ranks_in_job(),
        may_differ=has_small_group or not recipe.reduce_amax,
        per_rank=False,
        tensors=copy_to_host(buffers),
        same_on=_as_range(group) if has_small_group and recipe.reduce_amax else None,
    )


def _is_used(tensors: Tensors) -> bool:
    return any(used_slots(tensors, direction).any() for direction in slot_counts(tensors))


def _add_updates(state: FP8State, layer: LayerView) -> None:
    """Say how the layer takes part in updates, and leave out the trace of an evaluation."""
    records = layer.records
    if records.registration.backlog is not None:
        records.registration.backlog.record_in(state)
    amaxes = records.training.amaxes_before_evaluation()
    if amaxes is not None and "amax_history_fwd" in state.tensors:
        state.tensors["amax_history_fwd"][0] = amaxes
    state.update_is_due = (state.missed_updates is not None and is_update_due()) or None
    state.trains = records.training.may_train()
    state.is_copy = records.registration.is_copy or None
    state.discarded = (records.parked is not None and records.parked.is_discarded) or None


def _add_ranks(state: FP8State, layer: LayerView, has_buffers: bool) -> None:
    """Say whether other ranks may hold other values, and if so, whose these are."""
    if has_buffers and state.has_waiting_amaxes(layer.gathered_weight_slots()):
        state.may_differ = True
        state.same_on = None
    state.world_size = ranks_in_job()
    state.per_rank = False
    state.rank = this_rank() if state.may_differ else None


def _add_weights(state: FP8State, layer: LayerView) -> None:
    if not layer.has_fp8_weights():
        state.weight_scale_inv = None
        state.tied_weights = None
        return
    state.weight_scale_inv = fp8_weights.scale_inverses(layer.module)
    # Until the set-up, the weights are tied as they were built, and not as they were saved.
    if not layer.is_waiting():
        state.tied_weights = tied_weights.positions(layer)


def _ranks_with_the_layer() -> int:
    """The number of ranks that have any one layer. Megatron-Core's stages hold different ones."""
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron is None or not megatron.model_parallel_is_initialized():
        return ranks_in_job()
    return ranks_in_job() // megatron.get_pipeline_model_parallel_world_size()


def _as_range(group: dist.ProcessGroup | None) -> tuple[int, int, int] | None:
    """The groups of a device mesh are ranges of ranks, for which a header has room."""
    ranks = dist.get_process_group_ranks(group)  # type: ignore[arg-type]
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    arguments = (ranks[0], ranks[-1] + 1, step)
    return arguments if ranks == list(range(*arguments)) else None
