"""The kernels that the tests without a GPU train on do what the real ones do."""

import pytest
import torch

from support import case_jobs, gpu_job
from support.both_kernels import CASTS, TRAININGS, UPDATES

gpu_job.skip_without_gpu()

ENVIRONMENTS = {"real": (), "emulated": ((gpu_job.EMULATE, "1"), ("CUDA_VISIBLE_DEVICES", ""))}


def task(name, side):
    return case_jobs.Task(f"{name}:{side}", environment=ENVIRONMENTS[side], has_process_group=False)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Returns a reader of what a case computes on the real kernels, and on the emulated ones."""
    folder = tmp_path_factory.mktemp("emulation")
    tasks = [task(name, side) for name in case_jobs.selected(request) for side in ENVIRONMENTS]
    case_jobs.run_cases("support.both_kernels", tasks, folder)

    def read(name):
        return [case_jobs.results_of(task(name, side), folder)[0]["value"] for side in ENVIRONMENTS]

    return read


@pytest.mark.parametrize("name", [*CASTS, *UPDATES])
def test_casts_and_scale_updates_agree(name, results):
    real, emulated = results(name)
    assert real.keys() == emulated.keys() and len(real) > 0
    for key in real:
        if real[key].dtype == torch.uint8:
            # A scale that is off in its last bit moves a rare value across a rounding boundary.
            assert (real[key] != emulated[key]).float().mean() < 0.01, key
        else:
            torch.testing.assert_close(emulated[key], real[key], rtol=1e-6, atol=0, msg=key)


@pytest.mark.parametrize("name", TRAININGS)
def test_training_writes_the_same_buffers_with_close_values(name, results):
    real, emulated = results(name)
    assert real.keys() == emulated.keys()
    for key in real:
        if key.endswith("amax_history"):
            assert torch.equal(emulated[key] == 0, real[key] == 0), key
        if key.endswith(("amax_history", "scale")):
            # The largest value of a gradient may be one step of E5M2 away.
            torch.testing.assert_close(emulated[key], real[key], rtol=0.35, atol=0, msg=key)
        else:
            assert (emulated[key] - real[key]).norm() <= 0.25 * real[key].norm(), key
