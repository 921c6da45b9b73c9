"""Every call that upstream's edited files make into this package. build_tools/edits/ puts them in.

A layer is a module (module/base.py, and attention) or a fusible operation (ops/op.py). Its method
`_fp8_state()` returns a `ModuleState` or an `OperationState`. The calls come in this order.

At construction:

1. `add_records`, in `__init__`.
2. `allocate`, once the layer knows its slots.
3. The `declare_...` functions, where a layer is split in a way that its attributes do not show.

At a save, `settle_shards`, `get_extra_state` and `add_entry`. At a load, `state_first`, inside
which `set_extra_state` is called. At a copy or a pickle, `attributes_for_copy`, and then
`restore_copy` on the new layer. In `train()`, `note_train_mode`.

In a step:

1. `before_autocast`.
2. In a module's pass: `set_up_module` if it awaits that; `offer_packed_buffers` and `note_fp8_pass`
   around the building of its recipe states; and `begin_module_pass`, unless the pass is routine.
   In an operation's pass: `begin_reset` and `finish_reset` around the building of its recipe
   states; and `begin_operation_pass`, unless the pass is routine.
3. `after_registration`, when a layer has first joined the global buffers.
4. `before_autocast_exit`.
5. `before_update`, for the forward scales then, and for the backward ones in the backward pass.
6. `renew_transpose`, in FusedAdam's step. Its `load_state_dict` calls `load_moment`.

Around the capture of a CUDA graph, `before_graph_capture` and the function that it returns.

No call is made while `torch.compile` traces, but for the two that it is told to leave alone. A
routine pass makes none either: upstream's files read the flags of the layer's `Lifecycle`.
"""

from __future__ import annotations

import functools

import torch

from ...common.recipe import Recipe
from ..jit import no_torch_dynamo
from ..quantization import FP8GlobalStateManager
from .integrations.pytorch import wrap_imported_libraries
from .job import counts, current_job
from .layers import copies, idle_weights, lost_ranks, passes
from .layers.copies import add_records, attributes_for_copy
from .layers.fp8_weights import renew_transpose
from .layers.fsdp_shards import settle_shards
from .layers.graphs import before_graph_capture
from .layers.layer_state import LayerState
from .layers.module_state import ModuleState
from .layers.moments import load_moment
from .layers.op_state import OperationState
from .layers.records import Records
from .layers.tensor_parallel import declare_fused_projections, declare_gates, declare_row_parallel
from .layers.view import Layer
from .scale_updates import evaluation, roster
from .scale_updates.buffers import offer_packed_buffers
from .scale_updates.places import Group
from .scale_updates.registration import after_registration
from .state_dict import saving
from .state_dict.loading import set_extra_state, state_first
from .state_dict.saving import get_extra_state

__all__ = [
    "ModuleState",
    "OperationState",
    "add_entry",
    "add_records",
    "after_registration",
    "allocate",
    "attributes_for_copy",
    "before_autocast",
    "before_autocast_exit",
    "before_graph_capture",
    "before_update",
    "begin_module_pass",
    "begin_operation_pass",
    "begin_reset",
    "declare_fused_projections",
    "declare_gates",
    "declare_row_parallel",
    "finish_reset",
    "get_extra_state",
    "load_moment",
    "note_fp8_pass",
    "note_train_mode",
    "offer_packed_buffers",
    "records_on_first_use",
    "renew_transpose",
    "restore_copy",
    "set_extra_state",
    "set_up_module",
    "settle_shards",
    "state_first",
]


def allocate(layer: Layer) -> None:
    """Build provisional buffers, if the layer is being constructed under delayed scaling."""
    passes.allocate(layer._fp8_state())


def add_entry(layer: LayerState, state_dict: saving.StateDict, prefix: str) -> None:
    """Called when PyTorch has put a layer's weights and extra state into a state dict."""
    # A library may be imported after us, but it takes a state dict before it loads one.
    wrap_imported_libraries()
    saving.add_entry(layer, state_dict, prefix)


def restore_copy(layer: Layer) -> Records:
    """Called when a layer has been copied or unpickled. Stock or any release may have saved it."""
    copies.add_copied_records(layer)
    return layer._fp8_state().records


def records_on_first_use() -> functools.cached_property[Records]:
    """Stands in for `restore_copy` in a subclass whose own `__setstate__` does not call ours."""
    return functools.cached_property(restore_copy)


def note_train_mode(layer: Layer) -> None:
    """Called by a layer's `train()`, which says that an evaluation is over."""
    layer._fp8_records.training.note_train_mode()


def before_autocast(enabled: bool, calibrating: bool, recipe: Recipe, group: Group) -> None:
    """Called when any autocast is about to be entered, with its arguments."""
    with_gradients = torch.is_grad_enabled()
    if FP8GlobalStateManager.quantization_state.autocast_depth == 0:
        job = current_job()
        job.autocast_has_gradients = with_gradients
        job.autocast_trains = enabled and with_gradients
    if enabled:
        passes.warn_of_missing_states(recipe)
        lost_ranks.ask_other_ranks()
    if enabled or calibrating:
        counts.autocasts += 1
    if enabled and with_gradients:
        roster.note_training_autocast(recipe, group)


@no_torch_dynamo()
def set_up_module(module: Layer, num_gemms: int) -> None:
    """Called by an FP8 pass while a module awaits its set-up."""
    ModuleState(module).set_up(num_gemms)


def note_fp8_pass(module: Layer) -> None:
    """Called when an FP8 pass under any recipe has built or checked a module's recipe states."""
    passes.note_fp8_pass(ModuleState(module))


@no_torch_dynamo()
def begin_module_pass(module: Layer, is_recomputed: bool) -> None:
    """Called by a pass under delayed scaling before upstream registers the module.

    `is_recomputed` says that activation recompute will repeat the pass with gradients.
    """
    with_gradients = torch.is_grad_enabled() or is_recomputed
    passes.begin_delayed_pass(ModuleState(module), with_gradients)


def begin_reset(operation: Layer, recipe: Recipe | None) -> None:
    """Called before an operation builds or keeps its recipe states, or discards them for None."""
    OperationState(operation).begin_reset(recipe)


def finish_reset(operation: Layer) -> None:
    """Called when an operation has its recipe states, before upstream registers them."""
    OperationState(operation).finish_reset()


def begin_operation_pass(operation: Layer, requires_grad: bool) -> None:
    """Called by the fuser before an operation's pass, in FP8 or not."""
    OperationState(operation).begin_pass(requires_grad)


def before_autocast_exit() -> None:
    """Called when any autocast is about to end."""
    counts.autocasts += 1
    if FP8GlobalStateManager.quantization_state.autocast_depth == 1:
        evaluation.after_outermost_autocast()


def before_update(forward: bool) -> None:
    """Called when the scales of every registered layer are about to be updated in one direction."""
    evaluation.before_update()
    roster.before_update(forward, passes.trains_only_loaded_layers)
    if not forward:
        idle_weights.before_backward_update()
    counts.updates[0 if forward else 1] += 1
