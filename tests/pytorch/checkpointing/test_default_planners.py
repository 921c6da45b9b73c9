"""te.use_dcp_planners(), which cannot be undone, and so runs in processes of its own."""

import io
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    assert_same,
    build,
    dcp_load,
    fp8_warnings,
    live_values,
    on_ranks,
    step,
    train,
)
from safetensors.torch import save_file
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

SAVES = {
    "no planner": dcp.save,
    "the default": lambda *a, **k: dcp.save(*a, **k, planner=DefaultSavePlanner()),
    "cached": lambda *a, **k: dcp.save(
        *a, **k, planner=DefaultSavePlanner(enable_plan_caching=True)
    ),
    "thread": lambda *a, **k: dcp.async_save(*a, **k).result(),
    "process": (
        lambda *a, **k: dcp.async_save(
            *a, **k, async_checkpointer_type=AsyncCheckpointerType.PROCESS
        ).result()
    ),
}


@pytest.mark.parametrize("save, form", [*((save, "dict") for save in SAVES), ("thread", "tensor")])
def test_an_evaluation_before_the_save_resumes_exactly(save, form, tmp_path):
    def run(rank):
        # The saving processes meet here.
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        te.use_dcp_planners()
        te.use_dcp_planners()
        model = build()
        cached = {"model": model.state_dict()} if form == "tensor" else None
        for number in range(2):
            train(model)
            with torch.no_grad():
                step(model, seed=rank)
            with fp8_warnings() as warned:
                state = cached or {"model": model.state_dict()}
                SAVES[save](state, checkpoint_id=tmp_path / str(number))
                twin = dcp_load(build(), tmp_path / str(number), DefaultLoadPlanner())
            assert_same(live_values(twin), live_values(model))
            assert warned == []
        return live_values(model)["0.amax_history_fwd"]

    assert not torch.equal(*on_ranks(2, run))


def test_subclasses_and_state_dicts_without_fp8_work_as_before(tmp_path):
    class Renaming(DefaultSavePlanner):
        def __init__(self, prefix):
            super().__init__()
            self.prefix = prefix

        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner({self.prefix: state_dict}, storage_meta, is_coordinator)

    def run(rank):
        state = {"a": {"state": torch.full((2, 2), float(rank)), "step": 3}, "b": [torch.ones(1)]}
        before = dcp.save(state, checkpoint_id=tmp_path / "before")
        te.use_dcp_planners()
        after = dcp.save(state, checkpoint_id=tmp_path / "after")
        assert after.state_dict_metadata == before.state_dict_metadata
        assert after.planner_data == before.planner_data

        assert type(planner := Renaming("mine")) is Renaming
        dcp.save(state, checkpoint_id=tmp_path / "renamed", planner=planner)
        loaded = {"mine": {"a": {"step": 0}, "b": [torch.zeros(1)], "absent": 1}}
        planner = DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(loaded, checkpoint_id=tmp_path / "renamed", planner=planner)
        assert loaded == {"mine": {"a": {"step": 3}, "b": [1], "absent": 1}}

    on_ranks(2, run)


def test_nothing_changes_until_it_is_asked_for():
    assert type(DefaultSavePlanner()) is DefaultSavePlanner


def test_the_environment_variable():
    script = "import torch.distributed.checkpoint as dcp, transformer_engine.pytorch;"
    script += (
        "print(type(dcp.DefaultSavePlanner()).__name__, type(dcp.DefaultLoadPlanner()).__name__)"
    )
    environment = {**os.environ, "NVTE_USE_DCP_PLANNERS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split()[-2:] == ["TESavePlanner", "TELoadPlanner"]


PLAIN_SAVES = {
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "async": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "staged by the writer": (
        lambda state, path: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(path)
        ).result()
    ),
    "torch.save": lambda state, path: torch.save(state, io.BytesIO()),
    "safetensors": lambda state, path: save_file(state, f"{path}{torch.distributed.get_rank()}"),
}


@pytest.mark.parametrize(
    "save, form",
    [(s, f) for s in PLAIN_SAVES for f in ("dict", "tensor") if (s, f) != ("safetensors", "dict")],
)
def test_a_save_that_keeps_one_ranks_state_warns_if_they_differ(save, form, tmp_path):
    def run(rank):
        model, counts = train(build()), []
        for evaluates in (False, True):
            with torch.set_grad_enabled(not evaluates):
                step(model, seed=rank)
            with fp8_warnings() as warned, te.extra_state_format(form):
                PLAIN_SAVES[save](model.state_dict(), tmp_path / str(evaluates))
            assert all("te.use_dcp_planners()" in text for text in warned)
            counts.append(len(warned))
        return counts

    quiet, after_evaluation = zip(*on_ranks(2, run))
    # DCP shows the dict form only to the rank that writes it.
    assert quiet == (0, 0) and max(after_evaluation) == 1
