"""A random run resumes bit for bit and quietly on the emulated kernels, with real DCP and Gloo."""

import torch

from support.random_runs import run_batch, summary

# For each job: its ranks, its first seed, and its number of runs.
JOBS = [(1, 0, 70), (2, 100, 16)]
# Four ranks draw HSDP, whose average an older FSDP2 cannot take over Gloo.
if torch.__version__ >= "2.8":
    JOBS.append((4, 300, 6))
# Three ranks have uneven shards, which an older FSDP2 cuts off from a kept state dict.
if torch.__version__ >= "2.10":
    JOBS.append((3, 200, 5))


def test_random_runs():
    verdicts = run_batch("cpu", JOBS, processes=1)
    print(summary(verdicts))
    assert len(verdicts) == sum(count for _, _, count in JOBS)
    faults = [str(verdict) for verdict in verdicts if verdict.fault() or verdict.error]
    assert not faults, "Repeat one with: python -m support.random_runs cpu " + "\n".join(faults[:5])
