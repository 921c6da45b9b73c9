"""Warn at the save where training depends on something that no checkpoint holds.

Each case is a fault of the uninterrupted run, which a resumed run does not repeat.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..activity import moment, warn_once_per_save
from ..fp8_weights import fp8_parameters, gathered_copy, has_transpose, local
from .roster import REGISTERED_SCALE_KEY

if TYPE_CHECKING:
    from .lifecycle import FP8State

# When a module that has state was last saved, and one that has left delayed scaling.
_last_saved: dict[str, Any] = {}


def warn_of_hazards(view: FP8State, has_state: bool) -> None:
    """Called for each snapshot of a module."""
    if _has_stopped_updating(view, has_state):
        warn_once_per_save(
            "stopped",
            f"The FP8 scales of a {view.title('')} stop being updated when it returns to delayed"
            " scaling from another recipe, which a resumed run does not repeat, so this checkpoint"
            " will not resume exactly. Change the recipe only by resuming into a newly built"
            " model.",
        )
    if view.has_fp8_weights():
        if any(_has_stale_transpose(view.module, p) for p in fp8_parameters(view.module).values()):
            warn_once_per_save(
                "transpose",
                f"The backward pass of a {view.title('')} uses a transposed copy of its FP8 weight"
                " that is never renewed. A resumed run starts from a new one, so this checkpoint"
                " will not resume exactly. Train FP8 weights under FSDP2 with"
                " reshard_after_forward=True.",
            )


def _has_stopped_updating(view: FP8State, has_state: bool) -> bool:
    if has_state:
        _last_saved["with state"] = moment()
    registered = view.metas().get("fwd", {}).get(REGISTERED_SCALE_KEY)
    if registered is not None and view.progress.loaded is None:
        if has_state and not view.progress.must_register_anew:
            if registered is not view.buffers().get("scale_fwd"):
                return True
        elif not has_state:
            _last_saved["without"] = moment()
    # The resume notices that state is lacking, unless other modules have some.
    return _last_saved.get("with state") == _last_saved.get("without") == moment()


def _has_stale_transpose(module: Any, parameter: Any) -> bool:
    weight = local(parameter)
    whole, first_row = (parameter, 0) if weight is parameter else gathered_copy(module, parameter)
    if not has_transpose(whole) or weight._data is None:
        return False
    transposed = whole._transpose.movedim(0, -1)
    return not transposed[first_row : first_row + len(weight._data)].equal(weight._data)
