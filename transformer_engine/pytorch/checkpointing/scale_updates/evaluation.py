"""An evaluation of a layer that trains leaves no trace in its FP8 state, on any number of ranks.

An evaluation is a pass in ``eval()`` mode, in an autocast that was entered without gradients. On
stock its amaxes wait for the next update. They differ between the ranks, which a save on rank 0
cannot hold, and a resumed job lacks them if the evaluation came after the save. So row 0 of the
history is put back when the outermost autocast ends.

A layer that has never trained may be a teacher, whose scales can come from nothing but its
evaluations. It keeps their amaxes, as on stock.
"""

from __future__ import annotations

import dataclasses
import enum
import weakref

import torch

from ..job import current_job


class Role(enum.Enum):
    """What is known about whether a layer trains."""

    UNTRAINED = enum.auto()
    # It was loaded with the state of a layer that had trained, and has not trained here yet.
    MAY_TRAIN = enum.auto()
    # It might have trained, but stayed in eval() mode after an evaluation, which it then kept.
    TAKEN_FOR_TEACHER = enum.auto()
    # It has run under delayed scaling with gradients.
    TRAINS = enum.auto()
    # A CUDA graph has captured its training pass. No load changes that, as no replay is reported.
    GRAPHED = enum.auto()


_MAY_TRAIN = (Role.TRAINS, Role.GRAPHED, Role.MAY_TRAIN)


@dataclasses.dataclass
class _Evaluation:
    module: weakref.ref[torch.nn.Module]
    history: torch.Tensor
    amaxes_before: torch.Tensor
    # The slots of FP8 weights. No pass writes to them, and a cast may before the trace is removed.
    weight_slots: list[int]

    def amaxes_without_trace(self) -> torch.Tensor:
        for slot in self.weight_slots:
            self.amaxes_before[slot] = self.history[0, slot]
        return self.amaxes_before


@dataclasses.dataclass(eq=False)
class Training:
    """Whether a layer trains, and the evaluation whose trace is still in its buffers."""

    role: Role = Role.UNTRAINED
    _evaluation: _Evaluation | None = None

    def trains(self) -> bool:
        """Whether the layer has trained in this job."""
        return self.role in (Role.TRAINS, Role.GRAPHED)

    def is_graphed(self) -> bool:
        """Whether a CUDA graph has captured the layer's training pass."""
        return self.role is Role.GRAPHED

    def may_train(self) -> bool:
        """Whether the layer has trained, in this job or in the one that saved it."""
        return self.role in _MAY_TRAIN

    def amaxes_before_evaluation(self) -> torch.Tensor | None:
        """Return what a save holds in row 0 of the forward history, if that is not the buffer's."""
        return None if self._evaluation is None else self._evaluation.amaxes_without_trace()

    def has_trace(self) -> bool:
        """Whether the buffers hold the amaxes of an evaluation that may yet be undone."""
        return self._evaluation is not None

    def note_new_values(self) -> None:
        """Called when a load has overwritten the buffers."""
        self._evaluation = None
        if self.role is Role.TAKEN_FOR_TEACHER:
            self.role = Role.UNTRAINED

    def note_checkpoint(self, had_trained: bool, is_known_teacher: bool) -> None:
        """Called for a state from a checkpoint, with whether the layer that saved it had trained.

        A layer that is known to be a teacher stays one, though it is given its student's state.
        """
        if self.role is Role.GRAPHED:
            return
        if not had_trained:
            self.role = Role.UNTRAINED
        elif self.role is Role.UNTRAINED and not is_known_teacher:
            self.role = Role.MAY_TRAIN

    def note_copied(self, trains: bool, may_train: bool) -> None:
        """Called on the new record of a copy, with what was known of its original."""
        if trains:
            self.role = Role.TRAINS
        elif may_train:
            self.role = Role.MAY_TRAIN

    def forget(self) -> None:
        """Called when an operation discards its state, as an empty one does not say who trains."""
        self._evaluation = None
        self.note_checkpoint(had_trained=False, is_known_teacher=False)

    def note_training_pass(self) -> None:
        """Called before a pass with gradients under delayed scaling."""
        if not self.trains():
            self.role = Role.TRAINS
            self._undo()

    def note_train_mode(self) -> None:
        """Called by `train()`, and before a pass in that mode. An evaluation's trace goes now."""
        self._undo()

    def note_graph(self) -> None:
        """Called before a CUDA graph captures the layer's training pass."""
        self.role = Role.GRAPHED
        self._undo()

    def note_evaluation(
        self,
        module: torch.nn.Module,
        history: torch.Tensor | None,
        weight_amaxes: list[torch.Tensor],
    ) -> None:
        """Called before a pass in eval() mode without gradients.

        Args:
            module: The layer.
            history: Its forward history, if it has one.
            weight_amaxes: Where casts to its FP8 weights leave their amaxes.
        """
        job = current_job()
        if history is None or job.autocast_has_gradients:
            return
        offsets = [(a.data_ptr() - history.data_ptr()) // history.itemsize for a in weight_amaxes]
        slots = [offset for offset in offsets if 0 <= offset < history.shape[1]]
        # It is written to later, perhaps outside inference mode.
        with torch.inference_mode(False):
            amaxes = history[0].clone()
        self._evaluation = _Evaluation(weakref.ref(module), history, amaxes, slots)
        (job.evaluated if self.trains() else job.evaluated_after_load).add(self)

    def _undo(self) -> None:
        if self._evaluation is not None:
            self._evaluation.history[0] = self._evaluation.amaxes_without_trace()
        self._evaluation = None

    def _decide(self) -> None:
        """A teacher that was loaded with a student's state shows itself by staying in eval()."""
        if self._evaluation is None:
            return
        module = self._evaluation.module()
        if module is not None and not module.training and self.role is Role.MAY_TRAIN:
            self.role = Role.TAKEN_FOR_TEACHER
            self._evaluation = None
        self._undo()


def after_outermost_autocast() -> None:
    """Remove the traces from the layers that have trained in this job."""
    evaluated = current_job().evaluated
    while evaluated:
        evaluated.pop()._undo()


def before_update() -> None:
    """Settle the layers that were evaluated between their load and their first training pass."""
    evaluated = current_job().evaluated_after_load
    while evaluated:
        evaluated.pop()._decide()
