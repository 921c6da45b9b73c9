"""Warn when a rank loads another rank's state in place of its own, and have rank 0 warn too.

If rank 0 has saved alone, it loads its own state, and cannot see that anything is lost. But most
launchers show only its output. No collective can tell it, as any rank may load alone. So the others
leave a note in the job's store, and rank 0 looks for one now and then. Neither waits for the other.
"""

from __future__ import annotations

import contextlib

import torch.distributed as dist

from ..format.state import FP8State, ranks_in_job, this_rank
from ..job import current_job, moment
from ..scale_updates.backlog import fingerprint
from ..warnings import LOST_RANKS, ONLY_RANK_0, has_warned, warn_once

_NOTE = "transformer_engine/loaded_state_of_rank_0"
# Rank 0 looks at each of so many autocasts after its load, and then ever more rarely.
_CLOSE_WATCH = 32


def check(state: FP8State, title: str) -> None:
    """Called for each loaded state that may have differed between ranks, with its layer's title."""
    is_rank_0s = state.rank == 0 and state.world_size == ranks_in_job() > 1
    if state.may_be_another_ranks():
        if is_rank_0s and not has_warned(LOST_RANKS, at=moment()):
            # A store that is gone or made up must not fail a load.
            with contextlib.suppress(RuntimeError):
                _store().set(_NOTE, str(fingerprint(state)))
        warn_once(LOST_RANKS, title)
    elif is_rank_0s and this_rank() == 0 and not state.per_rank:
        job = current_job()
        job.states_of_rank_0[fingerprint(state)] = title
        job.chances_to_ask = 0


def ask_other_ranks() -> None:
    """Called when an FP8 autocast is entered."""
    job = current_job()
    if not job.states_of_rank_0:
        return
    job.chances_to_ask += 1
    is_power_of_two = job.chances_to_ask.bit_count() == 1
    if job.chances_to_ask > _CLOSE_WATCH and not is_power_of_two:
        return
    title = None
    with contextlib.suppress(RuntimeError, ValueError):
        if _store().check([_NOTE]):
            title = job.states_of_rank_0.get(int(_store().get(_NOTE)))
        if title is not None:
            _store().delete_key(_NOTE)
    if title is not None:
        job.states_of_rank_0.clear()
        warn_once(ONLY_RANK_0, title)


def _store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
