"""Long work: say how far it has come, and spread it over threads."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

# Reading, checksums and comparisons all release Python's lock, so they overlap.
_THREADS = 8
# The threads go on with so many tasks while an earlier, longer one is still running.
_TASKS_AHEAD = 256


class Progress:
    """Reports on stderr. A terminal gets one line that is redrawn, and a log one for each tenth."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet

    def over(self, sizes: Sequence[int], label: str = "") -> Iterator[int]:
        """Yield the position of each piece of work, given their sizes in bytes.

        A piece counts as done when the next position is asked for.
        """
        total = sum(sizes)
        steps = 100 if sys.stderr.isatty() else 10
        done = 0
        self._show(done, total, label)
        for position, size in enumerate(sizes):
            yield position
            done += size
            if size and steps * done // total > steps * (done - size) // total:
                self._show(done, total, label)

    def _show(self, done: int, total: int, label: str) -> None:
        if self.quiet:
            return
        percent = 100 * done // total if total else 100
        end = "\r" if sys.stderr.isatty() and done < total else "\n"
        print(f"{percent:3}% of {total / 1e6:,.1f} MB{label}", end=end, file=sys.stderr, flush=True)


@dataclasses.dataclass
class Task(Generic[Result]):
    """A piece of work for a thread, and the number of bytes that it reads."""

    run: Callable[[], Result]
    nbytes: int


def in_parallel(tasks: Sequence[Task[Result]], progress: Progress) -> list[Result]:
    """Run the tasks, and return their results in order. The first error ends them all."""
    # Each of our threads would otherwise start one of PyTorch's for every core.
    torch_threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(_THREADS, initializer=torch.set_num_threads, initargs=(1,))
    started: collections.deque[Future[Result]] = collections.deque()
    results = []
    try:
        for position in progress.over([task.nbytes for task in tasks]):
            for task in tasks[position + len(started) : position + _TASKS_AHEAD]:
                started.append(pool.submit(task.run))
            results.append(started.popleft().result())
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)
    return results
