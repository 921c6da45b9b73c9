"""FP8 training resumes bit for bit through the frameworks' own checkpoint code.

Each case trains without a break and saves on the way. New processes resume from another seed, and
run a control that drops the FP8 state. Without a GPU, an emulated cast replaces the kernels.
"""

import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformer_engine.pytorch as te
from framework_cases import CASES, LAST_STEP, TORCHTITANS, missing_packages
from framework_jobs import RUNS, Job
from transformer_engine.pytorch.checkpointing.cli.__main__ import main as te_checkpoint

from build_tools import stock

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() and te.is_fp8_available() else "cpu"
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if DEVICE == "cuda" else ""
ENVIRONMENT = {
    **{key: value for key, value in os.environ.items() if not key.startswith("NVTE_")},
    "CUDA_VISIBLE_DEVICES": GPU,
    "NVTE_FRAMEWORK": "pytorch",
    # Compiling would take longer than the runs, in each process anew.
    "NVTE_TORCH_COMPILE": "0",
    "NVTE_DISABLE_NVRTC": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # A thread pool does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def cases(expect=None, where=lambda case: True):
    parameters = []
    for name, case in CASES.items():
        if expect in (None, case.expect) and where(case):
            reason = obstacle(case)
            skip = pytest.mark.skipif(bool(reason), reason=reason)
            parameters.append(pytest.param(name, marks=skip, id=f"{name}-{DEVICE}"))
    return pytest.mark.parametrize("name", parameters)


def obstacle(case):
    """Why a case cannot run here, if it cannot."""
    frameworks = {case.saver.framework, case.loader.framework}
    if missing := sorted({name for each in frameworks for name in missing_packages(each)}):
        return f"needs {', '.join(missing)}: run qa/frameworks/install.sh"
    if frameworks & {*TORCHTITANS} and not find_spec("torch.nn.attention.varlen"):
        return f"torchtitan needs a newer PyTorch than {torch.__version__}"
    if "megatron" in frameworks and torch.__version__ >= (2, 16):
        return f"the pinned Megatron-Core is too old for PyTorch {torch.__version__}"
    return ""


def launch(jobs, on_stock, variables):
    """Run jobs that need the same Transformer Engine, imported under the same variables."""
    folder = jobs[0].folder
    (folder / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, HERE / "framework_jobs.py", DEVICE, folder / "jobs.pickle"]
    try:
        path = [stock.lay_out(folder / "stock")] if on_stock else []
        path += filter(None, [HERE.parent / "checkpointing", os.environ.get("PYTHONPATH")])
        variables = {**dict(variables), "PYTHONPATH": os.pathsep.join(map(str, path))}
        subprocess.run(command, env={**ENVIRONMENT, **variables}, check=False)
    finally:
        # Jobs of another launch may be waiting for these.
        for job in jobs:
            (job.folder / "ended").touch()


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Runs the selected cases, and returns the job that resumed each."""
    folder = tmp_path_factory.mktemp("frameworks")
    items = [item for item in request.session.items if item.module is request.module]
    savers, loaders = {}, {}
    for name in dict.fromkeys(item.callspec.params["name"] for item in items):
        case = CASES[name]
        if not obstacle(case):
            saver = Job(case.saver, ("uninterrupted",), folder / name / "save")
            runs = ("resumed", "control")
            if case.saver.framework in TORCHTITANS or "evaluate" in dict(case.saver.options):
                runs = ("resumed", "resumed from the first save", "control")
            saver = savers.setdefault(case.saver, saver)
            loaders[name] = Job(case.loader, runs, folder / name / "resume", saver)
    groups = defaultdict(list)
    for job in (*savers.values(), *loaders.values()):
        job.checkpoints.mkdir(parents=True, exist_ok=True)
        job.folder.mkdir(parents=True, exist_ok=True)
        groups[job.setup.stock, job.setup.environment].append(job)
    with ThreadPoolExecutor(len(groups)) as pool:
        for launched in [pool.submit(launch, group, *key) for key, group in groups.items()]:
            launched.result()
    return loaders


def read(job, run):
    """Each rank's results."""
    files = [job.folder / f"{run}-{rank}.pt" for rank in range(job.setup.ranks)]
    if not all(file.exists() for file in files):
        log = job.folder / "log"
        output = log.read_text()[-8000:] if log.exists() else "It never started."
        pytest.fail(f"The run '{run}' did not finish:\n{output}", pytrace=False)
    return [torch.load(file) for file in files]


def differences(job, run):
    """What differs from the uninterrupted run, on any rank."""
    found = set()
    for expected, actual in zip(read(job.saver, "uninterrupted"), read(job, run), strict=True):
        first_step = RUNS[run][1]
        assert len(actual["losses"]) == LAST_STEP - first_step
        if not torch.equal(actual["losses"], expected["losses"][first_step:]):
            found.add("losses")
        for kind in ("weights", "scales"):
            assert actual[kind].keys() == expected[kind].keys()
            if not all(torch.equal(actual[kind][key], expected[kind][key]) for key in actual[kind]):
                found.add(kind)
    return found


def warnings_of(job, run):
    """Each rank's InexactResumeWarnings. Transformer Engine must give no other kind."""
    results = read(job, run)
    assert [text for result in results for text in result["other warnings"]] == []
    return [result["warnings"] for result in results]


def assert_exact_and_quiet(job):
    assert not any(warnings_of(job.saver, "uninterrupted"))
    for run in job.runs:
        if run != "control":
            assert differences(job, run) == set(), run
            assert not any(warnings_of(job, run)), run


@cases("exact")
def test_resume_is_exact_and_quiet(name, jobs):
    assert_exact_and_quiet(jobs[name])


@cases()
def test_fp8_ran_and_its_state_matters(name, jobs):
    for result in read(jobs[name].saver, "uninterrupted"):
        assert result["losses"].isfinite().all()
        # Four modules, with scales and a history in each direction.
        assert len(result["scales"]) == 16
        for key, values in result["scales"].items():
            assert values[0] != 1 if key.endswith("scale") else values[-1, 0] > 0, key
    assert differences(jobs[name], "control") == {"losses", "weights", "scales"}


@cases(where=lambda case: not case.loader.stock)
def test_the_control_gets_one_warning(name, jobs):
    job = jobs[name]
    assert [len(texts) for texts in warnings_of(job, "control")] == [1] * job.setup.ranks


@cases("exact, or a warning at the save")
def test_resume_is_exact_unless_the_save_warned(name, jobs):
    if not all(warnings_of(jobs[name].saver, "uninterrupted")):
        assert_exact_and_quiet(jobs[name])


@cases("a warning at the save")
def test_an_evaluation_before_the_save_warns_and_names_the_remedy(name, jobs):
    first_rank = warnings_of(jobs[name].saver, "uninterrupted")[0]
    assert first_rank and all("use_dcp_planners" in text for text in first_rank)
    # At one of the two saves, the rank whose state is kept had the smaller amaxes.
    runs = ("resumed", "resumed from the first save")
    assert any("scales" in differences(jobs[name], run) for run in runs)


@cases("a warning at the resume")
def test_a_framework_that_drops_the_state_gets_one_warning(name, jobs):
    job = jobs[name]
    assert not any(warnings_of(job.saver, "uninterrupted"))
    assert [len(texts) for texts in warnings_of(job, "resumed")] == [1] * job.setup.ranks
    assert "losses" in differences(job, "resumed")


def saves_its_state(case):
    drops_it = dict(case.saver.options).get("save_format") == "safetensors"
    return not drops_it and case.expect != "exact, or a warning at the save"


@cases(where=saves_its_state)
def test_inspect_reads_what_was_saved(name, jobs, capsys):
    saver = jobs[name].saver
    warned = any(warnings_of(saver, "uninterrupted"))
    assert te_checkpoint(["inspect", str(saver.checkpoints)]) == 2
    newest = capsys.readouterr().err.partition(": try ")[2].removesuffix(".\n")
    assert te_checkpoint(["inspect", newest, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    options = dict(saver.setup.options)
    with_state = [module for module in report["modules"] if module["history_length"] == 16]
    assert len(with_state) == 4 * options.get("experts", 1) * options.get("stages", 1)
    assert any(module["ranks_lost"] for module in with_state) == warned
    assert all(
        module["format"] == "none" for module in report["modules"] if module not in with_state
    )
    assert ("dist_checkpointing" in report["how_to_load"]) == (saver.setup.framework == "megatron")
