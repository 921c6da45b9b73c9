"""Accelerate's save_state and load_state."""

import contextlib
import os
from unittest import mock

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import RECIPE, Model, adam, batch


@contextlib.contextmanager
def allow_fsdp(run, fsdp):
    """Accelerate shards only where it finds GPUs, although FSDP2 runs on the CPU too."""
    with contextlib.ExitStack() as patches:
        if run.device == "cpu":
            # Otherwise it is "cpu:0" on several ranks, to which torch.load cannot map.
            patches.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"))
        if fsdp and run.device == "cpu":
            found = ("gloo", DistributedType.MULTI_GPU)
            patches.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=found)
            )
        yield


def switch_fp8_on():
    """As `accelerate launch --mixed_precision fp8 --fp8_backend te` does."""
    os.environ.update(ACCELERATE_MIXED_PRECISION="fp8", ACCELERATE_FP8_BACKEND="TE")
    os.environ.update(ACCELERATE_FP8_AMAX_HISTORY_LEN=str(RECIPE.amax_history_len))


def train(run, fsdp, switch=False):
    if switch:
        switch_fp8_on()
    plugin = fsdp and FullyShardedDataParallelPlugin(
        fsdp_version=2,
        state_dict_type=fsdp,
        reshard_after_forward=True,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
    )
    with allow_fsdp(run, fsdp):
        accelerator = Accelerator(fsdp_plugin=plugin)
    assert accelerator.is_fsdp2 == bool(fsdp)
    model = Model(run.device, run.control, plain=switch)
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
