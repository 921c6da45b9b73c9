"""torchtitan's checkpoint managers, called in the order in which its trainer calls them."""

import dataclasses
import threading
from unittest import mock

import torch
import torch.distributed as dist
import torchtitan
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import Model, OptimizerState, adam, batch, shard
from support.gpu_job import PATIENCE

if torchtitan.__version__ == "0.2.2":
    from torchtitan.components.checkpoint import CheckpointManager
    from torchtitan.config import Checkpoint as Config
else:
    from torchtitan.components.checkpointer import CheckpointManager

    Config = CheckpointManager.Config

MODES = {"sync": "disabled", "async": "async", "pinned": "async_with_pinned_mem"}


class Nothing:
    """In place of a data loader and a schedule."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def build_torch_checkpointing_manager(run, config, parts):
    from torchtitan.components.checkpointer import torch_checkpointing as backend

    saver = backend._async_save_config()
    # Its process imports PyTorch anew, which may take long on a busy host.
    saver.process_config.subprocess_init_timeout_secs = int(PATIENCE.total_seconds())
    if run.device == "cpu":
        staging = backend.CheckpointStagerConfig(
            use_pinned_memory=False, use_non_blocking_copy=False
        )
        saver = dataclasses.replace(saver, staging_config=staging)
    # Temporary folders may not support direct I/O.
    parts.update(storage_config=backend.LocalFileSystemStorageConfig(use_direct_io=False))
    manager = backend.TorchCheckpointingManager
    with mock.patch.object(backend, "_async_save_config", return_value=saver):
        return manager(manager.Config(**config), ema=None, extra_states={}, **parts)


def build_manager(run, mode, model, optimizer):
    config = {"folder": str(run.folder), "interval": SAVE_EVERY}
    config.update(keep_latest_k=0, load_only=bool(run.first_step))
    parts = {"model_parts": [model], "optimizers": OptimizerState(model, optimizer)}
    parts.update(lr_schedulers=Nothing(), sd_adapter=None)
    if mode == "torch_checkpointing":
        return build_torch_checkpointing_manager(run, config, parts)
    config.update(async_mode=MODES[mode])
    if torchtitan.__version__ == "0.4.0":
        return CheckpointManager(Config(**config), ema=None, extra_states={}, **parts)
    parts.update(dataloader=Nothing(), states={})
    if torchtitan.__version__ == "0.3.0":
        return CheckpointManager(Config(enable=True, **config), **parts)
    return CheckpointManager(checkpoint_config=Config(enable=True, **config), **parts)


def delay_staging(manager, device):
    """Hold the stager's thread until the event is set, as a large model's copies would."""
    # On torch 2.11 a stager cannot be used twice. Without a GPU, it cannot pin or copy ahead.
    if manager.stager is None or torch.__version__ < "2.12":
        on_gpu = device == "cuda"
        manager.stager = DefaultStager(
            StagingOptions(use_pinned_memory=on_gpu, use_non_blocking_copy=on_gpu)
        )
    event = threading.Event()
    manager.stager._staging_executor.submit(event.wait, 60)
    return event


def train(run, mode):
    model = shard(Model(run.device, run.control), run.device)
    optimizer = adam(model)
    manager = build_manager(run, mode, model, optimizer)
    assert manager.load(run.first_step or -1) == bool(run.first_step)
    may_stage = threading.Event()
    for step in run.steps:
        optimizer.zero_grad()
        model(batch(step, dist.get_rank(), run.device)).backward()
        may_stage.set()
        manager.maybe_wait_for_staging()
        optimizer.step()
        if mode == "pinned" and not run.first_step and (step + 1) % SAVE_EVERY == 0:
            may_stage = delay_staging(manager, run.device)
        manager.save(step + 1)
    if manager.save_future:
        manager.save_future.result()
    manager.close()
    return model
