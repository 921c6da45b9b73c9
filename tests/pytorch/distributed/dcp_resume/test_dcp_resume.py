"""FP8 training resumes bit for bit from a DCP checkpoint, on real kernels and NCCL ranks.

Each case runs three times: uninterrupted; resumed in a new process from another seed; and a control
that drops `_extra_state`, and must differ. The cases share their process starts.
"""

import pytest
import torch

from support import case_jobs, gpu_job
from support.resume_cases import CASES

gpu_job.skip_without_gpu()


def task(name, run, ranks=None):
    case = CASES[name]
    stage = 0 if run == "uninterrupted" else 1
    return case_jobs.Task(f"{run}:{name}", ranks or case.ranks, stage, case.environment)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Runs the selected cases, and returns a reader of each run's results on every rank."""
    folder = tmp_path_factory.mktemp("dcp_resume")
    tasks = []
    for name in case_jobs.selected(request):
        tasks += [task(name, run) for run in ("uninterrupted", "resumed", "control")]
        tasks += [task(name, "resumed", ranks) for ranks in CASES[name].resume_ranks]
    case_jobs.run_cases("support.resume_runs", tasks, folder)

    def read(name, run, ranks=None):
        per_rank = case_jobs.results_of(task(name, run, ranks), folder)
        return [{**result["value"], "warnings": result["warnings"]} for result in per_rank]

    return read


def cases(condition):
    needs_kernels = pytest.mark.skip(reason="its kernels are not emulated")
    names = []
    for name, case in CASES.items():
        if condition(case):
            can_run = case.can_be_emulated or not gpu_job.IS_EMULATED
            names.append(pytest.param(name, marks=[] if can_run else needs_kernels))
    return pytest.mark.parametrize("name", names)


def differences(actual, expected):
    assert actual.keys() == expected.keys()
    return [key for key in expected if not torch.equal(actual[key], expected[key])]


@cases(lambda case: case.exact)
def test_resume_is_exact(name, results):
    runs = [results(name, run) for run in ("uninterrupted", "resumed", "control")]
    for expected, resumed, control in zip(*runs, strict=True):
        assert expected["losses"].isfinite().all()
        assert torch.equal(resumed["losses"], expected["losses"])
        assert differences(resumed["weights"], expected["weights"]) == []
        assert differences(resumed["scales"], expected["scales"]) == []
        assert resumed["warnings"] == expected["warnings"] == []
        assert bool(differences(control["weights"], expected["weights"])) == CASES[name].has_state
        if CASES[name].has_state:
            # The weights and the optimizer warn once each, and so may a layer that starts late.
            assert 1 <= len(control["warnings"]) <= 2 + CASES[name].skip_after_save
            assert all("load_fp8_state" in warning for warning in control["warnings"])


@cases(lambda case: getattr(case.recipe, "fp8_dpa", False) and case.has_state)
def test_attention_really_ran_in_fp8(name, results):
    scales = results(name, "uninterrupted")[0]["saved_scales"]
    for way in ("fwd", "bwd"):
        assert scales[f"layers.0.self_attention.core_attention.scaling_{way}.scale"][-1] != 1


@cases(lambda case: case.ranks_differ)
def test_the_ranks_really_differed(name, results):
    first, *others = results(name, "uninterrupted")
    assert any(differences(other["saved_scales"], first["saved_scales"]) for other in others)


@cases(lambda case: not case.exact)
def test_ranks_whose_state_is_lost_load_with_one_warning(name, results):
    saved = results(name, "uninterrupted")
    resumed = results(name, "resumed")
    for expected, actual in zip(saved, resumed, strict=True):
        assert differences(actual["saved_weights"], expected["saved_weights"]) == []
        assert differences(actual["saved_scales"], saved[0]["saved_scales"]) == []
        assert actual["losses"].isfinite().all()
    # Rank 0 has its own state back, but most launchers show only its output.
    assert [len(rank["warnings"]) for rank in resumed] == [1, 1]
    assert "does not hold this rank's" in resumed[1]["warnings"][0]


@pytest.mark.parametrize("ranks", [1, 4])
@cases(lambda case: case.resume_ranks)
def test_another_number_of_ranks(name, ranks, results):
    saved = results(name, "uninterrupted")
    resumed = results(name, "resumed", ranks)

    def whole(shards):
        keys = shards[0]["saved_weights"]
        return {key: torch.cat([shard["saved_weights"][key] for shard in shards]) for key in keys}

    assert differences(whole(resumed), whole(saved)) == []
    first, second = (rank["saved_scales"] for rank in saved)
    merge = {"scale": torch.minimum, "amax_history": torch.maximum}
    merged = {key: merge[key.split(".")[-1]](first[key], second[key]) for key in first}
    for rank in resumed:
        assert differences(rank["saved_scales"], merged) == []
        assert rank["losses"].isfinite().all()
        (warning,) = rank["warnings"]
        assert "largest amax" in warning
