"""Layers that users have extended or parametrized behave as on stock."""

import copy
import gc
import io
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.nn.utils.parametrizations import weight_norm

from support.cpu_training import assert_same, build, dcp_load, live_values, new_process, train


def linear(cls, **options):
    return cls(16, 16, device="cpu", **options)


class Caching(te.Linear):
    def set_extra_state(self, state):
        super().set_extra_state(state)
        self.cache = self.weight.detach().clone()


def test_its_own_method_runs_after_its_weights_are_loaded():
    saved, model = train(linear(Caching)), linear(Caching)
    model.load_state_dict(saved.state_dict())
    assert_same([model.cache, live_values(model)], [saved.weight, live_values(saved)])


class Ignoring(te.Linear):
    def set_extra_state(self, state):
        pass


def test_one_that_ignores_the_state_gets_none_from_dcp(tmp_path):
    dcp.save({"model": (model := train(linear(Ignoring))).state_dict()}, checkpoint_id=tmp_path)
    expected = live_values(train(model, seeds=[7]))
    assert_same(live_values(dcp_load(model, tmp_path)), expected)


class OptingOut(te.Linear):
    get_extra_state = torch.nn.Module.get_extra_state
    set_extra_state = torch.nn.Module.set_extra_state


def test_one_without_extra_state_reports_the_key():
    result = linear(OptingOut).load_state_dict(linear(te.Linear).state_dict(), strict=False)
    assert result.unexpected_keys == ["_extra_state"]


class Masked(te.Linear):
    def get_extra_state(self):
        return vars(self).setdefault("mask", torch.zeros(4, dtype=torch.uint8))

    def set_extra_state(self, state):
        self.mask = state


def test_bytes_of_its_own_are_left_alone(tmp_path):
    (saved := linear(Masked)).get_extra_state().fill_(1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "whole")
    dcp.save(dict(saved.named_parameters()), checkpoint_id=tmp_path / "bare")
    dcp.load((model := linear(Masked)).state_dict(), checkpoint_id=tmp_path / "whole")
    assert model.mask.tolist() == [1] * 4
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "bare")


@pytest.mark.parametrize("nest", [lambda state: [state], lambda state: OrderedDict({0: state})])
def test_it_may_nest_the_state(nest, tmp_path):
    class Nesting(te.Linear):
        def get_extra_state(self):
            return nest(super().get_extra_state())

        def set_extra_state(self, state):
            super().set_extra_state(state[0])

    dcp.save({"model": (saved := train(linear(Nesting))).state_dict()}, checkpoint_id=tmp_path)
    new_process()
    assert_same(live_values(dcp_load(linear(Nesting), tmp_path)), live_values(saved))


class OwnGetState(te.Linear):
    def __getstate__(self):
        return vars(self).copy()


class OwnSetState(te.Linear):
    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("cls", [OwnGetState, OwnSetState])
def test_it_may_copy_itself_in_its_own_way(cls):
    state = train(linear(cls)).state_dict()
    new_process()
    (model := linear(cls)).load_state_dict(state)
    twin = copy.deepcopy(model)
    expected = live_values(train(model))
    new_process()
    assert_same(live_values(train(twin)), expected)


def test_a_parametrized_layer_is_freed():
    (model := weight_norm(linear(te.Linear))).load_state_dict(model.state_dict())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_layer_whose_only_weight_is_parametrized_loads_in_place(tmp_path):
    saved, model = (weight_norm(linear(te.Linear, bias=False)) for _ in range(2))
    cached = saved.state_dict()
    train(saved)
    dcp.save(cached, checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_same(live_values(model), live_values(saved))


def test_another_librarys_state_may_hold_itself():
    state, cycle = (model := train(build())).state_dict(), {}
    cycle["self"] = state["other._extra_state"] = cycle
    train(model)
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["other._extra_state"]
    assert loaded["self"] is loaded
