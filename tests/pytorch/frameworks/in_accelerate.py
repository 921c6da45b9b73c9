"""Accelerate's save_state and load_state."""

import contextlib
import os
from unittest import mock

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from framework_cases import SAVE_EVERY
from framework_model import Model, adam, batch


@contextlib.contextmanager
def allow_fsdp(run):
    """Accelerate shards only where it finds GPUs, although FSDP2 runs on the CPU too."""
    with contextlib.ExitStack() as patches:
        if run.device == "cpu" and "WORLD_SIZE" in os.environ:
            found = ("gloo", DistributedType.MULTI_GPU)
            patches.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"))
            patches.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=found)
            )
        yield


def train(run, fsdp):
    plugin = fsdp and FullyShardedDataParallelPlugin(
        fsdp_version=2,
        state_dict_type=fsdp,
        reshard_after_forward=True,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
    )
    with allow_fsdp(run):
        accelerator = Accelerator(fsdp_plugin=plugin)
    assert accelerator.is_fsdp2 == bool(fsdp)
    model = Model(run.device, run.control)
    model, optimizer = accelerator.prepare(model, adam(model))
    if run.first_step:
        accelerator.load_state(run.folder / f"step-{run.first_step}")
    for step in run.steps:
        accelerator.backward(model(batch(step, accelerator.process_index, run.device)))
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            accelerator.save_state(run.folder / f"step-{step + 1}")
    return model
