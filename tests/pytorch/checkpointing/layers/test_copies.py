"""A copy that trains is a new model. One that is only evaluated takes no part in updates."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.cpu_training import assert_same, live_values, new_process, on_ranks
from support.small_runs import (
    AFTER,
    BEFORE,
    RECIPE,
    WIDTH,
    Stack,
    batch,
    differ,
    every_kind,
    exact_resumes,
    loaded,
    new_job,
    saved,
    stack,
    train,
    trained,
    validate,
)

pytestmark = exact_resumes


@every_kind
def test_a_copy_trains_like_its_original(kind):
    got = train(copy.deepcopy(trained(kind)), AFTER)
    assert_same(got, train(trained(kind), AFTER))


@every_kind
def test_a_copy_leaves_its_original_as_it_is(kind):
    model = trained(kind)
    before = live_values(model)
    train(copy.deepcopy(model), AFTER)
    assert_same(live_values(model), before)


@every_kind
@pytest.mark.parametrize("use", [validate, lambda twin: train(twin, [9])], ids=["eval", "train"])
def test_a_run_goes_on_from_the_checkpoint_of_a_copy(kind, use):
    twin = copy.deepcopy(trained(kind))
    use(twin)
    state = saved(twin)
    expected = train(twin, AFTER)
    model = loaded(new_job(kind), state)
    before = live_values(model)
    assert_same(train(model, AFTER), expected)
    assert differ(before.values(), live_values(model).values())


@every_kind
@pytest.mark.parametrize("stays_in_eval", [False, True])
def test_a_copy_that_only_teaches_keeps_its_scales_across_a_resume(kind, stays_in_eval):
    def go_on(student, teacher):
        teacher.train(not stays_in_eval)
        outputs = [(train(student, [step]), validate(teacher)) for step in AFTER]
        return outputs, live_values(teacher)

    student = trained(kind)
    teacher = copy.deepcopy(student)
    states = [saved(student), saved(teacher)]
    before = live_values(teacher)
    expected = go_on(student, teacher)
    assert_same(expected[1], before)
    assert_same(go_on(*map(loaded, [new_job(kind), stack(kind)], states)), expected)


@every_kind
@pytest.mark.parametrize("given", ["nothing", "a checkpoint", "an empty state"])
def test_one_rank_may_evaluate_a_copy_alone(kind, given):
    def run(rank):
        expected = train(trained(kind), AFTER)
        model = trained(kind)
        if rank == 0:
            best = copy.deepcopy(model)
            if given != "nothing":
                loaded(best, saved(model if given == "a checkpoint" else stack(kind)))
            validate(best)
        assert_same(train(model, AFTER), expected)

    on_ranks(2, run)


def roll_back_to_before_the_copy(kind):
    """Return what the teacher gave from step 0 on, and what it gives after the rollback."""

    def teach():
        return [(train(student, [step]), validate(teacher)) for step in BEFORE]

    student = new_job(kind)
    teacher = stack(kind).eval()
    states = [saved(student), saved(teacher)]
    expected = teach()
    teacher = copy.deepcopy(student).eval()
    loaded(student, states[0])
    loaded(teacher, states[1])
    return teach(), expected


@every_kind
def test_a_rollback_makes_a_copy_the_new_teacher_that_was_saved(kind):
    assert_same(*roll_back_to_before_the_copy(kind))


@every_kind
def test_on_several_ranks_it_warns_as_one_of_them_may_evaluate_the_copy_alone(kind):
    def run(rank):
        with pytest.warns(te.InexactResumeWarning, match="is a copy of another model"):
            roll_back_to_before_the_copy(kind)

    on_ranks(2, run)


def test_a_copy_registers_with_the_amax_group_that_it_trains_under():
    def run(rank):
        alone = dist.new_subgroups(1)[0]
        twin = copy.deepcopy(trained("Linear", "GroupedLinear", "ops"))
        with te.autocast(recipe=RECIPE, amax_reduction_group=alone):
            twin(batch(4) * (1 + rank))
        return {key: value for key, value in live_values(twin).items() if "history_fwd" in key}

    first, second = on_ranks(2, run)
    assert not any(first[key].equal(second[key]) for key in first)


def test_a_shallow_copy_is_its_original():
    expected = train(trained("Linear"), AFTER)
    model = trained("Linear")
    twin = Stack([copy.copy(model[0])])
    assert_same(train(twin, AFTER[:2]) + train(model, AFTER[2:]), expected)


class KeepsItsAttributes(te.Linear):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_subclass_with_its_own_way_to_be_copied(is_waiting):
    def build():
        new_process()
        torch.manual_seed(0)
        return Stack([KeepsItsAttributes(WIDTH, WIDTH, params_dtype=torch.bfloat16)])

    model = build()
    train(model, BEFORE)
    state = saved(model)
    twin = copy.deepcopy(loaded(build(), state) if is_waiting else model)
    assert_same(train(twin, AFTER), train(loaded(build(), state), AFTER))
