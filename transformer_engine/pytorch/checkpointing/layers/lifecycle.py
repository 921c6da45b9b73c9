"""Where a layer stands in its life. A layer is a module or a fusible operation.

Only a forward pass knows the live recipe and amax group. So a load into a layer that has not run
in FP8 leaves its state waiting, and the buffers that it or the construction builds are provisional.
The first FP8 pass lets the layer set itself up as if it were new, and then fits the values into the
buffers that it has. From then on the layer is running, and a load applies at once.

===========  =====================================================  ===========
phase        event                                                  next phase
===========  =====================================================  ===========
NEW          it is constructed under delayed scaling                CONSTRUCTED
NEW          an FP8 pass                                            RUNNING
NEW          `initialize_fp8_state`                                 INITIALIZED
CONSTRUCTED  `initialize_fp8_state`                                 INITIALIZED
CONSTRUCTED  an FP8 pass, which keeps any values that fit           RUNNING
INITIALIZED  an FP8 pass, which keeps any values that fit           RUNNING
WAITING      an FP8 pass, which warns if the recipe has changed     RUNNING
WAITING      an FP8 pass that the state cannot fit, which raises    WAITING
RUNNING      a load of a state of the live kind of recipe           RUNNING
RUNNING      a load of an empty state, which resets the buffers     RUNNING
any other    a load of a state                                      WAITING
any other    a load of an empty state                               NEW
any          an operation discards its state in a pass outside FP8  NEW
any          the layer is copied or unpickled (for the new layer)   COPIED
COPIED       the first look at the new layer                        the old one
===========  =====================================================  ===========
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from ..format.state import FP8State, Tensors, Values


class Phase(enum.Enum):
    """The module's docstring has the table of what leads from one phase to another."""

    # No values wait. The layer may have buffers all the same, as FP8 weights need them.
    NEW = enum.auto()
    # It has provisional buffers, which are saved only if a user has written to them.
    CONSTRUCTED = enum.auto()
    # It holds an initial state, which is saved as it is.
    INITIALIZED = enum.auto()
    # It holds a loaded state.
    WAITING = enum.auto()
    # An FP8 pass has set it up.
    RUNNING = enum.auto()
    # It holds its original's records as plain data.
    COPIED = enum.auto()


class Lifecycle:
    """A layer's phase, with the values that belong to that phase. Only its methods write them.

    Upstream's files read the three flags in every pass, to decide whether to call this package.
    They are plain attributes, which cost next to nothing and which `torch.compile` can trace.
    """

    def __init__(self) -> None:
        self.phase = Phase.NEW
        # In WAITING and INITIALIZED. Where buffers hold these values too, they have the last word.
        self.waiting: FP8State | None = None
        # In CONSTRUCTED: the provisional buffers.
        self.constructed: Tensors | None = None
        # In COPIED.
        self.copied: Values | None = None

        # Whether the next FP8 pass has to set the layer up.
        self.awaits_setup = False
        # Whether anything has happened that the next pass has to look at.
        self.awaits_pass = True
        # Whether a pass in train() mode has nothing to report.
        self.is_routine = False

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.waiting = None
        self.constructed = None
        self.copied = None
        self.awaits_setup = phase not in (Phase.NEW, Phase.RUNNING)
        self.expect_pass()

    def construct(self, buffers: Tensors) -> None:
        """The layer has provisional buffers, and no loaded state."""
        self._enter(Phase.CONSTRUCTED)
        self.constructed = buffers

    def wait(self, state: FP8State, is_initial: bool = False) -> None:
        """The layer keeps a state until its next FP8 pass."""
        self._enter(Phase.INITIALIZED if is_initial else Phase.WAITING)
        self.waiting = state

    def copy(self, records: Values) -> None:
        """The layer is a copy, whose records have yet to be restored from plain data."""
        self._enter(Phase.COPIED)
        self.copied = records

    def run(self) -> None:
        """The layer has the buffers of the live recipe, and they hold its values."""
        self._enter(Phase.RUNNING)

    def note_fp8_pass(self) -> None:
        """A pass has built the layer's recipe states. Any values that wait still do."""
        if self.phase is Phase.NEW:
            self.run()

    def drop_values(self) -> None:
        """The layer has been given an empty state."""
        self._enter(Phase.RUNNING if self.phase is Phase.RUNNING else Phase.NEW)

    def start_anew(self) -> None:
        """The layer has no recipe states any more."""
        self._enter(Phase.NEW)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around the call that sets a module up, which is the very one that reads the flag."""
        awaits_setup = self.awaits_setup
        self.awaits_setup = False
        try:
            yield
        finally:
            self.awaits_setup = awaits_setup

    def expect_pass(self) -> None:
        """Have the next pass call this package."""
        self.awaits_pass = True
        self.is_routine = False

    def note_pass(self, is_routine: bool) -> None:
        """A pass has looked at all that had happened. Say whether later ones in train() need to."""
        self.awaits_pass = False
        self.is_routine = is_routine
