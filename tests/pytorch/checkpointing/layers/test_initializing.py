"""`initialize_fp8_state` gives every entry its final size, and changes nothing else."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import assert_same, fp8_warnings, new_process
from support.small_runs import (
    AFTER,
    BEFORE,
    RECIPE,
    exact_resumes,
    loaded,
    new_job,
    saved,
    stack,
    train,
    trained,
)

pytestmark = exact_resumes


KINDS = ("Linear", "GroupedLinear", "ops", "TransformerLayer")


def sizes(model):
    return {key: value.shape for key, value in model.state_dict().items()}


def initialized(model, recipe=RECIPE):
    assert te.initialize_fp8_state(model, recipe) is None
    return model


@pytest.mark.parametrize("built", ["plainly", "on meta", "in an autocast", "with FP8 weights"])
def test_every_entry_has_the_size_that_it_has_after_training(built):
    expected = sizes(trained(*KINDS))
    new_process()
    with te.autocast(built == "in an autocast"), te.quantized_model_init("FP8" in built):
        model = stack(*KINDS, device="meta" if built == "on meta" else "cuda")
    assert sizes(model) != expected
    assert sizes(initialized(model)) == expected
    assert not FP8GlobalStateManager.quantization_state.global_amax_buffer


@pytest.mark.parametrize(
    "live",
    [RECIPE, DelayedScaling(amax_history_len=2, margin=1), Float8CurrentScaling(), None],
    ids=["that recipe", "other settings", "another kind", "bf16"],
)
def test_it_changes_no_result_under_any_recipe(live):
    expected = train(new_job(*KINDS), BEFORE, live)
    with fp8_warnings() as warned:
        assert_same(train(initialized(new_job(*KINDS)), BEFORE, live), expected)
    assert warned == []


@pytest.mark.parametrize("built_under", [RECIPE, None], ids=["that recipe", "a longer history"])
def test_it_changes_no_result_with_fp8_weights(built_under):
    def build():
        new_process()
        torch.manual_seed(0)
        with te.quantized_model_init(recipe=built_under):
            return stack(*KINDS)

    expected = train(build(), BEFORE)
    assert_same(train(initialized(build()), BEFORE), expected)


@pytest.mark.parametrize("when", ["after training", "before a load", "after a load"])
def test_it_keeps_the_state_that_a_model_has(when):
    state = saved(trained(*KINDS))
    expected = train(trained(*KINDS), AFTER)
    if when == "after training":
        model = initialized(trained(*KINDS))
    elif when == "before a load":
        model = loaded(initialized(new_job(*KINDS)), state)
    else:
        model = initialized(loaded(new_job(*KINDS), state))
    assert_same(train(model, AFTER), expected)


def test_its_state_rolls_a_trained_model_back_to_the_start():
    model = initialized(new_job(*KINDS))
    state = saved(model)
    expected = train(model, BEFORE)
    assert_same(train(loaded(model, state), BEFORE), expected)


def test_it_does_nothing_for_a_recipe_without_state():
    assert sizes(initialized(new_job(*KINDS), Float8CurrentScaling())) == sizes(new_job(*KINDS))


def test_it_needs_a_recipe():
    with pytest.raises(TypeError, match="needs the recipe"):
        te.initialize_fp8_state(new_job("Linear"), None)
