"""What the trainers' remedies are made of, and that a run which needs none hears nothing."""

import contextlib
import copy
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from transformer_engine.pytorch.checkpointing.integrations.lightning import lightning_callback
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import assert_same, live_values
from support.frameworks.model import Model, adam, batch, results_of
from support.gpu_job import kernels_for

DEVICE = "cuda" if torch.cuda.is_available() and te.is_fp8_available() else "cpu"
OPTIMIZERS = {
    "AdamW": adam,
    "momentum": lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters()),
    "FusedAdam": lambda model: te.optimizers.FusedAdam(model.parameters()),
}


@pytest.fixture(autouse=True)
def kernels():
    with kernels_for(DEVICE), warnings.catch_warnings():
        warnings.simplefilter("error", te.InexactResumeWarning)
        yield
    FP8GlobalStateManager.reset()


def new_job():
    FP8GlobalStateManager.reset()
    return Model(DEVICE, control=False)


def train(model, optimizer, steps):
    for step in steps:
        model(batch(step, 0, DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()


def copy_weights(model, saved):
    """As a framework does that never calls the layers' own load."""
    for name, weight in model.named_parameters():
        weight.data.copy_(saved[name])


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_that_resumes_alone_warns_at_its_first_step(build):
    model = new_job()
    train(model, optimizer := build(model), range(3))
    saved, model = optimizer.state_dict(), new_job()
    optimizer = build(model)
    optimizer.load_state_dict(saved)
    with pytest.warns(te.InexactResumeWarning, match="te.load_fp8_state") as caught:
        train(model, optimizer, [3])
    assert [warning.category for warning in caught].count(te.InexactResumeWarning) == 1
    train(model, optimizer, [4, 5])


def test_the_step_that_initialises_an_optimizer_is_no_resume_and_hides_none():
    model = new_job()
    get_optimizer_state_dict(model, optimizer := adam(model))
    train(model, optimizer, range(3))
    saved, model = get_optimizer_state_dict(model, optimizer), new_job()
    set_optimizer_state_dict(model, optimizer := adam(model), saved)
    with pytest.warns(te.InexactResumeWarning, match="optimizer"):
        train(model, optimizer, [3])


def test_an_optimizer_without_state_hides_none():
    model = new_job()
    train(model, optimizer := adam(model), range(3))
    saved, model = optimizer.state_dict(), new_job()
    (optimizer := adam(model)).load_state_dict(saved)
    model(batch(3, 0, DEVICE)).backward()
    torch.optim.SGD(model.head.parameters()).step()
    with pytest.warns(te.InexactResumeWarning, match="optimizer"):
        optimizer.step()


@pytest.mark.parametrize("warms_up_in_bf16", [False, True])
def test_an_optimizer_that_is_rebuilt_within_a_run_is_no_resume(warms_up_in_bf16):
    (model := new_job()).plain = warms_up_in_bf16
    first = adam(model)
    for step in range(3):
        with te.autocast(enabled=False) if warms_up_in_bf16 else contextlib.nullcontext():
            train(model, first, [step])
    model.plain = False
    second = adam(model)
    second.load_state_dict(first.state_dict())
    train(model, second, [3, 4])


def test_frozen_layers_that_are_loaded_in_parts_or_copied_have_their_state():
    model = new_job()
    model.blocks[1].requires_grad_(False)
    train(model, optimizer := adam(model), range(3))
    weights, saved, model = copy.deepcopy(model.state_dict()), optimizer.state_dict(), new_job()
    model.blocks[1].requires_grad_(False)
    for part in ("blocks", "head"):
        model.load_state_dict({k: v for k, v in weights.items() if part in k}, strict=False)
    teacher, optimizer = copy.deepcopy(model), adam(model)
    optimizer.load_state_dict(saved)
    teacher(batch(3, 0, DEVICE))
    train(model, optimizer, [3, 4])


@pytest.mark.parametrize("source", ["folder", "file"])
def test_state_that_is_loaded_apart_resumes_exactly(source, tmp_path):
    model = new_job()
    train(model, optimizer := adam(model), range(3))
    te.save_fp8_state(model, tmp_path / "folder")
    saved = {"model": model.state_dict(), "adam": optimizer.state_dict(), "config": Path("config")}
    torch.save(saved, tmp_path / "file")
    train(model, optimizer, [3, 4])
    expected, model = results_of(model), new_job()
    saved = torch.load(tmp_path / "file", weights_only=False)
    copy_weights(model, saved["model"])
    optimizer = adam(model)
    optimizer.load_state_dict(saved["adam"])
    # The wrapper's name is in no checkpoint.
    wrapped = torch.nn.ModuleDict({"_orig_mod": model})
    te.load_fp8_state(wrapped, tmp_path / source, *(["model", False] if source == "file" else []))
    train(model, optimizer, [3, 4])
    for kind in ("weights", "scales"):
        torch.testing.assert_close(results_of(model)[kind], expected[kind], rtol=0, atol=0)


def test_a_source_without_state_is_not_passed_over_in_silence(tmp_path):
    model = new_job()
    with pytest.raises(FileNotFoundError, match="fp8_state_0.pt"):
        te.load_fp8_state(model, tmp_path)
    te.save_fp8_state(model.blocks, tmp_path)
    te.load_fp8_state(model, tmp_path)
    with pytest.warns(te.InexactResumeWarning, match="without FP8 state"):
        train(model, adam(model), [0])


def test_the_entry_point_imports_nothing_for_a_job_without_transformer_engine():
    script = """
import sys
from importlib.metadata import entry_points
for package in ("lightning.pytorch", "pytorch_lightning"):
    factory = entry_points(group=f"{package}.callbacks_factory")["transformer_engine"].load()
    assert factory() == []
assert not {"torch", "transformer_engine"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_lightning_resumes_from_a_full_file_with_a_path_among_its_hyperparameters(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    model = new_job()
    train(model, adam(model), range(3))
    expected = live_values(model)
    file = tmp_path / "last.ckpt"
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": {"data": Path("data")}}, file)
    # This strategy loads only the parameters of such a file, and then calls the callbacks.
    strategy = pl.strategies.ModelParallelStrategy()
    trainer = types.SimpleNamespace(strategy=strategy, ckpt_path=file)
    model = new_job()
    lightning_callback("lightning.pytorch").on_load_checkpoint(trainer, model, {})
    assert_same(live_values(model), expected)
