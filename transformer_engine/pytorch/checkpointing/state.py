"""What the FP8 state of a module holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Any

import torch

FORMAT_VERSION = 1
# For each direction: the key of its scales, and the key of its amax history.
TENSOR_KEYS = {"fwd": ("scale_fwd", "amax_history_fwd"), "bwd": ("scale_bwd", "amax_history_bwd")}

Tensors = dict[str, torch.Tensor]


class ExtraStateError(RuntimeError):
    """FP8 state cannot be loaded or saved. The message names the cause and the fix."""


class InexactResumeWarning(UserWarning):
    """A run that is resumed from this checkpoint may differ from the uninterrupted one.

    ``warnings.simplefilter("error", te.InexactResumeWarning)`` makes every such warning fatal.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class FP8State:
    """The delayed-scaling state of one module. Outside this package, it is a plain dict."""

    # The kind of module that saved it, such as "Linear". Old pickles do not say.
    module: str | None
    recipe: dict[str, Any]
    # The forward and backward updates that it is behind by, or None if it takes no part in them.
    missed_updates: tuple[int, ...] | None
    world_size: int
    # Whether other ranks may have held other values, and whether this copy is known to be ours.
    may_differ: bool
    per_rank: bool
    tensors: Tensors

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> FP8State:
        """Undo `to_dict`."""
        values = {name: saved[name] for name in cls.__annotations__ if name != "tensors"}
        return cls(**values, tensors=tensors_in(saved))

    def plain_values(self) -> dict[str, Any]:
        """Everything but the tensors."""
        values = {"version": FORMAT_VERSION, **vars(self), "recipe": dict(self.recipe)}
        del values["tensors"]
        return values

    def to_dict(self) -> dict[str, Any]:
        """What `get_extra_state` returns."""
        return self.plain_values() | self.tensors

    def has_waiting_amaxes(self, ignored_slots: Container[int] = ()) -> bool:
        """Whether row 0 of a history holds amaxes that have not been reduced across ranks yet."""
        for direction, (_, key) in TENSOR_KEYS.items():
            row = self.tensors[key].cpu().numpy()[0].tolist() if key in self.tensors else ()
            ignored = ignored_slots if direction == "fwd" else ()
            if any(row) and any(amax for slot, amax in enumerate(row) if slot not in ignored):
                return True
        return False

    def may_be_another_ranks(self) -> bool:
        """Whether the ranks may have differed, and nothing vouches for this copy."""
        return self.may_differ and self.world_size > 1 and not self.per_rank


def tensors_in(saved: dict[str, Any]) -> Tensors:
    """The scales and amax histories in a dict, in their fixed order."""
    return {key: saved[key] for keys in TENSOR_KEYS.values() for key in keys if key in saved}


def ranks_in_job() -> int:
    """The number of ranks in this job."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
