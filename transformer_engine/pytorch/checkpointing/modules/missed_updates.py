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

from ...quantization import FP8GlobalStateManager, update_hooks
from .. import activity
from ..slots import MODES, slot_counts
from ..state import TENSOR_KEYS, FP8State, Tensors
from .lifecycle import Origin, Phase
from .loading import ModuleLoad, before_state
from .operation_owner import OperationOwner, after_discard
from .owner import (
    Owner,
    after_apply,
    after_fit,
    after_pass,
    after_snapshot,
    before_setup,
    before_snapshot,
)
from .reading import buffers_in, registration
from .registration import is_updated, on_registration

# In ``fp8_meta``, until the module registers.
BACKLOG_KEY = "missed_updates"
_REASON = "clock"


class Clock:
    """Counts updates from its start. Loads with no update between them share one.

    They resume one run: a student and its teacher, say.
    """

    def __init__(self) -> None:
        self.made_at = list(activity.counts.updates)
        self.origin: list[int] | None = None
        # Whether its models are known to be the ones that train, and not a copy on the side.
        self.is_confirmed = False

    def start(self, confirm: bool = False) -> None:
        """From now on, every update is one that the loaded modules would have had."""
        self.origin = self.origin or list(activity.counts.updates)
        self.is_confirmed |= confirm

    def elapsed(self) -> list[int]:
        """The forward and backward updates so far."""
        now = activity.counts.updates
        return [count - then for count, then in zip(now, self.origin or now)]

    def __getstate__(self) -> dict[str, Any]:
        # Another process has other counts.
        return {"origin": self.origin, "elapsed": self.elapsed()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(vars(Clock()))
        if saved["origin"]:
            self.origin = [now - n for now, n in zip(self.made_at, saved.get("elapsed", (0, 0)))]


@dataclasses.dataclass(eq=False)
class Backlog:
    """The updates that a module missed before it was saved, and since it was loaded."""

    saved: tuple[int, ...]
    clock: Clock
    # The directions that are up to date without a replay.
    caught_up: tuple[str, ...] = ()

    def counts(self) -> tuple[int, ...]:
        """Forward and backward updates."""
        return tuple(before + since for before, since in zip(self.saved, self.clock.elapsed()))


def backlog_of(owner: Owner) -> Backlog | None:
    """A module has one if it was loaded with a state that takes part in updates."""
    return vars(owner.module).get("_fp8_backlog")


def start_clock(owner: Owner) -> None:
    """Called when a module that has been loaded runs, as its model then is the one that trains."""
    if clock := vars(owner.module).get("_fp8_clock"):
        clock.start()
    if backlog := backlog_of(owner):
        backlog.clock.start()


@before_state.add
def _hand_out_clock(load: ModuleLoad) -> None:
    clock = activity.shared(Clock)
    if clock.made_at != activity.counts.updates:
        clock = activity.shared(Clock, anew=True)
    vars(load.owner.module)["_fp8_clock"] = clock
    # If another model is training already, its updates are not ours until ours runs too.
    is_alone = not FP8GlobalStateManager.quantization_state.global_amax_buffer
    if is_alone or load.owner.phase is Phase.RUNNING:
        clock.start(confirm=True)
    elif isinstance(load.owner, OperationOwner):
        load.owner.await_pass(_REASON, True)


@after_pass.add
def _start_at_pass_of_operation(owner: Owner, trains: bool) -> None:
    """An operation may have no state to set up, and causes updates even outside FP8."""
    if trains or FP8GlobalStateManager.is_fp8_enabled():
        start_clock(owner)
        owner.await_pass(_REASON, False)


@after_apply.add
def _open_backlog(owner: Owner, state: FP8State) -> None:
    clock, missed = owner.module._fp8_clock, state.missed_updates
    if owner.phase is Phase.RUNNING:
        clock.start(confirm=True)
    vars(owner.module)["_fp8_backlog"] = None if missed is None else Backlog(missed, clock)


@after_discard.add
def _close_backlog(owner: Owner) -> None:
    vars(owner.module).pop("_fp8_backlog", None)


@before_setup.add
def _start_at_first_pass(owner: Owner) -> None:
    _look_for_early_step(owner)
    if FP8GlobalStateManager.is_fp8_enabled() or FP8GlobalStateManager.is_fp8_calibration():
        start_clock(owner)


@after_fit.add
def _leave_backlog_for_registration(owner: Owner, state: FP8State) -> None:
    backlog, metas = backlog_of(owner), owner.metas()
    registered = registration(metas[0]) if is_updated(metas[0]) else None
    for meta in metas:
        meta.pop(BACKLOG_KEY, None)
        if backlog and not registered:
            meta[BACKLOG_KEY] = backlog
    origin = owner.lifecycle.origin
    if registered and backlog and any(backlog.saved) and origin:
        if _idle_updates_matter(registered[0]) or state.has_waiting_amaxes():
            origin.session.warn_once(
                "missed updates",
                "This FP8 state was saved by a module that had not run since its own resume. To"
                " resume from it exactly, load it into a newly built model.",
            )


@after_snapshot.add
def _record_backlog(owner: Owner, state: FP8State | None) -> FP8State | None:
    backlog = backlog_of(owner)
    if state and backlog and (owner.phase is Phase.WAITING or state.missed_updates is None):
        return dataclasses.replace(state, missed_updates=backlog.counts())
    return state


@before_snapshot.add
def _look_for_early_step(owner: Owner) -> None:
    """An optimizer step casts FP8 weights, which leaves an amax."""
    held, origin = owner.lifecycle.held, owner.lifecycle.origin
    if not (held and origin and owner.has_fp8_weights() and (backlog := backlog_of(owner))):
        return
    own, loaded = owner.buffers(), held.tensors
    if backlog.counts()[0] and "scale_fwd" in own and slot_counts(own) == slot_counts(loaded):
        if not own["amax_history_fwd"][0].cpu().equal(loaded["amax_history_fwd"][0].cpu()):
            warn_of_early_step(owner, origin)


def warn_of_early_step(owner: Owner, origin: Origin) -> None:
    """Warn about FP8 weights that are cast with scales that have missed updates."""
    origin.session.warn_once(
        "early step",
        f"The optimizer has updated the FP8 weights of {owner.title(origin.name)}, which had not"
        " run in FP8 since the resume and had missed scale updates, so the resume is not exact."
        " Run every module in FP8 in the first step, or set unused gradients to None.",
    )


@on_registration.add
def _catch_up(fp8_meta: dict[str, Any]) -> None:
    backlog, registered = fp8_meta.pop(BACKLOG_KEY, None), registration(fp8_meta)
    if backlog and registered:
        buffers = buffers_in(fp8_meta)
        for direction in slot_counts(buffers):
            if direction not in backlog.caught_up:
                replay(registered[0], direction, buffers, backlog)


def _idle_updates_matter(recipe: Any) -> bool:
    """The fused update leaves a slot alone if it has no new amax. The unfused one ages it."""
    return (
        callable(recipe.amax_compute_algo)
        or callable(recipe.scaling_factor_compute_algo)
        or bool(int(os.getenv("NVTE_UNFUSED_FP8_UPDATE", "0")))
    )


def replay(recipe: Any, direction: str, buffers: Tensors, backlog: Backlog) -> None:
    """Make up for one direction's updates. Starts no collective."""
    count = backlog.counts()[direction == "bwd"]
    if recipe.scaling_factor_compute_algo is None:
        # Once the history has stopped changing, so have the scales.
        count = min(count, recipe.amax_history_len + 1 if _idle_updates_matter(recipe) else 1)
    if not count:
        return

    # Run the real update, on global buffers that hold this module alone, and uncounted.
    manager = FP8GlobalStateManager
    scale, history = (buffers[key] for key in TENSOR_KEYS[direction])
    real_state, hooks = manager.quantization_state, update_hooks[:]
    alone, key = type(real_state)(), f"{MODES[direction]}_replay"
    alone.autocast_arguments["replay"] = copy.copy(recipe), None
    alone.autocast_arguments["replay"][0].reduce_amax = False
    alone.global_amax_buffer[key], alone.global_amax_history_buffer[key] = [history[0]], [history]
    alone.global_scale_buffer[key] = [scale]
    manager.quantization_state, update_hooks[:] = alone, []
    try:
        for _ in range(count):
            manager.reduce_and_update_fp8_tensors(forward=direction == "fwd")
    finally:
        manager.quantization_state, update_hooks[:] = real_state, hooks
