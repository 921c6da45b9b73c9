"""What a layer does at its construction, and in the passes that are not routine."""

from __future__ import annotations

from ....common.recipe import Recipe
from ...quantization import FP8GlobalStateManager as manager
from ..format.state import ExtraStateError, slot_counts
from ..job import current_job
from ..scale_updates.buffers import copy_into
from ..scale_updates.evaluation import Role
from ..warnings import (
    COPY_ROLLED_BACK,
    EVALUATED,
    LATE_GROUP,
    NO_STATE,
    InexactResumeWarning,
    warn_once,
)
from . import checks, fp8_weights, tied_weights
from .lifecycle import Phase
from .view import ATTENTION, LayerView, living_layers
from .waiting import as_it_stands, build_recipe_states


def allocate(layer: LayerView) -> None:
    """Build provisional buffers, if the layer is being constructed under delayed scaling."""
    if layer.metas() or not (manager.is_fp8_enabled() or manager.with_fp8_parameters()):
        return
    recipe = manager.get_fp8_recipe()
    slots = layer.delayed_slot_counts()
    if recipe.delayed() and slots:
        layer.set_provisional(build_recipe_states(recipe, slots, "cuda"))
        layer.records.lifecycle.construct(layer.buffers())


def begin_setup(layer: LayerView, keeps_buffers: bool = False) -> None:
    """Keep the values that wait, before the layer builds its recipe states as if it were new.

    Provisional buffers are dropped, unless `keeps_buffers` leaves them for it to inherit.
    """
    lifecycle = layer.records.lifecycle
    if lifecycle.waiting is not None:
        state = as_it_stands(lifecycle.waiting, layer.buffers())
        lifecycle.wait(state, is_initial=lifecycle.phase is Phase.INITIALIZED)
    elif layer.is_provisional():
        lifecycle.construct(layer.buffers())
    tied_weights.remember(layer)
    if layer.is_provisional() and not keeps_buffers:
        layer.set_provisional({})


def finish_setup(layer: LayerView) -> None:
    """Put the values that wait into the buffers that the layer has built for the live recipe."""
    records = layer.records
    lifecycle = records.lifecycle
    buffers = layer.buffers()
    values = lifecycle.constructed if lifecycle.waiting is None else lifecycle.waiting.tensors
    if lifecycle.phase is Phase.WAITING and lifecycle.waiting is not None and layer.metas():
        try:
            fits = checks.fits_live_recipe(layer, buffers, lifecycle.waiting, records.last_load.at)
        except ExtraStateError as error:
            raise checks.refusal(layer, error) from error
    else:
        fits = values is not None and slot_counts(values) == slot_counts(buffers)
    if values is not None and fits:
        copy_into(buffers, values)
    elif lifecycle.phase is Phase.WAITING:
        records.registration.drop_backlog()
    lifecycle.run()
    records.registration.attach(layer.metas())


def note_fp8_pass(layer: LayerView) -> None:
    """Called when an FP8 pass under any recipe has built or checked the layer's recipe states."""
    records = layer.records
    records.lifecycle.note_fp8_pass()
    records.lifecycle.expect_pass()
    records.registration.start_clock()
    if manager.is_fp8_calibration():
        # A calibration is there to find the scales.
        records.last_load.note_first_use(has_missed_state=False)
    _warn_if_state_is_missed(layer)


def begin_delayed_pass(layer: LayerView, with_gradients: bool) -> None:
    """Called before a pass under delayed scaling that is not routine. It registers the layer."""
    records = layer.records
    training = records.training
    if records.lifecycle.awaits_pass:
        _warn_if_state_is_missed(layer)
    if with_gradients:
        if training.role is Role.TAKEN_FOR_TEACHER:
            warn_once(EVALUATED, layer.title(), at=records.last_load.at)
        training.note_training_pass()
    elif layer.module.training:
        training.note_train_mode()
    # A frozen copy in eval() mode only teaches, even if gradients pass through it.
    is_trained_copy = with_gradients and records.registration.is_copy
    if is_trained_copy and (layer.module.training or not layer.has_frozen_weights()):
        records.registration.release_copy(layer.metas())
        records.lifecycle.expect_pass()
    if records.lifecycle.awaits_pass:
        if records.registration.departs_from_its_checkpoint():
            warn_once(COPY_ROLLED_BACK, layer.title(), at=records.last_load.at)
        if records.registration.was_early_in_a_smaller_group():
            warn_once(LATE_GROUP, layer.title(), at=records.last_load.at)
        tied_weights.restore(layer, in_pass=True)
        records.lifecycle.note_fp8_pass()
        records.registration.register(layer.metas())
    records.lifecycle.note_pass(is_routine=training.trains() and not records.registration.is_copy)

    is_evaluation = not with_gradients and not layer.module.training
    if is_evaluation and training.may_train() and not training.has_trace():
        _note_evaluation(layer)


def _note_evaluation(layer: LayerView) -> None:
    training = layer.records.training
    # Only the trace of a layer that has yet to train here outlasts the autocast, and meets a cast.
    weights = [] if training.trains() else fp8_weights.delayed_weights(layer.module)
    weight_amaxes = [weight._quantizer.amax for weight in weights]
    training.note_evaluation(layer.module, layer.buffers().get("amax_history_fwd"), weight_amaxes)


def trains_only_loaded_layers() -> bool:
    """Whether there are loaded layers that can train in FP8, and this job has built no others."""
    has_loaded_layers = False
    for module in living_layers():
        layer: LayerView = module._fp8_state()
        if not module.training or layer.has_frozen_weights() or not layer.delayed_slot_counts():
            continue
        if layer.records.registration.was_loaded():
            has_loaded_layers = True
        elif layer.records.built_in is current_job().identity:
            return False
    return has_loaded_layers


def warn_of_missing_states(recipe: Recipe) -> None:
    """Called when an FP8 autocast is entered, as a layer in a CUDA graph makes no call itself."""
    running_without_state = current_job().running_without_state
    if not running_without_state or not (recipe.delayed() or recipe.custom()):
        return
    for module in list(running_without_state):
        _warn_if_state_is_missed(module._fp8_state())  # type: ignore[operator]
        del running_without_state[module]


def _warn_if_state_is_missed(layer: LayerView) -> None:
    """Called when a layer that may have been loaded without state is about to use its buffers."""
    last_load = layer.records.last_load
    load = last_load.load_of_weights
    if load is None or not layer.buffers():
        return
    if layer.kind == ATTENTION:
        recipe, _ = layer.recipe_and_group()
        if not (recipe.fp8_dpa or recipe.fp8_mha):
            return
    if load.has_weights:
        # A job that only starts from these weights is no resume. If it is one after all, its
        # optimizer will show that, and integrations/optimizers.py then warns.
        is_resume = load.is_resume or layer.records.training.may_train()
        category = InexactResumeWarning if is_resume else UserWarning
        warn_once(NO_STATE, layer.title(), at=load.moment, category=category)
    last_load.note_first_use(has_missed_state=load.has_weights)
