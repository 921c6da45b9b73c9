"""Set the process up before any test file imports Transformer Engine."""

import os
from pathlib import Path

import torch

# The scripts that tests start import the support package too.
_paths = [os.getenv("PYTHONPATH"), str(Path(__file__).parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

if torch.cuda.device_count() == 0:
    # Upstream reads these at its import, and its compiled functions cannot run on emulated kernels.
    os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_BIAS_GELU_NVFUSION="0")
    # The first backward pass starts a thread for each GPU, after which no forked rank can make
    # one. Fake tensors make a GPU up, so that first pass has to come before them.
    torch.ones(1, requires_grad=True).sum().backward()
