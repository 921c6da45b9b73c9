"""All that a layer remembers beside its buffers. It keeps this as `_fp8_records`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from ..format.state import Values
from ..job import current_job
from ..scale_updates.buffers import Meta
from ..scale_updates.evaluation import Role, Training
from ..scale_updates.registration import Registration
from .last_load import LastLoad
from .lifecycle import Lifecycle, Phase


class Parked(NamedTuple):
    """The recipe states of an operation while it runs outside FP8, where it must have none."""

    metas: dict[str, Meta | None] | None
    quantizers: dict[str, list[Any]] | None
    # Whether they only live on for its FP8 weights. Otherwise its next FP8 pass takes them up.
    is_discarded: bool


@dataclasses.dataclass(eq=False)
class Records:
    """Each record is written only by the module that defines it, or that its comment names."""

    lifecycle: Lifecycle = dataclasses.field(default_factory=Lifecycle)
    last_load: LastLoad = dataclasses.field(default_factory=LastLoad)
    registration: Registration = dataclasses.field(default_factory=Registration)
    training: Training = dataclasses.field(default_factory=Training)
    # The identity of the job in which the layer was built or copied. It never changes.
    built_in: object = dataclasses.field(default_factory=lambda: current_job().identity)
    # op_state.py
    parked: Parked | None = None
    # tied_weights.py: until the first pass after a load, the positions of the FP8 weights that are
    # tied to another layer; and during a set-up, those weights with the quantizers that they keep.
    tied_positions: tuple[int, ...] = ()
    ties: tuple[tuple[torch.Tensor, Any], ...] = ()

    def as_plain_data(self) -> Values:
        """Return what a copy or a pickle of the layer takes along, which `copies.py` restores.

        Users keep such pickles. So a key may be added, but one that changes needs a migration.
        """
        lifecycle = self.lifecycle
        if lifecycle.copied is not None:
            return lifecycle.copied
        load = self.last_load.load_of_weights
        backlog = self.registration.backlog
        return {
            "has_run": lifecycle.phase is Phase.RUNNING,
            "waiting": None if lifecycle.waiting is None else lifecycle.waiting.to_dict(),
            "is_initial": lifecycle.phase is Phase.INITIALIZED,
            "name": self.last_load.name,
            "lacks_state": load is not None and load.has_weights,
            "is_copy": self.registration.is_copy,
            "missed": None if backlog is None else backlog.missed(),
            "was_loaded": self.registration.was_loaded(),
            "trains": self.training.trains(),
            "may_train": self.training.role is Role.MAY_TRAIN,
            "parked": None if self.parked is None else tuple(self.parked),
        }

    # A subclass with its own `__getstate__` pickles this very object, and so this class's path.

    def __getstate__(self) -> Values:
        return self.as_plain_data()

    def __setstate__(self, plain: Values) -> None:
        vars(self).update(vars(Records()))
        self.lifecycle.copy(plain)
