"""Run many small cases on ranks that share a GPU, side by side and with few process starts.

A test calls `run_cases` with the name of a module that has a function `run_case(name, folder)`.
That starts this file as a script, which imports the module once, and forks the ranks of each job.
A job runs several cases in turn. If one fails, a new job takes the cases after it.
"""

import dataclasses
import importlib
import multiprocessing
import os
import pickle
import sys
import time
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from support import gpu_job

DEVICE = "cpu" if gpu_job.IS_EMULATED else "cuda"
# By the number of ranks. Starting CUDA and NCCL costs as much as many cases.
CASES_IN_A_JOB = {1: 120, 2: 36, 4: 24}
# Other test files run beside this one, and a job has up to four ranks.
JOBS_AT_ONCE = max(1, len(os.sched_getaffinity(0)) // 3)


@dataclasses.dataclass(frozen=True)
class Task:
    """One case on some ranks. All tasks of a stage end before those of the next one start."""

    name: str
    ranks: int = 1
    stage: int = 0
    environment: tuple = ()
    on_stock: bool = False
    # Without, it runs in a process that has not initialised torch.distributed.
    has_process_group: bool = True

    def result_file(self, folder, rank):
        side = "stock" if self.on_stock else "fork"
        return folder / "results" / f"{self.name}-{side}-{self.ranks}-{rank}.pt"

    def log_file(self, folder):
        return self.result_file(folder, "all").with_suffix(".log")


def run_cases(module, tasks, folder):
    """Run tasks, with one importing process for each environment. `results_of` reads them."""
    (folder / "results").mkdir()
    groups = defaultdict(list)
    for task in tasks:
        groups[task.environment, task.on_stock].append(task)

    def launch(number, group):
        listing = folder / f"tasks-{number}.pickle"
        listing.write_bytes(pickle.dumps(group))
        gpu_job.run_module(
            __name__,
            module,
            listing,
            environment={**os.environ, **gpu_job.ENVIRONMENT, **dict(group[0].environment)},
            stock_folder=folder / f"stock-{number}" if group[0].on_stock else None,
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch, range(len(groups)), groups.values()))


def results_of(task, folder):
    """Each rank's result: its "value", and the "warnings" that the checkpointing package gave."""
    files = [task.result_file(folder, rank) for rank in range(task.ranks)]
    if not all(file.exists() for file in files):
        log = task.log_file(folder)
        output = log.read_text()[-8000:] if log.exists() else "It never started."
        raise AssertionError(f"{task} did not finish:\n{output}")
    return [torch.load(file, weights_only=False) for file in files]


def selected(request, parameter="name"):
    """The values of a parameter in the tests of this file that pytest is going to run."""
    items = [item for item in request.session.items if item.module is request.module]
    items = [item for item in items if not item.get_closest_marker("skip")]
    return list(dict.fromkeys(item.callspec.params[parameter] for item in items))


def run_task(module, task, folder, rank):
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    FP8GlobalStateManager.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = module.run_case(task.name, folder / ("stock" if task.on_stock else "fork"))
    ours = [w for w in caught if "transformer_engine/pytorch/checkpointing" in w.filename]
    ours += [w for w in caught if w.category.__name__ == "InexactResumeWarning" and w not in ours]
    result = {"value": value, "warnings": [str(warning.message) for warning in ours]}
    unfinished = task.result_file(folder, rank).with_suffix(".tmp")
    torch.save(result, unfinished)
    unfinished.replace(task.result_file(folder, rank))


def run_rank(module, tasks, folder, rank):
    gpu_job.yield_to_other_processes()
    first = tasks[0]
    gpu_job.log_to(first.log_file(folder))
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if first.has_process_group:
        store = first.log_file(folder).with_suffix(".store")
        gpu_job.join_ranks(store, rank, first.ranks, DEVICE)
    in_step = dist.new_group(backend="gloo") if first.has_process_group else None
    with gpu_job.kernels_for(DEVICE):
        for task in tasks:
            gpu_job.log_to(task.log_file(folder))
            try:
                run_task(module, task, folder, rank)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
            if in_step is not None:
                dist.barrier(in_step)


def unfinished(tasks, folder):
    def has_finished(task):
        return all(task.result_file(folder, rank).exists() for rank in range(task.ranks))

    return [task for task in tasks if not has_finished(task)]


def watch(ranks, tasks, folder):
    """Return when the ranks have ended, one has failed, or a case has taken too long."""
    left = len(tasks)
    progress_at = time.monotonic()
    while any(rank.exitcode is None for rank in ranks) and not any(r.exitcode for r in ranks):
        if len(unfinished(tasks, folder)) < left:
            left = len(unfinished(tasks, folder))
            progress_at = time.monotonic()
        if time.monotonic() > progress_at + gpu_job.PATIENCE.total_seconds():
            return
        time.sleep(0.2)


def run_job(module, tasks, folder, slots):
    with slots:
        while tasks:
            ranks = [
                gpu_job.fork(run_rank, module, tasks, folder, r) for r in range(tasks[0].ranks)
            ]
            watch(ranks, tasks, folder)
            for rank in ranks:
                rank.kill()
                rank.join()
            tasks = unfinished(tasks, folder)[1:]


def jobs_of(tasks):
    """Jobs with more ranks take longer, so they come first."""
    alike = defaultdict(list)
    for task in sorted(tasks, key=lambda task: -task.ranks):
        alike[task.ranks, task.has_process_group].append(task)
    for (ranks, _), group in alike.items():
        count = -(-len(group) // CASES_IN_A_JOB[ranks])
        yield from (group[number::count] for number in range(count))


def main(module_name, listing):
    tasks = pickle.loads(Path(listing).read_bytes())
    module = gpu_job.import_before_cuda(module_name)
    is_fork = hasattr(importlib.import_module("transformer_engine.pytorch"), "TELoadPlanner")
    assert all(task.on_stock != is_fork for task in tasks)
    if DEVICE == "cpu":
        importlib.import_module("support.emulated_kernels")
    slots = multiprocessing.Semaphore(JOBS_AT_ONCE)
    for stage in sorted({task.stage for task in tasks}):
        jobs = jobs_of([task for task in tasks if task.stage == stage])
        folder = Path(listing).parent
        for process in [gpu_job.fork(run_job, module, job, folder, slots) for job in jobs]:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
