"""What a resume needs around an optimizer's step."""

from __future__ import annotations

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..layers.layer_state import before_optimizer_step
from .trainers import check_resume


@functools.cache
def watch_optimizer_steps() -> None:
    """Have PyTorch report the step of every optimizer. It is turned on with the wraps."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        check_resume(optimizer)
        before_optimizer_step()
