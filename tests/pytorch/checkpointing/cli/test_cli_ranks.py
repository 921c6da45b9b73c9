"""The commands, on checkpoints that several ranks have saved."""

import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Shard
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

from support.commands import convert, diff, inspect, verify
from support.cpu_training import assert_same, build, on_ranks, train
from support.frozen_samples import DATA, recorded_model

WHOLE = torch.arange(32.0).view(8, 4)
TENSORS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
SHARDS_SAFETENSORS = torch.__version__ >= (2, 9)


def split_model(group):
    mlp = {"set_parallel_mode": True, "tp_group": group} if group else {}
    op = {"tensor_parallel_mode": "row", "tensor_parallel_group": group} if group else {}
    return torch.nn.ModuleDict(
        {
            "mlp": te.LayerNormMLP(16, 32, activation="swiglu", device="cpu", **mlp),
            "op": te.ops.Linear(32, 16, device="cpu", **op),
        }
    )


def save_all(rank, folder):
    """One job saves every checkpoint, as starting it is what takes time."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def sharded(part):
        return DTensor.from_local(part, mesh, [Shard(0)], run_check=False)

    def fp8_shard(scale):
        data = WHOLE.chunk(2)[rank].to(torch.float8_e4m3fn).view(torch.uint8)
        options = {"fp8_scale_inv": torch.tensor([scale]), "fp8_dtype": te.DType.kFloat8E4M3}
        return sharded(te.Float8Tensor((4, 4), torch.float32, data=data, device="cpu", **options))

    torch.manual_seed(0)
    recipe = DelayedScaling(amax_history_len=4, reduce_amax=False)
    first = build("Linear")
    model = build("Linear")
    train(torch.nn.Sequential(first, model), recipe, seeds=[rank, rank + 2])
    dcp.save(model.state_dict(), checkpoint_id=folder / "differing")
    live = model[0].get_extra_state()
    alone = dist.new_group([0])
    if rank == 0:
        dcp.save(model.state_dict(), checkpoint_id=folder / "alone", process_group=alone)

    dcp.save(
        {"first": first.state_dict(), "second": model.state_dict()}, checkpoint_id=folder / "two"
    )
    model[0].fp8_meta["scaling_fwd"].scale[0] *= 1 + rank
    dcp.save(model.state_dict(), checkpoint_id=folder / "rank 1 went on")

    split = split_model(dist.group.WORLD)
    for parameter in split.parameters():
        parameter.data.fill_(1 + rank)
    for name in ("layer_norm_weight", "layer_norm_bias", "fc2_bias"):
        getattr(split["mlp"], name).data.fill_(1)
    dcp.save(split.state_dict(), checkpoint_id=folder / "tp")
    if rank == 0:
        dcp.save(split["mlp"].state_dict(), checkpoint_id=folder / "lone", process_group=alone)
    with te.quantized_model_init(recipe=Float8CurrentScaling()):
        options = {"tp_group": dist.group.WORLD, "parallel_mode": "row", "bias": False}
        layer = te.Linear(32, 16, device="cpu", **options)
    layer.weight._data.copy_(torch.ones(16, 16).to(torch.float8_e4m3fn).view(torch.uint8))
    layer.weight._scale_inv.fill_(1 + rank)
    dcp.save(layer.state_dict(), checkpoint_id=folder / "tp-fp8")
    dcp.save({"same": fp8_shard(0.5), "own": fp8_shard(1.0 + rank)}, checkpoint_id=folder / "fp8")

    stock = torch.load(DATA / "stock-2.21/delayed/full.pt")["0._extra_state"]
    content = pickle.loads(stock.numpy().tobytes())
    object.__setattr__(content["recipe"], "reduce_amax", False)
    unreduced = torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    dcp.save({"0._extra_state": unreduced}, checkpoint_id=folder / "lowest", planner=planner)

    ours = torch.load(DATA / "format-1/tensor.pt")["0._extra_state"]
    for name, state, numbers in (("ours", ours, None), ("stocks", stock, None), ("gap", ours, 3)):
        if not SHARDS_SAFETENSORS:
            break
        state = {"0._extra_state": state, "1._extra_state": state.clone()}
        mapping = numbers and dict.fromkeys(state, numbers) | {"0.weight": 1}
        state["0.weight"] = sharded(WHOLE.chunk(2)[rank])
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), mapping, save_distributed=True)
        dcp.save(state, storage_writer=writer)
    return live


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of the checkpoints, and each rank's state in `differing`."""
    folder = tmp_path_factory.mktemp("ranks")
    return folder, on_ranks(2, lambda rank: save_all(rank, folder))


