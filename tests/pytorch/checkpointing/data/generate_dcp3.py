"""Record release dcp.3 on the CPU: PYTHONPATH=../../.. python generate_dcp3.py FOLDER

Samples are frozen. Those in dcp.3/ are from that release and its tests' helpers, with torch 2.8.

Each PHASE.pt holds a whole model, and its scales and amax histories. per-rank/ is a DCP checkpoint
of two ranks that differ, and per-rank-live.pt holds their values.
"""

import os
import sys
from pathlib import Path

os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_UNFUSED_FP8_UPDATE="1")

import torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402

from support.cpu_training import bf16_pass, live_values, new_process, on_ranks, train  # noqa: E402
from support.frozen_samples import picklable_model, recorded_model  # noqa: E402
from support.without_gpu import without_gpu  # noqa: E402

folder = Path(sys.argv[1])


def loaded(state):
    new_process()
    (model := picklable_model()).load_state_dict(state, strict=False)
    return model


def record(phase, model):
    vars(model[1]).pop("test_fuser", None)
    torch.save((model, live_values(model)), folder / f"{phase}.pt")


def save_ranks(rank):
    recipe = DelayedScaling(amax_history_len=16, margin=1, reduce_amax=False)
    model = train(recorded_model(), recipe, seeds=[rank, 2 + rank])
    state = {"model": model.state_dict()}
    dcp.save(state, checkpoint_id=folder / "per-rank", planner=te.TESavePlanner())
    return live_values(model)


torch.set_num_threads(1)
with without_gpu():
    state = train(picklable_model()).state_dict()
    record("waiting", loaded(state))
    record("behind", train(loaded(state), seeds=[3], skip=["0"]))
    record("running", train(loaded(state), seeds=[3]))
    bf16_pass(model := train(loaded(state), seeds=[3]))
    record("discarded", model)
    record("lacking", loaded({key: value for key, value in state.items() if "weight" in key}))
    torch.save(on_ranks(2, save_ranks), folder / "per-rank-live.pt")
