"""Load a saved state into a layer: decode, check, fit and apply. It starts no collective."""

from __future__ import annotations

import dataclasses

from ...quantization import FP8GlobalStateManager
from ..format.forms import decode
from ..format.state import ExtraStateError, FP8State, Tensors
from ..job import Load, current_job, is_update_due, moment
from ..scale_updates import places
from ..scale_updates.buffers import Meta, copy_into, copy_to_host, reset, synchronize
from . import checks, fp8_weights
from .last_load import Given
from .view import LayerView, outside_inference_mode
from .waiting import wait_with

# Upstream's key in an ``fp8_meta`` for the index of the scales that activation recompute keeps.
STASH = "global_fp8_buffer_pos_fwd_recompute"


def load(layer: LayerView, value: object, is_sync: bool) -> None:
    """Give a layer a saved state. One that is refused changes nothing.

    Args:
        layer: A layer in any phase.
        value: A state in any form, or an empty one, which resets the layer.
        is_sync: Whether it is the state of another layer in this run, as a teacher takes its
            student's. That changes the values, and not whether the layer trains or is updated.
    """
    buffers = layer.buffers()
    try:
        state = decode(value)
        if state is not None:
            state = checks.checked(layer, state)
            if not is_sync:
                _count_due_update(state)
        fits_now = _fits_now(layer, buffers, state)
    except ExtraStateError as error:
        raise checks.refusal(layer, error) from error
    if state is not None and not layer.has_use_for(state):
        state = None
    _apply(layer, buffers, state, fits_now, is_sync)
    layer.records.last_load.note_state(state, is_sync, layer.has_frozen_weights())


def restore(layer: LayerView, snapshot: FP8State) -> None:
    """Put a layer back to a snapshot of its own, to undo the passes that it has made since."""
    buffers = layer.buffers()
    fits_now = _fits_now(layer, buffers, snapshot)
    _apply(layer, buffers, snapshot, fits_now, layer.records.last_load.is_sync)
    layer.records.last_load.note_restored()


def note_weights_alone(layer: LayerView, weights_load: Load) -> None:
    """Remember to warn, should a layer turn out to need the state that a load did not have."""
    records = layer.records
    records.last_load.note_weights_alone(weights_load)
    if not records.registration.was_loaded():
        records.registration.note_checkpoint(layer.metas(), layer.has_run())
    if records.last_load.given is Given.WEIGHTS_ALONE:
        records.lifecycle.expect_pass()
        if layer.is_running():
            current_job().running_without_state[layer.module] = None


def _count_due_update(state: FP8State) -> None:
    """A state from inside an autocast has missed its end, unless this job is inside one too."""
    if state.update_is_due and state.missed_updates and not is_update_due():
        forward, backward = state.missed_updates
        state.missed_updates = (forward + 1, backward)


def _fits_now(layer: LayerView, buffers: Tensors, state: FP8State | None) -> bool:
    """Whether the state can go into the live buffers. Otherwise the next FP8 pass decides."""
    if state is None or not buffers or not layer.is_running():
        return False
    if layer.recipe_name() != state.recipe["name"]:
        return False
    return checks.fits_live_recipe(layer, buffers, state, moment())


def _apply(
    layer: LayerView, buffers: Tensors, state: FP8State | None, fits_now: bool, is_sync: bool
) -> None:
    records = layer.records
    synchronize(buffers)
    metas = layer.metas()
    _drop_stashed_scales(metas)
    records.registration.note_lost_places(metas)
    records.training.note_new_values()
    if not is_sync:
        _note_checkpoint(layer, metas, state)
    if state is None and not metas and not layer.is_waiting():
        # Most loads of a model that runs in BF16 end here.
        records.lifecycle.expect_pass()
        return
    with outside_inference_mode(), layer.receiving(state):
        if state is None:
            _reset(layer)
        elif fits_now:
            _write_into_buffers(layer, buffers, state, is_sync)
        else:
            _open_backlog(layer, state, wait_with(layer, state), is_sync)
    if records.registration.backlog is not None and layer.has_fp8_weights():
        current_job().idle_with_fp8_weights[layer.module] = None
    records.lifecycle.expect_pass()
    synchronize(buffers)


def _note_checkpoint(layer: LayerView, metas: list[Meta], state: FP8State | None) -> None:
    """A checkpoint also says whether its layer trained, and whether that was a copy."""
    records = layer.records
    has_run = layer.has_run()
    # Stock and releases up to dcp.3 did not say, and most layers train.
    had_trained = state is not None and state.trains is not False
    records.training.note_checkpoint(had_trained, has_run and not layer.module.training)
    records.registration.note_checkpoint(metas, has_run)
    if state is not None:
        records.registration.note_whose_state(state, records.training.is_graphed())
    if state is None or state.is_of_a_new_layer():
        records.registration.note_new_layers_state(metas)
    if had_trained and records.registration.is_copy:
        # A copy of a layer that trains is known to be no teacher, whatever mode it is left in.
        records.training.note_copied(trains=True, may_train=False)


def _reset(layer: LayerView) -> None:
    # FP8 weights always have scales, so an empty state was saved with weights in high precision.
    if fp8_weights.delayed_weights(layer.module):
        return
    layer.records.lifecycle.drop_values()
    if layer.is_provisional():
        layer.set_provisional({})
    reset(layer.buffers())
    layer.records.registration.note_empty_state(layer.metas())


def _write_into_buffers(layer: LayerView, buffers: Tensors, state: FP8State, is_sync: bool) -> None:
    registration = layer.records.registration
    metas = layer.metas()
    copy_into(buffers, state.tensors)
    if registration.keeps_its_places(metas, state, is_sync):
        registration.catch_up_in_place(metas, state)
    else:
        kept = dataclasses.replace(state, tensors=copy_to_host(state.tensors))
        _open_backlog(layer, state, kept, is_sync)


def _open_backlog(layer: LayerView, state: FP8State, kept: FP8State, is_sync: bool) -> None:
    is_frozen = layer.has_frozen_weights()
    layer.records.registration.open_backlog(layer.metas(), state, kept, is_sync, is_frozen)


def _drop_stashed_scales(metas: list[Meta]) -> None:
    """A step that was abandoned after its forward pass leaves scales stashed for recompute."""
    for meta in metas:
        if STASH not in meta:
            continue
        if places.places_of(meta):
            stashes = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
            stashes[meta[STASH]].clear()
        else:
            del meta[STASH]