def state_in(file):
    model = build("Linear")
    model.load_state_dict(torch.load(file))
    return {key: model[0].get_extra_state()[key] for key in TENSORS}


def test_inspect_finds_every_ranks_state(saved, tmp_path):
    dcp_to_torch_save(saved[0] / "differing", tmp_path / "keys.pt")
    convert(saved[0] / "differing", tmp_path / "copy")
    for path in (saved[0] / "differing", tmp_path / "keys.pt", tmp_path / "copy"):
        (module,) = inspect(path, "--json")["modules"]
        assert (module["name"], module["rank_states"], module["ranks_lost"]) == ("0", 2, False)
    assert "on 2 ranks for an exact resume" in inspect(saved[0] / "differing")


@pytest.mark.parametrize(
    "sample, advice", [("per-rank", "ranks for an exact resume"), ("tensor-parallel", "size of 2")]
)
def test_the_frozen_samples_of_the_layout(sample, advice):
    report = inspect(DATA / "layout-2" / sample, "--json")
    assert advice in report["how_to_load"] and report["modules"]
    assert not any("@" in module["name"] or module["ranks_lost"] for module in report["modules"])


@pytest.mark.parametrize("name", ["alone", "lowest"])
def test_inspect_tells_when_ranks_are_lost(name, saved):
    assert "Possibly different between ranks: 1 of 1" in inspect(saved[0] / name)


@pytest.mark.filterwarnings("ignore::transformer_engine.pytorch.InexactResumeWarning")
def test_one_file_holds_one_rank_or_a_merge(saved, tmp_path):
    folder, states = saved
    for rank, state in enumerate(states):
        text = convert(folder / "differing", tmp_path / f"{rank}.pt", "--rank", rank)
        assert f"only the value of rank {rank}" in text
        assert torch.load(tmp_path / f"{rank}.pt").keys() == build("Linear").state_dict().keys()
        assert_same(state_in(tmp_path / f"{rank}.pt"), {key: state[key] for key in TENSORS})
    assert "ranks 0 to 1" in convert(folder / "differing", tmp_path / "x.pt", "--rank", 2, status=2)
    assert "a resume is not exact" in convert(folder / "differing", tmp_path / "merged.pt")
    assert "Possibly different between ranks" in inspect(tmp_path / "merged.pt")
    merged = state_in(tmp_path / "merged.pt")
    assert_same(merged["amax_history_fwd"], torch.maximum(*(s["amax_history_fwd"] for s in states)))


def test_ranks_of_release_dcp_3(tmp_path):
    live = torch.load(DATA / "format-1/per-rank-live.pt")
    convert(DATA / "format-1/per-rank", tmp_path / "new", "--only", "model")
    assert "loses nothing" in convert(tmp_path / "new", tmp_path / "merged.pt")
    assert inspect(tmp_path / "merged.pt", "--json")["findings"] == []

    def load(rank):
        model = recorded_model()
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / "new")
        model.load_state_dict(state)
        return model[0].get_extra_state()["amax_history_fwd"]

    assert_same(on_ranks(2, load), [rank["0.amax_history_fwd"] for rank in live])


def test_tensor_parallel_chunks_make_whole_tensors(saved, tmp_path):
    source = saved[0] / "tp"
    assert "tensor-parallel size" not in inspect(source) and "is sound" in verify(source)
    convert(source, tmp_path / "copy")
    text = convert(tmp_path / "copy", tmp_path / "new.pt")
    state = torch.load(tmp_path / "new.pt")
    assert state.keys() >= split_model(None).state_dict().keys()
    rows = torch.tensor([1.0, 2]).repeat_interleave(16)
    assert_same(state["mlp.fc1_weight"], rows.repeat(2)[:, None].expand(64, 16))
    assert_same(state["mlp.fc2_weight"], rows.expand(16, 32))
    # Each rank of this operation adds its own bias before their outputs are summed.
    assert "summed over" in text and state["op.basic_ops.1.bias"].tolist() == [3] * 16
    diff(source, tmp_path / "copy")
    diff(source, tmp_path / "new.pt")


