"""What the processes that checkpoint_cost.py starts have in common."""

import contextlib
import ctypes
import gc
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformer_engine.pytorch as te

IS_FORK = hasattr(te, "extra_state_format")


class Stopwatch:
    """Samples in milliseconds, by name."""

    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._started = 0.0

    @contextlib.contextmanager
    def time(self, name: str) -> Iterator[None]:
        # Leave what was allocated before out of the collections that this call sets off.
        gc.freeze()
        # Have every call pay for the pages that it touches. glibc keeps only a small model's.
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.synchronize()
        self._started = time.perf_counter()
        yield
        self.lap(name)

    def lap(self, name: str) -> None:
        """Record how long the open `time` block has taken so far."""
        torch.cuda.synchronize()
        self.samples[name].append(1000 * (time.perf_counter() - self._started))


def serve(set_up: Callable[..., Any]) -> None:
    """Each line of input names a method of what `set_up` returns, and gets its samples as JSON.

    The process's arguments are "stock" or "fork", and then the numbers for `set_up`.
    """
    side, *numbers = sys.argv[1:]
    if IS_FORK != (side == "fork"):
        sys.exit(f"Expected to measure {side}, but imported {te.__file__}.")
    stopwatch = Stopwatch()
    measurements = set_up(stopwatch, *map(int, numbers))
    print("{}", flush=True)
    for line in sys.stdin:
        stopwatch.samples.clear()
        getattr(measurements, line.strip())()
        print(json.dumps(stopwatch.samples), flush=True)
