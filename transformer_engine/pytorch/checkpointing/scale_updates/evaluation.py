"""On several ranks, an FP8 evaluation of a module that trains leaves no trace in its state.

Its amaxes would wait for the next update, and be different on each rank, which a save on rank 0
cannot hold. So row 0 of the history is put back when the outermost autocast ends. An evaluation is
a pass in ``eval()`` mode without gradients.

Our callbacks ask for the same on one rank, as a trainer that resumes skips an evaluation that came
just after its save.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from ...quantization import FP8GlobalStateManager as manager
from ..format.state import ranks_in_job
from ..job import counts, shared

if TYPE_CHECKING:
    from ..layers.layer_state import Layer, LayerState


class _Evaluation:
    # Whether the outermost autocast was entered without gradients.
    is_open = False
    applies_on_one_rank = False

    def __init__(self) -> None:
        # Those whose status holds their amaxes from before an evaluation.
        self.modules: weakref.WeakSet[Layer] = weakref.WeakSet()


def apply_on_one_rank(applies: bool) -> None:
    """Called when a trainer starts or stops training."""
    shared(_Evaluation).applies_on_one_rank = applies


def before_autocast(enabled: bool) -> None:
    """Called when any autocast is entered."""
    if manager.quantization_state.autocast_depth == 0:
        evaluation, with_gradients = shared(_Evaluation), torch.is_grad_enabled()
        applies = evaluation.applies_on_one_rank or ranks_in_job() > 1
        evaluation.is_open = applies and not with_gradients
        counts.trains_in_autocast = enabled and with_gradients


def note_pass(own: LayerState) -> None:
    """Called for a pass in eval() mode without gradients, of a module that trains or may."""
    evaluation, history = shared(_Evaluation), own.buffers().get("amax_history_fwd")
    if evaluation.is_open and own.status.amaxes_before_evaluation is None and history is not None:
        own.status.amaxes_before_evaluation = history[0].clone()
        evaluation.modules.add(own.module)


def undo(own: LayerState) -> None:
    """Remove the trace of an evaluation, if a module has one."""
    amaxes, own.status.amaxes_before_evaluation = own.status.amaxes_before_evaluation, None
    if amaxes is not None and (history := own.buffers().get("amax_history_fwd")) is not None:
        history[0] = amaxes
    shared(_Evaluation).modules.discard(own.module)


def after_autocast() -> None:
    """Called when any autocast is about to end."""
    counts.autocasts += 1
    modules = shared(_Evaluation).modules
    if modules and manager.quantization_state.autocast_depth == 1:
        for own in [module._fp8_state() for module in modules]:
            if own.status.trains:
                undo(own)


def before_update() -> None:
    """Settle the modules that were loaded with the state of one that trains, and evaluated first.

    Such a module may be a teacher, which keeps its amaxes. A teacher stays in eval() mode.
    """
    modules = shared(_Evaluation).modules
    for own in [module._fp8_state() for module in modules] if modules else ():
        if not own.module.training:
            own.status.amaxes_before_evaluation = None
            own.status.may_train, own.status.kept_evaluation = False, True
        undo(own)
