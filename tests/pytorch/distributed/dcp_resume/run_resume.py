"""Run one phase of many cases on one rank: torchrun run_resume.py {train,resume} FOLDER CASE...

Each run's results, or its traceback, go to FOLDER/CASE/RUN-RANKS-RANK.pt.
"""

import datetime
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

from support import gpu_job

os.environ.update(gpu_job.ENVIRONMENT)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from resume_cases import CASES  # noqa: E402
from resume_training import LAST_STEP, SAVE_STEP, Run, scales_of, weights_of  # noqa: E402
from transformer_engine.pytorch.quantization import FP8GlobalStateManager  # noqa: E402


def finish(run):
    at_save = {"saved_weights": weights_of(run.model), "saved_scales": scales_of(run.model)}
    losses = run.train(range(SAVE_STEP, LAST_STEP))
    return {
        **at_save,
        "losses": losses,
        "weights": weights_of(run.model),
        "scales": scales_of(run.model),
    }


def uninterrupted(case, folder, save=True):
    run = Run(case, seed=0)
    if case.graphs:
        run.capture_graphs()
    run.train(range(SAVE_STEP))
    if case.validation:
        run.validate()
    saving = run.save(folder / "checkpoint") if save else None
    result = finish(run)
    if saving:
        saving.result()
    return result


def resumed(case, folder, drop_extra_state=False):
    checkpoint = folder / "checkpoint"
    if case.save_again and not drop_extra_state:
        between = Run(case, seed=2)
        between.load(checkpoint)
        checkpoint = folder / "saved-again"
        between.save(checkpoint)
    run = Run(case, seed=1)
    if case.graphs == "before load":
        run.capture_graphs()
    if case.rollback:
        run.train(range(20, 22))
    run.load(checkpoint, drop_extra_state)
    if case.graphs == "after load":
        run.capture_graphs()
    return finish(run)


RUNS = {
    "train": {"uninterrupted": uninterrupted},
    "resume": {
        "resumed": resumed,
        "control": lambda case, folder: resumed(case, folder, drop_extra_state=True),
    },
    # For comparing two builds of Transformer Engine.
    "train-only": {"uninterrupted": lambda case, folder: uninterrupted(case, folder, save=False)},
}


def main(phase, root, *names):
    rank, ranks = gpu_job.join()
    in_step = dist.new_group(backend="gloo")
    for name in names:
        folder = Path(root, name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{phase}-{ranks}.started").touch()
        for label, function in RUNS[phase].items():
            if label == "control" and ranks != CASES[name].ranks:
                continue
            FP8GlobalStateManager.reset()
            started = time.monotonic()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    result = function(CASES[name], folder)
                except (Exception, torch.distributed.checkpoint.CheckpointException):
                    result = {"error": traceback.format_exc()}
            result["warnings"] = [str(w.message) for w in caught if "checkpointing" in w.filename]
            torch.save(result, folder / f"{label}-{ranks}-{rank}.pt")
            # A rank that fails alone ends the job, as the others would wait for it.
            dist.monitored_barrier(in_step, timeout=datetime.timedelta(seconds=15))
            if rank == 0:
                print(f"{name}: {label} in {time.monotonic() - started:.1f} s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
