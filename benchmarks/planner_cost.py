"""Compare our planners with the default ones, on 8 processes and on 1,024 simulated ranks.

    python -m benchmarks.planner_cost [--simulated-ranks 1024]

The state dict holds the FP8 state of 400 modules and no weights, so no GPU is needed.
"""

import argparse
import copy
import multiprocessing
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te

MODULES, REAL_RANKS = 400, 8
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


def local_plan(name: str, rank: int, ranks: int, variants: int) -> tuple[float, dcp.SavePlan]:
    """The plan that a planner makes when it takes itself to be on this rank."""
    job = {"is_initialized": True, "get_rank": rank, "get_world_size": ranks}
    answers: Any = {function: mock.Mock(return_value=value) for function, value in job.items()}
    planner = PLANNERS[name][0]()
    with mock.patch.multiple(dist, **answers):
        planner.set_up_planner(state_dict(rank % variants), is_coordinator=rank == 0)
        return seconds(planner.create_local_plan)


def simulate(name: str, ranks: int, variants: int, storage_record: Any) -> None:
    """Time the coordinator. Nothing is written, so each item gets a copy of one real record."""
    local, plans = zip(*(local_plan(name, rank, ranks, variants) for rank in range(ranks)))
    planner = PLANNERS[name][0]()
    planner.set_up_planner(state_dict(0), is_coordinator=True)
    central, (plans, metadata) = seconds(planner.create_global_plan, list(plans))
    written = (item for plan in plans for item in planner.finish_plan(plan).items)
    metadata.storage_data = {item.index: copy.copy(storage_record) for item in written}
    each, size = statistics.median(local), len(pickle.dumps(metadata)) / 1e6
    print(f"| {name} | {variants} | {each:.3f} | {central:.2f} | {size:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--simulated-ranks", type=int, default=1024, help="default: 1024")
    ranks = parser.parse_args().simulated_ranks
    torch.set_num_threads(1)
    print(f"{REAL_RANKS} processes\n\n| planners | distinct states | save, s | load, s | MB |")
    print("| --- " * 5 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        with multiprocessing.get_context("fork").Pool(REAL_RANKS) as pool:
            pool.starmap(real_rank, [(rank, Path(folder)) for rank in range(REAL_RANKS)], 1)
        saved = dcp.FileSystemReader(next(Path(folder).glob("default-*"))).read_metadata()
    storage_record = next(iter(saved.storage_data.values()))
    print(f"\n{ranks:,} simulated ranks\n")
    print("| planner | distinct states | local plan, s | global plan, s | metadata, MB |")
    print("| --- " * 5 + "|")
    for name, variants in (("default", 1), ("ours", 1), ("ours", 8), ("ours", ranks)):
        simulate(name, ranks, variants, storage_record)


if __name__ == "__main__":
    main()
