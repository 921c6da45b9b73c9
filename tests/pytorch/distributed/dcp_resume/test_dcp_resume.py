"""FP8 training resumes bit for bit from a DCP checkpoint, on real kernels and NCCL ranks.

Each case runs three times: uninterrupted; resumed in a new process from another seed; and a control
that drops `_extra_state`, and must differ. The cases share their process starts.
"""

import os
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te
from resume_cases import CASES

from support import gpu_job

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Runs the selected cases, and returns a reader of each run's results on every rank."""
    folder = tmp_path_factory.mktemp("dcp_resume")
    items = [item for item in request.session.items if item.module is request.module]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in items))

    def launch(phase, ranks, environment, remaining):
        script = Path(__file__).with_name("run_resume.py")
        # If a case ends the job, a new job takes the cases after it.
        while remaining:
            arguments = gpu_job.torchrun(ranks, script, phase, folder, *remaining)
            subprocess.run(arguments, env={**os.environ, **dict(environment)}, check=False)
            started = f"{phase}-{ranks}.started"
            remaining = [name for name in remaining[1:] if not (folder / name / started).exists()]

    for phase in ("train", "resume"):
        jobs = defaultdict(list)
        for name in names:
            case = CASES[name]
            for ranks in (case.ranks, *(case.resume_ranks if phase == "resume" else ())):
                jobs[ranks, case.environment].append(name)
        with ThreadPoolExecutor() as pool:
            for job in [pool.submit(launch, phase, *key, here) for key, here in jobs.items()]:
                job.result()

    def read(name, run, ranks=None):
        ranks = ranks or CASES[name].ranks
        per_rank = [torch.load(f) for f in sorted(folder.glob(f"{name}/{run}-{ranks}-*.pt"))]
        for result in per_rank:
            assert "error" not in result, result["error"]
        assert len(per_rank) == ranks, "the job ended in this case: see its output"
        return per_rank

    return read


def cases(condition):
    return pytest.mark.parametrize("name", [name for name in CASES if condition(CASES[name])])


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
        assert len(control["warnings"]) == 1 or not CASES[name].has_state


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
    saved, resumed = results(name, "uninterrupted"), results(name, "resumed")
    for expected, actual in zip(saved, resumed, strict=True):
        assert differences(actual["saved_weights"], expected["saved_weights"]) == []
        assert differences(actual["saved_scales"], saved[0]["saved_scales"]) == []
        assert actual["losses"].isfinite().all()
    assert [len(rank["warnings"]) for rank in resumed] == [0, 1]
    assert "does not hold this rank's" in resumed[1]["warnings"][0]


@pytest.mark.parametrize("ranks", [1, 4])
@cases(lambda case: case.resume_ranks)
def test_another_number_of_ranks(name, ranks, results):
    saved, resumed = results(name, "uninterrupted"), results(name, "resumed", ranks)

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
