"""What the latest load gave a layer, for the messages about state that it did not give."""

from __future__ import annotations

import dataclasses
import enum

from ..format.state import FP8State
from ..job import Load, Moment, moment


class Given(enum.Enum):
    """What a layer has been given."""

    # No load has reached it.
    NOTHING = enum.auto()
    # A load has passed it over although it belongs to the resumed run, as that of an adapter does.
    LEFT_OUT = enum.auto()
    # A load has reached it, and it misses nothing: other layers were meant, or it was calibrated.
    NOTHING_MISSED = enum.auto()
    # It has weights without state. That matters only once it runs under delayed scaling.
    WEIGHTS_ALONE = enum.auto()
    # It has then run under delayed scaling, and the user has been told.
    RAN_WITHOUT_STATE = enum.auto()
    EMPTY_STATE = enum.auto()
    STATE = enum.auto()


@dataclasses.dataclass(eq=False)
class LastLoad:
    """The latest load into a layer. Only its methods write it."""

    # The layer's name in that state dict.
    name: str = ""
    given: Given = Given.NOTHING
    # While it is `Given.WEIGHTS_ALONE`: the load that gave the weights.
    load_of_weights: Load | None = None

    # The rest is about the latest state, empty or not. `count` is the number of those so far.
    count: int = 0
    at: Moment | None = None
    # Whether it came straight from another layer in this run, and not from a checkpoint.
    is_sync: bool = False
    # Whether the layer's weights were frozen at the time.
    was_frozen: bool = False
    # Whether the weights that belong to it have yet to come, and what they were cast with.
    awaits_weights: bool = False
    weight_scale_inv: tuple[float, ...] | None = None

    def set_name(self, name: str) -> None:
        """Called before a load, with the layer's name in the state dict."""
        self.name = name

    def note_state(self, state: FP8State | None, is_sync: bool, is_frozen: bool) -> None:
        """Called when the layer has taken a state, or has been reset by an empty one."""
        self._set(Given.EMPTY_STATE if state is None else Given.STATE)
        self.count += 1
        self.at = moment()
        self.is_sync = is_sync
        self.was_frozen = is_frozen
        self.awaits_weights = True
        self.weight_scale_inv = None if state is None else state.weight_scale_inv

    def note_restored(self) -> None:
        """Called when the layer has been put back to an earlier snapshot of its own."""
        self.count += 1

    def note_weights(self, have_come: bool) -> None:
        """Say whether the weights that belong to the latest state have been loaded."""
        self.awaits_weights = not have_come

    def note_weights_alone(self, load: Load) -> None:
        """Called for a load that has weights for the layer, and no key for its state."""
        # A user may load the state apart, and its weights next.
        if self.awaits_weights and self.at == load.moment:
            return
        self.weight_scale_inv = None
        # A teacher may be given bare weights at every step, and one warning is enough.
        if self.given is not Given.RAN_WITHOUT_STATE:
            self._set(Given.WEIGHTS_ALONE)
            self.load_of_weights = load

    def note_passed_over(self, is_frozen: bool) -> None:
        """Called for a load that has neither weights nor state for the layer."""
        # A layer that was frozen before its own load is one part of a model that comes in parts.
        is_under_an_adapter = is_frozen and not self.was_frozen
        if is_under_an_adapter and self.given is not Given.WEIGHTS_ALONE:
            self._set(Given.LEFT_OUT)
        elif self.given is Given.NOTHING:
            self._set(Given.NOTHING_MISSED)

    def note_left_out(self) -> None:
        """Called when a new layer has been given nothing but its own empty entry."""
        self._set(Given.LEFT_OUT)

    def note_first_use(self, has_missed_state: bool) -> None:
        """Called when a layer with weights alone needs scales, or is about to calibrate them."""
        if self.given is Given.WEIGHTS_ALONE:
            self._set(Given.RAN_WITHOUT_STATE if has_missed_state else Given.NOTHING_MISSED)

    def note_copied(self, name: str, has_state: bool, lacks_state: bool) -> None:
        """Called on the new record of a copy, with what was known of its original."""
        self.name = name
        if lacks_state:
            self.note_weights_alone(Load(has_weights=True))
        elif has_state or name:
            self._set(Given.NOTHING_MISSED)

    def may_have_missed_a_resume(self) -> bool:
        """Whether the layer lacks its state, should this job turn out to be a resumed one."""
        return self.given in (Given.NOTHING, Given.LEFT_OUT, Given.RAN_WITHOUT_STATE)

    def _set(self, given: Given) -> None:
        self.given = given
        self.load_of_weights = None
