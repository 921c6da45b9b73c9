"""A checkpoint of tensor-parallel layers resumes at its size, and loads whole at any other."""

import pytest
import torch

from support import case_jobs, gpu_job
from support.tensor_parallel_runs import LAYERS

gpu_job.skip_without_gpu()

SAVED_SIZES = (2, 4)
LOADED_SIZES = (1, 2, 4)
DETERMINISTIC = (("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"),)
every_layer = pytest.mark.parametrize("name", LAYERS)
every_saved_size = pytest.mark.parametrize("saved", SAVED_SIZES)


def task(name, saved, loaded=None):
    if loaded is None:
        return case_jobs.Task(f"uninterrupted:{name}:{saved}", saved, 0, DETERMINISTIC)
    return case_jobs.Task(f"resumed:{name}:{saved}", loaded, 1, DETERMINISTIC)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensor_parallel")
    tasks = [
        task(name, saved, loaded)
        for name in case_jobs.selected(request)
        for saved in SAVED_SIZES
        for loaded in (None, *LOADED_SIZES)
    ]
    case_jobs.run_cases("support.tensor_parallel_runs", tasks, folder)
    return lambda *arguments: case_jobs.results_of(task(*arguments), folder)


def assert_same(actual, expected):
    assert len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def joined(name, ranks):
    shards = [rank["value"]["shards"] for rank in ranks]
    return {key: LAYERS[name].whole(key, [rank[key] for rank in shards]) for key in shards[0]}


@every_layer
@every_saved_size
def test_the_same_size_resumes_exactly(name, saved, results):
    for expected, resumed in zip(results(name, saved), results(name, saved, saved), strict=True):
        assert expected["value"]["losses"].isfinite().all()
        assert_same(resumed["value"], expected["value"])
        assert resumed["warnings"] == expected["warnings"] == []


@every_layer
@every_saved_size
@pytest.mark.parametrize("loaded", LOADED_SIZES)
def test_any_size_gets_the_joined_weights_and_moments(name, saved, loaded, results):
    expected = results(name, saved)
    actual = results(name, saved, loaded)
    assert_same(joined(name, actual), joined(name, expected))
    outputs = expected[0]["value"]["outputs"]
    for rank in actual:
        # Each rank rounds its partial sums to BF16, whose step is 0.8%.
        assert (rank["value"]["outputs"] - outputs).norm() < 0.02 * outputs.norm()
        assert rank["value"]["losses"].isfinite().all()
