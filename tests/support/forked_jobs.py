"""Import Transformer Engine once, and fork the ranks of several jobs before CUDA starts.

    python -m support.forked_jobs JOBS.json

The file holds lists of jobs. The lists run side by side, and the jobs of a list one after another.
A job has a `command` (a script or "pytest", and its arguments), a number of `ranks`, and a `log`.
Rank N writes its output to LOG.N.txt, and its exit status to LOG.N.status. A job with `after` waits
for that file. Without a GPU, the jobs run on the emulated kernels.
"""

import contextlib
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from pathlib import Path
from unittest import mock

# This way of asking for a GPU does not start CUDA, which a forked process could not use any more.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.update(GLOO_SOCKET_IFNAME="lo", NVTE_BIAS_GELU_NVFUSION="0", NVTE_TORCH_COMPILE="0")

import pytest  # noqa: E402
import torch  # noqa: E402
import transformer_engine.pytorch  # noqa: E402, F401

FORK = multiprocessing.get_context("fork")
TIMEOUT_SECONDS = 150 if torch.cuda.is_available() else 600


@contextlib.contextmanager
def without_a_gpu():
    from support.emulated_kernels import emulated_kernels

    real_load = torch.load

    # Stock loads the BytesIO format onto the GPU.
    def load_on_cpu(file, map_location=None, **options):
        return real_load(file, "cpu", **options)

    with emulated_kernels(), mock.patch.object(torch, "load", load_on_cpu):
        yield


def run_rank(job, rank, port):
    with open(f"{job['log']}.{rank}.txt", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(job["ranks"]), LOCAL_RANK="0")
    # NCCL lets ranks share a GPU if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    # PyTorch renews its thread pool after a fork, and aborts if two threads start that at once.
    torch.set_num_threads(1)
    sys.argv = job["command"]
    with contextlib.nullcontext() if torch.cuda.is_available() else without_a_gpu():
        if sys.argv[0] == "pytest":
            options = [f"--junitxml={job['log']}.{rank}.xml", f"--basetemp={job['log']}.{rank}.tmp"]
            sys.exit(pytest.main([*sys.argv[1:], *options, "-p", "no:cacheprovider"]))
        runpy.run_path(sys.argv[0], run_name="__main__")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_job(job):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while "after" in job and not Path(job["after"]).exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    port = free_port()
    ranks = [FORK.Process(target=run_rank, args=(job, n, port)) for n in range(job["ranks"])]
    for process in ranks:
        process.start()
    while any(process.is_alive() for process in ranks) and time.monotonic() < deadline:
        time.sleep(0.1)
        # If one rank has failed, the others may wait for it in vain.
        if any(process.exitcode for process in ranks):
            deadline = min(deadline, time.monotonic() + 15)
    for rank, process in enumerate(ranks):
        process.kill()
        process.join()
        Path(f"{job['log']}.{rank}.status").write_text(str(process.exitcode))


def run_in_turn(jobs):
    for job in jobs:
        run_job(job)


if __name__ == "__main__":
    torch.set_num_threads(1)
    lists = json.loads(Path(sys.argv[1]).read_text())
    processes = [FORK.Process(target=run_in_turn, args=(jobs,)) for jobs in lists]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
