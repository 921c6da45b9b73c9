"""A module that runs late after a resume catches up on the updates that it has missed."""

import copy
import pickle
import random

import pytest
import torch
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import (
    MODULES,
    RECIPE,
    RECIPES,
    assert_same,
    bf16_pass,
    build,
    evaluate,
    live_values,
    new_process,
    picklable_linear,
    step,
    train,
)


@pytest.mark.parametrize("seed", range(25))
def test_any_schedule_resumes_from_any_number_of_stops(seed):
    rng = random.Random(seed)
    recipe, autocast_each = rng.choice([*RECIPES.values()]), rng.random() < 0.5
    names = [str(index) for index in range(len(MODULES))]
    schedule = [(rng.sample(names, rng.randrange(5)), rng.random() < 0.8) for _ in range(6)]

    def run(stops):
        new_process()
        model = build()
        for number, (skip, grad) in enumerate([*schedule, ((), True)]):
            if number in stops:
                state = model.state_dict()
                new_process()
                model = build()
                model.load_state_dict(state)
            with torch.set_grad_enabled(grad):
                step(model, recipe, number, skip, autocast_each)
        return live_values(model)

    assert_same(run(stops=rng.sample(range(7), 4)), run(stops=[]))


@pytest.mark.parametrize("recipe", [RECIPE, RECIPES["lambda"]], ids=["delayed", "lambda"])
def test_a_rollback_replays_the_updates_that_the_saved_module_had_missed(recipe):
    state = train(build("Linear", "Linear"), recipe).state_dict()
    new_process()
    (model := build("Linear", "Linear")).load_state_dict(state)
    state = copy.deepcopy(train(model, recipe, skip=["1"]).state_dict())
    expected = live_values(train(model, recipe, seeds=[5]))
    train(model, recipe).load_state_dict(state)
    assert_same(live_values(train(model, recipe, seeds=[5])), expected)


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("recipe", [RECIPE, RECIPES["lambda"]], ids=["delayed", "lambda"])
def test_a_teacher_is_synced_before_its_first_pass_after_the_resume(recipe, copies):
    def go_on(student, teacher):
        state = evaluate(train(student, recipe, [3]), recipe).state_dict()
        teacher.load_state_dict(copy.deepcopy(state) if copies else state)
        train(student, recipe, [4])
        return live_values(evaluate(teacher, recipe))

    models = train(build(), recipe), evaluate(build(), recipe)
    states, expected = copy.deepcopy([model.state_dict() for model in models]), go_on(*models)
    new_process()
    for model, state in zip(models := (build(), build()), states):
        model.load_state_dict(state)
    assert_same(go_on(*models), expected)


def test_a_long_idle_time_is_caught_up_at_once():
    model = train(build("Linear", "Linear"))
    state = model.state_dict() | {"1._extra_state": model[1].get_extra_state()}
    expected = live_values(train(train(model, seeds=range(9), skip=["1"]), seeds=[9]))
    state["1._extra_state"]["missed_updates"] = (10**15, 10**15)
    new_process()
    resumed = build("Linear", "Linear")
    resumed.load_state_dict(state)
    assert_same(live_values(train(resumed, seeds=[9]))["1.scale_bwd"], expected["1.scale_bwd"])


def test_another_models_updates_are_not_replayed():
    model = train(build())
    twin = build()
    twin.load_state_dict(model.state_dict())
    expected = live_values(train(model, seeds=[3, 4]))
    assert_same(live_values(train(twin, seeds=[3, 4])), expected)


@pytest.mark.parametrize(
    "student_recipe", [RECIPE, Float8CurrentScaling()], ids=["delayed", "current"]
)
@pytest.mark.parametrize("before", ["nothing", "another module", "the student"])
@pytest.mark.parametrize("teacher_first", [False, True])
def test_a_frozen_teacher_beside_a_student(teacher_first, before, student_recipe):
    def distil(student, teacher, seeds):
        for seed in seeds:
            step(student, student_recipe, seed)
            with torch.no_grad():
                step(teacher, seed=50 + seed)
        return live_values(torch.nn.ModuleList([student, teacher]))

    models = [build(), build()]
    distil(*models, range(3))
    states, expected = copy.deepcopy([m.state_dict() for m in models]), distil(*models, [3, 4])
    new_process()
    models = [build(), build()]
    if before != "nothing":
        train(build("Linear") if before == "another module" else models[0], student_recipe)
    if before == "the student" and not student_recipe.delayed():
        train(build("Linear"))
    for model, state in list(zip(models, states))[:: -1 if teacher_first else 1]:
        model.load_state_dict(state)
    assert_same(distil(*models, [3, 4]), expected)


def test_updates_count_from_the_pass_of_a_copy_of_the_loaded_student():
    def distil(student, teacher):
        step(student, seed=3)
        with torch.no_grad():
            step(teacher, seed=4)
        return live_values(teacher)

    models = [build(), build()]
    distil(*models)
    states = copy.deepcopy([model.state_dict() for model in models])
    expected = distil(copy.deepcopy(models[0]), models[1])
    new_process()
    train(build("Linear"))
    models = [build(), build()]
    for model, state in zip(models, states):
        model.load_state_dict(state)
    assert_same(distil(copy.deepcopy(models[0]), models[1]), expected)


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize("has_run_in_bf16", [False, True])
def test_updates_count_from_the_pass_of_an_operation_without_state(has_run_in_bf16, in_fp8):
    def go_on(model):
        if in_fp8:
            step(model, skip=["1"])
        else:
            bf16_pass(model)
            # The backward pass of an operation does this outside FP8 too.
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        return live_values(train(model, seeds=[3]))

    model = train(build("ops.BasicLinear", "Linear"), skip=["0"])
    state, expected = copy.deepcopy(model.state_dict()), go_on(model)
    new_process()
    train(build("Linear"))
    model = build("ops.BasicLinear", "Linear")
    if has_run_in_bf16:
        bf16_pass(model)
    model.load_state_dict(state)
    assert_same(go_on(model), expected)


def test_a_pickled_module_misses_no_update_while_it_lies_in_its_file():
    state = train(torch.nn.Sequential(picklable_linear(), picklable_linear())).state_dict()
    new_process()
    model = torch.nn.Sequential(picklable_linear(), picklable_linear())
    model.load_state_dict(state)
    pickled = pickle.dumps(train(model, seeds=[3], skip=["1"])[1])
    train(model, skip=["1"])
    assert pickle.loads(pickled).get_extra_state()["missed_updates"] == (1, 1)
