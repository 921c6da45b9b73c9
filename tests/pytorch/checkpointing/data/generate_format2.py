"""Record format version 2 on the CPU: PYTHONPATH=../../.. python generate_format2.py FOLDER

Samples are frozen. Those in format-2/ are from release dcp.5, with torch 2.15.

FORM.pt is a trained model's state dict in each form, dcp/ is the same in DCP, and live.pt holds the
model's scales and amax histories. every-key.pt holds one state that has every optional key: in each
form, and as the dict that they must all decode to.
"""

import dataclasses
import os
import sys
from pathlib import Path

os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_BIAS_GELU_NVFUSION="0")

import torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402
from transformer_engine.pytorch.checkpointing.format import forms  # noqa: E402

from support.cpu_training import live_values, train  # noqa: E402
from support.emulated_kernels import emulated_kernels  # noqa: E402
from support.frozen_samples import recorded_model  # noqa: E402

folder = Path(sys.argv[1])
folder.mkdir()
with emulated_kernels():
    torch.manual_seed(0)
    model = train(recorded_model(), DelayedScaling(amax_history_len=16, margin=1))
    torch.save(live_values(model), folder / "live.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "dcp")
    for form in forms.FORMATS:
        with te.extra_state_format(form):
            torch.save(model.state_dict(), folder / f"{form}.pt")

    state = dataclasses.replace(
        forms.decode(model[0].get_extra_state()),
        missed_updates=(2, 1),
        world_size=8,
        may_differ=True,
        per_rank=True,
        rank=3,
        same_on=(1, 8, 2),
        update_is_due=True,
        trains=True,
        is_copy=True,
        discarded=True,
        weight_scale_inv=(0.125,),
        tied_weights=(0,),
    )
    samples = {
        "tensor": forms.to_tensor(state),
        "pickle": forms.to_pickle(state, num_gemms=1),
        "dict": (2, forms.with_checksum(state.to_dict())),
    }
    torch.save((samples, state.to_dict()), folder / "every-key.pt")
