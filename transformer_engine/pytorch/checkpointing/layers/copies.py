"""Copy and pickle a whole layer. Its `Status` goes along as plain data."""

from __future__ import annotations

import enum
import functools
import sys
import types

from ..format.state import FP8State, Values
from ..job import Load, counts
from ..scale_updates.buffers import Meta
from ..scale_updates.catch_up import BACKLOG, POSITIONS, VACATED, Backlog, Clock, freeze, has_place
from .layer_state import Layer, LayerState, Status, layers

_FLAGS = ("name", "trains", "may_train", "frozen", "has_run", "is_discarded")
_PLAIN_STATUS = "_fp8_plain_status"


def add_status(module: Layer) -> None:
    """Called when a layer is constructed."""
    vars(module)["_fp8_status"] = Status()
    layers[module] = None


def _plain(status: Status) -> Values:
    plain = {name: getattr(status, name) for name in _FLAGS}
    if status.waiting is not None:
        plain["waiting"] = status.waiting.to_dict()
    if status.backlog and not status.backlog.has_registered:
        plain.update(missed=status.backlog.counts(), is_counting=status.backlog.is_counting())
    if status.load_without_state:
        plain["lacks_state"] = status.load_without_state.has_weights
    if status.parked:
        plain["parked"] = _without_places(status.parked[0]), status.parked[1]
    return plain


def as_plain_data(own: LayerState, attributes: Values) -> Values:
    """What `__getstate__` returns."""
    attributes = {**attributes, _PLAIN_STATUS: _plain(own.status)}
    del attributes["_fp8_status"]
    if "fp8_meta" in attributes:
        attributes["fp8_meta"] = _without_places({"": attributes["fp8_meta"]})[""]
    if attributes.get("_fp8_metas"):
        attributes["_fp8_metas"] = _without_places(attributes["_fp8_metas"])
    return attributes


def _without_places(metas: dict[str, Meta | None]) -> dict[str, Meta | None]:
    return {
        mode: meta and {key: value for key, value in meta.items() if key not in (BACKLOG, VACATED)}
        for mode, meta in metas.items()
    }


def restore_status(module: Layer) -> Status:
    """Called when a layer has been copied or unpickled, which stock or any release has saved."""
    attributes = vars(module)
    # A subclass's own `__getstate__` leaves the status as it is.
    if "_fp8_status" in attributes:
        attributes[_PLAIN_STATUS] = _plain(attributes["_fp8_status"])
    plain = attributes.pop(_PLAIN_STATUS, None) or _migrate(attributes)
    add_status(module)
    own: LayerState = module._fp8_state()
    status = own.status
    vars(status).update({name: plain[name] for name in (*_FLAGS, "parked") if name in plain})
    for meta in own.metas():
        for key in ("missed_updates", "registered_scale", BACKLOG, VACATED):
            meta.pop(key, None)
        # Its positions in the global buffers are the original's.
        if POSITIONS in meta and not has_place(meta):
            freeze(meta)
            status.is_copy = not status.frozen
    if "waiting" in plain:
        status.waiting = FP8State.from_dict(plain["waiting"])
    if plain.get("lacks_state"):
        status.load_without_state = Load(has_weights=True)
    if "missed" in plain and (state := own.snapshot()):
        state.missed_updates, status.clock = plain["missed"], Clock()
        status.clock.started_at = list(counts.updates) if plain["is_counting"] else None
        status.backlog = Backlog(state, status.clock)
        for meta in own.metas() if status.waiting is None else ():
            meta[BACKLOG] = status.backlog
    status.awaits_setup = bool(status.waiting or status.is_discarded or own.is_provisional())
    return status


def status_on_first_use() -> functools.cached_property[Status]:
    """For a subclass whose own `__setstate__` does not call ours."""
    return functools.cached_property(restore_status)


# The pickles of whole models from dcp.2 and dcp.3 hold objects of ten private classes.


class _Old:
    """Takes the attributes of any of them."""


class _Phase(enum.Enum):
    FRESH, WAITING, RUNNING, DISCARDED = range(1, 5)


_PACKAGE = __package__.rpartition(".")[0]
_CLASSES = types.ModuleType(f"{_PACKAGE}.modules")
vars(_CLASSES).update(
    dict.fromkeys(("Backlog", "Clock", "Lack", "Lifecycle", "Load", "LoadSession"), _Old),
    **dict.fromkeys(("Origin", "Progress", "_Checkpoint", "_Run"), _Old),
    Phase=_Phase,
)
for _name in (
    *("lifecycle", "load", "missed_updates", "modules"),
    *("modules.lacking", "modules.lifecycle", "modules.missed_updates", "modules.session"),
):
    sys.modules[f"{_PACKAGE}.{_name}"] = _CLASSES


def _migrate(attributes: Values) -> Values:
    """Take what those releases kept on a layer off it."""
    names = ("progress", "lifecycle", "backlog", "lack", "clock", "weights_due_at")
    old = {name: attributes.pop(f"_fp8_{name}", None) for name in names}
    for name in ("_fp8_awaits_pass", "_fp8_awaits_forward"):
        attributes.pop(name, None)
    plain: Values = {"has_run": attributes.get("_quantizers") is not None}
    waiting, backlog = None, old["backlog"]
    if progress := old["progress"]:
        waiting, backlog, plain["name"] = progress.loaded, progress.backlog, progress.name
        plain["has_run"] = progress.running
    elif lifecycle := old["lifecycle"]:
        waiting = lifecycle.held.to_dict() if lifecycle.phase is _Phase.WAITING else None
        plain["name"] = lifecycle.origin.name if lifecycle.origin else ""
        plain["has_run"] = lifecycle.phase is _Phase.RUNNING
    if waiting is not None:
        plain["waiting"] = waiting
        if backlog:
            elapsed = getattr(backlog.clock, "elapsed", (0, 0))
            plain["missed"] = tuple(map(sum, zip(backlog.saved, elapsed)))
            plain["is_counting"] = bool(backlog.clock.origin)
    plain["lacks_state"] = bool(old["lack"] and old["lack"].is_key_missing)
    return plain
