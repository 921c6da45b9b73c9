"""Scales that no update reaches: a load mends them, and a save warns."""

import copy

import pytest
import transformer_engine.pytorch as te
from cpu_training import (
    MODULES,
    RECIPE,
    assert_same,
    build,
    fp8_warnings,
    live_values,
    train,
)
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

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


class TestScalesThatStopUpdating:
    @pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear"])
    def test_warn_at_the_save(self, kind):
        model = build(kind, kind)
        for recipe in (RECIPE, CURRENT, RECIPE):
            train(model, recipe)
        with fp8_warnings() as warned:
            model.state_dict()
        assert len(warned) == 1 and "stop being updated" in warned[0]

    def test_warn_before_the_return_if_the_resume_could_not_tell(self):
        model = train(train(build("Linear", "Linear")), CURRENT, skip=["1"])
        with pytest.warns(te.InexactResumeWarning, match="stop being updated"):
            model.state_dict()

    @pytest.mark.parametrize("recipes", [(RECIPE, CURRENT), (CURRENT, RECIPE)])
    def test_are_not_a_single_change_of_recipe(self, recipes):
        model = train(train(build(), recipes[0]), recipes[1])
        with fp8_warnings() as warned:
            model.state_dict()
        assert warned == []
