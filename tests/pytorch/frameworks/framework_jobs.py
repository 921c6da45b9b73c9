"""Run jobs side by side: python framework_jobs.py DEVICE JOBS.pickle

Imports take longer than training, so every process is forked from one that has made them:
this process imports Transformer Engine, its children a framework each, and theirs run a job's
ranks. DCP's checkpoint process imports this file again, so the heavy imports are not at its top.
"""

import contextlib
import dataclasses
import datetime
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from framework_cases import INSTALLED_APART, RESUME_STEP, SAVE_EVERY, SCRIPTS, Setup, folder_of

JOB_SECONDS = 240
# For each kind of run: its seed, its first step, and whether it drops the FP8 state.
RUNS = {
    "uninterrupted": (0, 0, False),
    "resumed": (1, RESUME_STEP, False),
    "resumed from the first save": (2, SAVE_EVERY, False),
    "control": (3, RESUME_STEP, True),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """Ranks that do some runs in turn. Each run leaves `RUN-RANK.pt` in the folder."""

    setup: Setup
    runs: tuple
    folder: Path
    saver: "Job | None" = None

    @property
    def checkpoints(self):
        return (self.saver or self).folder / "checkpoints"


def fork(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def import_before_cuda(name):
    """A process cannot use CUDA if its parent has, and some imports ask the GPU what it is."""
    start_cuda = mock.Mock(wraps=torch.cuda._lazy_init, side_effect=RuntimeError("Not yet."))
    with mock.patch.multiple(torch.cuda, is_available=lambda: False, _lazy_init=start_cuda):
        module = importlib.import_module(name)
    # Some modules have imported it by name.
    start_cuda.side_effect = None
    # torchtitan collects garbage at every save, which would copy all of the parent's pages.
    gc.freeze()
    return module


def join_ranks(job, rank, device):
    ranks = job.setup.ranks
    if ranks > 1:
        # Each rank is a host of its own with one GPU, which is how NCCL lets them share it.
        os.environ.update(RANK=f"{rank}", NODE_RANK=f"{rank}", NCCL_HOSTID=f"rank{rank}")
        os.environ.update(WORLD_SIZE=f"{ranks}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if device == "cuda":
        torch.cuda.set_device(0)
    if ranks > 1 or job.setup.framework == "megatron":
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
            init_method=f"file://{job.folder}/store",
            rank=rank,
            world_size=ranks,
            timeout=datetime.timedelta(seconds=JOB_SECONDS),
        )


def kernels_for(device):
    if device == "cuda":
        return contextlib.nullcontext()
    return importlib.import_module("emulated_kernels").emulated_kernels()


def run_rank(script, job, rank, device):
    from framework_model import Run, results_of
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    log = os.open(job.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    join_ranks(job, rank, device)
    for name in job.runs:
        seed, first_step, control = RUNS[name]
        FP8GlobalStateManager.reset()
        torch.manual_seed(seed)
        run = Run(device, job.checkpoints, job.folder / name, first_step, control)
        with kernels_for(device), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = results_of(script.train(run, **dict(job.setup.options)))
        results.update({"warnings": [], "other warnings": []})
        for warning in caught:
            # Stock has no such class.
            if warning.category.__name__ == "InexactResumeWarning":
                results["warnings"].append(str(warning.message))
            elif "transformer_engine/pytorch/checkpointing" in warning.filename:
                results["other warnings"].append(str(warning.message))
        torch.save(results, job.folder / f"{name}-{rank}.pt")
    if dist.is_initialized():
        dist.barrier()


def run_job(script, job, device, slots):
    while job.saver and not (job.saver.folder / "ended").exists():
        time.sleep(0.1)
    with slots:
        started = time.monotonic()
        ranks = [fork(run_rank, script, job, rank, device) for rank in range(job.setup.ranks)]
        # If one rank fails, the others would wait for it.
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks) or time.monotonic() > started + JOB_SECONDS:
                break
            multiprocessing.connection.wait(running, timeout=1)
        for rank in ranks:
            rank.kill()
    (job.folder / "ended").write_text(f"after {time.monotonic() - started:.1f} s\n")


def run_framework(framework, jobs, device, slots):
    if framework in INSTALLED_APART:
        sys.path.insert(0, str(folder_of(framework)))
    try:
        script = import_before_cuda(SCRIPTS[framework][0])
    except Exception:
        for job in jobs:
            (job.folder / "log").write_text(traceback.format_exc())
        return
    for process in [fork(run_job, script, job, device, slots) for job in jobs]:
        process.join()


def main(device, path):
    jobs = pickle.loads(Path(path).read_bytes())
    model = import_before_cuda("framework_model")
    assert all(job.setup.stock != hasattr(model.te, "TESavePlanner") for job in jobs), model.te
    if device == "cpu":
        importlib.import_module("emulated_kernels")
    slots = multiprocessing.Semaphore(max(2, len(os.sched_getaffinity(0)) // 2))
    running = {}
    for framework in dict.fromkeys(job.setup.framework for job in jobs):
        own = [job for job in jobs if job.setup.framework == framework]
        running[fork(run_framework, framework, own, device, slots)] = own
    # However a framework ends, no other may go on waiting for its checkpoints.
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
        for process in [process for process in running if process.exitcode is not None]:
            for job in running.pop(process):
                (job.folder / "ended").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
