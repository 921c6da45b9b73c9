"""te-checkpoint on tensor-parallel shards with keys of their own, as release dcp.4 saved them."""

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.commands import convert, diff, inspect, verify
from support.cpu_training import assert_same, on_ranks
from support.frozen_samples import DATA

QKV = "layernorm_qkv=column"
# The options of a TransformerLayer, and what the keys of its shards cannot tell.
LAYERS = {
    "separate": ({}, []),
    "separate, gated and grouped": ({"activation": "swiglu", "num_gqa_groups": 2}, []),
    "interleaved": ({"fuse_qkv_params": True, "num_gqa_groups": 2}, [QKV]),
    "concatenated": (
        {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "num_gqa_groups": 2},
        ["layernorm_qkv=qkv"],
    ),
}


def layer(name, **options):
    options |= {"hidden_dropout": 0, "attention_dropout": 0, "device": "cpu", **LAYERS[name][0]}
    return te.TransformerLayer(32, 48, 4, **options)


def run_split(rank):
    """For each layer: this rank's state dict, and the output."""
    results = {}
    for name in LAYERS:
        model = layer(name, set_parallel_mode=True, tp_group=dist.group.WORLD, tp_size=2)
        for number, (key, parameter) in enumerate(model.named_parameters()):
            is_copy = "layer_norm" in key or key.endswith(("proj.bias", "fc2_bias"))
            torch.manual_seed(2 * number + (0 if is_copy else rank))
            parameter.data.normal_(std=0.3)
        weights = {key: parameter.detach() for key, parameter in model.named_parameters()}
        results[name] = weights, model(inputs()).detach()
    return results


def inputs():
    return torch.randn(8, 2, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, run_split)


def with_suffixes(shards):
    size = len(shards)
    return {f"{k}@tp{n}of{size}": v for n, shard in enumerate(shards) for k, v in shard.items()}


@pytest.mark.parametrize("name", LAYERS)
def test_a_joined_layer_computes_the_same(name, ranks, tmp_path):
    shards = [rank[name][0] for rank in ranks]
    moments = {key: with_suffixes([{"exp_avg": 2 * s[key]} for s in shards]) for key in shards[0]}
    old, new = tmp_path / "old.pt", tmp_path / "new.pt"
    torch.save({"model": with_suffixes(shards), "optimizer": {"state": moments}}, old)
    rules = LAYERS[name][1]
    if rules:
        message = convert(old, new, status=2)
        assert "does not record how" in message and "qkv_weight_interleaved=False" in message
    convert(old, new, "--join", *rules)
    joined, whole = torch.load(new), layer(name)
    whole.load_state_dict(joined["model"], strict=False)
    assert joined["model"].keys() == dict(whole.named_parameters()).keys()
    torch.testing.assert_close(whole(inputs()), ranks[0][name][1], rtol=1e-4, atol=1e-4)
    expected = {key: {"exp_avg": 2 * value} for key, value in joined["model"].items()}
    assert_same(joined["optimizer"]["state"], expected)
    diff(old, new, "--join", *rules)


def test_the_frozen_sample(tmp_path):
    source = DATA / "layout-2/tensor-parallel"
    live = torch.load(DATA / "layout-2/tensor-parallel-live.pt")
    message = convert(source, tmp_path / "new.pt", status=2)
    assert "(model.weight, model.bias)" in message and "--tp-rank 0 to 1" in message
    assert "a resume is not exact" in convert(source, tmp_path / "dcp", "--join", "model=column")
    convert(tmp_path / "dcp", tmp_path / "new.pt", "--only", "model")
    state = torch.load(tmp_path / "new.pt")
    assert list(state) == ["weight", "bias", "_extra_state"]
    assert_same(state["weight"], torch.cat([rank["weight"] for rank in live]))
    (merged,) = inspect(tmp_path / "new.pt", "--module", "_extra_state", "--json")["states"]
    assert merged["slots"][0]["scale"] == min(rank["scale_fwd"][0] for rank in live)

    convert(source, tmp_path / "copy")
    diff(source, tmp_path / "copy")
    convert(tmp_path / "copy", tmp_path / "one.pt", "--tp-rank", 1, "--only", "model")
    assert_same(torch.load(tmp_path / "one.pt")["weight"], live[1]["weight"])


def test_shards_that_do_not_join(tmp_path):
    shards = [{"fc.weight": torch.ones(2, 2), "fc.bias": torch.full((2,), n)} for n in range(2)]
    torch.save(state := with_suffixes(shards), old := tmp_path / "old.pt")
    new = tmp_path / "new.pt"
    assert "where all should be equal" in convert(old, new, "--join", "fc=row", status=2)
    assert "does not fit --join qkv" in convert(old, new, "--join", "fc=qkv", status=2)
    del state["fc.bias@tp1of2"]
    torch.save(state, old)
    assert "lacks some tensor-parallel" in convert(old, new, "--join", "fc=column", status=2)
    assert "shards of 1 keys (fc.bias)" in verify(old, status=1)


def test_a_plain_key_is_the_first_shard_or_term(tmp_path):
    state = {"table": torch.zeros(1, 2), "table@tp1of2": torch.ones(1, 2)}
    state |= {"bias": torch.ones(2), "bias@term1of2": torch.ones(2)}
    torch.save(state, tmp_path / "old.pt")
    convert(tmp_path / "old.pt", tmp_path / "new.pt", "--join", "table=row")
    expected = {"table": torch.tensor([[0.0, 0, 1, 1]]), "bias": torch.full((2,), 2.0)}
    assert_same(torch.load(tmp_path / "new.pt"), expected)
    diff(tmp_path / "old.pt", tmp_path / "new.pt", "--join", "table=row")
