"""The phases of a module's FP8 state.

    FRESH --load--> WAITING --first FP8 pass--> RUNNING, where a load applies at once
      +--------------------first FP8 pass---------^

Only a forward pass knows the live recipe and amax group, so the buffers that construction or a load
builds are provisional. The first FP8 pass lets the module set itself up as if it were fresh, and
then fits the loaded values into the buffers that it has.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Iterator

import torch

from ..state import FP8State, Tensors
from .session import LoadSession


class Phase(enum.Enum):
    """Where a module stands."""

    FRESH = enum.auto()
    WAITING = enum.auto()
    RUNNING = enum.auto()
    # A pass outside FP8 takes a fusible operation here from WAITING or RUNNING.
    DISCARDED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Origin:
    """The load that gave a module its state, and the module's name in it."""

    session: LoadSession
    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Lifecycle:
    """A module keeps this, so that it is copied and pickled with the module."""

    phase: Phase = Phase.FRESH
    # While waiting or discarded: the state. Buffers that hold it too have the last word.
    held: FP8State | None = None
    origin: Origin | None = None
    # While a fresh module sets itself up: its provisional buffers, which a user may have written.
    constructed: Tensors = dataclasses.field(default_factory=dict)
    transitions: int = 0


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Make tensors that can be written to later. The gradient mode stays as it is."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
        yield
