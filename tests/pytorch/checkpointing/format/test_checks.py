"""A state that is damaged, or that does not fit, is refused or warned of."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

from support.bad_states import BAD_STATES, INF, NAN, good_state, with_recipe
from support.cpu_training import (
    MODULES,
    assert_same,
    build,
    fp8_warnings,
    live_values,
    train,
)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("spoil, cause", BAD_STATES.values(), ids=BAD_STATES)
def test_bad_state_changes_no_scale(spoil, cause, trained):
    state = spoil(good_state())
    module = train(MODULES["Linear"]()) if trained else MODULES["Linear"]()
    before = live_values(module)
    with pytest.raises(te.ExtraStateError, match=cause):
        module.set_extra_state(state)
    torch.testing.assert_close(live_values(module), before, rtol=0, atol=0)


def test_another_kind_of_module_is_refused():
    state = train(te.GroupedLinear(2, 16, 16, device="cpu")).get_extra_state()
    with pytest.raises(te.ExtraStateError, match="was saved by a GroupedLinear"):
        MODULES["LayerNormMLP"]().set_extra_state(state)


def test_a_rollback_to_another_recipe_warns_once_for_each_load():
    state = train(build("Linear", "Linear"), DelayedScaling(amax_history_len=2)).state_dict()
    model = train(build("Linear", "Linear"))
    with fp8_warnings() as warned:
        train(model).load_state_dict(state)
        train(model).load_state_dict(state)
    assert len(warned) == 2 and "amax_history_len was 2, and is 4" in warned[0]
    assert_same(
        live_values(model)["1.amax_history_fwd"][:2], state["1._extra_state"]["amax_history_fwd"]
    )


def test_an_impossible_recipe_is_refused():
    with pytest.raises(te.ExtraStateError, match="not a valid recipe"):
        MODULES["Linear"]().set_extra_state(with_recipe(fp8_format="E9M9")(good_state()))


@pytest.mark.parametrize("amax", [INF, NAN])
def test_amaxes_that_overflowed_load(amax):
    state, module = good_state(), MODULES["Linear"]()
    state["amax_history_bwd"][1] = amax
    module.set_extra_state(state)
    assert_same(live_values(module)["amax_history_bwd"], state["amax_history_bwd"])


def test_layernorm_linear_and_linear_have_the_same_slots():
    source, target = train(MODULES["LayerNormLinear"]()), MODULES["Linear"]()
    target.set_extra_state(source.get_extra_state())
    assert_same(live_values(target), live_values(source))


@pytest.mark.parametrize("trained", [False, True])
def test_tensors_that_are_not_contiguous_load_by_their_values(trained):
    state = train(MODULES["Linear"]()).get_extra_state()
    state["amax_history_fwd"] = state["amax_history_fwd"].view(3, 4).t()
    module = train(MODULES["Linear"]()) if trained else MODULES["Linear"]()
    module.set_extra_state(state)
    assert_same(live_values(module)["amax_history_fwd"], state["amax_history_fwd"].contiguous())
