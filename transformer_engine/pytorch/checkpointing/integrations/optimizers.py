"""What a resume needs around an optimizer's step."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..layers import fp8_weights
from ..layers.layer_state import before_optimizer_step, living_layers
from .trainers import check_resume


@functools.cache
def watch_optimizer_steps() -> None:
    """Have PyTorch report the step of every optimizer. It is turned on with the wraps."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        check_resume(optimizer)
        before_optimizer_step()


def initialising(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Around the step with which PyTorch creates an optimizer's state for a load.

    That step would cast FP8 weights that have just been loaded a second time.
    """
    loaded = [] if optimizer.state else [m for m in living_layers() if m._fp8_status.clock]
    trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    weights = [w for layer in loaded for w in fp8_weights.fp8_parameters(layer) if id(w) in trained]
    return fp8_weights.unchanged(weights)
