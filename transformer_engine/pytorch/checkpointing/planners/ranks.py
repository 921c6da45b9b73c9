"""How a DCP checkpoint records FP8 state that differs between ranks.

Ranks with identical state form a group. The first group's state stands under the usual key, so
that any planner can read the checkpoint. The other groups' states have keys of their own.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from ..entries.making import is_bytes
from ..entries.tensor_entry import TensorEntry
from ..forms.codec import is_wrapped
from ..slots import used_slots
from ..state import TENSOR_KEYS, ExtraStateError, FP8State

LAYOUT_VERSION = 1
# The layout's key in `Metadata.planner_data`, and the prefix of the other groups' keys.
LAYOUT_KEY = "te_rank_state"

Groups = tuple[tuple[int, ...], ...]


@dataclasses.dataclass
class RankLayout:
    """The groups of each ``_extra_state`` key, where there is more than one."""

    world_size: int
    groups: dict[str, Groups]

    def to_plain_data(self) -> dict[str, Any]:
        """Reading DCP's metadata must not need Transformer Engine."""
        return {"version": LAYOUT_VERSION, **vars(self)}

    @classmethod
    def read(cls, metadata: Metadata) -> RankLayout | None:
        """The layout of a checkpoint, if TESavePlanner wrote it."""
        planner_data = metadata.planner_data
        layout = planner_data.get(LAYOUT_KEY) if isinstance(planner_data, dict) else None
        if layout is None:
            return None
        if layout["version"] > LAYOUT_VERSION:
            raise ExtraStateError(
                "A newer TESavePlanner wrote this checkpoint. Upgrade Transformer Engine."
            )
        return cls(layout["world_size"], layout["groups"])


def group_key(key: str, group: int) -> str:
    """The key of a group's state in the checkpoint."""
    return f"{LAYOUT_KEY}.{key}.{group}" if group else key


def is_fp8_state(key: str, value: Any) -> bool:
    """Whether an entry of a flat state dict is what a Transformer Engine module saves."""
    if key != "_extra_state" and not key.endswith("._extra_state"):
        return False
    if isinstance(value, TensorEntry):
        return value.dtype == torch.uint8 and value.dim() == 1
    return is_bytes(value) or is_wrapped(value)


def this_rank() -> int:
    """The rank in the whole job, whichever group of ranks saves the checkpoint."""
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def merge(one: FP8State, other: FP8State) -> FP8State:
    """One state in which no value of either rank overflows: the larger amax, the smaller scale."""
    first, second = one.tensors, other.tensors
    shapes = [{key: [*t.shape] for key, t in tensors.items()} for tensors in (first, second)]
    if shapes[0] != shapes[1]:
        raise ExtraStateError(
            f"its ranks saved states of different shapes, {shapes[0]} and {shapes[1]}, which cannot"
            " be merged. Resume on the ranks that saved it."
        )
    merged = dict(first)
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        if scale_key in first:
            scales = torch.stack([first[scale_key], second[scale_key]])
            # The initial scale of a slot that a rank never used says nothing about its values.
            used = torch.stack([used_slots(first, direction), used_slots(second, direction)])
            merged[scale_key] = torch.where(used, scales, scales.flip(0)).amin(dim=0)
            merged[history_key] = torch.fmax(first[history_key], second[history_key])
    return dataclasses.replace(one, tensors=merged)
