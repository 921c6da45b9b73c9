"""Measure what the keys of ranks cost in a large job, whose ranks are simulated one by one.

    python -m benchmarks.rank_cost [--ranks 1024] [--modules 400]

The state dict holds FP8 state and no weights, and nothing is written, so no GPU is needed.
"""

import argparse
import contextlib
import copy
import pickle
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.pytorch.checkpointing.format.forms import decode, to_tensor

SAMPLE = Path(__file__).parents[1] / "tests/pytorch/checkpointing/data/format-1"
Result = TypeVar("Result")


def state_dict(modules: int, rank: int, ranks: int, differs: bool) -> dict[str, Any]:
    """A recorded Linear's state, with a history of 1024."""
    state = decode(torch.load(SAMPLE / "full.pt")["0._extra_state"])
    assert state is not None
    for key in ("amax_history_fwd", "amax_history_bwd"):
        state.tensors[key] = state.tensors[key].repeat(64, 1)
    state.world_size, state.may_differ, state.rank = ranks, differs, rank if differs else None
    value = to_tensor(state)
    return {"model": {f"layers.{n}._extra_state": value[:] for n in range(modules)}}


def seconds(function: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def on_rank(rank: int, ranks: int) -> contextlib.AbstractContextManager[object]:
    job = {"is_initialized": True, "get_rank": rank, "get_world_size": ranks}
    answers: Any = {name: lambda value=value: value for name, value in job.items()}
    return mock.patch.multiple(dist, **answers)


def save_plan(state: dict[str, Any]) -> dcp.SavePlan:
    (planner := te.TESavePlanner()).set_up_planner(state)
    return planner.create_local_plan()


def load_plan(state: dict[str, Any], pickled_metadata: bytes) -> dcp.LoadPlan:
    (planner := te.TELoadPlanner()).set_up_planner(state, pickle.loads(pickled_metadata))
    return planner.create_local_plan()


def simulate(modules: int, ranks: int, differs: bool) -> str:
    timed = []
    for rank in range(ranks):
        with on_rank(rank, ranks):
            timed.append(seconds(save_plan, state_dict(modules, rank, ranks, differs)))
    local, plans = zip(*timed)
    central, (assigned, metadata) = seconds(te.TESavePlanner().create_global_plan, list(plans))
    # Each item gets a copy of one real record of where it was written.
    record = next(iter(dcp.FileSystemReader(SAMPLE / "dcp").read_metadata().storage_data.values()))
    items = [item for plan in assigned for item in plan.items]
    metadata.storage_data = {item.index: copy.copy(record) for item in items}
    pickled, size = pickle.dumps(metadata), sum(item.tensor_storage_size() for item in items)
    with on_rank(1, ranks):
        load, _ = seconds(load_plan, state_dict(modules, 1, ranks, differs), pickled)
    cells = statistics.median(local), central, load, len(pickled) / 1e6, size / 1e6
    return f"| {'Differ' if differs else 'Agree'} | {' | '.join(f'{n:.2f}' for n in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1024, help="default: 1024")
    parser.add_argument("--modules", type=int, default=400, help="default: 400")
    options = parser.parse_args()
    print(
        "| The ranks | A rank's save plan, s | The coordinator's, s | A rank's load plan, s |"
        " Metadata, MB | State, MB |\n"
        + "| --- " * 6
        + "|"
    )
    for differs in (False, True):
        print(simulate(options.modules, options.ranks, differs), flush=True)


if __name__ == "__main__":
    main()
