"""Compare what checkpoints cost on stock, on the fork, and at the floor. Needs an idle GPU.

python -m benchmarks.checkpoint_cost [--modules 100 1000 10000]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE

from build_tools import stock

HISTORIES = (1024, 16)

Result = dict[str, float]


def start(**variables: str) -> subprocess.Popen:
    command = [sys.executable, str(Path(__file__).with_name("measure_modules.py"))]
    environment = {**os.environ, **variables}
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True)


def ask(worker: subprocess.Popen, request: str = "") -> Result:
    """With no request, wait until the worker is ready."""
    print(request, end="", file=worker.stdin, flush=True)
    for line in worker.stdout or ():
        if line.startswith("{"):
            return json.loads(line)
    sys.exit("The measurement failed.")


def fp8_part(name: str, bare: str, floor: str) -> Callable[[Result, Result], str]:
    """Both are charged for whatever they take longer than stock does without FP8 state."""

    def cell(old: Result, new: Result) -> str:
        if name not in old:
            return "not run"
        before, after = old[name] - old[bare], new[name] - old[bare]
        return f"{before:.1f} / {after:.1f} / {new[floor]:.1f} ({before / after:.1f}x)"

    return cell


def whole(name: str) -> Callable[[Result, Result], str]:
    def cell(old: Result, new: Result) -> str:
        if name not in old:
            return "not run"
        if f"{name}_spread" in old:
            return " / ".join(f"{r[name]:.0f} ±{r[f'{name}_spread'] / 2:.0f}" for r in (old, new))
        return f"{old[name]:.0f} / {new[name]:.0f} ({old[name] / new[name]:.1f}x)"

    return cell


ROWS = {
    "`state_dict()`, FP8 part": fp8_part("state_dict", "state_dict_bare", "floor_save"),
    "`load_state_dict()`, FP8 part, new model": fp8_part("load", "load_bare", "floor_load"),
    "`load_state_dict()`, FP8 part, rollback": fp8_part("rollback", "load_bare", "floor_load"),
    "`state_dict()` without FP8 state": whole("state_dict_bare"),
    "`load_state_dict()` without FP8 state": whole("load_bare"),
    "DCP save": whole("dcp_save"),
    "DCP load": whole("dcp_load"),
    "`async_save` blocks": whole("async_save"),
    "construction": whole("construction"),
    "training step": whole("step"),
    "first step after a load": whole("first_step"),
    "MB on disk": lambda old, new: f"{old['disk'] / 1e6:.2f} / {new['disk'] / 1e6:.2f}",
    "MB of state in memory, fork": lambda old, new: f"{new['memory'] / 1e6:.2f}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, nargs="+", choices=(100, 1000, 10000))
    modules = parser.parse_args().modules or [100, 1000, 10000]
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(stock.lay_out(Path(folder))), os.getenv("PYTHONPATH", "")])
        with start(
            PYTHONPATH=path, NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE="1"
        ) as old, start() as new:
            ask(old)
            ask(new)
            # They take turns, so that neither disturbs the other and both see the same machine.
            for count, history in itertools.product(modules, HISTORIES):
                results[count, history] = [ask(w, f"{count} {history}\n") for w in (old, new)]
                print(count, history, json.dumps(results[count, history]), file=sys.stderr)
    print_tables(results, modules)


def print_tables(results: dict[tuple[int, int], list[Result]], modules: list[int]) -> None:
    print("Milliseconds: stock / fork / floor (stock's time over the fork's)")
    for history in HISTORIES:
        print(f"\n| history {history} |", *(f"{count:,} modules |" for count in modules))
        print("| --- " * (len(modules) + 1) + "|")
        for label, cell in ROWS.items():
            print(f"| {label} |", *(f"{cell(*results[count, history])} |" for count in modules))


if __name__ == "__main__":
    main()
