"""`inspect --module`: the slots of one module, with a small plot of each amax history."""

from __future__ import annotations

import dataclasses
import difflib
import math

from ..content.checkpoint import Checkpoint
from ..content.notes import examples
from ..content.slots import Slot, slots_of
from ..content.states import fingerprint
from ..errors import CommandError
from ..locations import Location
from .modules import Copy, modules_beside, modules_in
from .summary import recipe_text
from .text import escape, table

_BARS = "▁▂▃▄▅▆▇█"
_PLOT_WIDTH = 32

# JSON has no infinity and no NaN, so those are strings.
Number = float | str


@dataclasses.dataclass
class SlotRow:
    """One slot. The fields are the keys of its JSON."""

    name: str
    scale: Number
    # The amax that is in no scale yet, or 0.
    waiting_amax: Number
    # From the oldest to the newest, without the steps before the first amax.
    history: list[Number]


@dataclasses.dataclass
class StateView:
    """One state of the module. The fields are the keys of its JSON."""

    # The ranks or shards that have this state. It is empty if all have.
    owners: list[str]
    format: str
    recipe: str | None = None
    error: str | None = None
    slots: list[SlotRow] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class ModuleView:
    """What `inspect --module` prints. The fields are the keys of its JSON."""

    name: str
    states: list[StateView]

    def exit_status(self) -> int:
        """1 if some state could not be read, and otherwise 0."""
        return int(any(state.error for state in self.states))

    def lines(self) -> list[str]:
        """The text for a terminal."""
        lines = []
        for state in self.states:
            owners = f" ({examples(state.owners)})" if state.owners else ""
            about = state.error or state.recipe or "no FP8 state of Transformer Engine's"
            lines += ["", escape(f"{self.name}{owners}: {about}")]
            if state.slots:
                heading = ["slot", "scale", "last amax", "largest", "history, oldest first"]
                lines += ["", *table([heading, *map(_cells, state.slots)])]
        return lines[1:]


def view_module(checkpoint: Checkpoint, path: Location, name: str) -> ModuleView:
    """The used slots of the module with this name, or with this end of a name."""
    modules = modules_in(checkpoint)
    modules |= modules_beside(path, "fp8_state:" if modules else "")
    name = _full_name(name, list(modules), path)
    views: dict[object, StateView] = {}
    for copy in modules[name]:
        identity, view = _view(name, copy)
        view = views.setdefault(identity, view)
        if copy.owner:
            view.owners.append(copy.owner)
    if len(views) == 1:
        next(iter(views.values())).owners.clear()
    return ModuleView(name, list(views.values()))


def _full_name(name: str, names: list[str], path: Location) -> str:
    name = name.removesuffix("._extra_state")
    if name in names:
        return name
    matches = [full for full in names if full.endswith(f".{name}")]
    if len(matches) == 1:
        return matches[0]
    if not names:
        raise CommandError(f"{path} has no module with an _extra_state key.")
    inside = [full for full in names if f".{name}." in f".{full}"]
    similar = matches or inside or difflib.get_close_matches(name, names) or names
    raise CommandError(f"{path} has no single module named {name}: try {examples(similar)}.")


def _view(name: str, copy: Copy) -> tuple[object, StateView]:
    """The view of a state, after a value that equal states share."""
    saved = copy.read()
    view = StateView([], saved.format, error=saved.error)
    if saved.state:
        view.recipe = recipe_text(saved.state.recipe)
        view.slots = [_row(slot) for slot in slots_of(saved.state, name) if slot.is_used()]
    return (saved.error, fingerprint(saved.state)), view


def _row(slot: Slot) -> SlotRow:
    waiting, *history = slot.history.tolist()
    start = next((step for step, amax in enumerate(history) if amax != 0), len(history))
    amaxes = [_number(amax) for amax in history[start:]]
    return SlotRow(slot.name, _number(slot.scale), _number(waiting), amaxes)


def _number(value: float) -> Number:
    return value if math.isfinite(value) else str(value)


def _cells(row: SlotRow) -> list[str]:
    history = [float(amax) for amax in row.history]
    scale = f"{float(row.scale):.4g}"
    if not history:
        return [row.name, scale, "-", "-", ""]
    return [row.name, scale, f"{history[-1]:.4g}", f"{max(history):.4g}", plot(history)]


def plot(amaxes: list[float]) -> str:
    """Bars from 0 to the largest amax. A bar for several steps shows their largest.

    An amax that is not finite is an exclamation mark.
    """
    top = max(filter(math.isfinite, amaxes), default=0) or 1
    steps = math.ceil(len(amaxes) / _PLOT_WIDTH)
    bars = []
    for start in range(0, len(amaxes), steps):
        group = amaxes[start : start + steps]
        if all(map(math.isfinite, group)):
            bars.append(_BARS[round(max(group) / top * (len(_BARS) - 1))])
        else:
            bars.append("!")
    return "".join(bars)
