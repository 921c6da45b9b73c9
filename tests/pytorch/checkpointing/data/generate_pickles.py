"""Record a release's pickles on the CPU: PYTHONPATH=../../.. python generate_pickles.py FOLDER

Samples are frozen. Those in format-1/ are from release dcp.2, with torch 2.11.

pickle.pt is format-1/full.pt in the pickle form. waiting.pt is a whole model that has loaded a
state and not run, and running.pt one that has run since. Each holds the model, and its scales and
amax histories.
"""

import os
import sys
from pathlib import Path

os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_UNFUSED_FP8_UPDATE="1")

import torch  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402

from support.cpu_training import live_values, new_process, train  # noqa: E402
from support.frozen_samples import DATA, picklable_model, recorded_model  # noqa: E402
from support.without_gpu import without_gpu  # noqa: E402

folder = Path(sys.argv[1])
with without_gpu():
    model = recorded_model()
    model.load_state_dict(torch.load(DATA / "format-1/full.pt"))
    with te.extra_state_format("pickle"):
        torch.save(model.state_dict(), folder / "pickle.pt")

    state, model = train(picklable_model()).state_dict(), picklable_model()
    new_process()
    model.load_state_dict(state)
    torch.save((model, live_values(model)), folder / "waiting.pt")
    del train(model, seeds=[3])[1].test_fuser
    torch.save((model, live_values(model)), folder / "running.pt")
