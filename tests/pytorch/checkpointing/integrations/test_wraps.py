"""PyTorch is wrapped where the docs say, in the way that we expect, and only if that is wanted."""

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te

from support.cpu_training import build, train

DCP = "torch.distributed.checkpoint"
SCHEDULES = "torch.distributed.pipelining.schedules"
# Each function, with the arguments that we read.
WRAPPED = {
    f"{DCP}:DefaultSavePlanner.set_up_planner": {"self", "state_dict"},
    f"{DCP}:DefaultSavePlanner.create_global_plan": {"all_plans"},
    f"{DCP}:DefaultLoadPlanner.set_up_planner": {"self"},
    f"{DCP}:DefaultLoadPlanner.create_local_plan": set(),
    f"{DCP}:DefaultLoadPlanner.load_bytes": {"read_item", "value"},
    f"{DCP}:DefaultLoadPlanner.resolve_tensor": {"read_item"},
    "torch.optim:Optimizer.state_dict": set(),
    "torch.utils._pytree:TreeSpec.flatten_up_to": {"tree"},
    f"{DCP}.state_dict_saver:_stateful_to_state_dict": {"state_dict"},
    f"{DCP}.state_dict_saver:_save_state_dict": {"state_dict", "storage_writer", "planner"},
    f"{DCP}._async_process_executor:_AsyncCheckpointProcess.save": {"staged_state_dict", "planner"},
    f"{DCP}.staging:BlockingAsyncStager.stage": {"state_dict"},
    f"{DCP}.state_dict_loader:_load_state_dict": {"state_dict", "planner"},
    f"{DCP}.state_dict:_maybe_full_or_cpu_state_dict": {"state_dict", "info"},
    f"{DCP}.state_dict:_load_model_state_dict": {"model", "state_dict", "info"},
    f"{DCP}.state_dict:_init_optim_state": {"optim"},
    "torch.serialization:_save": {"obj"},
    f"{SCHEDULES}:PipelineScheduleSingle._initialize_stage": {"self"},
    f"{SCHEDULES}:PipelineScheduleMulti._initialize_stages": {"self"},
}


@pytest.mark.parametrize("path", WRAPPED)
def test_pytorch_has_not_moved_what_we_wrap(path):
    module, name = path.split(":")
    function = resolve_name(path)
    assert function.__code__.co_filename.endswith("integrations/pytorch.py")
    assert WRAPPED[path] <= inspect.signature(function).parameters.keys()
    if "." not in name:
        assert len(re.findall(rf"\b{name}\(", inspect.getsource(sys.modules[module]))) > 1
    assert f"`{name}`" in (Path(__file__).parents[4] / "docs/reference.md").read_text()


def test_what_is_not_ours_is_saved_as_by_pytorch_alone(tmp_path):
    state = {"a": {"state": torch.ones(2, 2), "step": 3}, "b": [torch.ones(1)], 4: "four"}
    ours = dcp.save(state, checkpoint_id=tmp_path / "ours")
    save = inspect.unwrap(dcp.state_dict_saver._save_state_dict)
    plain = save(state, dcp.FileSystemWriter(tmp_path / "plain"), no_dist=True)
    assert (ours.state_dict_metadata, ours.planner_data) == (
        plain.state_dict_metadata,
        plain.planner_data,
    )


class Config(Mapping):
    """It can be pickled, and its item cannot be read."""

    __iter__, __len__ = lambda self: iter(["x"]), lambda self: 1

    def __getitem__(self, key):
        raise ValueError("missing mandatory value")


def test_torch_save_reads_no_object_beside_a_model(tmp_path):
    state = (model := train(build())).state_dict()
    train(model)
    torch.save({"model": state, "config": Config(), "_extra_state": Config()}, tmp_path / "file")
    assert type(torch.load(tmp_path / "file", weights_only=False)["config"]) is Config


SWITCHED_OFF = """
import sys, torch, torch.distributed.checkpoint as dcp, transformer_engine.pytorch as te
from support.cpu_training import *
from support.emulated_kernels import emulated_kernels
from safetensors.torch import load_file
from support.differing_ranks import assert_comes_back, train_apart
from support.ways_to_save import save
from pathlib import Path
from pkgutil import resolve_name

def wrapped():
    files = [resolve_name(path).__code__.co_filename for path in sys.argv[2:]]
    return [file.endswith("integrations/pytorch.py") for file in files]

def run(rank):
    save(model := train_apart(rank, "reduce_amax=False"), sys.argv[1], te.TESavePlanner())
    assert_comes_back(model, sys.argv[1], planner=te.TELoadPlanner())
    if not hasattr(dcp, "HuggingFaceStorageWriter"):
        return
    writer = dcp.HuggingFaceStorageWriter(folder := f"{sys.argv[1]}/safetensors")
    planner = te.TESavePlanner(dedup_save_to_lowest_rank=True)
    with fp8_warnings() as warned:
        dcp.save(model.state_dict(), storage_writer=writer, planner=planner)
    (file,) = Path(folder).glob("*.safetensors")
    assert load_file(file).keys() == model.state_dict().keys() and len(warned) == 1

assert not any(wrapped())
torch.set_num_threads(1)
with emulated_kernels():
    on_ranks(2, run)
te.use_dcp_planners()
assert all(wrapped())
"""


def test_switched_off_the_planners_are_the_explicit_way(tmp_path):
    environment = {**os.environ, "NVTE_USE_DCP_PLANNERS": "0"}
    command = [sys.executable, "-c", SWITCHED_OFF, tmp_path, *WRAPPED]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)


def test_the_package_is_imported_at_the_first_attempt():
    # Upstream swallows an ImportError, such as that of an import circle. A second attempt then
    # works, but the modules that the first has imported are no attributes of the package.
    assert te.quantization and te.tensor and te.optimizers
