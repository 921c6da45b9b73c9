"""Tell whether FP8 training has gone on between two moments."""

import dataclasses
from typing import Any, TypeVar

from ..quantization import FP8GlobalStateManager, autocast_hooks, update_hooks
from .hooks import Before

Shared = TypeVar("Shared")


@dataclasses.dataclass
class Counts:
    """Since the process started."""

    # Updates of the scales: forward, backward.
    updates: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    autocasts: int = 0


counts = Counts()
before_autocast = Before()  # (recipe, amax group), for an autocast that uses FP8 state
before_update = Before()  # (), when every registered module is about to be updated


def moment() -> tuple[int, ...]:
    """A value that changes with every FP8 pass."""
    return (*counts.updates, counts.autocasts)


def shared(kind: type[Shared], anew: bool = False) -> Shared:
    """The one object of a class that lives in the global FP8 state, and is reset with it."""
    objects = FP8GlobalStateManager.quantization_state.checkpointing
    if anew or kind not in objects:
        objects[kind] = kind()
    return objects[kind]


def _begin_autocast(recipe: Any, group: Any) -> None:
    before_autocast.run(recipe, group)
    counts.autocasts += 1


def _begin_update(forward: bool) -> None:
    before_update.run()
    counts.updates[0 if forward else 1] += 1


autocast_hooks.append(_begin_autocast)
update_hooks.append(_begin_update)
