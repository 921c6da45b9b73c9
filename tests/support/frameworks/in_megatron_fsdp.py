"""Megatron-FSDP, whose state dicts have no FP8 state."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from support.doc_snippets import run_snippet
from support.frameworks.model import Block, Model, batch

PAGE = "docs/frameworks.md"


@contextlib.contextmanager
def streams_for(device):
    """It overlaps its collectives on CUDA streams, which the CPU's stand in for."""
    with contextlib.ExitStack() as patches:
        if device == "cpu":
            stand_ins = {name: mock.MagicMock() for name in ("Stream", "Event", "stream")}
            stand_ins.update(current_stream=mock.MagicMock())
            patches.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        yield


def train(run, remedy=False):
    with streams_for(run.device):
        return train_sharded(run, remedy)


def train_sharded(run, remedy):
    net = Model(run.device, run.control)
    mesh = init_device_mesh(run.device, (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    model, optimizer = fully_shard(
        net,
        torch.optim.SGD(net.parameters(), lr=0.1),
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[Block],
        device=torch.device(run.device),
    )
    if run.first_step and remedy and not run.control:
        run_snippet(PAGE, "dcp.load(state", dcp=dcp, model=model, folder=run.checkpoint)
    elif run.first_step:
        state = model.state_dict()
        dcp.load(state, checkpoint_id=run.checkpoint)
        model.load_state_dict(state, strict=False)
    for step in run.steps:
        model(batch(step, dist.get_rank(), run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if checkpoint := run.checkpoint_after(step):
            run_snippet(PAGE, "dcp.save(model", dcp=dcp, model=model, folder=checkpoint)
    return net
