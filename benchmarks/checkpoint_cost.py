"""Compare what checkpoints cost on stock and on the fork, in one table. Needs an idle GPU.

python -m benchmarks.checkpoint_cost [--modules 100 1000 10000] [--history 1024 16]
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE

from build_tools import stock

from . import table

EXAMPLES = Path(__file__).parents[1] / "examples"
# The measurements of one round, each with the number of rounds from one turn to the next.
MODULE_SCHEDULE = {"train": 1, "save": 1, "resume": 1, "async_save": 2}
LLAMA_SCHEDULE = {"fp8_state_alone": 1, "whole_checkpoint": 1, "stripped_checkpoint": 1}


class Worker:
    """A process that imports stock or the fork, and measures what it is asked to."""

    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.samples: table.Samples = defaultdict(list)

    def answer(self) -> table.Samples | None:
        # NCCL writes to the same output.
        answers = (line for line in self.process.stdout or () if line.startswith("{"))
        return json.loads(next(answers, "null"))

    def measure(self, name: str) -> None:
        if self.process.poll() is None:
            print(name, file=self.process.stdin, flush=True)
        if (answer := self.answer()) is None:
            sys.exit(f"The measurement {name!r} failed: see the error above.")
        for key, samples in answer.items():
            self.samples[key] += samples


@contextlib.contextmanager
def start(stock_folder: Path, script: str, *arguments: int) -> Iterator[list[Worker]]:
    """Run a script on stock and on the fork. Stock loads its own state only with the opt-in."""
    with contextlib.ExitStack() as stack:
        workers = []
        for side, first, opt_in in (("stock", stock_folder, "1"), ("fork", None, "0")):
            path = filter(None, (first, EXAMPLES, os.getenv("PYTHONPATH")))
            environment = {
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, path)),
                "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": opt_in,
                # Compiling would take longer than the measurements, none of which it touches.
                "NVTE_TORCH_COMPILE": "0",
            }
            command = [sys.executable, "-m", f"benchmarks.{script}", side, *map(str, arguments)]
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True)
            workers.append(Worker(stack.enter_context(process)))
        yield workers


def take_turns(workers: list[Worker], schedule: dict[str, int], rounds: int) -> table.Comparison:
    """Stock and the fork alternate, and so does which goes first, so both see the same machine."""
    for number in range(rounds):
        for name, interval in schedule.items():
            if number % interval == 0:
                for worker in reversed(workers) if number % 2 else workers:
                    worker.measure(name)
    return table.Comparison(*(worker.samples for worker in workers))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--modules", type=positive, nargs="+", default=[1000], help="default: 1000")
    parser.add_argument("--history", type=positive, nargs="+", default=[1024], help="default: 1024")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--no-llama", action="store_true", help="leave out the Llama example")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stock_folder, sections = stock.lay_out(Path(folder)), []
        for modules, history in itertools.product(options.modules, options.history):
            workers = stack.enter_context(start(stock_folder, "measure_modules", modules, history))
            title = f"{modules:,} modules, history {history}"
            sections.append((title, workers, MODULE_SCHEDULE, table.module_rows))
        if not options.no_llama:
            workers = stack.enter_context(start(stock_folder, "measure_llama"))
            sections.append(("The Llama example", workers, LLAMA_SCHEDULE, table.llama_rows))

        # Nothing is timed while a worker is still starting.
        for _, workers, _, _ in sections:
            for worker in workers:
                worker.answer()
        print(table.HEADER)
        for title, workers, schedule, rows in sections:
            comparison = take_turns(workers, schedule, options.rounds)
            print(table.section(title, rows(comparison)), flush=True)


if __name__ == "__main__":
    main()
