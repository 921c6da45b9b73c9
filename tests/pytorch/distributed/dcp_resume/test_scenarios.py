"""Run scenarios.py, with one job for each number of ranks."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te

from support import gpu_job

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

# The script's settings are not for the other tests in this process.
with mock.patch.dict(os.environ):
    from scenarios import SCENARIOS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("scenarios"), Path(__file__).with_name("scenarios.py")
    jobs = []
    for ranks in {ranks for ranks, _ in SCENARIOS.values()}:
        with open(folder / f"{ranks}.log", "w") as log:
            command = gpu_job.torchrun(ranks, script, folder)
            jobs.append(subprocess.Popen(command, stdout=log, stderr=log))
    for job in jobs:
        job.wait()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, folder):
    failures = [file.read_text() for file in sorted(folder.glob(f"{name}-?.txt"))]
    assert not any(failures), "\n".join(failures)
    ranks = SCENARIOS[name][0]
    assert len(failures) == ranks, f"The job ended early:\n{(folder / f'{ranks}.log').read_text()}"
