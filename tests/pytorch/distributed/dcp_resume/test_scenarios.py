"""Run scenarios.py, with one job for each number of ranks."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import gpu_job
import pytest
import torch
import transformer_engine.pytorch as te

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)

# The script's settings are not for the other tests in this process.
with mock.patch.dict(os.environ):
    from scenarios import SCENARIOS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("scenarios"), Path(__file__).with_name("scenarios.py")
    counts = {ranks for ranks, _ in SCENARIOS.values()}
    for job in [subprocess.Popen(gpu_job.torchrun(ranks, script, folder)) for ranks in counts]:
        job.wait()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, folder):
    failures = [file.read_text() for file in sorted(folder.glob(f"{name}-?.txt"))]
    assert not any(failures), "\n".join(failures)
    assert len(failures) == SCENARIOS[name][0], "the job ended before this scenario: see its output"
