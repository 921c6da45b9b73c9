"""te-checkpoint diff, and inspect --module."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import save_file
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.checkpointing.cli.content.blocks import read_blocks
from transformer_engine.pytorch.checkpointing.cli.content.tensors import Chunk, LazyTensor

from support.commands import convert, diff, inspect
from support.cpu_training import assert_same, build, train
from support.frozen_samples import DATA

STOCK = DATA / "stock-2.21/delayed"


def saved(state, path):
    torch.save(state, path)
    return path


def differences(one, other, *flags):
    return {d["name"]: d for d in diff(one, other, "--json", *flags, status=1)["differences"]}


def test_any_two_formats_and_forms_are_equal(tmp_path):
    convert(STOCK / "dcp", tmp_path / "all.pt")
    convert(STOCK / "dcp", tmp_path / "copy")
    convert(STOCK / "dcp", tmp_path / "model.safetensors", "--only", "model")
    for one, other in itertools.combinations(
        [STOCK / "dcp", tmp_path / "all.pt", tmp_path / "copy"], 2
    ):
        assert "They are equal" in diff(one, other)
    for model in (STOCK / "full.pt", tmp_path / "model.safetensors"):
        assert diff(STOCK / "dcp", model, "--only", "model", "--json")["compared"] > 10
        diff(model, STOCK / "dcp", "--only-b", "model")
        assert "--only PREFIX" in diff(STOCK / "dcp", model, status=1)
    assert "Neither" in diff(STOCK / "dcp", STOCK / "dcp", "--only", "net", status=2)


def test_what_dcp_does_to_containers_is_no_difference(tmp_path):
    state = {"groups": [{"betas": (0.9, 0.99), "params": [0, 1], "lr": float("nan")}], "none": {}}
    state |= {"state": {0: {"step": torch.tensor(3.0)}}, "dtype": torch.half, "seed": 2**70}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    diff(tmp_path / "dcp", saved(state, tmp_path / "same.pt"))
    state["groups"][0]["betas"] = (0.9, 0.5)
    state["dtype"] = torch.float
    assert list(differences(tmp_path / "dcp", saved(state, tmp_path / "other.pt"))) == [
        "dtype",
        "groups.0.betas.1",
    ]


def test_differences_come_largest_first(tmp_path):
    model = train(build("Linear", "LayerNormMLP", "DotProductAttention", "ops.BasicLinear"))
    moment = torch.ones(4)
    state = {"model": model.state_dict(), "optimizer": {"exp_avg": moment}, "step": 100}
    one = saved(state, tmp_path / "one.pt")
    with torch.no_grad():
        model[0].weight[3, 5] += 1e-6
        model[1].fp8_meta["scaling_fwd"].scale[3] *= 2
        model[2].fp8_meta["scaling_bwd"].amax_history[-1, 5] = 1e9
        moment[1] = 1.25
    state = {"model": model.state_dict(), "optimizer": {"exp_avg": moment}, "step": 101, "new": 1}
    other = saved(state, tmp_path / "other.pt")
    report = diff(one, other, "--json", status=1)
    assert [(d["kind"], d["name"]) for d in report["differences"]] == [
        ("slot", "model.2: softmax gradient"),
        ("slot", "model.1: fc2 input"),
        ("moment", "optimizer.exp_avg"),
        ("value", "step"),
        ("weight", "model.0.weight"),
    ]
    found = report["differences"][2]
    assert (found["largest"], found["relative"], found["detail"]) == (0.25, 0.2, "1 of 4 values")
    assert (report["only_in_a"], report["only_in_b"]) == ([], ["new"])
    assert "They differ in 2 slots, 1 moment, 1 value, 1 weight." in diff(one, other, status=1)


def test_tensors_are_compared_by_their_bits(tmp_path):
    values = torch.tensor([torch.nan, torch.inf, 0, 1])
    one = dict.fromkeys(("same", "zero", "nan", "beside", "dtype", "shape"), values)
    other = {key: values.clone() for key in one} | {"dtype": values.half(), "shape": values[:2]}
    other["zero"][2] = -0.0
    other["nan"][3] = torch.nan
    other["beside"][3] = 2
    one["large"], other["large"] = torch.tensor([2**60]), torch.tensor([2**60 + 1])
    found = differences(saved(one, tmp_path / "a.pt"), saved(other, tmp_path / "b.pt"))
    assert {name: d["largest"] for name, d in found.items()} == {
        **{"zero": 0, "nan": None, "beside": 1, "dtype": 0, "shape": None, "large": 0}
    }
    assert found["dtype"]["detail"] == "0 of 4 values, float32 against float16"


def test_views_and_fp8_weights_are_compared_by_their_values(tmp_path):
    buffer = torch.randn(2**19 + 6)
    codes = torch.randint(0, 0x78, (8, 4), dtype=torch.uint8)
    options = {"fp8_scale_inv": torch.rand(1), "fp8_dtype": te.DType.kFloat8E4M3, "device": "cpu"}
    weight = te.Float8Tensor((8, 4), torch.bfloat16, data=codes, **options)
    state = {"tail": buffer[6:], "transposed": buffer[:6].view(2, 3).T, "fp8": weight}
    plain = {key: value.contiguous().clone() for key, value in state.items() if key != "fp8"}
    save_file({**plain, "fp8": weight.dequantize()}, tmp_path / "plain.safetensors")
    diff(saved(state, tmp_path / "a.pt"), tmp_path / "plain.safetensors")
    buffer[-1] += 1
    assert list(differences(saved(state, tmp_path / "b.pt"), tmp_path / "a.pt")) == ["tail"]


@pytest.mark.parametrize("seed", range(30))
def test_blocks_make_up_the_tensor_however_it_was_split(seed):
    generator = random.Random(seed)
    shape = [generator.randint(1, 7) for _ in range(generator.randint(0, 3))]
    whole = torch.randn(shape)
    cuts = [sorted({0, size, *generator.choices(range(size), k=2)}) for size in shape]
    chunks = []
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        part = whole[tuple(slice(*ends) for ends in box)]
        chunks.append(Chunk(tuple(start for start, _ in box), tuple(part.shape), part.clone))
    generator.shuffle(chunks)
    most = generator.randint(1, 40)
    blocks = list(read_blocks(LazyTensor("tensor", whole.dtype, tuple(shape), chunks), most))
    assert max(map(len, blocks)) <= most
    assert_same(torch.cat(blocks), whole.flatten())


def test_state_that_is_missing_or_from_another_recipe(tmp_path):
    model = build("Linear")
    fresh = saved(model.state_dict(), tmp_path / "fresh.pt")
    one = saved(train(copy.deepcopy(model)).state_dict(), tmp_path / "one.pt")
    other = saved(train(model, DelayedScaling(margin=1)).state_dict(), tmp_path / "other.pt")
    assert differences(one, fresh)["0"]["detail"] == "FP8 state only in A"
    assert {"0: margin", "0: amax_history_len"} <= differences(one, other).keys()
    convert(one, dropped := tmp_path / "dropped.pt", "--state", "drop")
    assert "Only in A: 1 (0 (FP8 state))" in diff(one, dropped, status=1)
    diff(fresh, dropped)


def test_what_a_trainer_saves_beside_the_weights(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        (tmp_path / name).mkdir()
        save_file({"weight": torch.ones(2)}, tmp_path / name / "model.safetensors")
        torch.save({"exp_avg": torch.tensor([value])}, tmp_path / name / "optimizer.pt")
    assert list(differences(tmp_path / "a", tmp_path / "b")) == ["optimizer.pt:exp_avg"]
    (tmp_path / "b/optimizer.pt").unlink()
    assert "Only in A: 1 (optimizer.pt)" in diff(tmp_path / "a", tmp_path / "b", status=1)


def test_the_slots_of_a_module(tmp_path):
    model = train(build("LayerNormMLP", "GroupedLinear"), DelayedScaling(amax_history_len=128))
    meta = model[0].fp8_meta["scaling_fwd"]
    meta.amax_history[:, 0] = 0
    meta.amax_history[-4:, 0] = torch.tensor([7, 0.1, torch.inf, 3])
    meta.amax_history[1:, 1] = torch.arange(1, 128)
    path = saved({"net": model.state_dict()}, tmp_path / "a.pt")
    lines = inspect(path, "--module", "0").splitlines()
    assert lines[0] == "net.0: DelayedScaling HYBRID"
    assert lines[3].startswith("fc1 input") and lines[3].endswith("  █▁!▄")
    plot = lines[4].split()[-1]
    assert len(plot) == 32 and list(plot) == sorted(plot) and len(set(plot)) == 8
    (state,) = inspect(path, "--module", "net.0", "--json")["states"]
    assert state["slots"][0]["history"][2:] == ["inf", 3]
    assert state["slots"][3]["scale"] == meta.scale[3].item()
    assert "gemm 3 output gradient" in inspect(path, "--module", "1")
    assert "try net.0, net.1" in inspect(path, "--module", "net", status=2)


def test_a_tensor_of_another_kind_is_compared_by_its_parts(tmp_path):
    one = saved({"sparse": torch.eye(2).to_sparse()}, tmp_path / "a.pt")
    diff(one, one)
    (name,) = differences(one, saved({"sparse": 2 * torch.eye(2).to_sparse()}, tmp_path / "b.pt"))
    assert name.startswith("sparse.")


def test_many_moments_do_not_hide_a_weight(tmp_path):
    paths = []
    for value in (1.0, 2.0):
        moments = {f"exp_avg{n}": torch.tensor([value]) for n in range(12)}
        state = {"weight": torch.tensor([99 + value]), **moments}
        paths.append(saved(state, tmp_path / f"{value}.pt"))
    text = diff(*paths, status=1)
    assert "weight  weight" in text and "2 more" in text and "exp_avg11" not in text
    assert "exp_avg11" in diff(*paths, "--all", status=1)
