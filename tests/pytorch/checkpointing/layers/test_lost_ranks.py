"""When every rank loads what rank 0 has saved alone, rank 0 warns too."""

import torch.distributed as dist

from support.cpu_training import fp8_warnings, on_ranks
from support.small_runs import (
    AFTER,
    PER_RANK,
    every_kind,
    exact_resumes,
    loaded,
    new_job,
    saved,
    train,
    trained,
)

pytestmark = exact_resumes


def warnings_of(model):
    with fp8_warnings() as warned:
        dist.barrier()
        train(model, AFTER, PER_RANK)
    return warned


@every_kind
def test_each_rank_warns_once(kind):
    def run(rank):
        states = [saved(trained(kind, kind, recipe=PER_RANK))]
        dist.broadcast_object_list(states)
        with fp8_warnings() as at_load:
            model = loaded(new_job(kind, kind), states[0])
        return at_load + warnings_of(model)

    (first,), (second,) = on_ranks(2, run)
    assert "have loaded rank 0's FP8 state" in first
    assert "does not hold this rank's" in second


@every_kind
def test_ranks_that_each_load_their_own_state_do_not(kind):
    def run(rank):
        state = saved(trained(kind, recipe=PER_RANK))
        return warnings_of(loaded(new_job(kind), state))

    assert on_ranks(2, run) == [[], []]
