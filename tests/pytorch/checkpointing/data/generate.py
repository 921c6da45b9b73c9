"""Record a sample checkpoint on a GPU: torchrun --nproc-per-node 2 generate.py FOLDER [current]

Samples are frozen: add a folder for each new format version, and never regenerate one.
format-1/ is from the release that introduced it. stock-2.21/ holds the same model and steps from
Transformer Engine 2.21.0, under delayed and under current scaling. All are from an H100.
format-1/resaved.pt is full.pt, loaded and saved by a release that writes states as OrderedDict.

FOLDER gets dcp/ (model and AdamW under FSDP2), full.pt (the gathered model) and live.pt (the scales
and amax histories, read straight off rank 0's modules). A release with the planners adds tensor.pt
(full.pt in the tensor form), and per-rank/ and per-rank-live.pt from after a pass under no_grad.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
)
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling


def live_values():
    op = model[2][0]._fp8_metas
    metas = {"0": model[0].fp8_meta, "1": model[1].fp8_meta, "2.0": op["forward"] | op["backward"]}
    return {
        f"{name}.{field}_{way}": getattr(meta[f"scaling_{way}"], field).cpu()
        for name, meta in metas.items()
        for way in ("fwd", "bwd")
        for field in ("scale", "amax_history")
    }


def forward():
    with te.autocast(recipe=recipe):
        return model(torch.randn(32, 32, device="cuda"))


def save(value, name):
    if dist.get_rank() == 0:
        torch.save(value, folder / name)


folder, current = Path(sys.argv[1]), sys.argv[2:] == ["current"]
recipe = Float8CurrentScaling() if current else DelayedScaling(amax_history_len=16, margin=1)
os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
torch.cuda.set_device(0)
dist.init_process_group("cpu:gloo,cuda:nccl")
torch.manual_seed(0)
model = torch.nn.Sequential(
    te.Linear(32, 32), te.LayerNormMLP(32, 32), te.ops.Sequential(te.ops.BasicLinear(32, 32))
)
fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cuda", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())
for _ in range(5):
    forward().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()

weights, moments = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "dcp")
gathered = StateDictOptions(full_state_dict=True, cpu_offload=True)
save(get_model_state_dict(model, options=gathered), "full.pt")
if not current:
    save(live_values(), "live.pt")
if not current and hasattr(te, "TESavePlanner"):
    with te.extra_state_format("tensor"):
        save(get_model_state_dict(model, options=gathered), "tensor.pt")
    with torch.no_grad():
        forward()
    state = {"model": get_model_state_dict(model)}
    dcp.save(state, checkpoint_id=folder / "per-rank", planner=te.TESavePlanner())
    per_rank = [None, None]
    dist.all_gather_object(per_rank, live_values())
    save(per_rank, "per-rank-live.pt")
dist.destroy_process_group()
