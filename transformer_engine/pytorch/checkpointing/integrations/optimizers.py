"""Look at optimizer steps, in a job that uses delayed scaling. Elsewhere they are only counted.

A framework may resume a run without any load reaching a layer, as it does with an adapter. Only the
optimizer's state then shows that the run has a past.
"""

from __future__ import annotations

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...quantization import FP8GlobalStateManager
from ..job import Job, counts, current_job, moment
from ..layers import idle_weights
from ..layers.layer_state import LayerState, living_layers
from ..scale_updates.places import places_of
from ..warnings import OPTIMIZER_ALONE, warn_once

# PyTorch may spend an optimizer's first step on creating its state for a load. With a closure, the
# next one begins before any layer has run.
_STEPS_TO_WATCH = 3
# For each optimizer, how many of those steps it has made. It may define `__eq__` and no hash.
_first_steps = WeakIdKeyDictionary()


@functools.cache
def watch_optimizer_steps() -> None:
    """Have PyTorch report the step of every optimizer. It is turned on with the wraps."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    job = current_job()
    earlier_steps = _first_steps.get(optimizer, 0)
    if earlier_steps < _STEPS_TO_WATCH:
        _first_steps[optimizer] = earlier_steps + 1
    if job.stepped_at != moment():
        job.stepped_at = moment()
        job.steps_before_pass = job.optimizer_steps
    job.optimizer_steps += 1
    counts.optimizer_steps += 1

    has_run_delayed_scaling = bool(FP8GlobalStateManager.quantization_state.global_amax_buffer)
    may_be_resumed = has_run_delayed_scaling and earlier_steps < _STEPS_TO_WATCH
    if (may_be_resumed or job.idle_with_fp8_weights) and _can_read_tensors():
        if may_be_resumed:
            _warn_if_resumed_alone(job, optimizer, earlier_steps)
        idle_weights.before_optimizer_step()


def _can_read_tensors() -> bool:
    is_fake = torch._guards.detect_fake_mode() is not None
    return not is_fake and not torch.cuda.is_current_stream_capturing()


def _warn_if_resumed_alone(job: Job, optimizer: torch.optim.Optimizer, earlier_steps: int) -> None:
    # There may be an optimizer for each parameter, and one search is enough for all of them.
    if job.searched_at == moment():
        return
    steps_in_state = _steps_in_state(optimizer)
    if not steps_in_state:
        return
    job.searched_at = moment()
    layers: list[LayerState] = [m._fp8_state() for m in living_layers() if m not in job.searched]
    registered = [layer for layer in layers if any(map(places_of, layer.metas()))]
    job.searched.update(layer.module for layer in registered)
    # An optimizer that is built anew within a job takes over steps that the job itself has made.
    if steps_in_state <= max(earlier_steps, job.steps_before_pass):
        return
    for layer in registered:
        if layer.records.last_load.may_have_missed_a_resume():
            warn_once(OPTIMIZER_ALONE, layer.title())
            return


def _steps_in_state(optimizer: torch.optim.Optimizer) -> float:
    """At least so many steps have been made. FusedAdam counts in its groups, and SGD not at all."""
    for state in [*optimizer.param_groups, *optimizer.state.values()]:
        if not isinstance(state, dict):
            continue
        steps = state.get("step", state.get("momentum_buffer") is not None)
        is_plain_tensor = type(steps) is torch.Tensor and steps.numel() == 1 and not steps.is_meta
        if (is_plain_tensor or isinstance(steps, (int, float))) and steps:
            return float(steps)
    return 0
