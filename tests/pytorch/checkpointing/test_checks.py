"""A state that is damaged, or that does not fit, is refused or warned of."""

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
from transformer_engine.common.recipe import DelayedScaling

NAN, INF = float("nan"), float("inf")


def good_state():
    return train(MODULES["Linear"](), seeds=[9]).get_extra_state()


def changed(**fields):
    return lambda state: (1, {**state, **fields})


def without(*keys):
    return lambda state: (1, {key: value for key, value in state.items() if key not in keys})


def with_recipe(**fields):
    return lambda state: (1, {**state, "recipe": {**state["recipe"], **fields}})


BAD_STATES = {
    "newer version in a dict": (lambda state: {**state, "version": 2}, "newer format version"),
    "half scale": (changed(scale_fwd=torch.ones(3).half()), "dtype torch.float16"),
    "list scale": (changed(scale_fwd=[1.0, 1.0, 1.0]), "not a dense tensor"),
    "meta scale": (changed(scale_fwd=torch.ones(3, device="meta")), "not a dense tensor"),
    "long scale": (changed(scale_fwd=torch.ones(4)), r"shape \[4, 3\], and scale_fwd \[4\]"),
    "flat history": (changed(amax_history_bwd=torch.ones(2)), "amax_history_bwd has shape"),
    "empty history": (changed(amax_history_bwd=torch.ones(0, 2)), "amax_history_bwd has shape"),
    "negative scale": (changed(scale_bwd=torch.tensor([1.0, -1.0])), "scale_bwd holds a negative"),
    "NaN scale": (changed(scale_bwd=torch.tensor([NAN, 1.0])), "scale_bwd holds a .* NaN"),
    "zero scale": (changed(scale_bwd=torch.zeros(2)), "scale_bwd holds .* zero"),
    "negative amax": (changed(amax_history_bwd=-torch.ones(4, 2)), "amax_history_bwd holds"),
    "huge view": (changed(amax_history_fwd=torch.ones(1, 3).expand(2**40, 3)), "limit of 256 MiB"),
    "no history": (without("amax_history_fwd"), "only one of scale_fwd"),
    "no direction": (without("scale_bwd", "amax_history_bwd"), "has the slots"),
    "no recipe": (without("recipe"), "recipe is missing"),
    "mistyped margin": (with_recipe(margin="big"), "mistyped 'margin'"),
    "unknown freeze": (changed(frozen="sometimes"), "frozen is 'sometimes'"),
    "negative weight scale": (changed(weight_scale_inv=[-1.0]), "weight_scale_inv"),
    "bad counts": (changed(missed_updates=(0, -1)), "missed_updates"),
}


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
