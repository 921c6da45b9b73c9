"""Whatever works on stock works on the fork, with the same weights, gradients and memory.

Each program declares whether it works on stock, and with which error if it does not.
"""

import re
from importlib.util import find_spec

import pytest
import torch

from support import case_jobs, gpu_job
from support.programs import PROGRAMS

gpu_job.skip_without_gpu()

# Without this, stock loads no state of delayed scaling at all.
STOCK_ENVIRONMENT = (("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1"),)


def task(name, on_stock):
    ranks = PROGRAMS[name].ranks
    environment = STOCK_ENVIRONMENT if on_stock else ()
    return case_jobs.Task(name, ranks, 0, environment, on_stock, has_process_group=ranks > 1)


def parameter(name):
    marks = []
    if "cuda_graph" in name and gpu_job.IS_EMULATED:
        marks = pytest.mark.skip(reason="CUDA graphs are not emulated")
    if "safetensors" in name and not find_spec("safetensors"):
        marks = pytest.mark.skip(reason="needs safetensors")
    verdict = "works" if PROGRAMS[name].error_on_stock is None else "fails"
    return pytest.param(name, marks=marks, id=f"{name}-{verdict}_on_stock")


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    names = case_jobs.selected(request)
    tasks = [task(name, on_stock) for name in names for on_stock in (True, False)]
    case_jobs.run_cases("support.programs", tasks, folder)
    return folder


@pytest.mark.parametrize("name", list(map(parameter, PROGRAMS)))
def test_program(name, folder):
    expected_error = PROGRAMS[name].error_on_stock
    sides = [case_jobs.results_of(task(name, on_stock), folder) for on_stock in (True, False)]
    for stock_rank, fork_rank in zip(*sides, strict=True):
        on_stock = stock_rank["value"]
        on_fork = fork_rank["value"]
        assert "error" not in on_fork, on_fork["error"]
        assert fork_rank["warnings"] == []
        assert on_fork["left"] < max(on_stock["left"], 0) + 2**20
        assert len(on_fork["values"]) > 0
        if expected_error is None:
            assert "error" not in on_stock, on_stock["error"]
            torch.testing.assert_close(on_fork["values"], on_stock["values"], rtol=0, atol=0)
        else:
            assert re.search(expected_error, on_stock.get("error", "It works on stock."))
