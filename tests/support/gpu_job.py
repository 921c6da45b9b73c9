"""Start and join the ranks of a test job, which may all share one GPU."""

import datetime
import os
import sys

ENVIRONMENT = {
    "NVTE_TORCH_COMPILE": "0",
    # te.checkpoint(use_reentrant=False) would switch this off for the later cases only.
    "NVTE_BIAS_GELU_NVFUSION": "0",
    # FP8 attention needs it on Hopper. A sequence of one tile is deterministic all the same.
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "1",
}


def torchrun(ranks, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*command, f"--nproc-per-node={ranks}", script, *map(str, arguments)]


def join():
    import torch

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() < ranks:
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl", timeout=datetime.timedelta(seconds=90)
    )
    return rank, ranks
