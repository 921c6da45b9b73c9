"""The callback that te_lightning_callbacks.py adds to every Trainer of Lightning."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from torch.nn import Module

from ..format.layout import EXTRA_STATE
from . import callbacks
from .extra_passes import keep_states
from .state_apart import layers_in, load_fp8_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class _Lightning(callbacks.Callback):
    trainer: Trainer | None = None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self.remove_hook()
        if str(trainer.precision).startswith("transformer-engine"):
            self.trainer = trainer
            self.hook = pl_module.register_load_state_dict_pre_hook(self._convert_layers)

    def _convert_layers(self, model: Module, state_dict: dict[str, object], *_: object) -> None:
        """Lightning would convert them only after the load, which then has no place for state."""
        if self.trainer is None or not self.trainer.ckpt_path or layers_in(model):
            return
        if any(key.endswith(EXTRA_STATE) for key in state_dict):
            self.trainer.precision_plugin.convert_module(model)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: object) -> None:
        # From a full file, this strategy loads only parameters and buffers.
        strategy = importlib.import_module(f"{self.base[0]}.strategies").ModelParallelStrategy
        if not isinstance(trainer.strategy, strategy) or not layers_in(pl_module):
            return
        path = trainer.strategy.broadcast(str(trainer.ckpt_path))
        if os.path.isfile(path):
            # The file may hold any hyperparameter, such as a Path. Lightning has just read all of
            # it, so it either is trusted or has passed `weights_only=True`.
            load_fp8_state(pl_module, path, "state_dict", weights_only=False)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.ckpt_path:
            self.put_back = keep_states(pl_module)

    on_sanity_check_end = callbacks.Callback.undo_passes
    on_fit_start = callbacks.Callback.remove_hook
    on_exception = callbacks.Callback.remove_hook
    teardown = callbacks.Callback.remove_hook


def lightning_callback(package: str) -> object:
    """Return a callback for a Trainer of ``lightning.pytorch`` or of ``pytorch_lightning``."""
    return callbacks.build(_Lightning, package, "Callback")
