"""Let Megatron-Core load a checkpoint that has no FP8 state, such as a converted one.

Megatron-Core hands DCP each state as the bytes of a list, under a key that names its shard. So the
planner sees no entry there, and would fail on the missing key.
"""

from __future__ import annotations

import io
import pickle
import re

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner

from ..format.forms import decode, no_state
from ..format.layout import EXTRA_STATE
from ..format.state import ExtraStateError
from ..state_dict.entry import Entry, Outcome

_STATE_KEY = re.compile(rf"(^|\.){EXTRA_STATE}\d*/shard_[\d.]+_[\d.]+$")


def leave_out_absent_states(planner: DefaultLoadPlanner) -> None:
    """Keep the FP8 states that the checkpoint lacks out of the plan, and hand them back as absent.

    Call it when the planner has been set up. The layers then load as they do without their keys.
    """
    if planner.metadata is None:
        return
    absent = {}
    for key, value in planner.state_dict.items():
        if isinstance(value, io.BytesIO) and key not in planner.metadata.state_dict_metadata:
            if _STATE_KEY.search(key) and (count := _count_fp8_states(value)):
                absent[key] = [_absent_entry() for _ in range(count)]
    if absent:
        planner.state_dict = {k: v for k, v in planner.state_dict.items() if k not in absent}
        planner.original_state_dict.update(absent)


def _count_fp8_states(serialized: io.BytesIO) -> int:
    """Return the length of the model's own list of states, or 0 if any is not just FP8 state."""
    try:
        states = torch.load(
            io.BytesIO(serialized.getvalue()), map_location="cpu", weights_only=True
        )
        if not all(isinstance(state, torch.Tensor) for state in states):
            return 0
        for state in states:
            decode(state)
    except (ExtraStateError, pickle.UnpicklingError):
        return 0
    return len(states)


def _absent_entry() -> Entry:
    entry = no_state().as_subclass(Entry)
    entry.outcome = Outcome.ABSENT
    return entry
