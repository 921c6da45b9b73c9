"""Warn once if weights were loaded without FP8 state, and the run turns out to need it."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from ...jit import no_torch_dynamo
from ...quantization import FP8GlobalStateManager
from .. import activity
from ..state import InexactResumeWarning
from .fitting import ATTENTION
from .lifecycle import Phase
from .loading import ModuleLoad, after_state, when_passed_over
from .missed_updates import start_clock
from .operation_owner import after_discard
from .owner import Owner
from .visits import on_visit, visit_at_next_autocast


@dataclasses.dataclass
class _Run:
    """Loads with no update between them. A framework may load one model in many calls."""

    updates: list[int] = dataclasses.field(default_factory=lambda: list(activity.counts.updates))
    has_warned: bool = False


@dataclasses.dataclass
class _Checkpoint:
    """What one call has given a model. Two models' calls may follow each other at once."""

    call: object = None
    session: object = None
    has_state: bool = False
    has_weights_without_key: bool = False


@dataclasses.dataclass
class Lack:
    """A load that has given a module no FP8 state."""

    run: _Run
    checkpoint: _Checkpoint
    name: str
    is_key_missing: bool
    # Whether the module has trained since any moment at which it had no state.
    had_state: bool


@after_state.add
def note_load(load: ModuleLoad) -> None:
    """Remember to warn, should the module turn out to need a state that it was not given."""
    owner, session = load.owner, load.origin.session
    checkpoint = activity.shared(_Checkpoint)
    if checkpoint.call is not load.call or checkpoint.session is not session:
        checkpoint = activity.shared(_Checkpoint, anew=True)
        checkpoint.call, checkpoint.session = load.call, session
    if load.state is not None:
        checkpoint.has_state = True
        _forget(owner)
        # A user may load the state apart, and its weights next.
        vars(owner.module)["_fp8_weights_due_at"] = None if load.weights else session.moment
    # A subclass may apply the state in its own way.
    elif (load.is_decoded or not load.has_value) and owner.delayed_slot_counts():
        if vars(owner.module).get("_fp8_weights_due_at") != session.moment:
            _note_lack(load, checkpoint)


def _note_lack(load: ModuleLoad, checkpoint: _Checkpoint) -> None:
    owner, run = load.owner, activity.shared(_Run)
    if run.updates != activity.counts.updates:
        run = activity.shared(_Run, anew=True)
    checkpoint.has_weights_without_key |= not load.has_value and bool(owner.module._parameters)
    had_state = owner.phase is Phase.RUNNING and bool(owner.buffers())
    vars(owner.module)["_fp8_lack"] = Lack(
        run, checkpoint, load.name, not load.has_value, had_state
    )
    if had_state:
        visit_at_next_autocast(owner.module)


@when_passed_over.add
def _note_module_without_weights(load: ModuleLoad) -> None:
    """Whether its state is missing shows in the modules that have weights."""
    if not load.owner.module._parameters and load.owner.module._fp8_lack is None:
        note_load(load)


@after_discard.add
def _forget(owner: Owner) -> None:
    vars(owner.module).pop("_fp8_lack", None)


@on_visit.add
def _warn_after_rollback(owner: Owner, recipe: Any) -> None:
    """A running module does not set itself up again."""
    lack = owner.module._fp8_lack
    if lack is not None and lack.had_state and (recipe.delayed() or recipe.custom()):
        warn_if_state_is_needed(owner.module)


@no_torch_dynamo()
def warn_if_state_is_needed(module: Any) -> None:
    """Called when a module that lacks state has set itself up for a recipe."""
    owner, lack = module._fp8_owner(), module._fp8_lack
    start_clock(owner)
    buffers = owner.buffers()
    if not buffers or (owner.kind == ATTENTION and not owner.describe(buffers).recipe["fp8_dpa"]):
        return
    if lack.is_key_missing:
        is_lost = lack.checkpoint.has_weights_without_key
    else:
        # Beside others that have state, an empty one says that this module had not run yet.
        is_lost = lack.had_state or not lack.checkpoint.has_state
    # Calibration is there to find the scales.
    if is_lost and not lack.run.has_warned and not FP8GlobalStateManager.is_fp8_calibration():
        warnings.warn(
            f"The weights of {owner.title(lack.name)} were loaded without FP8 state, and it now"
            " runs under delayed scaling. It goes on from the scales that it has, so this is not an"
            " exact resume. To resume exactly, keep the _extra_state keys when saving and loading,"
            " and call load_state_dict or set_state_dict with them. If this run only starts from"
            " those weights, nothing is wrong.",
            InexactResumeWarning,
            stacklevel=1,
        )
        lack.run.has_warned = True
    _forget(owner)
