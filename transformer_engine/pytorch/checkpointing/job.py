"""What all the layers of a process share, and how to tell whether training has gone on."""

from __future__ import annotations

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


def optimizer_steps() -> int:
    """A number that rises with every optimizer step of a job that has run delayed scaling."""
    return counts.optimizer_steps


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


@dataclasses.dataclass(eq=False)
class Load:
    """One call of `load_state_dict` or `dcp.load`."""

    moment: Moment = dataclasses.field(default_factory=moment)
    # Whether it has had weights for any layer so far.
    has_weights: bool = False
    # Whether it had weights for the latest layer that has some. A layer without goes with that one.
    covers_layer: bool = True

    def note_layer(self, has_parameters: bool, has_weights: bool) -> None:
        """Called for each layer in turn, with whether the state dict has any of its parameters."""
        self.has_weights |= has_weights
        if has_parameters:
            self.covers_layer = has_weights


class Job:
    """What lasts until the global FP8 state is reset. `current_job` gives the only one."""

    def __init__(self) -> None:
        # Stands for this job where a reference to the job itself would keep its tensors alive.
        self.identity = object()
        self._missing_keys: list[str] | None = None
        self._load = Load()

    def load_in_progress(self, missing_keys: list[str]) -> Load:
        """The present call of `load_state_dict`, which is known by its list of missing keys."""
        if self._missing_keys is not missing_keys or self._load.moment != moment():
            self._missing_keys = missing_keys
            self._load = Load()
        return self._load


def current_job() -> Job:
    """The job's shared state. `FP8GlobalStateManager.reset()` starts a new job."""
    return shared(Job)
