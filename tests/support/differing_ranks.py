"""Train ranks so that their FP8 state differs, and check that each gets its own back."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformer_engine.common.recipe import DelayedScaling

from support.cpu_training import (
    RECIPE,
    assert_same,
    build,
    fp8_warnings,
    live_values,
    step,
    train,
)

UNREDUCED = DelayedScaling(amax_history_len=4, reduce_amax=False)


KINDS = ("Linear", "LayerNormMLP", "ops.BasicLinear")


def model_of_every_rank():
    torch.manual_seed(0)
    return build(*KINDS)


def train_apart(rank, cause):
    """Train so that the ranks end with different state."""
    seeds, model = range(10 * rank, 10 * rank + 3), model_of_every_rank()
    if cause == "reduce_amax=False":
        return train(model, UNREDUCED, seeds)
    if cause == "small group":
        return train(model, RECIPE, seeds, group=dist.new_subgroups(dist.get_world_size() // 2)[0])
    train(model, RECIPE, seeds)
    if cause == "no-grad pass" or (cause == "no-grad pass on one rank" and rank == 0):
        with torch.no_grad():
            step(model, seed=100 + rank)
    return model


def assert_comes_back(model, folder, **options):
    state = {"model": (twin := build(*KINDS)).state_dict()}
    with fp8_warnings() as warned:
        dcp.load(state, checkpoint_id=folder, **options)
        twin.load_state_dict(state["model"])
    assert_same(live_values(twin), live_values(model))
    assert warned == []
    return live_values(model)["0.amax_history_fwd"]
