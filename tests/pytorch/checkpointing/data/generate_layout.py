"""Record the keys of ranks on the CPU: PYTHONPATH=../../.. python generate_layout.py FOLDER

Samples are frozen. Those in layout-2/ are from release dcp.4, with torch 2.8, and those in
layout-3/ from dcp.5, with torch 2.7. Each NAME/ is a DCP checkpoint of two ranks that differ, and
NAME-live.pt holds their values. The sample "every-suffix" is new in layout 3.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from transformer_engine.common.recipe import DelayedScaling

from support.cpu_training import live_values, on_ranks, train
from support.emulated_kernels import emulated_kernels
from support.frozen_samples import model_with_every_suffix, recorded_model, tensor_parallel_model

folder = Path(sys.argv[1])


def saved(name, build, rank):
    torch.manual_seed(rank)
    recipe = DelayedScaling(amax_history_len=16, margin=1, reduce_amax=False)
    model = train(build(), recipe, seeds=[rank, 2 + rank])
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / name)
    return model


def per_rank(rank):
    # The other weights are copies.
    return live_values(saved("per-rank", lambda: torch.manual_seed(0) and recorded_model(), rank))


def tensor_parallel(rank):
    model = saved("tensor-parallel", tensor_parallel_model, rank)
    return {"weight": model.weight.detach(), **live_values(model)}


def every_suffix(rank):
    model = saved("every-suffix", model_with_every_suffix, rank)
    return {**dict(model.named_parameters()), **live_values(model)}


torch.set_num_threads(1)
with emulated_kernels():
    torch.save(on_ranks(2, per_rank), folder / "per-rank-live.pt")
    torch.save(on_ranks(2, tensor_parallel), folder / "tensor-parallel-live.pt")
    torch.save(on_ranks(2, every_suffix), folder / "every-suffix-live.pt")
