"""FP8 weights may be cast while their layer is idle after a resume, by an optimizer or by hand."""

import itertools

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.cpu_training import assert_same, live_values, new_process, on_ranks, through_a_file
from support.small_runs import (
    AFTER,
    RECIPE,
    batch,
    exact_resumes,
    loaded,
    precision,
    saved,
    stack,
    train,
    validate,
)

pytestmark = exact_resumes


by_hand_or_not = pytest.mark.parametrize("has_optimizer", [False, True])


def assert_resumes(build, steps, has_optimizer):
    """Each step is a recipe, and the layers that are idle in it."""

    def go_on(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.03, foreach=False)
        optimizer = optimizer if has_optimizer else None
        plan = enumerate([*steps, (RECIPE, ()), (RECIPE, ())], 3)
        return [train(model, [n], recipe, idle, optimizer) for n, (recipe, idle) in plan]

    model = build(0)
    train(model, range(2))
    state = through_a_file(model.state_dict())
    expected = go_on(model)
    assert_same(go_on(loaded(build(1), state)), expected)


def built(*kinds, built_under=RECIPE):
    def build(seed):
        new_process()
        torch.manual_seed(seed)
        with te.quantized_model_init(recipe=built_under):
            return stack(*kinds)

    return build


@by_hand_or_not
@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops", "TransformerLayer"])
def test_an_idle_layer_then_trains_in_bf16(kind, has_optimizer):
    assert_resumes(built(kind, "Linear"), [(RECIPE, [0]), (None, ())], has_optimizer)


TIES = {
    "Linear": lambda to, of: setattr(to, "weight", of.weight),
    "GroupedLinear": lambda to, of: setattr(to, "weight1", of.weight1),
    "ops": lambda to, of: setattr(to[0], "weight", of[0].weight),
}


@by_hand_or_not
@pytest.mark.parametrize("built_under", [RECIPE, None], ids=["this recipe", "a longer history"])
@pytest.mark.parametrize("source", [0, 1])
@pytest.mark.parametrize("idle", [0, 1])
@pytest.mark.parametrize("kind", TIES)
def test_one_of_two_tied_layers_is_idle(kind, idle, source, built_under, has_optimizer):
    def build(seed):
        model = built(kind, kind, built_under=built_under)(seed)
        TIES[kind](model[1 - source], model[source])
        return model

    assert_resumes(build, [(RECIPE, [idle])], has_optimizer)


@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops"])
def test_on_ranks_whose_weights_differ(kind):
    def run(rank):
        assert_resumes(built(kind, "Linear"), [(RECIPE, [0]), (None, ())], has_optimizer=False)

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops"])
def test_a_layer_that_gets_a_stand_in_during_a_step_in_bf16(kind):
    """The teacher brings the ranks to a meeting, in the backward update that `te.ops` causes."""

    def go_on(student, teacher):
        validate(teacher)
        train(student, [2], recipe=None)
        with torch.no_grad():
            for weight in student.parameters():
                weight.copy_(weight.dequantize() * 2)
        return train(student, AFTER), live_values(student)

    def run(rank):
        models = [built(kind, "ops")(0), stack("Linear")]
        train(models[0], range(2))
        validate(models[1])
        states = through_a_file([model.state_dict() for model in models])
        expected = go_on(*models)
        assert_same(go_on(*map(loaded, [built(kind, "ops")(1), stack("Linear")], states)), expected)

    on_ranks(2, run)


def test_a_layer_that_was_registered_while_idle_moves_to_its_own_amax_group():
    def run(rank):
        alone = dist.new_subgroups(1)[0]

        def step(model, number, with_expert):
            inputs = batch(number) * (1 + rank)
            with precision(RECIPE):
                outputs = model[0](inputs)
            if with_expert:
                with te.autocast(recipe=RECIPE, amax_reduction_group=alone):
                    outputs = model[1](outputs)
            outputs.sum().backward()

        def go_on(model):
            for number in AFTER:
                step(model, number, with_expert=number > AFTER[0])
            return live_values(model)

        model = built("Linear", "Linear")(0)
        step(model, 0, with_expert=True)
        state = saved(model)
        expected = go_on(model)
        assert_same(go_on(loaded(built("Linear", "Linear")(1), state)), expected)

    on_ranks(2, run)


def train_in_groups(model, steps, groups, enters_idle_autocast=True):
    """Each layer has its amax group. The second is idle in step 2, and step 3 is in BF16."""
    seen = []
    optimizer = torch.optim.SGD(model.parameters(), 0.03, foreach=False)
    for step in steps:
        outputs = inputs = batch(step)
        for layer, group in zip(model, groups):
            is_idle = step == 2 and layer is model[1]
            if is_idle and not enters_idle_autocast:
                continue
            with te.autocast(step != 3, recipe=RECIPE, amax_reduction_group=group):
                outputs = outputs if is_idle else outputs + layer(outputs)
        outputs.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(inputs.grad)
    return seen, live_values(model)


@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops"])
def test_an_idle_layer_finds_its_amax_group_among_several(kind):
    """Its group is larger or smaller than that of its neighbour, or has the same ranks."""

    def run(rank):
        alone = dist.new_subgroups(1)[0]
        pair = dist.new_subgroups(2)[0]
        for groups in itertools.permutations([alone, pair, None, dist.group.WORLD], 2):
            model = built("Linear", kind)(0)
            train_in_groups(model, range(2), groups)
            state = through_a_file(model.state_dict())
            expected = train_in_groups(model, range(2, 6), groups)
            model = loaded(built("Linear", kind)(1), state)
            assert_same(train_in_groups(model, range(2, 6), groups), expected)

    on_ranks(4, run)


@pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops"])
def test_an_idle_layer_whose_larger_amax_group_shows_too_late_warns(kind):
    def run(rank):
        groups = [dist.new_subgroups(1)[0], None]
        model = built("Linear", kind)(0)
        train_in_groups(model, range(2), groups)
        state = through_a_file(model.state_dict())
        model = loaded(built("Linear", kind)(1), state)
        with pytest.warns(te.InexactResumeWarning, match="Enter every te.autocast"):
            train_in_groups(model, range(2, 6), groups, enters_idle_autocast=False)

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear", "ops"])
def test_a_cast_after_the_first_evaluation_keeps_its_amax(kind):
    def go_on(model):
        validate(model)
        with torch.no_grad():
            for weight in model.parameters():
                weight.copy_(weight.dequantize() * 2)
        return saved(model), train(model, AFTER), live_values(model)

    model = built(kind)(0)
    train(model, range(2))
    checkpoint = through_a_file(model.state_dict())
    expected_state, *expected = go_on(model)
    state, *actual = go_on(loaded(built(kind)(1), checkpoint))
    assert_same(actual, expected)
    keys = [key for key in state if key.endswith("_extra_state")]
    assert_same([state[key] for key in keys], [expected_state[key] for key in keys])
