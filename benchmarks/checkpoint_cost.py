"""Compare what checkpoints cost on stock, on the fork, and at the floor. Needs an idle GPU.

python -m benchmarks.checkpoint_cost [--modules 100 1000 10000] [--history 1024 16]
"""

import argparse
import itertools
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
# How often each round of measure_modules.py runs, for each number of modules.
REPEATS = {
    "state": (9, 5, 3),
    "training": (9, 5, 3),
    "floor": (9, 5, 3),
    "memory": (1, 1, 1),
    "dcp": (5, 3, 1),
}

Samples = dict[str, list[float]]


def start(**variables: str) -> subprocess.Popen:
    command = [sys.executable, str(Path(__file__).with_name("measure_modules.py"))]
    environment = {**os.environ, **variables}
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True)


def ask(worker: subprocess.Popen, *request: object) -> Samples:
    print(*request, file=worker.stdin, flush=True)
    for line in worker.stdout or ():
        if line.startswith("{"):
            return json.loads(line)
    sys.exit("The measurement failed.")


def measure(workers: list[subprocess.Popen], modules: int, history: int) -> list[Samples]:
    """They take turns, so that neither disturbs the other and both see the same machine."""
    results: list[Samples] = [defaultdict(list) for _ in workers]
    for name, repeats in REPEATS.items():
        for _ in range(repeats[MODULES.index(modules)]):
            for worker, result in zip(workers, results):
                for key, samples in ask(worker, name, modules, history).items():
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
        with (
            start(PYTHONPATH=path, NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1") as old,
            start() as new,
        ):
            for worker, name in itertools.product((old, new), REPEATS):
                ask(worker, name, 10, 16)  # A warm-up.
            print("Milliseconds: stock / fork / floor (stock's time over the fork's)")
            for history in options.history:
                columns = {}
                for count in options.modules:
                    columns[count] = measure([old, new], count, history)
                    print(count, history, json.dumps(columns[count]), file=sys.stderr)
                print_table(history, columns)


def print_table(history: int, columns: dict[int, list[Samples]]) -> None:
    print(f"\n| History {history} |", *(f"{count:,} modules |" for count in columns))
    print("| --- " * (len(columns) + 1) + "|")
    for label, cell in ROWS.items():
        print(f"| {label} |", *(f"{cell(*sides)} |" for sides in columns.values()), flush=True)


if __name__ == "__main__":
    main()
