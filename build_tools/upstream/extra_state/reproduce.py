"""The steps of NVIDIA/TransformerEngine#1860: train in FP8 under FSDP2, save with DCP, and resume.

    torchrun --nproc-per-node 2 reproduce.py save FOLDER
    torchrun --nproc-per-node 2 reproduce.py resume FOLDER

Without the pull request, the second command fails with "Size mismatch". With it, the losses after
the resume are those of the run that went on, bit for bit. The ranks may share one GPU.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling

SIZE = 64
RECIPE = DelayedScaling()


def join_job() -> None:
    rank = int(os.environ["RANK"])
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl")


def build_model(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    # The recipe is known at construction, so the script needs none of the new public names.
    with te.autocast(recipe=RECIPE):
        model = torch.nn.Sequential(te.LayerNormMLP(SIZE, SIZE), te.Linear(SIZE, SIZE))
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: torch.nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> list[float]:
    losses = []
    for step in steps:
        torch.manual_seed(100 * step + dist.get_rank())
        batch = torch.randn(32, SIZE, device="cuda")
        with te.autocast(recipe=RECIPE):
            loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def save(folder: Path) -> None:
    model = build_model(seed=0)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, range(5))
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    torch.save(train(model, optimizer, range(5, 10)), folder / f"losses{dist.get_rank()}.pt")


def resume(folder: Path) -> None:
    model = build_model(seed=1)
    optimizer = torch.optim.AdamW(model.parameters())
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    losses = train(model, optimizer, range(5, 10))
    expected = torch.load(folder / f"losses{dist.get_rank()}.pt")
    if losses != expected:
        sys.exit(f"The losses are {losses}, and should be {expected}.")
    print(f"The losses are equal bit for bit: {losses}")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("save", "resume"):
        sys.exit(__doc__)
    join_job()
    command = save if sys.argv[1] == "save" else resume
    command(Path(sys.argv[2]))
    dist.destroy_process_group()
