"""Warn at the save about scales that have stopped being updated.

A module that returns to delayed scaling from another recipe gets new buffers, and the updates go on
reaching the old ones. That is a fault of the uninterrupted run, which a resume does not repeat.
"""

import dataclasses

from .. import activity
from ..save_warning import warn_once_per_save
from ..state import FP8State
from .lifecycle import Phase
from .owner import Owner, after_snapshot
from .registration import REGISTERED_SCALE_KEY, will_register_anew


@dataclasses.dataclass
class _LastSaved:
    """When a module that has state was last saved, and one that has left delayed scaling."""

    with_state: tuple[int, ...] = ()
    without: tuple[int, ...] = ()


@after_snapshot.add
def _warn(owner: Owner, state: FP8State | None) -> FP8State | None:
    if _has_stopped_updating(owner, has_state=state is not None):
        warn_once_per_save(
            "stopped",
            f"The FP8 scales of a {owner.title('')} stop being updated when it returns to delayed"
            " scaling from another recipe, which a resumed run does not repeat, so this checkpoint"
            " will not resume exactly. Change the recipe only by resuming into a newly built"
            " model.",
        )
    return state


def _has_stopped_updating(owner: Owner, has_state: bool) -> bool:
    last, now, metas = activity.shared(_LastSaved), activity.moment(), owner.metas()
    if has_state:
        last.with_state = now
    registered = metas[0].get(REGISTERED_SCALE_KEY) if metas else None
    if registered is not None and owner.phase is not Phase.WAITING and "scaling_fwd" in metas[0]:
        if not has_state:
            last.without = now
        elif registered is not getattr(metas[0]["scaling_fwd"], "scale", None):
            return not will_register_anew(owner)
    # The resume notices that state is lacking, unless other modules have some.
    return last.with_state == last.without == now
