"""The files of `save_fp8_state` resume each rank, unless they are not of one save."""

import pytest
import torch.distributed as dist
import transformer_engine.pytorch as te

from support.cpu_training import assert_same, fp8_warnings, live_values, on_ranks
from support.small_runs import (
    AFTER,
    BEFORE,
    PER_RANK,
    every_kind,
    exact_resumes,
    new_job,
    train,
    trained,
)

pytestmark = exact_resumes


def resume(kind, weights, folder):
    """The next steps, and the warnings."""
    model = new_job(kind)
    model.load_state_dict(weights)
    with fp8_warnings() as warned:
        dist.barrier()
        te.load_fp8_state(model, folder)
        dist.barrier()
        return train(model, AFTER, PER_RANK), warned


def weights_of(model):
    return {key: value.clone() for key, value in model.named_parameters()}


@every_kind
def test_ranks_that_have_saved_at_one_step_resume_exactly(kind, tmp_path):
    def run(rank):
        model = trained(kind, recipe=PER_RANK)
        if rank == 0:
            te.save_fp8_state(model, tmp_path / "best")
        train(model, [8], PER_RANK)
        te.save_fp8_state(model, tmp_path / "last")
        weights = weights_of(model)
        expected = train(model, AFTER, PER_RANK)
        steps, warned = resume(kind, weights, tmp_path / "last")
        assert_same(steps, expected)
        assert warned == []

    on_ranks(2, run)


def test_ranks_may_have_made_different_numbers_of_updates(tmp_path):
    def run(rank):
        model = trained("Linear", recipe=PER_RANK)
        train(model, range(rank), PER_RANK)
        te.save_fp8_state(model, tmp_path)
        return resume("Linear", weights_of(model), tmp_path)[1]

    assert on_ranks(2, run) == [[], []]


@every_kind
@pytest.mark.parametrize("killed", [0, 1])
@pytest.mark.parametrize("in_a_later_job", [False, True])
def test_a_rank_that_was_killed_before_its_save(kind, killed, in_a_later_job, tmp_path):
    def run(rank):
        model = trained(kind, recipe=PER_RANK)
        te.save_fp8_state(model, tmp_path)
        dist.barrier()
        if in_a_later_job:
            model = new_job(kind)
            te.load_fp8_state(model, tmp_path)
            dist.barrier()
        train(model, BEFORE, PER_RANK)
        if rank != killed:
            te.save_fp8_state(model, tmp_path)
        return resume(kind, weights_of(model), tmp_path)[1]

    for (warning,) in on_ranks(2, run):
        assert "were written at different steps" in warning


def test_a_rank_whose_file_is_missing_warns_and_so_does_rank_0(tmp_path):
    def run(rank):
        model = trained("Linear", recipe=PER_RANK)
        if rank == 0:
            te.save_fp8_state(model, tmp_path)
        return resume("Linear", weights_of(model), tmp_path)[1]

    assert [len(warned) for warned in on_ranks(2, run)] == [1, 1]


def test_the_files_of_an_earlier_and_larger_job_are_passed_over(tmp_path):
    on_ranks(2, lambda rank: te.save_fp8_state(trained("Linear"), tmp_path))
    model = trained("Linear")
    train(model, AFTER)
    te.save_fp8_state(model, tmp_path)

    def run(rank):
        resumed = new_job("Linear")
        te.load_fp8_state(resumed, tmp_path)
        return live_values(resumed)

    assert_same(on_ranks(2, run), [live_values(model)] * 2)


def test_each_host_may_have_a_folder_of_its_own(tmp_path):
    def run(rank):
        model = trained("Linear", recipe=PER_RANK)
        te.save_fp8_state(model, tmp_path / str(rank))
        weights = weights_of(model)
        expected = train(model, AFTER, PER_RANK)
        steps, warned = resume("Linear", weights, tmp_path / str(rank))
        assert_same(steps, expected)
        assert warned == []

    on_ranks(2, run)
