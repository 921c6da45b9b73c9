"""These tests use real modules and real DCP on the CPU. qa/test.sh hides any GPU from them."""

import pytest
import torch
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.emulated_kernels import emulated_kernels

# Tests fork their ranks, which a thread pool does not survive.
torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def kernels():
    with emulated_kernels():
        yield


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.delenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", raising=False)
    monkeypatch.delenv("NVTE_EXTRA_STATE_FORMAT", raising=False)
    FP8GlobalStateManager.reset()
    yield
    FP8GlobalStateManager.reset()
