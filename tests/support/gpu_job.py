"""Start the ranks of a test job, which may all share one GPU, or emulate its kernels on the CPU.

Imports take longer than the tests' training, so ranks are forked from a process that has made them.
"""

import contextlib
import datetime
import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import torch
import torch.distributed as dist

EMULATE = "NVTE_TEST_EMULATE_GPU"
IS_EMULATED = os.getenv(EMULATE) == "1"
# Only a job that hangs may take so long, even on a busy host.
PATIENCE = datetime.timedelta(minutes=5)

ENVIRONMENT = {
    "NVTE_TORCH_COMPILE": "0",
    # te.checkpoint(use_reentrant=False) would switch this off for the later cases only.
    "NVTE_BIAS_GELU_NVFUSION": "0",
    # FP8 attention needs it on Hopper. A sequence of one tile is deterministic all the same.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "1",
    # A thread pool does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def has_gpu():
    """Whether there is a GPU that trains in FP8. This starts CUDA, so do not fork after it."""
    import transformer_engine.pytorch as te

    return torch.cuda.is_available() and te.is_fp8_available()


def skip_without_gpu(can_be_emulated=True):
    """Call it at the top of a test file."""
    import pytest

    if can_be_emulated and not (IS_EMULATED or has_gpu()):
        pytest.skip(f"needs a GPU that supports FP8, or {EMULATE}=1", allow_module_level=True)
    if not can_be_emulated and not has_gpu():
        pytest.skip("needs a GPU that supports FP8", allow_module_level=True)


def kernels_for(device):
    if device == "cuda":
        return contextlib.nullcontext()
    return importlib.import_module("support.emulated_kernels").emulated_kernels()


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
    # A garbage collection would visit all that has been imported, and copy the parent's pages.
    gc.freeze()
    return module


def yield_to_other_processes():
    """Call it in a rank. Ranks that wait for the GPU spin, which would starve the imports."""
    os.nice(10)


def log_to(path):
    """Send all output of this process to the end of a file."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)


def join_ranks(store, rank, ranks, device):
    """Start the default process group. NCCL lets ranks share a GPU if each names another host."""
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=ranks,
        timeout=PATIENCE,
    )


def run_module(module, *arguments, environment, stock_folder=None):
    """Run a module as a script. With a folder to lay stock out in, it runs on stock."""
    paths = [os.environ["PYTHONPATH"]]
    if stock_folder is not None:
        from build_tools import stock

        paths.insert(0, str(stock.lay_out(stock_folder)))
    environment = {**environment, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    subprocess.run(command, env=environment, check=False)
