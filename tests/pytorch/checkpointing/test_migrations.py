"""What release dcp.4 stored opens whole, and what it had frozen trains."""

import pickle

import pytest
import torch
import transformer_engine.pytorch as te

from support.cpu_training import (
    assert_same,
    evaluate,
    live_values,
    new_process,
    on_ranks,
    train,
)
from support.frozen_samples import DATA, picklable_model
from support.small_runs import exact_resumes

pytestmark = exact_resumes
SAMPLES = DATA / "dcp.4"
COPIES = ("copy-unused", "copy-evaluated", "copy-trained", "copy-resumed")


def whole_model(sample):
    return torch.load(SAMPLES / f"{sample}.pt", weights_only=False)


def scales_after_training(model):
    values = live_values(train(model, seeds=range(10, 16)))
    return {key: value for key, value in values.items() if "scale" in key}


@pytest.mark.parametrize("sample", ["waiting", "behind", "running", *COPIES])
def test_a_whole_model_opens_and_trains(sample):
    model, values = whole_model(sample)
    assert_same(live_values(model), values)
    assert b"checkpointing" not in pickle.dumps(model)
    state = model.state_dict()
    scales = scales_after_training(model)
    assert all((scale != values[key]).all() for key, scale in scales.items())
    new_process()
    twin = picklable_model()
    twin.load_state_dict(state)
    assert_same(live_values(twin), values)
    assert_same(scales_after_training(twin), scales)


@pytest.mark.parametrize("sample", ["behind", "subclass"])
def test_an_idle_layer_keeps_its_state(sample):
    model, values = whole_model(sample)
    assert_same(model[0].get_extra_state()["scale_fwd"], values["0.scale_fwd"])
    if sample == "behind":
        assert model[0].get_extra_state()["missed_updates"] == (1, 1)
    assert all((v != values[key]).all() for key, v in scales_after_training(model).items())


def test_a_model_that_was_loaded_without_state_still_says_so():
    model, _ = whole_model("lacking")
    with pytest.warns(UserWarning, match="without FP8 state"):
        train(model)


def test_an_operation_keeps_the_scales_that_its_fp8_weight_was_using():
    model, values = whole_model("parked")
    state = model[0].get_extra_state()
    assert state["discarded"]
    assert_same({key: state[key.removeprefix("0.")] for key in values}, values)


@pytest.mark.parametrize("form", ["tensor", "dict", "pickle"])
@pytest.mark.parametrize("frozen", ["until_trained", "always"])
def test_a_frozen_state_loads_and_trains(form, frozen):
    state, values = torch.load(SAMPLES / f"frozen-{form}.pt")[frozen]
    model = picklable_model()
    model.load_state_dict(state)
    assert_same(live_values(model), values)
    assert "frozen" not in model[0].get_extra_state()
    # Until it trains, it is still a copy, which another model's updates do not reach.
    evaluate(model)
    train(picklable_model())
    assert_same(live_values(model), values)
    assert all((v != values[key]).all() for key, v in scales_after_training(model).items())


def test_each_rank_reads_the_state_that_it_saved_apart():
    def run(rank):
        model = picklable_model()
        te.load_fp8_state(model, SAMPLES / "apart")
        return live_values(model)

    assert_same(on_ranks(2, run), torch.load(SAMPLES / "apart-live.pt"))
