"""Count what changes FP8 state in this process, so that a snapshot can tell that it is old."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from .state import InexactResumeWarning


@dataclasses.dataclass
class Counts:
    """Since the process started."""

    # Updates of the scales: forward, backward.
    updates: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    autocasts: int = 0
    # FusedAdam writes weights without raising their version counters.
    fused_adam_steps: int = 0


counts = Counts()
_to_visit: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_warned_at: dict[Hashable, tuple[int, ...]] = {}


def moment() -> tuple[int, ...]:
    """A value that changes with every FP8 pass."""
    return (*counts.updates, counts.autocasts)


def before_fused_adam_step() -> None:
    """Called before weights are updated, which casts FP8 weights with their modules' scales."""
    if not torch.compiler.is_compiling():
        counts.fused_adam_steps += 1
        for module in list(_to_visit):
            module._fp8_state().before_optimizer_step()


def visit_at_next_autocast(module: torch.nn.Module) -> None:
    """Have a module look at what has happened to it, before FP8 training goes on."""
    _to_visit[module] = None


def begin_autocast(recipe: Any) -> None:
    """Called when an autocast that uses FP8 state is entered."""
    if _to_visit:
        for module in list(_to_visit):
            # An error is raised here once. After that, only this module's own passes raise it.
            _to_visit.pop(module, None)
            module._fp8_state().before_autocast(recipe)
    counts.autocasts += 1


def warn_once_per_save(cause: Hashable, message: str) -> None:
    """Warn for the first module that has this cause, and not again until the next FP8 pass."""
    if _warned_at.get(cause) != moment():
        warnings.warn(message, InexactResumeWarning, stacklevel=2)
        _warned_at[cause] = moment()
