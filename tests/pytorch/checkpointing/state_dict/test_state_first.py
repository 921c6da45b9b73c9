"""A module's state is loaded before its weights, so a refused one changes nothing."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from support.bad_states import BAD_STATES, good_state
from support.cpu_training import (
    MODULES,
    assert_same,
    build,
    dcp_load,
    live_values,
    on_ranks,
    train,
)

BAD_VALUES = {
    **BAD_STATES,
    "newer version": (lambda state: (3, state), "newer format version.*Upgrade"),
    "version is text": (lambda state: ("1", state), "format version is '1'"),
    "no dict": (lambda state: (1, None), "NoneType in place of a dict"),
    "text": (lambda state: "state", "a str is not a form"),
    "float tensor": (lambda state: torch.ones(8), "torch.float32 tensor"),
    "huge bytes": (lambda state: torch.ones(1, dtype=torch.uint8).expand(2**40), "limit of 256"),
}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("spoil, cause", BAD_VALUES.values(), ids=BAD_VALUES)
def test_refused_before_anything_changes(spoil, cause, trained):
    state = {**build("Linear").state_dict(), "0._extra_state": spoil(good_state())}
    model = train(build("Linear")) if trained else build("Linear")
    before = [model[0].weight.clone(), live_values(model)]
    with pytest.raises(te.ExtraStateError, match=f"into Linear '0': .*{cause}"):
        model.load_state_dict(state)
    assert_same([model[0].weight, live_values(model)], before)


def test_a_users_hook_may_rewrite_the_state_first():
    source, target = train(MODULES["Linear"]()), MODULES["Linear"]()
    state = source.state_dict()
    state["_extra_state"] = {"nested": state["_extra_state"]}
    target._register_load_state_dict_pre_hook(
        lambda state, *_: state.update(_extra_state=state["_extra_state"]["nested"])
    )
    target.load_state_dict(state)
    assert_same(live_values(target), live_values(source))


@pytest.mark.parametrize("broadcasts", [False, True])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_set_model_state_dict_takes_absent_keys(is_wrapped, broadcasts):
    weights = torch.nn.Sequential(torch.nn.Linear(16, 16)).state_dict()

    def run(rank):
        model = build("Linear")
        wrapped = DistributedDataParallel(model) if is_wrapped else model
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
        set_model_state_dict(wrapped, {} if broadcasts and rank else weights, options=options)
        with pytest.warns(UserWarning, match="without FP8 state"):
            train(model)
        return model[0].weight.detach()

    assert_same(on_ranks(2, run), [weights["0.weight"]] * 2)


class Counting(te.Linear):
    count = calls = 0

    def get_extra_state(self):
        return {"count": self.count, "fp8": super().get_extra_state()}

    def set_extra_state(self, state):
        self.count, self.calls = state["count"], self.calls + 1
        super().set_extra_state(copy.deepcopy(state["fp8"]))


class Extending(Counting):
    def get_extra_state(self):
        state = te.Linear.get_extra_state(self)
        return {**state, "count": self.count} if isinstance(state, dict) else state

    def set_extra_state(self, state):
        super().set_extra_state({"count": state[1]["count"], "fp8": state})


@pytest.mark.parametrize("cls", [Counting, Extending])
@pytest.mark.parametrize("through_dcp", [False, True])
def test_a_subclass_may_add_to_the_state(through_dcp, cls, tmp_path):
    source, target = train(cls(16, 16, device="cpu")), cls(16, 16, device="cpu")
    source.count = 3
    if through_dcp:
        dcp.save({"model": source.state_dict()}, checkpoint_id=tmp_path)
        dcp_load(target, tmp_path)
    else:
        target.load_state_dict(source.state_dict())
    assert_same(live_values(target), live_values(source))
    assert (target.count, target.calls) == (3, 1)


def test_a_subclass_must_be_given_its_state(tmp_path):
    weights, target = torch.nn.Linear(16, 16).state_dict(), Counting(16, 16, device="cpu")
    with pytest.raises(RuntimeError, match='Missing key.*"_extra_state"'):
        target.load_state_dict(weights)
    dcp.save({"model": weights}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key.*_extra_state"):
        dcp_load(target, tmp_path)
