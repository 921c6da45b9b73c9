"""Warn if an optimizer casts loaded FP8 weights before their scales have caught up.

That cast leaves no trace in the state if a larger amax is waiting already.
"""

import weakref
from typing import Any

from ..in_place.saves import on_optimizer_step
from ..modules.lifecycle import Phase
from ..modules.missed_updates import backlog_of, warn_of_early_step
from ..modules.owner import Owner, after_apply
from .tensors import fp8_parameters, has_delayed_scale, local

_waiting: weakref.WeakSet[Any] = weakref.WeakSet()


@after_apply.add
def _note_waiting(owner: Owner, _: Any) -> None:
    if owner.has_fp8_weights():
        _waiting.add(owner.module)


@on_optimizer_step.add
def _warn_of_scales_that_are_behind() -> None:
    for module in list(_waiting):
        owner = module._fp8_owner()
        backlog = backlog_of(owner)
        if owner.phase is not Phase.WAITING or backlog is None:
            _waiting.discard(module)
        elif backlog.counts()[0]:
            weights = fp8_parameters(module).values()
            if any(w.grad is not None and has_delayed_scale(local(w)) for w in weights):
                warn_of_early_step(owner, owner.lifecycle.origin)
