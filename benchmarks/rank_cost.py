"""Measure DCP's planning in a large job, whose ranks are simulated.

    python -m benchmarks.rank_cost [--ranks 1024] [--pipeline-ranks 4096] [--modules 400]

Nothing is written, and no GPU is needed. Times are CPU times.
"""

import argparse
import contextlib
import copy
import dataclasses
import inspect
import multiprocessing
import pickle
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformer_engine.pytorch.checkpointing.format.forms import decode, to_tensor

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))

from support.without_gpu import without_gpu  # noqa: E402

SAMPLE = TESTS / "pytorch/checkpointing/data/format-1"
STAGES = 2
Result = TypeVar("Result")


def timed(function: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    started = time.process_time()
    result = function(*arguments)
    return time.process_time() - started, result


@contextlib.contextmanager
def on_rank(rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def save_plan(state: dict[str, Any], as_stock: bool = False) -> dcp.SavePlan:
    planner = dcp.DefaultSavePlanner()
    set_up = dcp.DefaultSavePlanner.set_up_planner
    (inspect.unwrap(set_up) if as_stock else set_up)(planner, state)
    return planner.create_local_plan()


def global_plan(plans: list[dcp.SavePlan], as_stock: bool = False) -> Any:
    create = dcp.DefaultSavePlanner.create_global_plan
    return (inspect.unwrap(create) if as_stock else create)(dcp.DefaultSavePlanner(), plans)


def load_plan(state: dict[str, Any], pickled_metadata: bytes) -> dcp.LoadPlan:
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(state, pickle.loads(pickled_metadata))
    return planner.create_local_plan()


# FP8 state that agrees or differs


def fp8_states(modules: int, rank: int, ranks: int, differs: bool) -> dict[str, Any]:
    """A recorded Linear's state, with a history of 1024, for each module."""
    state = decode(torch.load(SAMPLE / "full.pt")["0._extra_state"])
    assert state is not None
    for key in ("amax_history_fwd", "amax_history_bwd"):
        state.tensors[key] = state.tensors[key].repeat(64, 1)
    state.world_size = ranks
    state.may_differ = differs
    state.rank = rank if differs else None
    value = to_tensor(state)
    return {"model": {f"layers.{n}._extra_state": value[:] for n in range(modules)}}


def plan_fp8_states(modules: int, ranks: int, differs: bool) -> str:
    """One row of the first table."""
    results = []
    for rank in range(ranks):
        with on_rank(rank, ranks):
            results.append(timed(save_plan, fp8_states(modules, rank, ranks, differs)))
    local_seconds, plans = zip(*results)
    global_seconds, (assigned, metadata) = timed(global_plan, list(plans))
    # Each item gets a copy of one real record of where it was written.
    record = next(iter(dcp.FileSystemReader(SAMPLE / "dcp").read_metadata().storage_data.values()))
    items = [item for plan in assigned for item in plan.items]
    metadata.storage_data = {item.index: copy.copy(record) for item in items}
    pickled = pickle.dumps(metadata)
    with on_rank(1, ranks):
        state = fp8_states(modules, 1, ranks, differs)
        load_seconds = statistics.median(timed(load_plan, state, pickled)[0] for _ in range(9))
    seconds = statistics.median(local_seconds), global_seconds, load_seconds
    megabytes = len(pickled) / 1e6, sum(item.tensor_storage_size() for item in items) / 1e6
    cells = [*(f"{each:.3f} s" for each in seconds), *(f"{each:.1f} MB" for each in megabytes)]
    return f"| {'Differs' if differs else 'Agrees'} | {' | '.join(cells)} |"


# A pipeline whose stages are sharded


def first_plan_of_stage(modules: int, stage: int, ranks: int, as_stock: bool) -> dcp.SavePlan:
    """The real plan of a stage's first rank, which has one row of each weight."""
    shards = ranks // STAGES
    with on_rank(stage * shards, ranks), without_gpu():
        mesh = init_device_mesh("cpu", (STAGES, shards), mesh_dim_names=("stages", "shards"))
        layers = torch.nn.ModuleDict()
        for number in range(stage, modules, STAGES):
            layer = layers[str(number)] = te.Linear(16, shards, bias=False, device="cpu")
            row = DTensor.from_local(layer.weight.detach()[:1], mesh["shards"], [Shard(0)])
            layer.weight = torch.nn.Parameter(row)
        return save_plan({"model": layers.state_dict()}, as_stock)


def with_row(plan: dcp.SavePlan, row: int) -> dcp.SavePlan:
    """The plan of another rank of the stage. Its report would differ only in its numbers."""
    offsets = torch.Size([row, 0])
    items = []
    for item in plan.items:
        if item.tensor_data is not None and len(item.tensor_data.size) == 2:
            chunk = dataclasses.replace(item.tensor_data.chunk, offsets=offsets)
            data = dataclasses.replace(item.tensor_data, chunk=chunk)
            index = dataclasses.replace(item.index, offset=offsets)
            item = dataclasses.replace(item, index=index, tensor_data=data)
        items.append(item)
    return dataclasses.replace(plan, items=items)


def coordinate_pipeline(modules: int, ranks: int, as_stock: bool) -> str:
    """One row of the second table. The coordinator unpickles each rank's plan, and plans."""
    firsts = [first_plan_of_stage(modules, stage, ranks, as_stock) for stage in range(STAGES)]
    rows = range(ranks // STAGES)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    received = [pickle.dumps(with_row(plan, row)) for plan in firsts for row in rows]
    seconds, _ = timed(lambda: global_plan(list(map(pickle.loads, received)), as_stock))
    gibibytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20
    cells = f"{seconds:.1f} s | {gibibytes:.2f} GiB | {len(received[0]) / 1e3:.0f} kB"
    return f"| {'Stock' if as_stock else 'Fork'} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1024, help="default: 1024")
    parser.add_argument("--pipeline-ranks", type=int, default=4096, help="default: 4096")
    parser.add_argument("--modules", type=int, default=400, help="default: 400")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tables = {
        "FP8 state | Save plan | The coordinator's | Load plan | Metadata | State": [
            (plan_fp8_states, options.ranks, differs) for differs in (False, True)
        ],
        "Pipeline | The coordinator's time | Its memory | A rank's plan": [
            (coordinate_pipeline, options.pipeline_ranks, as_stock) for as_stock in (True, False)
        ],
    }
    for heading, rows in tables.items():
        print(f"\n| {heading} |\n{'| --- ' * (heading.count('|') + 1)}|")
        for function, ranks, choice in rows:
            # A new process has a peak of memory of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                print(process.submit(function, options.modules, ranks, choice).result(), flush=True)


if __name__ == "__main__":
    main()
