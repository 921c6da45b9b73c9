"""Start the ranks of an example, and join them into a process group."""

import os
import socket
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist


def launch(ranks: int, *arguments: object, **options: Any) -> list[subprocess.Popen]:
    """Start a Python script once for each rank, as torchrun does."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
    shared.update(LOCAL_WORLD_SIZE=ranks, OMP_NUM_THREADS=1)
    processes = []
    for rank in range(ranks):
        variables = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
        environment = {name: str(value) for name, value in variables.items()}
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, env=environment, **options))
    return processes


def wait(processes: list[subprocess.Popen]) -> None:
    """Wait for all ranks. If one fails, end the others, which would wait for it in vain."""
    try:
        while unfinished := [process for process in processes if process.poll() != 0]:
            if any(process.returncode for process in processes):
                sys.exit("A rank failed.")
            try:
                unfinished[0].wait(timeout=1)
            except subprocess.TimeoutExpired:
                pass
    finally:
        for process in processes:
            process.kill()


def join() -> None:
    """Set up NCCL for training, and Gloo for asynchronous checkpoints."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl")
