"""A job saves, validates and is stopped. The resumed job does not validate again."""

import pytest
import torch

from support.cpu_training import assert_same, live_values, on_ranks
from support.small_runs import (
    AFTER,
    RECIPE,
    batch,
    every_kind,
    exact_resumes,
    loaded,
    new_job,
    precision,
    saved,
    stack,
    train,
    trained,
    validate,
)

pytestmark = exact_resumes


in_any_precision = pytest.mark.parametrize("recipe", [RECIPE, None], ids=["fp8", "bf16"])


@every_kind
@in_any_precision
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_exactly(kind, recipe, mode, ranks):
    def run(rank):
        model = trained(kind)
        state = saved(model)
        validate(model, recipe, mode)
        expected = train(model, AFTER)
        assert_same(train(loaded(new_job(kind), state), AFTER), expected)

    run(0) if ranks == 1 else on_ranks(ranks, run)


@every_kind
@in_any_precision
@pytest.mark.parametrize("next_step", [RECIPE, None], ids=["then fp8", "then bf16"])
def test_so_does_a_job_that_validates_once_more(kind, recipe, next_step):
    def go_on(model):
        return train(model, [3], next_step) + train(model, AFTER)

    model = trained(kind)
    state = saved(model)
    expected = go_on(model)
    model = loaded(new_job(kind), state)
    validate(model, recipe)
    assert_same(saved(model), state)
    assert_same(go_on(model), expected)


@every_kind
def test_a_layer_that_never_trains_finds_its_scales_as_on_stock(kind):
    student = new_job("Linear")
    teacher = stack(kind)
    validate(teacher)
    train(student, [0])
    scales = [value for key, value in live_values(teacher).items() if key.endswith("scale_fwd")]
    assert scales and all(scale[0] != 1 for scale in scales)


@every_kind
def test_a_pass_in_train_mode_after_the_first_evaluation_keeps_its_amaxes(kind):
    def go_on(model):
        validate(model)
        with torch.no_grad(), precision(RECIPE):
            model(batch(4) * 2)
        return train(model, AFTER)

    model = trained(kind)
    state = saved(model)
    expected = go_on(model)
    assert_same(go_on(loaded(new_job(kind), state)), expected)


@every_kind
def test_a_model_that_went_back_to_train_mode_is_not_taken_for_a_teacher(kind):
    """Its next update comes in eval() mode again, before its second layer has run."""

    def go_on(model):
        validate(model)
        outputs = batch(8)
        for layer in model.eval():
            with precision(RECIPE):
                outputs = layer(outputs)
        return train(model.train(), AFTER)

    model = trained(kind, kind)
    state = saved(model)
    expected = go_on(model)
    assert_same(go_on(loaded(new_job(kind, kind), state)), expected)
