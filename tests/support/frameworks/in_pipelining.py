"""torch.distributed.pipelining, whose first step runs the stages once more to find their shapes."""

import contextlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed import pipelining

from support.frameworks.cases import SAVE_EVERY
from support.frameworks.model import RECIPE, TOKENS, Model, batch, loss_of

LARGE = 50.0


class Stage(torch.nn.Module):
    def __init__(self, blocks, autocast):
        super().__init__()
        self.blocks = blocks
        self.autocast = autocast

    def forward(self, x):
        # Shapes are found with zeros or with uninitialised memory. Both become large values, as
        # those of a padding token that no batch has.
        x = torch.where((x.abs() > 1e-20) & (x.abs() < LARGE), x, LARGE)
        with self.autocast():
            return self.blocks(x)


def train(run, static=False, interleaved=False):
    """The interleaved schedule has two stages on each rank, and one autocast around its step."""
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    this_rank_alone = [dist.new_group([each]) for each in range(ranks)][rank]

    def autocast():
        return te.autocast(recipe=RECIPE, amax_reduction_group=this_rank_alone)

    model = Model(run.device, run.control)
    half = batch(0, 0, run.device)[: TOKENS // 2]
    if interleaved:
        modules = [Stage(block, contextlib.nullcontext) for block in model.blocks]
        stages = [
            pipelining.PipelineStage(module, number * ranks + rank, 2 * ranks, half.device)
            for number, module in enumerate(modules)
        ]
        schedule = pipelining.ScheduleInterleaved1F1B(stages, 2, loss_of)
    else:
        shapes = (half.clone().requires_grad_(rank > 0), half.requires_grad_()) if static else ()
        module = Stage(model.blocks, autocast)
        stage = pipelining.PipelineStage(module, rank, ranks, half.device, *shapes)
        schedule = pipelining.ScheduleGPipe(stage, 2, loss_of)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if run.first_step:
        state = {f"rank{rank}": model.state_dict()}
        dcp.load(state, checkpoint_id=run.folder / f"step-{run.first_step}")
        model.load_state_dict(state[f"rank{rank}"])
    for step in run.steps:
        x = batch(step, 0, run.device)
        losses = []
        with autocast() if interleaved else contextlib.nullcontext():
            schedule.step(x) if rank == 0 else schedule.step(target=x, losses=losses)
        model.losses.append(sum(losses, torch.zeros((), device=run.device)).detach())
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            state = {f"rank{rank}": model.state_dict()}
            dcp.save(state, checkpoint_id=run.folder / f"step-{step + 1}")
    return model
