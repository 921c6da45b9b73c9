"""Callbacks for Lightning and Transformers. Each framework is imported when its own is built."""

from __future__ import annotations

import functools
import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from ..format.layout import EXTRA_STATE
from ..scale_updates.evaluation import apply_on_one_rank
from .trainers import FILE, keep_states, layers_in, load_fp8_state, save_fp8_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from transformers import TrainerCallback, TrainerState, TrainingArguments

Module = torch.nn.Module


class _Callback:
    """What goes before a framework's own base class, which `base` names."""

    base: tuple[str, str]
    hook: RemovableHandle | None = None
    put_back: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # A trainer is pickled for the processes that it spawns.
        return _build, (type(self).__bases__[0], *self.base)

    def remove_hook(self, *_: object, **__: object) -> None:
        if self.hook is not None:
            self.hook.remove()
        self.hook = None

    def start_training(self, *_: object, **__: object) -> None:
        self.remove_hook()
        apply_on_one_rank(True)

    def stop_training(self, *_: object, **__: object) -> None:
        self.remove_hook()
        apply_on_one_rank(False)

    def undo_passes(self, *_: object, **__: object) -> None:
        if self.put_back is not None:
            self.put_back()
        self.put_back = None


@functools.cache
def _subclass(ours: type, package: str, name: str) -> type:
    base = getattr(importlib.import_module(package), name)
    return type("TransformerEngineCallback", (ours, base), {"base": (package, name)})


def _build(ours: type, package: str, name: str) -> Any:
    return _subclass(ours, package, name)()


class _Lightning(_Callback):
    trainer: Trainer | None = None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self.remove_hook()
        if str(trainer.precision).startswith("transformer-engine"):
            self.trainer = trainer
            self.hook = pl_module.register_load_state_dict_pre_hook(self._convert_layers)

    def _convert_layers(self, model: Module, state_dict: dict[str, object], *_: object) -> None:
        """Lightning would convert them only after the load, which then has no place for state."""
        if self.trainer and self.trainer.ckpt_path and not layers_in(model):
            if any(key.endswith(EXTRA_STATE) for key in state_dict):
                self.trainer.precision_plugin.convert_module(model)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: object) -> None:
        # From a full file, this strategy loads only parameters and buffers.
        strategy = importlib.import_module(f"{self.base[0]}.strategies").ModelParallelStrategy
        if isinstance(trainer.strategy, strategy) and layers_in(pl_module):
            if os.path.isfile(path := trainer.strategy.broadcast(str(trainer.ckpt_path))):
                load_fp8_state(pl_module, path, "state_dict")

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.ckpt_path:
            self.put_back = keep_states(pl_module)

    on_sanity_check_end = _Callback.undo_passes
    on_fit_start = _Callback.start_training
    on_exception = teardown = _Callback.stop_training


def lightning_callback(package: str) -> object:
    """What the entry point gives to each Trainer of ``lightning.pytorch`` or its twin."""
    return _build(_Lightning, package, "Callback")


class _Transformers(_Callback):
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
        self.start_training()
        early, self.early = self.early, {}
        if not state.global_step:
            return
        given = filter(None, (self.checkpoint, args.resume_from_checkpoint))
        folders = [*(Path(str(folder)) for folder in given), _checkpoint_folder(args, state)]
        if folder := next((folder for folder in folders if _was_resumed(folder, state)), None):
            load_fp8_state(model, folder)
        else:
            for key, own in layers_in(model).items():
                if key in early:
                    own.module.set_extra_state(early[key])
        if args.eval_on_start:
            self.put_back = keep_states(model)

    on_epoch_begin = _Callback.undo_passes
    on_train_end = _Callback.stop_training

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
    # As text, since a loss may be NaN.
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
    callback = _build(_Transformers, "transformers", "TrainerCallback")
    callback.checkpoint = checkpoint
    return callback
