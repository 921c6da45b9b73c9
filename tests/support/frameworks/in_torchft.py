"""torchft's PGTransport, with which a replica heals one that has started anew."""

import torch
import torch.distributed as dist
from torchft.checkpointing.pg_transport import PGTransport

from support.frameworks.model import Model, adam, batch
from support.gpu_job import PATIENCE


def heal(run, model, optimizer):
    """Rank 0 stands for the replica that has survived."""
    transport = PGTransport(dist.new_group(backend="gloo"), PATIENCE, torch.device("cpu"))
    if dist.get_rank() == 0:
        load(model, optimizer, torch.load(run.checkpoint))
        transport.send_checkpoint([1], run.first_step, state_of(model, optimizer), PATIENCE)
    else:
        load(model, optimizer, transport.recv_checkpoint(0, "", run.first_step, PATIENCE))


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(model, optimizer, state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def train(run):
    """The replicas begin with one seed, and get the same batches, so they stay the same."""
    model = Model(run.device, run.control)
    optimizer = adam(model)
    if run.first_step:
        heal(run, model, optimizer)
    for step in run.steps:
        model(batch(step, 0, run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoint = run.checkpoint_after(step)
        if checkpoint and dist.get_rank() == 0:
            torch.save(state_of(model, optimizer), checkpoint)
    return model
