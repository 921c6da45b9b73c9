"""The resumes of `support.scenarios`, on real kernels and NCCL ranks."""

import pytest

from support import case_jobs, gpu_job
from support.scenarios import SCENARIOS

gpu_job.skip_without_gpu()


def task(name):
    return case_jobs.Task(name, ranks=SCENARIOS[name][0])


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    case_jobs.run_cases("support.scenarios", map(task, case_jobs.selected(request)), folder)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, folder):
    # A scenario whose assertion fails leaves no result, and this raises with its traceback.
    results = case_jobs.results_of(task(name), folder)
    assert [result["warnings"] for result in results] == [[]] * task(name).ranks
