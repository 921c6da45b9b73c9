"""Compare our planners with the default ones, on 8 processes and on 1,024 simulated ranks.

    python -m benchmarks.planner_cost

The state dict holds the FP8 state of 400 modules and no weights, so no GPU is needed.
"""

import dataclasses
import multiprocessing
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.filesystem import _StorageInfo

MODULES, REAL_RANKS, SIMULATED_RANKS = 400, 8, 1024
SAMPLE = Path(__file__).parents[1] / "tests/pytorch/checkpointing/data/format-1/full.pt"
PLANNERS = {
    "default": (dcp.DefaultSavePlanner, dcp.DefaultLoadPlanner),
    "ours": (te.TESavePlanner, te.TELoadPlanner),
}


def state_dict(variant: int) -> dict[str, Any]:
    """A recorded Linear's state with a history of 1024, made different for each variant."""
    version, state = torch.load(SAMPLE)["0._extra_state"]
    for key in ("amax_history_fwd", "amax_history_bwd"):
        state[key] = state[key].repeat(64, 1) * (1 + variant)
    return {"model": {f"layers.{n}._extra_state": (version, state) for n in range(MODULES)}}


def seconds(function: Callable, *arguments: Any, **options: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - started, result


def real_rank(rank: int, folder: Path) -> None:
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=REAL_RANKS)
    for name, variants in (("default", 1), ("ours", 1), ("ours", REAL_RANKS)):
        saver, loader = PLANNERS[name]
        state, saves, loads = state_dict(rank % variants), [], []
        for repeat in range(3):
            path = folder / f"{name}-{variants}-{repeat}"
            fresh = dict.fromkeys(state["model"], torch.empty(0, dtype=torch.uint8))
            dist.barrier()
            saves.append(seconds(dcp.save, state, checkpoint_id=path, planner=saver())[0])
            loads.append(
                seconds(dcp.load, {"model": fresh}, checkpoint_id=path, planner=loader())[0]
            )
        if rank == 0:
            size = sum(file.stat().st_size for file in path.iterdir()) / 1e6
            save, load = statistics.median(saves), statistics.median(loads)
            print(f"| {name} | {variants} | {save:.2f} | {load:.2f} | {size:.1f} |", flush=True)


def simulate(name: str, variants: int) -> None:
    """Time the coordinator on real local plans, of which each rank gets a copy."""
    planner = PLANNERS[name][0]()
    planner.set_up_planner(state_dict(0), is_coordinator=True)
    local, plan = seconds(planner.create_local_plan)
    plans = [plan] * SIMULATED_RANKS
    if name == "ours":
        for rank in range(SIMULATED_RANKS):
            digests = dict.fromkeys(plan.planner_data.digests, b"%16d" % (rank % variants))
            offer = dataclasses.replace(
                plan.planner_data, rank=rank, world_size=SIMULATED_RANKS, digests=digests
            )
            plans[rank] = dataclasses.replace(plan, planner_data=offer)
    central, (plans, metadata) = seconds(planner.create_global_plan, plans)
    metadata.storage_data = {
        item.index: _StorageInfo(f"__{rank}_0.distcp", 22_000 * number, 22_000)
        for rank, plan in enumerate(plans)
        for number, item in enumerate(plan.items)
    }
    size = len(pickle.dumps(metadata)) / 1e6
    print(f"| {name} | {variants} | {local:.3f} | {central:.2f} | {size:.2f} |", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{REAL_RANKS} processes\n\n| planners | distinct states | save, s | load, s | MB |")
    print("| --- " * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        with multiprocessing.get_context("fork").Pool(REAL_RANKS) as pool:
            pool.starmap(real_rank, [(rank, Path(folder)) for rank in range(REAL_RANKS)], 1)
    print(f"\n{SIMULATED_RANKS:,} simulated ranks\n")
    print("| planner | distinct states | local plan, s | global plan, s | metadata, MB |")
    print("| --- " * 5 + "|")
    for name, variants in (("default", 1), ("ours", 1), ("ours", 8), ("ours", SIMULATED_RANKS)):
        simulate(name, variants)


if __name__ == "__main__":
    main()
