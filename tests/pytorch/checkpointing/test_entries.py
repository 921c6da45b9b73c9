"""An entry of a state dict loads at any size, copies itself, and is saved as plain data."""

import copy
import io
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cpu_training import (
    MODULES,
    TENSOR_KEYS,
    assert_same,
    build,
    dcp_load,
    live_values,
    train,
)
from torch.utils import _pytree
from ways_to_save import (
    FORMS,
    SAVES,
    every_form,
    on_its_own_thread,
    resumed_values,
    state_of,
)


def saved_state(kind="Linear"):
    return train(MODULES[kind]()).state_dict()["_extra_state"][1]


def assert_equal_states(actual, expected):
    assert list(actual) == list(expected)
    for key, value in expected.items():
        if torch.is_tensor(value):
            assert_same([actual[key]], [value])
        else:
            assert actual[key] == value


@pytest.mark.parametrize("kind", MODULES)
def test_a_deep_copy_is_equal_and_shares_nothing(kind):
    state = saved_state(kind)
    expected = {key: copy.deepcopy(value) for key, value in state.items()}
    twin = copy.deepcopy(state)
    for key in state.keys() & TENSOR_KEYS:
        state[key].fill_(7)
    state["recipe"]["margin"] = 7
    assert_equal_states(twin, expected)


@pytest.mark.parametrize("seed", range(20))
def test_a_deep_copy_keeps_whatever_the_user_has_put_in(seed):
    rng, state = random.Random(seed), saved_state()
    changes = [
        lambda t: t.half(),
        lambda t: t.t(),
        lambda t: t.sum(),
        lambda t: t.clone().requires_grad_(),
        lambda t: t.tolist(),
    ]
    for key in rng.sample(TENSOR_KEYS, rng.randint(1, 4)):
        state[key] = rng.choice(changes)(state[key])
    state["mine"] = [1]
    twin = copy.deepcopy(state)
    assert_equal_states(twin, state)
    assert all(twin[key] is not state[key] for key in (*TENSOR_KEYS, "mine"))


@pytest.mark.parametrize("order", [1, -1])
def test_a_deep_copy_keeps_two_references_to_one_tensor_together(order):
    state = saved_state()
    twin, scale = copy.deepcopy([state, state["scale_fwd"]][::order])[::order]
    assert twin["scale_fwd"] is scale


def test_a_file_names_no_class_of_ours():
    state, file = copy.deepcopy(saved_state()), io.BytesIO()
    torch.save(state, file)
    assert b"transformer_engine" not in file.getvalue()
    file.seek(0)
    assert_equal_states(torch.load(file, weights_only=True), state)


def test_tree_map_reaches_the_tensors():
    state = saved_state()
    doubled = _pytree.tree_map_only(torch.Tensor, lambda t: 2 * t, state)
    assert_equal_states(doubled, {**state, **{key: 2 * state[key] for key in TENSOR_KEYS}})
    assert _pytree.tree_flatten_with_path(state)[0] == _pytree.tree_flatten_with_path({**state})[0]


@pytest.mark.parametrize("with_writer", [False, True])
def test_async_save_has_its_own_copy_when_it_returns(with_writer, tmp_path):
    model = train(build())
    state, expected = model.state_dict(), live_values(model)
    target = {"checkpoint_id": tmp_path}
    if with_writer:
        target = {"storage_writer": dcp.FileSystemWriter(tmp_path)}
    saving = dcp.async_save({"model": state}, **target)
    for key in filter(lambda key: key.endswith("_extra_state"), state):
        state[key][1]["scale_fwd"].zero_()
    saving.result()
    assert_same(live_values(dcp_load(build(), tmp_path)), expected)


class TestTheDefaultPlanner:

    @every_form
    @pytest.mark.parametrize("save", [*SAVES.values(), on_its_own_thread], ids=[*SAVES, "thread"])
    def test_loads_each_form_after_each_kind_of_save(self, save, form, tmp_path):
        model = train(build())
        save({"model": state_of(model, form)}, tmp_path)
        assert_same(resumed_values(tmp_path), live_values(model))
        assert all(b"checkpointing" not in file.read_bytes() for file in tmp_path.glob("*.distcp"))

    @pytest.mark.parametrize("saved", FORMS)
    @pytest.mark.parametrize("offered", ["tensor", "pickle"])
    def test_loads_into_a_tensor_of_another_size(self, offered, saved, tmp_path):
        source, target = train(build()), train(build(), seeds=[8])
        dcp.save(state_of(source, saved), checkpoint_id=tmp_path)
        state = copy.deepcopy(state_of(target, offered))
        dcp.load(state, checkpoint_id=tmp_path)
        target.load_state_dict(state)
        assert_same(live_values(target), live_values(source))

    def test_is_the_only_caller_that_sees_another_size(self):
        value = state_of(train(build("Linear")), "tensor")["0._extra_state"]
        assert value.size() == value.shape == torch.Size([value.numel()])
        assert type(value.size()) is torch.Size and value.size(0) == len(value)

    def test_a_file_holds_a_plain_tensor(self):
        torch.save(state_of(train(build("Linear")), "tensor"), file := io.BytesIO())
        file.seek(0)
        assert type(torch.load(file, weights_only=True)["0._extra_state"]) is torch.Tensor


class TestKnownLimits:
    """What DCP does where the state is a tuple. Each of these is in the documentation."""

    def test_an_empty_state_into_a_trained_module_is_an_error(self, tmp_path):
        dcp.save({"model": build("Linear").state_dict()}, checkpoint_id=tmp_path)
        with pytest.raises(dcp.CheckpointException, match="expected BytesStorageMetadata"):
            dcp_load(train(build("Linear")), tmp_path)

    def test_a_staging_cache_from_before_the_first_step_is_an_error(self):
        from torch.distributed._state_dict_utils import CompanionMismatch, _create_cpu_state_dict
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        model, stager = build("Linear"), BlockingAsyncStager(cache_staged_state_dict=True)
        # As its first save would, but without pinned memory.
        stager.state_dict_cache = _create_cpu_state_dict(model.state_dict())
        with pytest.raises(CompanionMismatch):
            stager.stage(train(model).state_dict())
