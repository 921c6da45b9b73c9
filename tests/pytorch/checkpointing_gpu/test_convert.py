"""te-checkpoint convert, on what real kernels have made."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.checkpointing.cli.__main__ import main
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from build_tools import stock
from support.converted_runs import resumed, uninterrupted

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

SOURCES = ("dcp", "file.pt")


def converted(source, state):
    destination = source.with_name(f"{source.stem}-{state}.pt")
    assert main(["convert", str(source), str(destination), "--state", state]) == 0
    return destination


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One process of stock resumes the fork's run, and makes a run of its own."""
    ours, theirs = tmp_path_factory.mktemp("fork"), tmp_path_factory.mktemp("stock")
    losses = uninterrupted(ours)
    files = [converted(ours / source, "stock") for source in SOURCES]
    path = os.pathsep.join([str(stock.lay_out(theirs / "site")), os.getenv("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    command = [sys.executable, "-m", "support.converted_runs", theirs, *files]
    subprocess.run(command, env=environment, check=True)
    return SimpleNamespace(losses=losses, stocks=torch.load(theirs / "losses.pt"), folder=theirs)


def test_the_forks_run_resumes_on_stock(runs):
    assert runs.stocks["resumed"] == [runs.losses] * len(SOURCES)


@pytest.mark.parametrize("source", SOURCES)
def test_stocks_run_resumes_in_the_present_form(source, runs):
    assert resumed(converted(runs.folder / source, "present")) == runs.stocks["uninterrupted"]


@pytest.mark.filterwarnings("ignore::transformer_engine.pytorch.InexactResumeWarning")
def test_the_run_needs_its_state(runs):
    assert resumed(converted(runs.folder / "dcp", "drop")) != runs.stocks["uninterrupted"]


def test_a_run_with_fp8_weights_resumes_from_one_file(tmp_path):
    losses = uninterrupted(tmp_path, fp8_weights=True)
    for source in SOURCES:
        assert resumed(converted(tmp_path / source, "present"), fp8_weights=True) == losses


BLOCK_SCALING = te.is_fp8_block_scaling_available
RECIPES = {
    "delayed": (recipes.DelayedScaling, te.is_fp8_available),
    "current": (recipes.Float8CurrentScaling, te.is_fp8_available),
    "tiles": (recipes.Float8BlockScaling, BLOCK_SCALING),
    "rows": (lambda: recipes.Float8BlockScaling(w_block_scaling_dim=1), BLOCK_SCALING),
    "MXFP8": (recipes.MXFP8BlockScaling, te.is_mxfp8_available),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", RECIPES)
def test_dequantized_weights_are_the_kernels_own(name, dtype, tmp_path):
    recipe, is_available = RECIPES[name]
    if not is_available():
        pytest.skip(f"this GPU lacks the recipe: {is_available(return_reason=True)[1]}")
    FP8GlobalStateManager.reset()
    with te.quantized_model_init(recipe=recipe()):
        layer = te.Linear(288, 160, params_dtype=dtype)
    assert isinstance(layer.weight, te.QuantizedTensor)
    with torch.no_grad():
        # Blocks that are mixed up must get other scales.
        layer.weight.copy_(torch.randn(160, 288).cuda() * torch.logspace(-2, 1, 288).cuda())
    torch.save(layer.state_dict(), tmp_path / "file.pt")
    dcp.save(layer.state_dict(), checkpoint_id=tmp_path / "dcp")
    for source in SOURCES:
        plain = torch.nn.Linear(288, 160, dtype=dtype)
        plain.load_state_dict(state := torch.load(converted(tmp_path / source, "drop")))
        assert type(state["weight"]) is torch.Tensor
        assert torch.equal(plain.weight, layer.weight.dequantize().cpu())
