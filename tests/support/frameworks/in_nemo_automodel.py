"""NeMo Automodel's Checkpointer, whose default format drops the FP8 state."""

import torch.distributed as dist
import transformer_engine.pytorch as te
from nemo_automodel.components.checkpoint.checkpointing import Checkpointer, CheckpointingConfig

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import Model, adam, batch, shard


def train(run, save_format, remedy=False):
    model = shard(Model(run.device, run.control), run.device)
    optimizer = adam(model)
    config = CheckpointingConfig(
        checkpoint_dir=run.folder,
        model_save_format=save_format,
        model_cache_dir=run.scratch,
        save_consolidated=False,
    )
    checkpointer = Checkpointer(config, dp_rank=dist.get_rank(), tp_rank=0, pp_rank=0)
    if run.first_step:
        path = f"{run.folder}/step-{run.first_step}"
        checkpointer.load_model(model, f"{path}/model")
        checkpointer.load_optimizer(optimizer, model, path)
        if remedy and not run.control:
            te.load_fp8_state(model, path)
    for step in run.steps:
        model(batch(step, dist.get_rank(), run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            path = f"{run.folder}/step-{step + 1}"
            checkpointer.save_model(model, path)
            checkpointer.save_optimizer(optimizer, model, path)
            if remedy:
                te.save_fp8_state(model, path)
    return model
