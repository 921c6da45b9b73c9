"""A random run resumes bit for bit and quietly, unless its checkpoint cannot hold it.

NVTE_TEST_RANDOM_RUNS sets the number of runs, and NVTE_TEST_FIRST_SEED where they begin.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te

from support import gpu_job

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

RUNS = int(os.getenv("NVTE_TEST_RANDOM_RUNS", "200"))
FIRST_SEED = int(os.getenv("NVTE_TEST_FIRST_SEED", "0"))
# For each job: its ranks, and its percentage of the runs.
JOBS = [*[(1, 11)] * 8, *[(2, 4)] * 2, (3, 2), (4, 2)]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder, first, jobs = tmp_path_factory.mktemp("random_runs"), FIRST_SEED, []
    for ranks, share in JOBS:
        count, script = RUNS * share // 100, Path(__file__).with_name("random_runs.py")
        jobs.append(subprocess.Popen(gpu_job.torchrun(ranks, script, folder, first, count)))
        first += count
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    lines = [line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    assert len(lines) == first - FIRST_SEED > 0
    return list(map(json.loads, lines))


def having(key, verdicts):
    return [verdict for verdict in verdicts if any(rank.get(key) for rank in verdict["ranks"])]


def how_to_repeat(verdicts):
    return "\n".join(
        f"torchrun --nproc-per-node {len(v['ranks'])} random_runs.py FOLDER {v['seed']} 1\n{v}"
        for v in verdicts[:5]
    )


def test_no_run_fails(verdicts):
    failed = having("error", verdicts)
    assert not failed, how_to_repeat(failed)
    # Upstream cannot train a few of the plans at all.
    untrainable = having("fails_unsaved", verdicts)
    assert len(untrainable) <= 0.02 * len(verdicts), how_to_repeat(untrainable)


def test_no_run_differs_without_a_warning(verdicts):
    warned = having("warnings", verdicts)
    silent = [verdict for verdict in having("differing", verdicts) if verdict not in warned]
    assert not silent, how_to_repeat(silent)


def test_only_a_full_state_dict_of_several_ranks_warns(verdicts):
    warned = having("warnings", verdicts)
    unexcused = [v for v in warned if v["plan"]["save"] != "whole" or len(v["ranks"]) == 1]
    assert not unexcused, how_to_repeat(unexcused)
    differing = having("differing", warned)
    untrainable = len(having("fails_unsaved", verdicts))
    print(f"Of {len(verdicts)} runs, {untrainable} cannot be trained even without a save.")
    print(f"{len(warned)} warn, and {len(differing)} of those differ.")
    assert len(differing) <= 0.01 * len(verdicts), how_to_repeat(differing)
    assert len(warned) - len(differing) <= 0.01 * len(verdicts), how_to_repeat(warned)
