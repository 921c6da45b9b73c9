"""What stock and every release of the fork wrote still opens, whole."""

import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.checkpointing.format.forms import decode

from support.cpu_training import (
    assert_same,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    on_ranks,
    train,
)
from support.frozen_samples import DATA, picklable_model, recorded_model, tensor_parallel_model
from support.ways_to_save import load_and_warn

OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


@pytest.mark.parametrize("sample", ["dcp", "full.pt", "resaved.pt", "tensor.pt", "pickle.pt"])
def test_format_version_1_still_loads(sample):
    folder, model = DATA / "format-1", recorded_model()
    if sample == "dcp":
        dcp_load(model, folder / sample)
    else:
        model.load_state_dict(torch.load(folder / sample, weights_only=True))
    first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
    assert_same(live_values(model), torch.load(folder / "live.pt"))


@pytest.mark.parametrize("sample", ["dcp", "tensor.pt", "pickle.pt", "dict.pt"])
def test_format_version_2_still_loads(sample):
    if sample == "dcp" and torch.__version__ < "2.15":
        pytest.skip("PyTorch 2.15 wrote this sample, and an older one cannot read its metadata")
    folder = DATA / "format-2"
    model = recorded_model()
    if sample == "dcp":
        dcp_load(model, folder / sample)
    else:
        model.load_state_dict(torch.load(folder / sample, weights_only=True))
    first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
    assert_same(live_values(model), torch.load(folder / "live.pt"))


@pytest.mark.parametrize("form", ["tensor", "pickle", "dict"])
def test_every_key_of_format_version_2_is_still_read(form):
    samples, expected = torch.load(DATA / "format-2/every-key.pt", weights_only=True)
    state = decode(samples[form]).to_dict()
    for key in expected.keys() - {"version"}:
        if torch.is_tensor(expected[key]):
            assert_same(state[key], expected[key])
        else:
            assert state[key] == expected[key], key


WHOLE_MODELS = [
    *(f"format-1/{phase}.pt" for phase in ("waiting", "running")),
    *(f"dcp.3/{phase}.pt" for phase in ("waiting", "behind", "running", "discarded")),
]


@pytest.mark.parametrize("sample", WHOLE_MODELS)
def test_a_whole_model_from_an_earlier_release_opens(sample):
    model, values = torch.load(DATA / sample, weights_only=False)
    (twin := picklable_model()).load_state_dict(model.state_dict())
    assert_same(live_values(twin), values)
    assert b"checkpointing" not in pickle.dumps(model)
    first_forward(model)
    if "behind" not in sample:
        assert_same({key: live_values(model)[key] for key in values}, values)
    model.load_state_dict(train(twin).state_dict())
    assert_same(live_values(model), live_values(twin))


def test_a_whole_model_keeps_the_updates_that_it_had_missed():
    model, _ = torch.load(DATA / "dcp.3/behind.pt", weights_only=False)
    assert model[0].get_extra_state()["missed_updates"] == (1, 1)


def test_a_whole_model_that_was_loaded_without_state_still_warns():
    model, _ = torch.load(DATA / "dcp.3/lacking.pt", weights_only=False)
    with pytest.warns(UserWarning, match="without FP8 state"):
        train(model)


@pytest.mark.parametrize("in_bytes_io", [False, True])
def test_a_pickle_that_names_a_function_loads_only_with_the_opt_in(in_bytes_io, monkeypatch):
    state, model = torch.load(DATA / "stock-2.21/delayed/full.pt"), recorded_model()
    content = {**pickle.loads(state["1._extra_state"].numpy().tobytes()), "mine": build}
    if in_bytes_io:
        torch.save(content, file := io.BytesIO())
    else:
        file = torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
    state["1._extra_state"] = file
    monkeypatch.delenv(OPT_IN, raising=False)
    with pytest.raises(te.ExtraStateError, match=OPT_IN):
        model.load_state_dict(state)
    monkeypatch.setenv(OPT_IN, "1")
    model.load_state_dict(state)
    assert_same(live_values(model), torch.load(DATA / "stock-2.21/delayed/live.pt"))


@pytest.mark.parametrize("sample", ["format-1", "dcp.3", "layout-2", "layout-3"])
def test_each_rank_gets_its_own_state(sample):
    def run(rank):
        values, warned = load_and_warn(recorded_model(), DATA / sample / "per-rank")
        assert warned == []
        return values

    assert_same(on_ranks(2, run), torch.load(DATA / sample / "per-rank-live.pt"))


@pytest.mark.parametrize("sample", ["layout-2", "layout-3"])
def test_each_tensor_parallel_rank_gets_its_own_shard(sample):
    def run(rank):
        model = dcp_load(tensor_parallel_model(), DATA / sample / "tensor-parallel")
        return {"weight": model.weight.detach(), **live_values(model)}

    assert_same(on_ranks(2, run), torch.load(DATA / sample / "tensor-parallel-live.pt"))


def test_a_torch_save_file_from_stock():
    folder, model = DATA / "stock-2.21/delayed", recorded_model()
    model.load_state_dict(torch.load(folder / "full.pt"))
    assert_same(live_values(model), torch.load(folder / "live.pt"))


def test_the_default_planner_loads_a_checkpoint_from_stock():
    folder, model = DATA / "stock-2.21/delayed", recorded_model()
    with fp8_warnings() as warned:
        dcp_load(model, folder / "dcp")
        first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
    assert_same(live_values(model), torch.load(folder / "live.pt"))
    assert warned == []


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, te.TELoadPlanner])
def test_a_real_stateless_checkpoint_from_stock(planner):
    folder, model = DATA / "stock-2.21/current", recorded_model()
    assert load_and_warn(model, folder / "dcp", planner()) == ({}, [])
    assert torch.equal(model[0].weight, torch.load(folder / "full.pt")["0.weight"])
