"""DeepSpeed's save_checkpoint and load_checkpoint, under ZeRO."""

import importlib
import os

import torch.distributed as dist

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import Model, adam, batch

# With a GPU, its import starts CUDA, so there it has to wait until after the fork.
if not os.environ["CUDA_VISIBLE_DEVICES"]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    # Otherwise it would compile collectives over shared memory.
    importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False


def train(run, stage):
    deepspeed = importlib.import_module("deepspeed")
    model = Model(run.device, run.control)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
            # By default, weights as small as these stay whole on every rank.
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
    if run.first_step:
        assert engine.load_checkpoint(str(run.folder), f"step-{run.first_step}")[0]
    for step in run.steps:
        engine.backward(engine(batch(step, dist.get_rank(), run.device)))
        engine.step()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            engine.save_checkpoint(str(run.folder), f"step-{step + 1}")
    if stage == 3:
        for weight in model.parameters():
            weight.data = weight.ds_tensor
    return model
