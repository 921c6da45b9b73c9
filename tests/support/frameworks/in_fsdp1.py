"""FullyShardedDataParallel, with each of our layers as a unit of its own."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from support.frameworks.model import Model, batch


def save(model, checkpoint, files):
    if files == "sharded":
        dcp.save(get_model_state_dict(model), checkpoint_id=checkpoint)
        return
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save(state, checkpoint)


def load(model, run, files):
    options = StateDictOptions(strict=not run.control)
    if files == "sharded":
        state = get_model_state_dict(model)
        dcp.load(state, checkpoint_id=run.checkpoint)
    else:
        options.full_state_dict = True
        state = torch.load(run.checkpoint)
    set_model_state_dict(model, state, options=options)


def train(run, files):
    net = Model(run.device, run.control)
    model = FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy({te.Linear}),
        device_id=torch.device("cuda", 0) if run.device == "cuda" else torch.device("cpu"),
        use_orig_params=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if run.first_step:
        load(model, run, files)
    for step in run.steps:
        model(batch(step, dist.get_rank(), run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if checkpoint := run.checkpoint_after(step):
            save(model, checkpoint, files)
    return net
