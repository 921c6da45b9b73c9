"""A module saves its state as a native dict, which DCP loads into a fresh module."""

import io
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

from support.cpu_training import (
    MODULES,
    RECIPE,
    TENSOR_KEYS,
    assert_same,
    bf16_pass,
    build,
    dcp_load,
    fp8_warnings,
    live_values,
    new_process,
    train,
)

KINDS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "DotProductAttention")
BY_MEAN = DelayedScaling(amax_history_len=4, amax_compute_algo=lambda history: history.mean(dim=0))


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("recipe", [RECIPE, BY_MEAN], ids=["delayed", "lambda"])
def test_a_round_trip_through_dcp_is_exact(recipe, validates, tmp_path):
    model = train(build(*KINDS), recipe)
    if validates:
        bf16_pass(model)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    expected = live_values(train(model, recipe, seeds=[3, 4]))
    new_process()
    with fp8_warnings() as warned:
        resumed = train(dcp_load(build(*KINDS), tmp_path), recipe, seeds=[3, 4])
    assert_same(live_values(resumed), expected)
    assert warned == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_is_a_dict_of_tensors_and_plain_values(kind):
    source, target = train(MODULES[kind]()), MODULES[kind]()
    state = source.get_extra_state()
    assert type(state) is dict
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    target.set_extra_state(torch.load(file, weights_only=True))
    assert_same(live_values(target), live_values(source))


def test_a_module_shares_storage_only_with_itself():
    model = train(build("Linear", "Linear"))
    expected = live_values(model)
    states = {name: module.get_extra_state() for name, module in model.named_children()}
    tensors = [states["0"][key] for key in TENSOR_KEYS]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
    assert sum(map(len, storages.values())) == sum(tensor.nbytes for tensor in tensors)
    for storage in storages.values():
        storage.fill_(0)
    assert not any(states["0"][key].any() for key in TENSOR_KEYS)
    assert_same(
        [states["1"][key] for key in TENSOR_KEYS], [expected[f"1.{key}"] for key in TENSOR_KEYS]
    )
    assert_same(live_values(model), expected)


@pytest.mark.parametrize("in_bytes_io", [False, True])
def test_the_old_form_can_be_saved_and_loads(in_bytes_io, monkeypatch):
    source, target = train(MODULES["LayerNormMLP"]()), MODULES["LayerNormMLP"]()
    monkeypatch.setenv("NVTE_EXTRA_STATE_FORMAT", "pickle")
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    state = source.state_dict()
    content = pickle.loads(state["_extra_state"].numpy().tobytes())
    assert content["recipe"] == RECIPE
    if in_bytes_io:
        torch.save(content, file := io.BytesIO())
        state["_extra_state"] = file
    target.load_state_dict(state)
    assert_same(live_values(target), live_values(source))


def test_a_newer_format_is_refused():
    state = {**train(MODULES["Linear"]()).get_extra_state(), "version": 3}
    with pytest.raises(te.ExtraStateError, match="newer format"):
        MODULES["Linear"]().set_extra_state(state)


def test_a_state_that_may_be_another_ranks_warns():
    state = train(MODULES["Linear"](), DelayedScaling(reduce_amax=False)).get_extra_state()
    with pytest.warns(te.InexactResumeWarning, match="may have differed"):
        MODULES["Linear"]().set_extra_state({**state, "world_size": 2, "rank": 1})


def test_the_number_of_gemms_is_always_known():
    model = build("Linear", "LayerNormMLP", "GroupedLinear", "DotProductAttention")
    assert [module.fp8_meta["num_gemms"] for module in model] == [1, 2, 4, 3]


@pytest.mark.parametrize("seed", range(20))
def test_only_row_0_of_a_history_makes_ranks_differ(seed):
    rng = random.Random(seed)
    recipe = DelayedScaling(amax_history_len=rng.randint(1, 3))
    module = train(te.GroupedLinear(rng.randint(1, 3), 16, 16, device="cpu"), recipe)
    way = rng.choice(["fwd", "bwd"])
    history = module.fp8_meta[f"scaling_{way}"].amax_history
    row, slot = map(rng.randrange, history.shape)
    history[row, slot] = 5
    is_weight = way == "fwd" and slot % 3 == 1
    assert module.get_extra_state()["may_differ"] == (row == 0 and not is_weight)


def test_onnx_export_gets_tensors():
    with te.onnx_export(enabled=True):
        assert type(train(MODULES["Linear"]()).state_dict()["_extra_state"]) is torch.Tensor
