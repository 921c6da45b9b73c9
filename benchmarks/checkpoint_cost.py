"""Compare what checkpoints cost on stock, on the fork, and at the floor. Needs an idle GPU.

python -m benchmarks.checkpoint_cost [--modules 100 1000 10000] [--history 1024 16]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from subprocess import PIPE

from build_tools import stock

MODULES, HISTORIES = (100, 1000, 10000), (1024, 16)
# The rounds of measure_modules.py: the passes over all sizes, and each size's runs in one pass.
ROUNDS = {
    # This one times nothing, so it comes first, while some workers are still starting.
    "memory": (1, (1, 1, 1)),
    "state": (3, (3, 2, 1)),
    "training": (3, (3, 2, 1)),
    "floor": (3, (3, 2, 1)),
    "dcp": (1, (5, 3, 1)),
}

Samples = dict[str, list[float]]


def start(modules: int, history: int, variables: dict[str, str]) -> subprocess.Popen:
    script = Path(__file__).with_name("measure_modules.py")
    command = [sys.executable, str(script), str(modules), str(history)]
    environment = {**os.environ, **variables}
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True)


def ask(worker: subprocess.Popen, name: str) -> Samples:
    print(name, file=worker.stdin, flush=True)
    for line in worker.stdout or ():
        if line.startswith("{"):
            return json.loads(line)
    sys.exit("The measurement failed.")


def measure(
    sizes: list[int], history: int, for_stock: dict[str, str]
) -> dict[int, tuple[Samples, Samples]]:
    """Stock, the fork and all sizes take turns, so that they see the same machine."""
    results: dict[int, tuple[Samples, Samples]] = {
        size: (defaultdict(list), defaultdict(list)) for size in sizes
    }
    with contextlib.ExitStack() as stack:
        workers = {
            size: [stack.enter_context(start(size, history, side)) for side in (for_stock, {})]
            for size in sizes
        }
        for name, (passes, runs) in ROUNDS.items():
            for size in sizes * passes:
                sides = list(zip(workers[size], results[size]))
                for worker, result in sides * runs[MODULES.index(size)]:
                    for key, samples in ask(worker, name).items():
                        result[key] += samples
    return results


def fp8_part(name: str, bare: str, floor: str) -> Callable[[Samples, Samples], str]:
    """Both are charged for whatever they take longer than stock does without FP8 state."""

    def cell(old: Samples, new: Samples) -> str:
        before, after = (median(side[name]) - median(old[bare]) for side in (old, new))
        return f"{before:.1f} / {after:.1f} / {median(new[floor]):.1f} ({before / after:.1f}x)"

    return cell


def whole(name: str) -> Callable[[Samples, Samples], str]:
    def cell(old: Samples, new: Samples) -> str:
        before, after = median(old[name]), median(new[name])
        return f"{before:.0f} / {after:.0f} ({before / after:.1f}x)"

    return cell


def with_spread(name: str) -> Callable[[Samples, Samples], str]:
    return lambda *sides: " / ".join(
        f"{median(side[name]):.0f} ±{(max(side[name]) - min(side[name])) / 2:.0f}" for side in sides
    )


def megabytes(name: str) -> Callable[[Samples, Samples], str]:
    return lambda *sides: " / ".join(f"{median(s[name]) / 1e6:.2f}" for s in sides if name in s)


ROWS = {
    "`state_dict()`, FP8 part": fp8_part("state_dict", "state_dict_bare", "floor_save"),
    "`load_state_dict()`, FP8 part, new model": fp8_part("load", "load_bare", "floor_load"),
    "`load_state_dict()`, FP8 part, rollback": fp8_part("rollback", "load_bare", "floor_load"),
    "`state_dict()` without FP8 state": whole("state_dict_bare"),
    "`load_state_dict()` without FP8 state": whole("load_bare"),
    "DCP save": whole("dcp_save"),
    "DCP load": whole("dcp_load"),
    "`async_save` blocks": whole("async_save"),
    "construction": with_spread("construction"),
    "training step": with_spread("step"),
    "first step after a load": whole("first_step"),
    "MB on disk": megabytes("disk"),
    "MB of state in memory, fork": megabytes("memory"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--history", type=int, nargs="+", default=HISTORIES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(stock.lay_out(Path(folder))), os.getenv("PYTHONPATH", "")])
        for_stock = {"PYTHONPATH": path, "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
        print("Milliseconds: stock / fork / floor (stock's time over the fork's)")
        for history in options.history:
            columns = measure(list(options.modules), history, for_stock)
            print(history, json.dumps(columns), file=sys.stderr)
            print_table(history, columns)


def print_table(history: int, columns: dict[int, tuple[Samples, Samples]]) -> None:
    print(f"\n| History {history} |", *(f"{count:,} modules |" for count in columns))
    print("| --- " * (len(columns) + 1) + "|")
    for label, cell in ROWS.items():
        print(f"| {label} |", *(f"{cell(*sides)} |" for sides in columns.values()), flush=True)


if __name__ == "__main__":
    main()
