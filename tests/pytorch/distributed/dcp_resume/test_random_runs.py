"""A random run resumes bit for bit and quietly on a GPU, unless its checkpoint cannot hold it.

NVTE_TEST_RANDOM_RUNS sets the number of runs, and NVTE_TEST_FIRST_SEED where they begin.
"""

import os

import pytest
import torch
import transformer_engine.pytorch as te

from support.random_runs import run_batch, summary

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

RUNS = int(os.getenv("NVTE_TEST_RANDOM_RUNS", "200"))
FIRST_SEED = int(os.getenv("NVTE_TEST_FIRST_SEED", "0"))
# For each job: its ranks, and its percentage of the runs. Ranks that share a GPU wait for each
# other in every collective, so their jobs are short, and start first.
JOBS = [(4, 2), (3, 1), (2, 3), (2, 3), *[(1, 7)] * 13]


def test_random_runs():
    jobs = []
    seed = FIRST_SEED
    for ranks, share in JOBS:
        count = max(1, RUNS * share // 100)
        jobs.append((ranks, seed, count))
        seed += count
    verdicts = run_batch("cuda", jobs, processes=sum(ranks for ranks, _ in JOBS))
    print(summary(verdicts))
    assert len(verdicts) == seed - FIRST_SEED
    faults = [str(verdict) for verdict in verdicts if verdict.fault()]
    assert not faults, "Repeat one with: python -m support.random_runs cuda " + "\n".join(
        faults[:5]
    )
    # The real kernels may refuse a plan that the draw has not foreseen.
    untrainable = [str(verdict) for verdict in verdicts if verdict.fails_unsaved]
    assert len(untrainable) <= 0.02 * len(verdicts), "\n".join(untrainable[:5])
    needless = [str(v) for v in verdicts if any(v.warnings) and not any(v.differing)]
    assert len(needless) <= 0.01 * len(verdicts), "\n".join(needless[:5])
