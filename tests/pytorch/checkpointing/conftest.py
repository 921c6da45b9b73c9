"""These tests use real modules and real DCP on the CPU, whether or not there is a GPU."""

import os

os.environ["NVTE_TORCH_COMPILE"] = "0"

import pytest  # noqa: E402
import torch  # noqa: E402
from transformer_engine.pytorch.quantization import FP8GlobalStateManager  # noqa: E402
from without_gpu import without_gpu  # noqa: E402

OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"

# Tests fork their ranks, which a thread pool does not survive.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def cpu_modules(monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", "1")
    monkeypatch.delenv(OPT_IN, raising=False)
    monkeypatch.delenv("NVTE_EXTRA_STATE_FORMAT", raising=False)
    FP8GlobalStateManager.reset()
    with without_gpu():
        yield
    FP8GlobalStateManager.reset()
