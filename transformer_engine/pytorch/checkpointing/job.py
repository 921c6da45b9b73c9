"""What all the layers of a process share, and how to tell whether training has gone on.

Every other module may import this one, so it imports none of them. That is why `Job` gives the
types of their objects in its comments.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from ..quantization import FP8GlobalStateManager

Moment = tuple[int, ...]


@dataclasses.dataclass
class Counts:
    """What has happened since the process started. A layer may outlive a `Job`, and so do these."""

    # The updates of the scales: forward ones, and backward ones.
    updates: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    # The entries into an autocast that uses FP8 state, and the exits from any autocast.
    autocasts: int = 0
    optimizer_steps: int = 0


counts = Counts()


def moment() -> Moment:
    """Return a value that changes with every FP8 pass, and with every update of the scales."""
    return (*counts.updates, counts.autocasts)


def optimizer_steps() -> int:
    """Return a number that rises with every optimizer step, unless the wraps of PyTorch are off."""
    return counts.optimizer_steps


@dataclasses.dataclass(eq=False)
class Load:
    """One call of `load_state_dict`, `dcp.load` or `load_fp8_state`."""

    moment: Moment = dataclasses.field(default_factory=moment)
    # Whether it has had weights for any layer so far.
    has_weights: bool = False
    # Whether it had weights for the latest layer that has some. A layer without goes with that one.
    covers_layer: bool = True
    # Whether the caller has asked for FP8 state, and so means to resume a run that had some.
    is_resume: bool = False

    def note_layer(self, has_parameters: bool, has_weights: bool) -> None:
        """Called for each layer in turn, with whether the state dict has any of its parameters."""
        self.has_weights |= has_weights
        if has_parameters:
            self.covers_layer = has_weights


class Job:
    """What lasts until the global FP8 state is reset. `current_job` returns the only one.

    Each group of attributes is written by the one module that its first comment names.
    """

    def __init__(self) -> None:
        # This stands for the job where a reference to the job itself would keep its tensors alive.
        self.identity = object()
        self._missing_keys: list[str] | None = None
        self._load = Load()

        # hooks.py: how the latest outermost autocast was entered.
        self.autocast_trains = False
        self.autocast_has_gradients = True

        # warnings.py: the text of each warning so far, with what stands for its load or save.
        self.warnings_given: set[tuple[str, Hashable]] = set()

        # scale_updates/places.py: each `Place` in the global buffers, by the identity of its scale.
        self.places: dict[int, Any] = {}

        # scale_updates/backlog.py: the `Clock` of the latest load.
        self.clock: Any = None

        # scale_updates/roster.py: each `Backlog` of a job with several ranks, in the order of the
        # loads; the autocast keys that have had a meeting; and a `Meeting` for those that need one.
        self.backlogs: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.known_keys: set[str] = set()
        self.meetings: dict[str, Any] = {}

        # scale_updates/evaluation.py: the `Training` of each layer whose evaluation will be undone
        # when the autocast ends, and of each for which the next update will decide that.
        self.evaluated: weakref.WeakSet[Any] = weakref.WeakSet()
        self.evaluated_after_load: weakref.WeakSet[Any] = weakref.WeakSet()

        # layers/loading.py adds to these two, and the module that acts on a layer takes it out.
        # They hold the layers with FP8 weights that have not registered since their load, and the
        # running layers that have been given weights without state.
        self.idle_with_fp8_weights: weakref.WeakKeyDictionary[torch.nn.Module, None]
        self.idle_with_fp8_weights = weakref.WeakKeyDictionary()
        self.running_without_state: weakref.WeakKeyDictionary[torch.nn.Module, None]
        self.running_without_state = weakref.WeakKeyDictionary()

        # layers/idle_weights.py: the number of forward updates when it last looked at those layers.
        self.idle_weights_seen_at = -1

        # layers/lost_ranks.py: the title of each layer whose state other ranks may have loaded in
        # place of their own, by its fingerprint; and how often rank 0 could have asked them since.
        self.states_of_rank_0: dict[int, str] = {}
        self.chances_to_ask = 0

        # integrations/optimizers.py: the steps of all optimizers; their number when the latest FP8
        # pass ran, and its moment; the moment of the last search for layers that a resume has
        # passed over; and the layers that have been searched.
        self.optimizer_steps = 0
        self.steps_before_pass = 0
        self.stepped_at: Moment = ()
        self.searched_at: Moment = ()
        self.searched: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def load_in_progress(self, missing_keys: list[str]) -> Load:
        """Return the present call of `load_state_dict`, known by its list of missing keys."""
        if self._missing_keys is not missing_keys or self._load.moment != moment():
            self._missing_keys = missing_keys
            self._load = Load()
        return self._load


def current_job() -> Job:
    """Return the job's shared state. `FP8GlobalStateManager.reset()` starts a new job."""
    global_state = FP8GlobalStateManager.quantization_state
    if global_state.checkpointing is None:
        global_state.checkpointing = Job()
    return global_state.checkpointing


def is_in_training_autocast() -> bool:
    """Whether an autocast is open whose end will update the scales."""
    is_open = FP8GlobalStateManager.quantization_state.autocast_depth > 0
    return is_open and current_job().autocast_trains


def is_update_due() -> bool:
    """Whether a training pass has run in an autocast that is still open."""
    has_run = not FP8GlobalStateManager.quantization_state.is_first_fp8_module
    return has_run and is_in_training_autocast()
