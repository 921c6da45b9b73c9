"""FP8 weights load from DCP with another sharding. Launched by test_dcp_fp8_weights.py."""

import datetime
import os
import pickle
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformer_engine.common.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Recipe,
)
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

ROWS = 256
COLUMNS = 512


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


@pytest.fixture(params=[DelayedScaling, Float8CurrentScaling, Float8BlockScaling])
def recipe(request: pytest.FixtureRequest) -> Recipe:
    is_blockwise = request.param is Float8BlockScaling
    check = te.is_fp8_block_scaling_available if is_blockwise else te.is_fp8_available
    available, reason = check(return_reason=True)
    if not available:
        pytest.skip(reason)
    FP8GlobalStateManager.reset()
    return request.param()


def build(recipe: Recipe, mesh: DeviceMesh | None = None) -> te.Linear:
    """A layer with new random FP8 weights, sharded if there is a mesh."""
    device = "cuda" if mesh is None else "meta"
    with te.quantized_model_init(recipe=recipe):
        layer = te.Linear(COLUMNS, ROWS, bias=False, params_dtype=torch.bfloat16, device=device)
    if mesh is not None:
        fully_shard(layer, mesh=mesh)
        layer.reset_parameters()
    return layer


def load(layer: te.Linear, path: Path) -> te.Linear:
    state_dict = {"weight": layer.state_dict()["weight"]}
    dcp.load(state_dict, checkpoint_id=path, planner=te.TELoadPlanner())
    layer.load_state_dict(state_dict, strict=False)
    return layer


@torch.no_grad()
def gather(layer: te.Linear) -> torch.Tensor:
    """The values of a sharded weight."""
    shard = layer.weight.to_local().dequantize()
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    return torch.cat(shards)


def random_weight() -> torch.Tensor:
    """The same on all ranks. Its quarters have different amaxes."""
    torch.manual_seed(0)
    weight = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda")
    weight[: ROWS // 2] *= 3
    weight[:, : COLUMNS // 2] *= 5
    return weight


def assert_has_weight(layer: te.Linear, recipe: Recipe, expected: torch.Tensor) -> None:
    torch.testing.assert_close(layer.weight.dequantize(), expected, rtol=0, atol=0)

    # The backward pass reads the column-wise data. With this gradient, it returns the weight.
    x = torch.ones_like(expected, requires_grad=True)
    with te.autocast(recipe=recipe):
        y = layer(x)
    y.backward(torch.eye(ROWS, dtype=y.dtype, device=y.device))
    torch.testing.assert_close(x.grad, expected)


def test_same_sharding(recipe: Recipe, mesh: DeviceMesh, path: Path) -> None:
    layer = build(recipe, mesh)
    dcp.save(layer.state_dict(), checkpoint_id=path)
    loaded = load(build(recipe, mesh), path)
    torch.testing.assert_close(gather(loaded), gather(layer), rtol=0, atol=0)


def test_fp8_shards_into_whole_weight(recipe: Recipe, mesh: DeviceMesh, path: Path) -> None:
    torch.manual_seed(dist.get_rank())
    layer = build(recipe, mesh)
    dcp.save(layer.state_dict(), checkpoint_id=path)
    assert_has_weight(load(build(recipe), path), recipe, gather(layer))


@pytest.mark.parametrize("dim", [0, 1])
def test_bf16_shards_into_whole_weight(
    dim: int, recipe: Recipe, mesh: DeviceMesh, path: Path
) -> None:
    weight = random_weight()
    reference = build(recipe)
    reference.load_state_dict({"weight": weight}, strict=False)
    dcp.save({"weight": distribute_tensor(weight, mesh, [Shard(dim)])}, checkpoint_id=path)
    expected = reference.weight.dequantize().detach()
    assert_has_weight(load(build(recipe), path), recipe, expected)


@pytest.mark.parametrize("dim", [0, 1])
def test_bf16_shards_into_sharded_weight(
    dim: int, recipe: Recipe, mesh: DeviceMesh, path: Path
) -> None:
    weight = random_weight()
    dcp.save({"weight": distribute_tensor(weight, mesh, [Shard(dim)])}, checkpoint_id=path)
    layer = build(recipe, mesh)
    if recipe.float8_current_scaling():
        before = gather(layer)
        with pytest.raises(dcp.CheckpointException, match="uses current scaling"):
            load(layer, path)
        torch.testing.assert_close(gather(layer), before, rtol=0, atol=0)
        return

    # With this input, the forward pass returns the weight that FSDP2 has gathered.
    load(layer, path)
    with torch.no_grad(), te.autocast(recipe=recipe):
        gathered = layer(torch.eye(COLUMNS, dtype=weight.dtype, device="cuda")).T
    # E4M3 rounds by up to 1/16.
    torch.testing.assert_close(gathered, weight, rtol=0.07, atol=weight.abs().max().item() / 1000)


@pytest.mark.parametrize("missing", ["file", "piece"])
def test_incomplete_checkpoint_leaves_weight_alone(
    missing: str, recipe: Recipe, mesh: DeviceMesh, path: Path
) -> None:
    dcp.save({"weight": distribute_tensor(random_weight(), mesh, [Shard(0)])}, checkpoint_id=path)
    if dist.get_rank() == 0 and missing == "file":
        (path / "__1_0.distcp").unlink()
    if dist.get_rank() == 0 and missing == "piece":
        metadata = dcp.FileSystemReader(path).read_metadata()
        metadata.state_dict_metadata["weight"].chunks.pop()
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    dist.barrier()

    layer = build(recipe)
    before = layer.weight.dequantize()
    with pytest.raises(dcp.CheckpointException):
        load(layer, path)
    torch.testing.assert_close(layer.weight.dequantize(), before, rtol=0, atol=0)
