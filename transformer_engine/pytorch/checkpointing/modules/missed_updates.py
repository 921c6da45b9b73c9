"""Replay the scale updates that a resumed module misses before it first runs.

Each autocast exit and each backward pass updates every registered module, whether it ran or not,
and a module registers in its first forward pass. A load cannot register it, as the live recipe and
amax group are not known yet. So updates are counted, and the module catches up when it registers.
"""

from __future__ import annotations

import copy
import dataclasses
import os
from typing import Any

import torch

from ..activity import counts
from ..state import MODES, State

BACKLOG_KEY = "missed_updates"


class Clock:
    """Counts the updates since it was started. Models that are loaded together share one."""

    def __init__(self) -> None:
        self.origin: list[int] | None = None

    def start(self) -> None:
        """Start, unless it is running."""
        self.origin = self.origin or list(counts.updates)

    def elapsed(self) -> list[int]:
        """The forward and backward updates so far."""
        origin = self.origin or counts.updates
        return [max(now - then, 0) for now, then in zip(counts.updates, origin)]


@dataclasses.dataclass(eq=False)
class Backlog:
    """The updates that a module missed before it was saved, and since it was loaded."""

    saved: tuple[int, ...]
    clock: Clock
    # What was loaded, for as long as another rank may run this module first.
    state: State | None = None
    has_registered: bool = False

    def counts(self) -> tuple[int, ...]:
        """Forward and backward updates."""
        return tuple(before + since for before, since in zip(self.saved, self.clock.elapsed()))


def idle_updates_matter(recipe: Any) -> bool:
    """The fused update leaves a slot alone if it has no new amax. The unfused one ages it."""
    return (
        callable(recipe.amax_compute_algo)
        or callable(recipe.scaling_factor_compute_algo)
        or bool(int(os.getenv("NVTE_UNFUSED_FP8_UPDATE", "0")))
    )


def replay(
    manager: Any,
    recipe: Any,
    way: str,
    scale: torch.Tensor,
    history: torch.Tensor,
    backlog: Backlog,
) -> None:
    """Make up for one direction's updates. Starts no collective."""
    count = backlog.counts()[way == "bwd"]
    if recipe.scaling_factor_compute_algo is None:
        # Once the history has stopped changing, so have the scales.
        count = min(count, recipe.amax_history_len + 1 if idle_updates_matter(recipe) else 1)
    if not count:
        return

    # Run the real update, on global buffers that hold this module alone.
    real_state, real_counts = manager.quantization_state, list(counts.updates)
    alone, key = type(real_state)(), f"{MODES[way]}_replay"
    alone.autocast_arguments["replay"] = copy.copy(recipe), None
    alone.autocast_arguments["replay"][0].reduce_amax = False
    alone.global_amax_buffer[key], alone.global_amax_history_buffer[key] = [history[0]], [history]
    alone.global_scale_buffer[key] = [scale]
    manager.quantization_state = alone
    try:
        for _ in range(count):
            manager.reduce_and_update_fp8_tensors(forward=way == "fwd")
    finally:
        manager.quantization_state = real_state
        counts.updates[:] = real_counts
