"""FP8 training resumes bit for bit through the frameworks' own checkpoint code.

Each case trains without a break and saves on the way. New processes resume from another seed, and
run a control that drops the FP8 state. Without a GPU, the kernels are emulated. One case of each
kind runs, unless NVTE_TEST_ALL_FRAMEWORKS=1 is set.
"""

import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from support import gpu_job
from support.frameworks.cases import (
    CASES,
    LAST_STEP,
    MODELOPT,
    ON_A_GPU,
    ON_THE_CPU,
    RESUME_STEP,
    TORCHTITANS,
    missing_packages,
)
from support.frameworks.jobs import RUNS, Job

DEVICE = "cuda" if gpu_job.has_gpu() else "cpu"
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


# Their scripts train with plain SGD.
WITHOUT_OPTIMIZER_STATE = {"megatron", "megatron-fsdp", "pipelining", "fsdp1"}


def cases(names):
    parameters = []
    for name in names:
        reason = obstacle(name)
        skip = pytest.mark.skipif(bool(reason), reason=reason)
        parameters.append(pytest.param(name, marks=skip, id=f"{name}-{DEVICE}"))
    return pytest.mark.parametrize("name", parameters)


def obstacle(name):
    """Why a case does not run here, if it does not."""
    case = CASES[name]
    if DEVICE == "cpu" and "lightning-fsdp" in name:
        return "Lightning's FSDPStrategy needs a GPU"
    chosen = ON_THE_CPU if DEVICE == "cpu" else ON_A_GPU
    if name not in chosen and not os.getenv("NVTE_TEST_ALL_FRAMEWORKS"):
        return "repeats a kind of case: runs with NVTE_TEST_ALL_FRAMEWORKS=1"
    frameworks = {case.saver.framework, case.loader.framework}
    if missing := sorted({name for each in frameworks for name in missing_packages(each)}):
        return f"needs {', '.join(missing)}: run qa/frameworks/install.sh"
    return version_obstacle(name, frameworks)


def version_obstacle(name, frameworks):
    needs_a_newer_torch = (
        (frameworks & {*TORCHTITANS} and not find_spec("torch.nn.attention.varlen"))
        or (name.endswith("torch_checkpointing") and not find_spec("torch.cuda._graph_annotations"))
        or (MODELOPT in frameworks and torch.__version__ < (2, 10))
    )
    if needs_a_newer_torch:
        return f"this framework needs a newer PyTorch than {torch.__version__}"
    if frameworks & {"megatron", "megatron-fsdp", MODELOPT} and torch.__version__ >= (2, 16):
        return f"the pinned Megatron-Core is too old for PyTorch {torch.__version__}"
    return ""


def launch(jobs, on_stock, variables):
    """Run jobs that need the same Transformer Engine, imported under the same variables."""
    folder = jobs[0].folder
    (folder / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    try:
        gpu_job.run_module(
            "support.frameworks.jobs",
            DEVICE,
            folder / "jobs.pickle",
            environment={**ENVIRONMENT, **dict(variables)},
            stock_folder=folder / "stock" if on_stock else None,
        )
    finally:
        # Jobs of another launch may be waiting for these.
        for job in jobs:
            (job.folder / "ended").touch()


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Runs the selected cases, and returns the job that resumed each."""
    folder = tmp_path_factory.mktemp("frameworks")
    items = [item for item in request.session.items if item.module is request.module]
    savers = {}
    loaders = {}
    for name in dict.fromkeys(item.callspec.params["name"] for item in items):
        case = CASES[name]
        if not obstacle(name):
            saver = Job(case.saver, ("uninterrupted",), folder / name / "save")
            runs = ("resumed", "control") if case.is_exact else ("resumed",)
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
    """Each rank's warnings from the checkpointing package, of any category."""
    return [result["warnings"] + result["other warnings"] for result in read(job, run)]


def assert_fp8_ran_quietly(saver):
    assert not any(warnings_of(saver, "uninterrupted"))
    for result in read(saver, "uninterrupted"):
        assert result["losses"].isfinite().all()
        # Four modules, with scales and a history in each direction.
        assert len(result["scales"]) == 16
        for key, values in result["scales"].items():
            assert values[0] != 1 if key.endswith("scale") else values[-1, 0] > 0, key


def assert_differs_and_warns(job, run):
    """A load of bare weights says so once. Only an optimizer with state shows it to be a resume."""
    assert differences(job, run) == {"losses", "weights", "scales"}
    if job.setup.stock:
        return
    for result in read(job, run):
        notes = result["other warnings"]
        assert len(notes) <= 1 and all("loaded without FP8 state" in note for note in notes)
        if job.setup.framework in WITHOUT_OPTIMIZER_STATE:
            assert len(result["warnings"] + notes) == 1
        else:
            assert len(result["warnings"]) == 1


@cases(name for name, case in CASES.items() if case.is_exact)
def test_resume_is_exact_and_quiet_and_the_control_is_neither(name, jobs):
    job = jobs[name]
    assert_fp8_ran_quietly(job.saver)
    for run in set(job.runs) - {"control"}:
        assert differences(job, run) == set(), run
        assert not any(warnings_of(job, run)), run
    assert_differs_and_warns(job, "control")


@cases(name for name, case in CASES.items() if not case.is_exact)
def test_a_framework_that_drops_the_state_gets_a_warning_with_the_remedy(name, jobs):
    job = jobs[name]
    assert_fp8_ran_quietly(job.saver)
    assert_differs_and_warns(job, "resumed")
    remedy = "te.trainer_callback()" if job.setup.framework == "transformers" else "load_fp8_state"
    assert all(any(remedy in text for text in texts) for texts in warnings_of(job, "resumed"))


def model_files(saver):
    """Where a framework has put the model, at the step from which the tests resume."""
    (checkpoint,) = [
        path
        for pattern in ("step-{}", "step-{}.ckpt", "checkpoint-{}")
        for path in saver.checkpoints.glob(pattern.format(RESUME_STEP))
    ]
    parts = ("pytorch_model_fsdp_0", "model", "model.safetensors", "*_00_model_states.pt")
    return next((path for part in parts for path in sorted(checkpoint.glob(part))), checkpoint)


# One case for each layout of files.
INSPECTED = (
    "torchtitan-0.4.0-async",
    "transformers-unsharded",
    "transformers-sharded-evaluation",
    "lightning-model-parallel-full",
    "lightning-fsdp-sharded",
    "deepspeed-zero1",
    "nemo-torch_save",
    "megatron-experts-ep",
)


@pytest.fixture(scope="module")
def reports(jobs):
    def inspect(name):
        command = [sys.executable, "-m", "te_checkpoint", "inspect", model_files(jobs[name].saver)]
        return subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)

    with ThreadPoolExecutor() as pool:
        yield {name: pool.submit(inspect, name) for name in INSPECTED if name in jobs}


@cases(INSPECTED)
def test_inspect_reads_what_was_saved(name, jobs, reports):
    saver = jobs[name].saver
    inspected = reports[name].result()
    assert inspected.returncode == 0, inspected.stderr
    report = json.loads(inspected.stdout)
    options = dict(saver.setup.options)
    with_state = [module for module in report["modules"] if module["history_length"] == 16]
    assert len(with_state) == 4 * options.get("experts", 1)
    assert not any(module["ranks_lost"] for module in with_state)
    assert all(
        module["format"] == "none" for module in report["modules"] if module not in with_state
    )
