"""Tell whether FP8 training has gone on between two moments."""

import dataclasses
from typing import TypeVar

from ..quantization import FP8GlobalStateManager

Shared = TypeVar("Shared")
Moment = tuple[int, ...]


@dataclasses.dataclass
class Counts:
    """Since the process started."""

    # Updates of the scales: forward, backward.
    updates: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    # Entries into an autocast that uses FP8 state, and exits from any.
    autocasts: int = 0
    optimizer_steps: int = 0
    # Whether the latest outermost autocast was entered in FP8 and with gradients.
    trains_in_autocast: bool = False


counts = Counts()


def moment() -> Moment:
    """A value that changes with every FP8 pass."""
    return (*counts.updates, counts.autocasts)


def is_update_due() -> bool:
    """Whether a training pass has run in an autocast that is still open."""
    own = FP8GlobalStateManager.quantization_state
    return own.autocast_depth > 0 and counts.trains_in_autocast and not own.is_first_fp8_module


def shared(kind: type[Shared], anew: bool = False) -> Shared:
    """The one object of a class that lives in the global FP8 state, and is reset with it."""
    objects = FP8GlobalStateManager.quantization_state.checkpointing
    if anew or kind not in objects:
        objects[kind] = kind()
    return objects[kind]