def test_fp8_chunks_with_scales_of_their_own(saved, tmp_path):
    convert(source := saved[0] / "tp-fp8", tmp_path / "new.safetensors")
    columns = torch.tensor([1.0, 2]).repeat_interleave(16)
    assert_same(load_file(tmp_path / "new.safetensors")["weight"], columns.expand(16, 32))
    verify(source)
    diff(source, tmp_path / "new.safetensors")


def test_a_shard_that_was_saved_alone(saved, tmp_path):
    assert "as one rank of the group saved alone" in convert(saved[0] / "lone", tmp_path / "copy")
    assert "the other tensor-parallel shards of" in verify(tmp_path / "copy", status=1)


def test_each_ranks_states_outlive_a_copy_of_one_module(saved, tmp_path):
    """The item that holds a rank's states is named after another module."""
    folder, states = saved
    convert(folder / "two", tmp_path / "copy", "--only", "second")

    def load(rank):
        model = build("Linear")
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / "copy")
        model.load_state_dict(state)
        return model[0].get_extra_state()["amax_history_fwd"]

    assert_same(on_ranks(2, load), [state["amax_history_fwd"] for state in states])
    diff(tmp_path / "copy", folder / "differing")


def test_diff_and_inspect_tell_ranks_apart(saved, tmp_path):
    source = saved[0] / "differing"
    dcp_to_torch_save(source, tmp_path / "keys.pt")
    diff(source, tmp_path / "keys.pt")
    convert(source, tmp_path / "merged.pt")
    assert "the ranks of A differ" in diff(source, tmp_path / "merged.pt", status=1)
    text = diff(source, saved[0] / "rank 1 went on", status=1)
    assert "0 (rank 1): input" in text and "rank 0" not in text
    text = inspect(source, "--module", "0")
    assert "0 (rank 0): Delayed" in text and "0 (rank 1): Delayed" in text


def test_a_damaged_item_of_a_rank(saved, tmp_path):
    dcp_to_torch_save(saved[0] / "differing", old := tmp_path / "keys.pt")
    state = torch.load(old)
    (key,) = (key for key in state if "@states1" in key)
    torch.save(state | {key: state[key][:-9]}, old)
    assert "states of rank 1" in verify(old, status=1) and "of rank 1" in inspect(old, status=1)
    assert "--state drop" in convert(old, tmp_path / "new.pt", status=2)
    convert(old, tmp_path / "new.pt", "--state", "drop")
    assert list(torch.load(tmp_path / "new.pt")) == ["0.weight", "0.bias"]


def test_shards_of_fp8_weights(saved, tmp_path):
    rounded = WHOLE.to(torch.float8_e4m3fn).float()
    values = {"same": rounded / 2, "own": torch.cat([rounded[:4], 2 * rounded[4:]])}
    convert(saved[0] / "fp8", tmp_path / "copy")
    assert "dequantized: 1 (own)" in convert(tmp_path / "copy", tmp_path / "kept.pt")
    kept = torch.load(tmp_path / "kept.pt")
    assert isinstance(kept["same"], te.Float8Tensor)
    assert_same({"same": kept["same"].dequantize(), "own": kept["own"]}, values)
    convert(saved[0] / "fp8", tmp_path / "plain", "--state", "drop")
    assert "dequantized" not in convert(tmp_path / "plain", tmp_path / "plain.pt")
    assert_same(torch.load(tmp_path / "plain.pt"), values)


@pytest.mark.skipif(not SHARDS_SAFETENSORS, reason="save_distributed came with PyTorch 2.9")
@pytest.mark.parametrize("name", ["ours", "stocks", "gap"])
@pytest.mark.parametrize("lost", [1, 2])
def test_safetensors_of_several_ranks(name, lost, saved, tmp_path):
    folder = shutil.copytree(saved[0] / name, tmp_path / "step/sharded")
    assert ("Nothing is missing" in inspect(tmp_path / "step")) == (name == "ours")
    convert(folder, tmp_path / "new.pt")
    assert_same(torch.load(tmp_path / "new.pt")["0.weight"], WHOLE)
    for file in folder.glob(f"shard-0000{lost}-*"):
        file.unlink()
    if (name, lost) == ("stocks", 2):
        assert "Not checked: whether files after shard-00001-* are lost" in inspect(folder)
    else:
        assert "incomplete" in inspect(folder, status=2)
