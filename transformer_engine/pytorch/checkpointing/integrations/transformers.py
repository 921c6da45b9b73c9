"""The callback that makes the Trainer of Transformers save and load FP8 state apart."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from ..format.layout import EXTRA_STATE
from . import callbacks
from .extra_passes import keep_states
from .state_apart import FILE, layers_in, load_fp8_state, save_fp8_state

if TYPE_CHECKING:
    from transformers import TrainerCallback, TrainerState, TrainingArguments


class _Transformers(callbacks.Callback):
    def __init__(self) -> None:
        self.checkpoint: str | os.PathLike[str] | None = None
        # State that was loaded before its layer existed.
        self.early: dict[str, object] = {}

    def on_init_end(self, *_: object, model: Module, **__: object) -> None:
        self.hook = model.register_load_state_dict_pre_hook(self._hold_back)

    def _hold_back(self, model: Module, state_dict: dict[str, object], *_: object) -> None:
        """Accelerate converts the layers only after the load, which then has no place for state."""
        modules = dict(model.named_modules())
        for key in [key for key in state_dict if key.endswith(f".{EXTRA_STATE}")]:
            if type(modules.get(key.rpartition(".")[0])) in (torch.nn.Linear, torch.nn.LayerNorm):
                self.early[key] = state_dict.pop(key)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: Module, **__: object
    ) -> None:
        self.remove_hook()
        early = self.early
        self.early = {}
        if not state.global_step:
            return
        given = filter(None, (self.checkpoint, args.resume_from_checkpoint))
        folders = [*(Path(str(folder)) for folder in given), _checkpoint_folder(args, state)]
        folder = next((folder for folder in folders if _was_resumed(folder, state)), None)
        if folder is not None:
            load_fp8_state(model, folder)
        else:
            for key, layer in layers_in(model).items():
                if key in early:
                    layer.module.set_extra_state(early[key])
        if args.eval_on_start:
            self.put_back = keep_states(model)

    on_epoch_begin = callbacks.Callback.undo_passes
    on_train_end = callbacks.Callback.remove_hook

    def on_save(
        self, args: TrainingArguments, state: TrainerState, *_: object, model: Module, **__: object
    ) -> None:
        # A hyperparameter search saves elsewhere, and does not tell its callbacks where.
        if not state.is_hyper_param_search:
            save_fp8_state(model, _checkpoint_folder(args, state))


def _checkpoint_folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}")


def _was_resumed(folder: Path, state: TrainerState) -> bool:
    """Trainer does not say which folder it has loaded, and this one may be another run's."""
    if not all((folder / name).exists() for name in (FILE.format(0), "trainer_state.json")):
        return False
    saved = json.loads((folder / "trainer_state.json").read_text(encoding="utf-8"))
    # They are compared as text, since a loss may be NaN.
    return all(repr(saved[k]) == repr(getattr(state, k)) for k in ("global_step", "log_history"))


def trainer_callback(checkpoint: str | os.PathLike[str] | None = None) -> TrainerCallback:
    """Make Transformers' ``Trainer`` resume exactly with Accelerate's FP8, or with a PEFT adapter.

    It adds each rank's FP8 state to every checkpoint, and loads it when training resumes.

    .. code-block:: python

        trainer = Trainer(model, args, callbacks=[te.trainer_callback()])
        trainer.train(resume_from_checkpoint=True)

    Parameters
    ----------
    checkpoint : str or os.PathLike, optional
        The folder that the run resumes from. It is needed only if that is neither in
        ``args.output_dir`` nor named by ``args.resume_from_checkpoint``.
    """
    callback = callbacks.build(_Transformers, "transformers", "TrainerCallback")
    callback.checkpoint = checkpoint
    return callback
