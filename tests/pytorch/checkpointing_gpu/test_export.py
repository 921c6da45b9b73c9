"""The Llama example, trained in FP8 with real kernels, exported, and run by Transformers."""

import importlib.util

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.exported_llama import export_llama, losses_in_transformers, train_llama

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)
if not importlib.util.find_spec("transformers"):
    pytest.skip("Transformers is not installed", allow_module_level=True)

HAS_FP8_LOADER = importlib.util.find_spec("compressed_tensors") is not None


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    FP8GlobalStateManager.reset()
    trained = train_llama(folder, {}, steps=100, learning_rate=4e-4)
    FP8GlobalStateManager.reset()
    export_llama(folder, "bf16")
    export_llama(folder, "fp8", "--quantize", "fp8")
    names = ["bf16", "fp8"] if HAS_FP8_LOADER else ["bf16"]
    found = {"trained": trained, **losses_in_transformers(folder, *names)}
    print(found)
    # A model that has learned nothing has a loss of 5.5, whatever is done to its weights.
    assert trained < 3.5
    return found


def test_the_loss_in_bf16(losses):
    assert losses["bf16"] == pytest.approx(losses["trained"], rel=1e-3)


@pytest.mark.skipif(not HAS_FP8_LOADER, reason="compressed-tensors is not installed")
def test_the_loss_in_fp8(losses):
    assert losses["fp8"] == pytest.approx(losses["trained"], rel=1e-2)
    assert losses["fp8"] != losses["bf16"]
