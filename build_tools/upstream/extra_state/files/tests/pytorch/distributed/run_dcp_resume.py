"""FP8 training under FSDP2 resumes exactly from DCP. Launched by test_dcp_resume.py."""

import contextlib
import datetime
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

fp8_available, reason_for_no_fp8 = te.is_fp8_available(return_reason=True)
pytestmark = pytest.mark.skipif(not fp8_available, reason=reason_for_no_fp8)

HIDDEN_SIZE = 64
RECIPE = DelayedScaling(amax_history_len=16)


@pytest.fixture(scope="module")
def mesh() -> Iterator[DeviceMesh]:
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() < world_size:
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl", timeout=datetime.timedelta(seconds=60))
    yield init_device_mesh("cuda", (world_size,))
    dist.destroy_process_group()


@pytest.fixture
def path(mesh: DeviceMesh, tmp_path: Path) -> Path:
    """The same directory on all ranks."""
    paths = [tmp_path]
    dist.broadcast_object_list(paths)
    return paths[0]


def build(mesh: DeviceMesh, seed: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """A model that has not run, as in a new process."""
    FP8GlobalStateManager.reset()
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        te.TransformerLayer(HIDDEN_SIZE, HIDDEN_SIZE, 4, hidden_dropout=0, attention_dropout=0),
        te.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
    )
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def train(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    steps: range,
    recipe: DelayedScaling = RECIPE,
    group: dist.ProcessGroup | None = None,
) -> list:
    """The output of each step. Each rank has its own data."""
    outputs = []
    for step in steps:
        torch.manual_seed(100 * step + dist.get_rank())
        with te.autocast(recipe=recipe, amax_reduction_group=group):
            output = model(torch.randn(16, 2, HIDDEN_SIZE, device="cuda"))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach().clone())
    return outputs


def get_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))


@contextlib.contextmanager
def inexact_resume_warnings() -> Iterator[list]:
    found: list = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found.extend(warning for warning in caught if warning.category is te.InexactResumeWarning)


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> bool:
    """Load a checkpoint, and return whether any rank was warned."""
    te.initialize_fp8_state(model, RECIPE)
    state = get_state(model, optimizer)
    with inexact_resume_warnings() as warned:
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, **state)
    return on_any_rank(bool(warned))


def on_any_rank(condition: bool) -> bool:
    conditions = [False] * dist.get_world_size()
    dist.all_gather_object(conditions, condition)
    return any(conditions)


@pytest.mark.parametrize("mode", ["sync", "async", "async_with_writer"])
def test_resume_is_exact(mode: str, mesh: DeviceMesh, path: Path) -> None:
    model, optimizer = build(mesh, seed=0)
    train(model, optimizer, range(3))
    state = get_state(model, optimizer)
    if mode == "sync":
        dcp.save(state, checkpoint_id=path)
    elif mode == "async":
        dcp.async_save(state, checkpoint_id=path).result()  # type: ignore
    else:
        dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path)).result()  # type: ignore
    expected = train(model, optimizer, range(3, 6))

    model, optimizer = build(mesh, seed=1)
    assert not resume(model, optimizer, path)
    torch.testing.assert_close(train(model, optimizer, range(3, 6)), expected, rtol=0, atol=0)


def test_resume_differs_without_extra_state(mesh: DeviceMesh, path: Path) -> None:
    """Shows that the comparison above depends on the FP8 state."""
    model, optimizer = build(mesh, seed=0)
    train(model, optimizer, range(3))
    dcp.save(get_model_state_dict(model), checkpoint_id=path)
    (expected,) = train(model, optimizer, range(3, 4))

    model, optimizer = build(mesh, seed=1)
    weights = {k: v for k, v in get_model_state_dict(model).items() if "_extra_state" not in k}
    dcp.load(weights, checkpoint_id=path)
    model.load_state_dict(weights, strict=False)
    assert not torch.equal(train(model, optimizer, range(3, 4))[0], expected)


def test_full_state_dict_from_rank_0(mesh: DeviceMesh) -> None:
    model, optimizer = build(mesh, seed=0)
    train(model, optimizer, range(3))
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    expected = train(model, optimizer, range(3, 4))

    model, optimizer = build(mesh, seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    torch.testing.assert_close(train(model, optimizer, range(3, 4)), expected, rtol=0, atol=0)


def test_ranks_that_differ_resume_exactly_or_warn(mesh: DeviceMesh, path: Path) -> None:
    recipe = DelayedScaling(amax_history_len=16, reduce_amax=False)
    model, optimizer = build(mesh, seed=0)
    train(model, optimizer, range(3), recipe)
    dcp.save(get_state(model, optimizer), checkpoint_id=path)
    (expected,) = train(model, optimizer, range(3, 4), recipe)

    model, optimizer = build(mesh, seed=1)
    warned = resume(model, optimizer, path)
    (output,) = train(model, optimizer, range(3, 4), recipe)
    assert warned == on_any_rank(not torch.equal(output, expected))


@pytest.mark.parametrize("cause", ["no_reduction", "smaller_group", "evaluation", None])
def test_state_of_another_rank_warns_if_it_may_differ(cause: str | None, mesh: DeviceMesh) -> None:
    recipe = DelayedScaling(amax_history_len=16, reduce_amax=cause != "no_reduction")
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    group = groups[dist.get_rank()] if cause == "smaller_group" else None
    FP8GlobalStateManager.reset()
    module = te.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
    train(module, torch.optim.AdamW(module.parameters()), range(2), recipe, group)
    if cause == "evaluation":
        with torch.no_grad(), te.autocast(recipe=recipe):
            module(torch.randn(16, HIDDEN_SIZE, device="cuda"))

    of_rank_0 = [module.get_extra_state()]
    dist.broadcast_object_list(of_rank_0)
    with inexact_resume_warnings() as warned:
        te.Linear(HIDDEN_SIZE, HIDDEN_SIZE).set_extra_state(of_rank_0[0])
    assert bool(warned) == (cause is not None and dist.get_rank() != 0)
