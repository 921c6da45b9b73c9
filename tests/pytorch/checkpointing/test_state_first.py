"""A module's state is loaded before its weights, so a refused one changes nothing."""

import copy

import pytest
import torch
import transformer_engine.pytorch as te
from cpu_training import (
    MODULES,
    assert_same,
    build,
    fp8_warnings,
    live_values,
    train,
)
from test_checks import BAD_STATES, good_state
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
)

BAD_VALUES = {
    **BAD_STATES,
    "newer version": (lambda state: (2, state), "newer format version.*Upgrade"),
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


def test_dcps_placeholder_for_an_absent_key_is_a_missing_key():
    model = build("Linear")
    weights = {key: value for key, value in model.state_dict().items() if "_extra" not in key}
    options = StateDictOptions(full_state_dict=True, strict=False)
    assert set_model_state_dict(model, weights, options=options).missing_keys == ["0._extra_state"]


def test_a_subclass_may_wrap_the_state():
    class Counting(te.Linear):
        count = 0

        def get_extra_state(self):
            return {"count": self.count, "fp8": super().get_extra_state()}

        def set_extra_state(self, state):
            self.count = state["count"]
            super().set_extra_state(copy.deepcopy(state["fp8"]))

    source, target = train(Counting(16, 16, device="cpu")), Counting(16, 16, device="cpu")
    source.count = 3
    state = source.state_dict()
    state["_extra_state"]["fp8"].update(may_differ=True, world_size=2)
    with fp8_warnings() as warned:
        target.load_state_dict(state)
    assert_same(live_values(target), live_values(source))
    assert (target.count, len(warned)) == (3, 1)
    assert not target._load_state_dict_pre_hooks
