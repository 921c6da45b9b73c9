"""Replay the scale updates that a resumed module misses before it first runs.

Each autocast exit and each backward pass updates every registered module, whether it ran or not,
and a module registers in its first forward pass. A load cannot register it, as the live recipe and
amax group are not known yet. So updates are counted, and the module catches up when it registers.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch

BACKLOG_KEY = "missed_updates"

# Updates in this process so far: forward, backward.
_update_counts = [0, 0]


def count_update(forward: bool) -> None:
    """Note that every registered module is being updated."""
    if not torch.compiler.is_compiling():
        _update_counts[0 if forward else 1] += 1


class Clock:
    """Counts the updates since it was started."""

    def __init__(self) -> None:
        self.origin: list[int] | None = None

    def start(self) -> None:
        """Start, unless it is running."""
        self.origin = self.origin or list(_update_counts)

    def elapsed(self) -> list[int]:
        """The forward and backward updates so far."""
        origin = self.origin or _update_counts
        return [max(now - then, 0) for now, then in zip(_update_counts, origin)]


@dataclasses.dataclass
class Backlog:
    """The updates that a module missed before it was saved, and since it was loaded."""

    saved: tuple[int, ...]
    clock: Clock

    def counts(self) -> tuple[int, ...]:
        """Forward and backward updates."""
        return tuple(before + since for before, since in zip(self.saved, self.clock.elapsed()))


def registration(manager: Any, fp8_meta: dict[str, Any]) -> tuple[Any, Any] | None:
    """The recipe and the amax group with which a module's scales are updated."""
    position = fp8_meta.get(manager.get_buffer_info())
    if not position:
        return None
    return manager.quantization_state.autocast_arguments.get(position[1].partition("_")[2])


def idle_updates_matter(recipe: Any) -> bool:
    """The fused update leaves a slot alone if it has no new amax. The unfused one ages it."""
    return (
        callable(recipe.amax_compute_algo)
        or callable(recipe.scaling_factor_compute_algo)
        or bool(int(os.getenv("NVTE_UNFUSED_FP8_UPDATE", "0")))
    )


def replay_missed_updates(manager: Any, fp8_meta: dict[str, Any]) -> None:
    """Bring a module that has just registered with FP8GlobalStateManager up to date."""
    backlog = fp8_meta.pop(BACKLOG_KEY, None)
    counts = backlog.counts() if backlog else ()
    registered = registration(manager, fp8_meta) if any(counts) else None
    if registered is None:
        return
    recipe = registered[0]
    if recipe.scaling_factor_compute_algo is None:
        # Once the history has stopped changing, so have the scales.
        enough = recipe.amax_history_len + 1 if idle_updates_matter(recipe) else 1
        counts = tuple(min(count, enough) for count in counts)

    # Run the real update, on global buffers that hold this module alone.
    real_state, real_counts = manager.quantization_state, list(_update_counts)
    manager.quantization_state = dataclasses.replace(
        real_state, global_amax_buffer={}, global_amax_history_buffer={}, global_scale_buffer={}
    )
    try:
        unregistered = {k: v for k, v in fp8_meta.items() if k != manager.get_buffer_info()}
        manager.add_fp8_tensors_to_global_buffer(unregistered)
        for forward, count in zip((True, False), counts):
            for _ in range(count):
                manager.reduce_and_update_fp8_tensors(forward=forward)
    finally:
        manager.quantization_state = real_state
        _update_counts[:] = real_counts
