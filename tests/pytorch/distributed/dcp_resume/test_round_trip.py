"""The run of issue #1860: FSDP2, delayed scaling, and DCP with its default planners.

As a script, it is one rank of that run: test_round_trip.py {train,resume,drop} FOLDER
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling

from support import gpu_job


def run_rank(phase, folder):
    rank, ranks = gpu_job.join()
    torch.manual_seed(phase != "train")
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    model = torch.nn.Sequential(*(te.TransformerLayer(256, 256, 2, **options) for _ in range(2)))
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, recipe = torch.optim.AdamW(model.parameters()), DelayedScaling()

    def step(number):
        torch.manual_seed(ranks * number + rank)
        batch = torch.randn(128, 2, 256, device="cuda", dtype=torch.bfloat16)
        with te.autocast(recipe=recipe):
            loss = (model(batch) - batch.roll(1, 0)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    for number in range(4) if phase == "train" else ():
        step(number)
    weights, moments = get_state_dict(model, optimizer)
    if phase == "drop":
        weights = {key: value for key, value in weights.items() if "_extra_state" not in key}
    state = {"model": weights, "optimizer": moments}
    if phase == "train":
        dcp.save(state, checkpoint_id=folder / "checkpoint")
    else:
        dcp.load(state, checkpoint_id=folder / "checkpoint")
        set_state_dict(
            model,
            optimizer,
            model_state_dict=weights,
            optim_state_dict=moments,
            options=StateDictOptions(strict=phase == "resume"),
        )
    torch.save([step(number) for number in range(4, 8)], folder / f"{phase}-{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="training in FP8 needs a GPU")
def test_the_losses_are_those_of_the_uninterrupted_run(tmp_path):
    def losses(phase):
        command = gpu_job.torchrun(2, __file__, phase, tmp_path)
        subprocess.run(command, env={**os.environ, **gpu_job.ENVIRONMENT}, check=True)
        return [torch.load(tmp_path / f"{phase}-{rank}.pt") for rank in range(2)]

    expected = losses("train")
    assert losses("resume") == expected
    assert losses("drop") != expected


if __name__ == "__main__":
    run_rank(sys.argv[1], Path(sys.argv[2]))
