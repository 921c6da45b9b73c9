"""Run jobs side by side: python -m support.frameworks.jobs DEVICE JOBS.pickle

Imports take longer than training, so every process is forked from one that has made them:
this process imports Transformer Engine, its children a framework each, and theirs run a job's
ranks. DCP's checkpoint process imports this file again, so the heavy imports are not at its top.
"""

import dataclasses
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

import torch
import torch.distributed as dist

from support import gpu_job
from support.frameworks.cases import (
    INSTALLED_APART,
    RESUME_STEP,
    SAVE_EVERY,
    SCRIPTS,
    Setup,
    folder_of,
)
from support.gpu_job import fork, import_before_cuda, kernels_for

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


def join_ranks(job, rank, device):
    ranks = job.setup.ranks
    if ranks > 1:
        # Each rank is a host of its own with one GPU, which is how NCCL lets them share it.
        os.environ.update(RANK=f"{rank}", NODE_RANK=f"{rank}")
        os.environ.update(WORLD_SIZE=f"{ranks}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if device == "cuda":
        torch.cuda.set_device(0)
    if ranks > 1 or job.setup.framework == "megatron":
        gpu_job.join_ranks(job.folder / "store", rank, ranks, device)


def run_rank(script, job, rank, device):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    from support.frameworks.model import Run, results_of

    gpu_job.yield_to_other_processes()
    gpu_job.log_to(job.folder / "log")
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
            is_overdue = time.monotonic() > started + gpu_job.PATIENCE.total_seconds()
            if is_overdue or any(rank.exitcode for rank in ranks):
                break
            multiprocessing.connection.wait(running, timeout=1)
        for rank in ranks:
            rank.kill()
    (job.folder / "ended").write_text(f"after {time.monotonic() - started:.1f} s\n")


def run_framework(framework, jobs, device, slots):
    if framework in INSTALLED_APART:
        sys.path.insert(0, str(folder_of(framework)))
    try:
        script = import_before_cuda(f"support.frameworks.{SCRIPTS[framework][0]}")
    except Exception:
        for job in jobs:
            (job.folder / "log").write_text(traceback.format_exc())
        return
    for process in [fork(run_job, script, job, device, slots) for job in jobs]:
        process.join()


def main(device, path):
    jobs = pickle.loads(Path(path).read_bytes())
    model = import_before_cuda("support.frameworks.model")
    assert all(job.setup.stock != hasattr(model.te, "TESavePlanner") for job in jobs), model.te
    if device == "cpu":
        importlib.import_module("support.emulated_kernels")
    slots = multiprocessing.Semaphore(max(2, len(os.sched_getaffinity(0)) // 2))
    running = {}
    for framework in dict.fromkeys(job.setup.framework for job in jobs):
        its_jobs = [job for job in jobs if job.setup.framework == framework]
        running[fork(run_framework, framework, its_jobs, device, slots)] = its_jobs
    # However a framework ends, no other may go on waiting for its checkpoints.
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
        for process in [process for process in running if process.exitcode is not None]:
            for job in running.pop(process):
                (job.folder / "ended").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
