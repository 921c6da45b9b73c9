"""Look up the call stack.

PyTorch tells a module neither who calls `state_dict()` nor what becomes of the result, and most
trainers take no planner. Only the arguments of the calls are read, and nothing is changed.
"""

import sys
from collections.abc import Iterator
from types import FrameType

DCP = "torch.distributed.checkpoint"


def frames() -> Iterator[tuple[str, FrameType]]:
    """The calls under way on this thread, innermost first, each with the name of its module."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back
