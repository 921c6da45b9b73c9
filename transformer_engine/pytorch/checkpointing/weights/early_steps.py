"""Warn if an optimizer casts loaded FP8 weights before their scales have caught up.

That cast leaves no trace in the state if a larger amax is waiting already.
"""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..modules.lifecycle import Phase
from ..modules.missed_updates import backlog_of, warn_of_early_step
from ..modules.owner import Owner, after_apply
from .tensors import fp8_parameters, has_delayed_scale, local

_waiting: weakref.WeakSet[Any] = weakref.WeakSet()


@after_apply.add
def _note_waiting(owner: Owner, _: Any) -> None:
    if owner.has_fp8_weights():
        _waiting.add(owner.module)


def _before_optimizer_step(*_: Any) -> None:
    for module in () if torch.compiler.is_compiling() else list(_waiting):
        owner = module._fp8_owner()
        backlog = backlog_of(owner)
        if owner.phase is not Phase.WAITING or backlog is None:
            _waiting.discard(module)
        elif backlog.counts()[0]:
            weights = fp8_parameters(module).values()
            if any(w.grad is not None and has_delayed_scale(local(w)) for w in weights):
                warn_of_early_step(owner, owner.lifecycle.origin)


register_optimizer_step_pre_hook(_before_optimizer_step)
