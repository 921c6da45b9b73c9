"""Train at random, stop at random, and compare the resumed run with the uninterrupted one.

    python -m support.random_runs DEVICE RANKS:FIRST_SEED:COUNT... [--unsaved] [--processes N]

DEVICE is cuda, or cpu for the emulated kernels. Each seed gives one plan for a number of ranks.
`--unsaved` trains each plan without its save, which stock Transformer Engine can do too.
The imports are made once, and every rank is forked from them before CUDA starts.
"""

import argparse
import contextlib
import dataclasses
import datetime
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from support import gpu_job
from support.random_plans import draw

# A rank that waits so long for a collective is taken to hang.
TIMEOUT_SECONDS = 60


@dataclasses.dataclass
class Verdict:
    seed: int
    # For each rank: the values that differ, and the warnings about an inexact resume.
    differing: list[list[str]]
    warnings: list[list[str]]
    error: str = ""
    # Whether it fails even without its save, and so says nothing about checkpoints.
    fails_unsaved: bool = False

    def fault(self):
        """What is wrong with the run, if anything."""
        ranks = len(self.warnings)
        plan = draw(self.seed, ranks)
        # A file that one rank has written lacks what the others held. A copy has no place in the
        # ranks' reduction, and after a rollback no rank can know that the others would make one.
        may_lose_state = ranks > 1 and (plan.save == "whole" or plan.rolls_back_into_a_copy())
        if self.error:
            return None if self.fails_unsaved else "it fails"
        if any(self.differing) and not self.warnings[0]:
            return "it differs, and rank 0 does not warn"
        if any(self.warnings) and not may_lose_state:
            return "it warns, though nothing is lost"
        return None

    def __str__(self):
        ranks = len(self.warnings)
        what = "it fails without a save too" if self.fails_unsaved else self.fault()
        differing = [names[:4] for names in self.differing]
        return (
            f"{ranks}:{self.seed}:1 {what}\n  {draw(self.seed, ranks)}\n"
            f"  differing: {differing}\n  warnings: {self.warnings}\n{self.error}"
        )


def summary(verdicts):
    faults = [verdict for verdict in verdicts if verdict.fault()]
    untrainable = [verdict for verdict in verdicts if verdict.fails_unsaved]
    warned = [verdict for verdict in verdicts if any(verdict.warnings)]
    differing = [verdict for verdict in warned if any(verdict.differing)]
    return (
        f"{len(verdicts)} runs: {len(faults)} at fault; {len(warned)} warn, and"
        f" {len(differing)} of those differ; {len(untrainable)} fail without a save too."
    )


def run_batch(device, jobs, processes):
    """For a test, whose own process may have started CUDA. A job is (ranks, first seed, count)."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "support.random_runs", device, f"--json={file.name}"]
        command += [f"--processes={processes}", *(":".join(map(str, job)) for job in jobs)]
        subprocess.run(command, check=False)
        return [Verdict(**fields) for fields in json.load(file)]


def judge(plan, device, folder):
    """This rank's values that differ after the resume, and its warnings."""
    import transformer_engine.pytorch as te
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    from support import random_training

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FP8GlobalStateManager.reset()
        if folder is None:
            random_training.unsaved(plan, device)
            return [], []
        expected = random_training.uninterrupted(plan, device, folder)
        FP8GlobalStateManager.reset()
        actual = random_training.resumed(plan, device, folder)
    differing = [k for k, v in expected.items() if k not in actual or not v.equal(actual[k])]
    return differing, [str(w.message) for w in caught if w.category is te.InexactResumeWarning]


def _join(device, rank, ranks, folder):
    import torch

    torch.set_num_threads(1)
    backend = "gloo"
    if device == "cuda":
        if torch.cuda.device_count() < ranks:
            # NCCL lets ranks share a GPU if it takes them to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.cuda.init()
        backend = "cpu:gloo,cuda:nccl"
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    torch.distributed.init_process_group(
        backend, f"file://{folder}/store", timeout, world_size=ranks, rank=rank
    )


def _run_rank(options, rank, ranks, seeds, folder, pipe):
    """Send one result for each seed. After an error, the ranks may be out of step, so it stops."""
    import torch

    try:
        _join(options.device, rank, ranks, folder)
        for seed in seeds:
            (folder / str(seed)).mkdir(exist_ok=True)
            checkpoint = None if options.unsaved else folder / str(seed)
            result = judge(draw(seed, ranks), options.device, checkpoint)
            pipe.send((seed, result))
            # A barrier on the CPU, so that every result is in before the next run can fail.
            torch.distributed.all_reduce(torch.zeros(1))
            if rank == 0:
                shutil.rmtree(folder / str(seed))
    except BaseException:  # DCP's CheckpointException is no Exception.
        pipe.send((None, traceback.format_exc()))
    # An exit would break the other ranks, whose errors could then be read first.
    time.sleep(3600)


