"""A hand-written DCP loop, which lays its checkpoints out as one of the frameworks does."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import Model, OptimizerState, adam, batch, shard


def folders(layout, weights, optimizer):
    """The state dict in each DCP folder of a checkpoint."""
    return {
        "torchtitan": {".": {**weights, "optimizer": optimizer}},
        "fabric": {".": {"model": weights, "optimizer": optimizer}},
        "accelerate": {
            "pytorch_model_fsdp_0": {"model": weights},
            "optimizer_0": {"optimizer": optimizer},
        },
    }[layout]


def train(run, layout):
    model = shard(Model(run.device, run.control), run.device)
    optimizer = adam(model)
    moments = OptimizerState(model, optimizer)
    if run.first_step:
        weights = get_model_state_dict(model)
        states = folders(layout, weights, moments)
        for name, state in states.items():
            dcp.load(state, checkpoint_id=run.folder / f"step-{run.first_step}" / name)
        if layout == "torchtitan":
            weights = {key: states["."][key] for key in weights}
        set_model_state_dict(model, weights)
    for step in run.steps:
        model(batch(step, dist.get_rank(), run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            checkpoint = run.folder / f"step-{step + 1}"
            for name, state in folders(layout, get_model_state_dict(model), moments).items():
                dcp.save(state, checkpoint_id=checkpoint / name)
            if layout == "fabric" and dist.get_rank() == 0:
                torch.save({}, checkpoint / "meta.pt")
    return model
