"""Tensor-parallel shards are stored as whole tensors, which mean the same at every size."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformer_engine.common.recipe import DelayedScaling

from support.commands import convert
from support.cpu_training import (
    RECIPE,
    assert_same,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    train,
)
from support.ways_to_save import SAVES, needs_safetensors_writer, stripped

WIDTH = 64


def size_of(group):
    return group.size() if group else 1


def block(group, **options):
    options = {"num_gqa_groups": 4, "hidden_dropout": 0, "attention_dropout": 0, **options}
    split = {"set_parallel_mode": group is not None, "tp_group": group, "tp_size": size_of(group)}
    return te.TransformerLayer(WIDTH, 128, 8, device="cpu", **split, **options)


class CrossAttention(torch.nn.Module):
    def __init__(self, group, is_interleaved):
        super().__init__()
        self.attention = te.MultiheadAttention(
            WIDTH,
            8,
            attention_dropout=0,
            attention_type="cross",
            attn_mask_type="no_mask",
            fuse_qkv_params=True,
            qkv_weight_interleaved=is_interleaved,
            set_parallel_mode=group is not None,
            tp_group=group,
            tp_size=size_of(group),
            device="cpu",
        )

    def forward(self, inputs):
        return self.attention(inputs, encoder_output=inputs.flip(0))


class Experts(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        options = {"bias": False, "tp_group": group, "device": "cpu"}
        self.group = group
        self.up = te.GroupedLinear(2, WIDTH, 128, parallel_mode="column", **options)
        self.down = te.GroupedLinear(2, 128, WIDTH, parallel_mode="row", **options)

    def forward(self, inputs):
        # A GroupedLinear refuses to run when it is split, so its weights are applied here.
        pairs = (self.up.weight0, self.down.weight0), (self.up.weight1, self.down.weight1)
        outputs = sum((inputs @ up.T).relu() @ down.T for up, down in pairs)
        if self.group:
            dist.all_reduce(outputs, group=self.group)
        return outputs


def operations(group, gate, features=128):
    def linear(inputs, outputs, mode):
        split = {"tensor_parallel_mode": mode, "tensor_parallel_group": group} if group else {}
        return te.ops.Linear(inputs, outputs, device="cpu", **split)

    return te.ops.Sequential(linear(WIDTH, 256, "column"), gate(), linear(features, WIDTH, "row"))


MODELS = {
    "separate QKV": block,
    "interleaved QKV": functools.partial(block, fuse_qkv_params=True, activation="swiglu"),
    "fused QKV": functools.partial(
        block, fuse_qkv_params=True, qkv_weight_interleaved=False, activation="geglu"
    ),
    "interleaved KV": functools.partial(CrossAttention, is_interleaved=True),
    "fused KV": functools.partial(CrossAttention, is_interleaved=False),
    "GroupedLinear": Experts,
    "gated ops": functools.partial(operations, gate=te.ops.SwiGLU),
    "interleaved gate": functools.partial(
        operations, gate=functools.partial(te.ops.SwiGLU, glu_interleave_size=8)
    ),
    "plain ops": functools.partial(operations, gate=te.ops.GELU, features=256),
}


def group_of(size):
    return dist.new_subgroups(size)[0] if size > 1 else None


def stepped(build, group, seed):
    """A model and its optimizer. Only what is split differs between the ranks of a group."""
    model = build(group)
    whole = dict(build(None).named_parameters())
    for number, (name, weight) in enumerate(model.named_parameters()):
        place = group.rank() if weight.shape != whole[name].shape else 0
        torch.manual_seed(seed + 100 * number + 10000 * place)
        weight.data.normal_(std=0.2)
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    return model, optimizer


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def tensors_of(state):
    return {k: v for k, v in stripped(flatten_state_dict(state)[0]).items() if torch.is_tensor(v)}


@torch.no_grad()
def output_of(model):
    return model(torch.randn(8, 2, WIDTH, generator=torch.Generator().manual_seed(0)))


def whole_tensors(folder):
    dcp_to_torch_save(folder, file := folder / f"{dist.get_rank()}.pt")
    return {key: value for key, value in tensors_of(torch.load(file)).items() if "@" not in key}


@pytest.mark.parametrize("name", MODELS)
def test_every_size_computes_the_same_function_and_saves_the_same_tensors(name, tmp_path):
    def run(_):
        groups = {size: group_of(size) for size in (1, 2, 4)}
        saved = stepped(MODELS[name], groups[2], seed=0)
        dcp.save(state_of(*saved), checkpoint_id=tmp_path / "first")
        first = whole_tensors(tmp_path / "first")
        source = tmp_path / "first"
        for size in (2, 4, 1, 2):
            loaded = stepped(MODELS[name], groups[size], seed=size)
            with fp8_warnings() as warned:
                dcp.load(state_of(*loaded), checkpoint_id=source)
            assert warned == []
            if source.name == "first":
                assert_same(tensors_of(state_of(*loaded)), tensors_of(state_of(*saved)))
            torch.testing.assert_close(output_of(loaded[0]), output_of(saved[0]), atol=1e-4, rtol=0)
            source = source.with_name(f"{source.name}-{size}")
            dcp.save(state_of(*loaded), checkpoint_id=source)
            again = whole_tensors(source)
            assert_same({key: again[key] for key in first}, first)

    on_ranks(4, run)


def gated_mlp(group):
    split = {"set_parallel_mode": group is not None, "tp_group": group}
    return te.LayerNormMLP(16, 40, activation="swiglu", device="cpu", **split)


def test_the_halves_of_a_gated_weight_are_joined_apart(tmp_path):
    def run(_):
        model, optimizer = stepped(gated_mlp, dist.group.WORLD, seed=0)
        dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
        moment = optimizer.state[model.fc1_weight]["exp_avg"]
        return model.fc1_weight.data, moment, model.fc2_weight.data, whole_tensors(tmp_path)

    first, second = on_ranks(2, run)
    for position, key in enumerate(["model.fc1_weight", "optimizer.state.2.exp_avg"]):
        halves = zip(first[position].chunk(2), second[position].chunk(2))
        assert_same(first[-1][key], torch.cat([part for half in halves for part in half]))
    assert_same(first[-1]["model.fc2_weight"], torch.cat([first[2], second[2]], dim=1))


OPTIMIZER_STATES = {
    "by number": lambda model, optimizer: copy.deepcopy(optimizer.state_dict()),
    "by name": get_optimizer_state_dict,
    "flattened": functools.partial(
        get_optimizer_state_dict, options=StateDictOptions(flatten_optimizer_state_dict=True)
    ),
}


@pytest.mark.parametrize("take", OPTIMIZER_STATES.values(), ids=OPTIMIZER_STATES)
@pytest.mark.parametrize("ranks", [4, 6])
def test_under_fsdp2_with_uneven_shards_in_every_kind_of_save(ranks, take, tmp_path):
    def build(mesh, seed):
        model = torch.nn.Sequential(stepped(gated_mlp, mesh["model"].get_group(), seed)[0])
        optimizer = torch.optim.Adam(fully_shard(model, mesh=mesh["data"]).parameters())
        for weight in model.parameters():
            weight.grad = weight.detach() * 3
        optimizer.step()
        return model, optimizer

    def state(model, optimizer):
        return {"model": get_model_state_dict(model), "optimizer": take(model, optimizer)}

    def run(_):
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "model"))
        saved = build(mesh, seed=0)
        for name, save in SAVES.items():
            save(state(*saved), tmp_path / name)
            assert whole_tensors(tmp_path / name).keys() == tensors_of(state(*saved)).keys()
            dcp.load(loaded := state(*build(mesh, seed=1)), checkpoint_id=tmp_path / name)
            local = [
                {key: getattr(value, "_local_tensor", value) for key, value in each.items()}
                for each in (tensors_of(loaded), tensors_of(state(*saved)))
            ]
            assert_same(*local)
        moments = [v for k, v in whole_tensors(tmp_path / "sync").items() if "exp_avg_sq" in k]
        assert (80, 16) in [moment.shape for moment in moments]
        whole = torch.nn.Sequential(gated_mlp(None))
        dcp.load({"model": whole.state_dict()}, checkpoint_id=tmp_path / "sync")
        inputs = torch.ones(2, 16).cumsum(1)
        torch.testing.assert_close(whole(inputs), saved[0](inputs), atol=1e-4, rtol=0)

    on_ranks(ranks, run)


def test_a_whole_file_loads_into_split_layers(tmp_path):
    def run(_):
        saved = stepped(gated_mlp, dist.group.WORLD, seed=0)[0]
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
        dcp_to_torch_save(tmp_path, file := tmp_path / f"{dist.get_rank()}.pt")
        (loaded := gated_mlp(dist.group.WORLD)).load_state_dict(torch.load(file))
        assert_same(stripped(loaded.state_dict()), stripped(saved.state_dict()))

    on_ranks(2, run)


@pytest.mark.parametrize("options", [(), ("--only", "model")], ids=["all", "only the model"])
def test_a_converted_checkpoint_still_says_how_its_shards_were_joined(options, tmp_path):
    def save(_):
        model = stepped(gated_mlp, dist.group.WORLD, seed=0)[0]
        dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "old")
        return model.fc1_weight.data

    def load(_):
        _living_layer = gated_mlp(dist.group.WORLD)
        # Only the checkpoint can say that this buffer is for both halves of a gated weight.
        state = {"fc1_weight": torch.empty(40, 16)}
        dcp.load(state if options else {"model": state}, checkpoint_id=tmp_path / "new")
        return state["fc1_weight"]

    shards = on_ranks(2, save)
    convert(tmp_path / "old", tmp_path / "new", *options)
    assert_same(on_ranks(2, load), shards)


def test_fp8_state_that_differed_is_merged_at_another_size(tmp_path):
    recipe = DelayedScaling(amax_history_len=4, reduce_amax=False)

    def run(rank):
        groups = {size: group_of(size) for size in (1, 2)}
        saved = train(stepped(gated_mlp, groups[2], seed=0)[0], recipe, seeds=[rank])
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
        results = [live_values(saved)]
        for size in (2, 1):
            new_process()
            with fp8_warnings() as warned:
                dcp.load((model := gated_mlp(groups[size])).state_dict(), checkpoint_id=tmp_path)
            results += [live_values(model), warned]
        return results

    first, second = on_ranks(2, run)
    for saved, same_size, quiet, other_size, (warning,) in (first, second):
        assert_same(same_size, saved)
        assert quiet == [] and "split another way" in warning
        assert_same(other_size["scale_fwd"], first[0]["scale_fwd"].minimum(second[0]["scale_fwd"]))


def test_fp8_weights_keep_their_bytes_and_scales(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        with te.quantized_model_init(recipe=RECIPE):
            return gated_mlp(dist.group.WORLD)

    def run(rank):
        saved = build(rank)
        saved.fc1_weight._scale_inv.fill_(1 + rank)
        for name, save in SAVES.items():
            save(saved.state_dict(), tmp_path / name)
            with fp8_warnings() as warned:
                dcp.load((loaded := build(9)).state_dict(), checkpoint_id=tmp_path / name)
            for weight in ("fc1_weight", "fc2_weight"):
                got, want = getattr(loaded, weight), getattr(saved, weight)
                assert_same([got._data, got._scale_inv], [want._data, want._scale_inv])
            assert warned == []

    on_ranks(2, run)


@needs_safetensors_writer
def test_sharded_safetensors_get_whole_tensors_too(tmp_path):
    if torch.__version__ < "2.9":
        pytest.skip("PyTorch writes sharded safetensors from 2.9 on")

    def build(group):
        return te.Linear(16, 32, parallel_mode=group and "column", tp_group=group, device="cpu")

    def run(_):
        saved = stepped(build, dist.group.WORLD, seed=0)[0]
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
        with fp8_warnings() as warned:
            dcp.save(stripped(saved.state_dict()), storage_writer=writer)
        assert warned == []
        state = stripped(build(None).state_dict())
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
        assert_same(state["weight"].chunk(2)[dist.get_rank()], saved.weight.data)

    on_ranks(2, run)