class Job:
    """Forked ranks that work through some seeds."""

    def __init__(self, options, ranks, seeds, root):
        self.ranks = ranks
        self.seeds = list(seeds)
        self.results = {seed: {} for seed in seeds}
        self.processes = []
        self.pipes = []
        self.deadline = time.time() + 2 * TIMEOUT_SECONDS
        context = multiprocessing.get_context("fork")
        folder = Path(tempfile.mkdtemp(dir=root))
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            arguments = (options, rank, ranks, self.seeds, folder, writer)
            self.processes.append(context.Process(target=_run_rank, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(reader)
            writer.close()

    def read(self):
        """The verdicts that have come in. `seeds` keeps those that are left."""
        errors = []
        for rank, pipe in enumerate(self.pipes):
            while pipe.poll():
                try:
                    seed, result = pipe.recv()
                except EOFError:
                    seed, result = None, f"Rank {rank} has died."
                if seed is None:
                    errors.append(result)
                    break
                self.results[seed][rank] = result
        verdicts = []
        while self.seeds and len(self.results[self.seeds[0]]) == self.ranks:
            seed = self.seeds.pop(0)
            differing, said = zip(*(self.results[seed][rank] for rank in range(self.ranks)))
            verdicts.append(Verdict(seed, list(differing), list(said)))
            self.deadline = time.time() + 2 * TIMEOUT_SECONDS
        if time.time() > self.deadline:
            errors.append("A rank hangs.")
        if errors and self.seeds:
            nothing = [[]] * self.ranks
            verdicts.append(Verdict(self.seeds.pop(0), nothing, nothing, errors[0]))
        if errors or not self.seeds:
            self.stop()
        return verdicts

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []


def run_jobs(options, root):
    """Start the jobs in their order, as processes become free. One that fails starts again."""
    waiting = [(ranks, range(first, first + count)) for ranks, first, count in options.jobs]
    running = []
    while waiting or running:
        busy = sum(job.ranks for job in running)
        if waiting and (not running or busy + waiting[0][0] <= options.processes):
            running.append(Job(options, *waiting.pop(0), root))
            continue
        multiprocessing.connection.wait([pipe for job in running for pipe in job.pipes], 1)
        for job in running:
            yield from job.read()
            if not job.processes and job.seeds:
                waiting.insert(0, (job.ranks, job.seeds))
        running = [job for job in running if job.processes]


def _repeat_failures_unsaved(options, verdicts, root):
    for verdict in verdicts:
        if verdict.error and not options.unsaved:
            job = (len(verdict.warnings), verdict.seed, 1)
            again = argparse.Namespace(**{**vars(options), "unsaved": True, "jobs": [job]})
            verdict.fails_unsaved = any(repeated.error for repeated in list(run_jobs(again, root)))
            if verdict.fails_unsaved:
                print(f"{job[0]}:{job[1]}:1 fails without a save too.", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("jobs", nargs="+", type=lambda text: [int(n) for n in text.split(":")])
    parser.add_argument("--unsaved", action="store_true")
    parser.add_argument("--processes", type=int, default=1, help="how many ranks run at a time")
    parser.add_argument("--json", type=Path, help="a file for the verdicts")
    options = parser.parse_args()

    os.environ.update(gpu_job.ENVIRONMENT, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    # With this, asking for a GPU does not start CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch._dynamo  # noqa: F401  Each rank's first optimizer would import it.

    from support import random_training  # noqa: F401
    from support.emulated_kernels import emulated_kernels

    gc.freeze()
    verdicts = []
    kernels = emulated_kernels() if options.device == "cpu" else contextlib.nullcontext()
    with kernels, tempfile.TemporaryDirectory() as root:
        for verdict in run_jobs(options, root):
            verdicts.append(verdict)
            if verdict.fault():
                print(verdict, flush=True)
        _repeat_failures_unsaved(options, verdicts, root)
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(v) for v in verdicts]))
    print(summary(verdicts))
    sys.exit(any(verdict.fault() for verdict in verdicts))


if __name__ == "__main__":
    main()
