"""Which scales the updates reach: after a copy, a rollback or a change of recipe."""

import copy
import warnings

import pytest
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    assert_same,
    build,
    live_values,
    new_process,
    train,
)

CURRENT = Float8CurrentScaling()


def test_rollback_drops_scales_stashed_by_an_abandoned_step():
    module = train(MODULES["Linear"]())
    state = module.state_dict()
    FP8GlobalStateManager.copy_forward_fp8_meta_tensors_for_recompute(module.fp8_meta)
    module.load_state_dict(state)
    (stash,) = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
    assert len(stash) == 0


def test_a_load_into_a_copy_leaves_the_originals_stash():
    module = train(MODULES["Linear"]())
    FP8GlobalStateManager.copy_forward_fp8_meta_tensors_for_recompute(module.fp8_meta)
    copy.deepcopy(module).load_state_dict(module.state_dict())
    (stash,) = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
    assert len(stash) == 1


@pytest.mark.parametrize("into", ["a copy", "a model that has changed its recipe"])
def test_a_load_makes_scales_update_again(into):
    kinds = ("Linear", "GroupedLinear", "ops.BasicLinear")
    model = train(build(*kinds))
    state, expected = copy.deepcopy(model.state_dict()), live_values(train(model, seeds=[3, 4]))
    if into == "a copy":
        model = copy.deepcopy(model)
    else:
        train(train(model, Float8CurrentScaling()))
    model.load_state_dict(state)
    assert_same(live_values(train(model, seeds=[3, 4])), expected)


@pytest.mark.parametrize("rollback", [False, True])
@pytest.mark.parametrize("stop", [1, 2, 3])
@pytest.mark.parametrize("first", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
def test_a_recipe_is_switched_and_switched_back(first, stop, rollback):
    model, schedule = build(), [first, CURRENT, RECIPE, RECIPE]
    for recipe in schedule[:stop]:
        train(model, recipe)
    state = copy.deepcopy(model.state_dict())

    def go_on(model):
        for recipe in schedule[stop:]:
            train(model, recipe, seeds=[5, 6])
        return live_values(model)

    expected = go_on(model)
    assert (expected["0.scale_fwd"] != 1).all()
    if not rollback:
        new_process()
        model = build()
    with warnings.catch_warnings():
        warnings.simplefilter("error", te.InexactResumeWarning)
        model.load_state_dict(state)
        assert_same(go_on(model), expected)
