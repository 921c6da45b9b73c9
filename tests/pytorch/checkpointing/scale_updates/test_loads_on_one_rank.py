"""A load on one rank alone adds no collective, and does not change what any rank reduces."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.cpu_training import assert_same, fp8_warnings, live_values, on_ranks
from support.small_runs import (
    AFTER,
    BEFORE,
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


def with_collectives(function):
    """A function's result, and the number of values in each reduction that it has started."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        result = function()
    return result, [call.args[0].numel() for call in all_reduce.call_args_list]


@every_kind
@pytest.mark.parametrize("rolls_back", [False, True])
def test_in_the_middle_of_a_run(kind, rolls_back):
    def run(rank):
        model = trained(kind, kind)
        state = saved(model)
        expected = with_collectives(lambda: train(model, AFTER))
        model = trained(kind, kind)
        if rolls_back:
            train(model, AFTER)
            loaded(model, state)
        if rank == 0:
            average = loaded(stack(kind, kind), state)  # noqa: F841
        assert_same(with_collectives(lambda: train(model, AFTER)), expected)

    on_ranks(2, run)


@every_kind
def test_at_a_resume_in_which_the_ranks_route_differently(kind):
    def run(rank):
        def go_on(model):
            return train(model, [3], idle=[rank, 2]) + train(model, AFTER)

        model = trained(kind, kind, kind)
        older = saved(model)
        train(model, [7])
        state = saved(model)
        expected = go_on(model)
        for second_state in (state, older):
            for comes_first in (False, True):
                for second_rank in (0, 1):
                    model = new_job(kind, kind, kind)
                    loads = [(model, state)]
                    if rank == second_rank:
                        loads.insert(1 - comes_first, (stack(kind, kind, kind), second_state))
                    for arguments in loads:
                        loaded(*arguments)
                    assert_same(go_on(model), expected)

    on_ranks(2, run)


@every_kind
def test_beside_a_run_that_starts_anew(kind):
    """Its first autocast has no layer of ours in it."""

    def run(rank):
        state = saved(trained(kind))
        expected = train(new_job(kind), BEFORE)
        model = new_job(kind)
        if rank == 0:
            reference = loaded(stack(kind), state)  # noqa: F841
        with precision(RECIPE):
            pass
        assert_same(train(model, BEFORE), expected)

    on_ranks(2, run)


@every_kind
@pytest.mark.parametrize("is_empty", [False, True])
def test_into_the_model_that_trains(kind, is_empty):
    def run(rank):
        model = trained(kind)
        _, expected = with_collectives(lambda: train(model, AFTER))
        if rank == 0:
            loaded(model, saved(stack(kind) if is_empty else model))
        assert with_collectives(lambda: train(model, AFTER))[1] == expected

    on_ranks(2, run)


@every_kind
def test_for_a_last_evaluation(kind):
    """The state is from inside an autocast, so that its amaxes have yet to be reduced."""

    def run(rank):
        model = trained(kind)
        with precision(RECIPE):
            model(batch(3))
            state = saved(model)
        if rank == 0:
            with pytest.warns(te.InexactResumeWarning, match="had yet to reduce"):
                _, sizes = with_collectives(lambda: validate(loaded(stack(kind), state)))
            assert sizes == []

    on_ranks(2, run)


@every_kind
def test_a_state_from_inside_an_autocast_resumes_on_all_ranks(kind):
    def run(rank):
        model = trained(kind, kind)
        with precision(RECIPE):
            model(batch(3))
            state = saved(model)
        expected = train(model, AFTER)
        assert_same(train(loaded(new_job(kind, kind), state), AFTER), expected)

    on_ranks(2, run)


@pytest.mark.parametrize("teacher_is_frozen", [False, True])
def test_of_a_model_that_has_the_scales_of_an_idle_teacher(teacher_is_frozen):
    """Neither has been updated yet, so only their waiting amaxes differ."""

    def build():
        return new_job("Linear"), stack("Linear").requires_grad_(not teacher_is_frozen).eval()

    def go_on(student, teacher):
        return train(student, [3]), validate(teacher)

    def run(rank):
        other = new_job("Linear")
        with torch.no_grad(), precision(RECIPE):
            other(batch(0) * 100)
        other_state = saved(other)
        models = build()
        train(models[0], BEFORE)
        validate(models[1])
        states = list(map(saved, models))
        expected = go_on(*models)
        models = build()
        if rank == 0:
            other = loaded(stack("Linear"), other_state)
        with fp8_warnings() as warned:
            actual = go_on(*map(loaded, models, states))
        if teacher_is_frozen:
            assert_same(actual, expected)
        return len(warned)

    assert on_ranks(2, run) == ([0, 0] if teacher_is_frozen else [1, 0])


@pytest.mark.parametrize("is_resumed", [False, True])
def test_nor_does_an_autocast_in_which_one_rank_builds_a_layer(is_resumed):
    def build_a_layer():
        with precision(RECIPE):
            return stack("Linear")

    def run(rank):
        state = saved(trained("Linear"))
        model = loaded(new_job("Linear"), state) if is_resumed else new_job("Linear")
        if rank == 0:
            assert with_collectives(build_a_layer)[1] == []
        dist.barrier()
        train(model, AFTER)
        return live_values(model)

    assert_same(*on_ranks(2, run))


def test_a_job_that_has_loaded_nothing_reduces_only_where_stock_does():
    def enter_an_autocast():
        with precision(RECIPE):
            pass

    def run(rank):
        model = new_job("Linear")  # noqa: F841
        return with_collectives(enter_an_autocast)[1] if rank == 0 else []

    assert on_ranks(2, run) == [[], []]
