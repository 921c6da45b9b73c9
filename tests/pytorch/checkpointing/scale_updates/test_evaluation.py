"""An evaluation of a module that trains leaves no trace, and every other pass does."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.cpu_training import (
    CUSTOM_RECIPE,
    RECIPE,
    assert_same,
    begin_forward,
    build,
    evaluate,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    record_amaxes,
    step,
    train,
)


def rank_0s(model):
    states = [copy.deepcopy(model.state_dict())]
    dist.broadcast_object_list(states)
    return states[0]


def resumed(state):
    new_process()
    (model := build()).load_state_dict(state)
    return model


def leaves_a_trace(model, run):
    before = live_values(model)
    run(model)
    return not all(map(torch.equal, before.values(), live_values(model).values()))


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
def test_rank_0s_state_resumes_every_rank_whenever_it_is_evaluated(recipe):
    def run(rank):
        def go_on(model):
            return live_values(train(evaluate(model, recipe, 50 + rank), recipe, [rank, 7]))

        model = evaluate(train(build(), recipe, [rank]), recipe, 40 + rank)
        state, expected = rank_0s(model), go_on(model)
        with fp8_warnings() as warned:
            assert_same(go_on(resumed(state)), expected)
            again = rank_0s(evaluate(resumed(state), recipe, 60 + rank))
            assert_same(go_on(resumed(again)), expected)
        assert warned == []

    on_ranks(2, run)


def test_a_save_inside_the_evaluations_autocast_has_no_trace_either():
    def run(rank):
        model = train(build("Linear"))
        expected = copy.deepcopy(model.state_dict())
        with torch.no_grad(), te.autocast(recipe=RECIPE):
            begin_forward(model.eval()[0])
            record_amaxes(model[0], "fwd", torch.Generator().manual_seed(rank))
            assert_same(dict(model.state_dict()), dict(expected))

    on_ranks(2, run)


def test_other_passes_leave_their_amaxes_as_on_stock():
    def calibrate(model):
        with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=RECIPE):
            begin_forward(model.eval()[0])
            record_amaxes(model[0], "fwd", torch.Generator())

    def run(rank):
        assert not leaves_a_trace(train(build()), evaluate)
        assert leaves_a_trace(train(build()), torch.no_grad()(step))
        assert leaves_a_trace(train(build()), lambda model: step(model.eval()))
        assert leaves_a_trace(train(build()), calibrate)
        assert leaves_a_trace(evaluate(build(), seed=1), evaluate)

    on_ranks(2, run)
    run(0)


@pytest.mark.parametrize("source", ["the student", "its checkpoint"])
def test_a_teacher_with_a_students_state_goes_on_adapting(source):
    def run(rank):
        student, teacher = train(build()), build().eval()
        state = student.state_dict()
        teacher.load_state_dict(state if source == "the student" else copy.deepcopy(state))
        before = live_values(teacher)["0.amax_history_fwd"]
        with torch.no_grad():
            step(teacher, seed=9)
        waiting = live_values(teacher)["0.amax_history_fwd"][0]
        train(student, seeds=[4])
        after = live_values(teacher)["0.amax_history_fwd"]
        assert_same([after[-1], after[-2]], [waiting, before[-1]])
        assert waiting.all()

    on_ranks(2, run)


def test_a_resumed_model_that_was_taken_for_a_teacher_warns_when_it_trains():
    def run(rank):
        model = resumed(rank_0s(train(build())))
        with torch.no_grad():
            step(model.eval())
        train(build())
        with pytest.warns(te.InexactResumeWarning, match="stayed in eval"):
            train(model)

    on_ranks(2, run)


def test_an_idle_module_catches_up_before_its_evaluation():
    def run(rank):
        def go_on(model):
            return live_values(train(evaluate(train(model, seeds=[rank], skip=["0"]))))

        record_amaxes((model := train(build()))[0], "fwd", torch.Generator())
        state, expected = copy.deepcopy(model.state_dict()), go_on(model)
        assert_same(go_on(resumed(state)), expected)

    on_ranks(2, run)
