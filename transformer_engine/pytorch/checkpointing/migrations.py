"""Read what earlier releases of the fork stored, where it differs from what this one stores.

tests/pytorch/checkpointing/data holds a frozen sample of everything that is mentioned here.
"""

from __future__ import annotations

import enum
import sys
import types
from typing import Any

Values = dict[str, Any]

# Keys that a saved state may have, and that this release no longer writes.
RETIRED_KEYS = {"frozen"}


def upgrade_state(saved: Values) -> Values:
    """Return a saved state with the keys of this release. The argument is left as it is."""
    # dcp.4 froze the scales of a copy, in some cases for good. Now any copy can train.
    if saved.get("frozen"):
        return {**saved, "is_copy": True}
    return saved


def looks_discarded(scale_fwd: Any, missed_updates: tuple[int, ...] | None) -> bool:
    """Whether an operation's state from dcp.3 or earlier was saved after a pass outside FP8.

    Those releases did not say. But no other state took no part in updates, and yet had a weight's
    scale that had moved.
    """
    return missed_updates is None and bool((scale_fwd[1::2] != 1).any())


# Pickles of whole models. Those of dcp.2 and dcp.3 hold objects of private classes, and so do those
# of dcp.4 where a layer has its own `__getstate__`.


class _Old:
    """Takes the attributes of an object of any of those classes."""


class _Phase(enum.Enum):
    FRESH = 1
    WAITING = 2
    RUNNING = 3
    DISCARDED = 4


_OLD_CLASSES = (
    "Backlog Clock FP8State Lack Lifecycle Load LoadSession Origin Progress Status _Checkpoint"
    " _Place _Run"
).split()
_OLD_MODULES = (
    "catch_up layer_state lifecycle load missed_updates modules modules.lacking modules.lifecycle"
    " modules.missed_updates modules.session state"
).split()


def _offer_old_classes() -> None:
    """Let pickle find the old classes under the names that they had."""
    module = types.ModuleType(f"{__package__}.modules")
    vars(module).update(dict.fromkeys(_OLD_CLASSES, _Old), Phase=_Phase)
    for name in _OLD_MODULES:
        sys.modules[f"{__package__}.{name}"] = module


_offer_old_classes()


def take_old_records(attributes: Values) -> Values:
    """Remove what an earlier release kept on a layer, and return it as `layers.records` writes it.

    Args:
        attributes: The `__dict__` of a layer that has been unpickled. Stock may have saved it.
    """
    if "_fp8_plain_status" in attributes:
        return _from_dcp4(attributes.pop("_fp8_plain_status"))
    if "_fp8_status" in attributes:
        return _from_dcp4(_as_plain_status(attributes.pop("_fp8_status")))
    return _from_dcp2_or_dcp3(attributes)


def remove_old_keys(meta: Values) -> None:
    """Remove what earlier releases kept in an ``fp8_meta``."""
    for key in ("missed_updates", "registered_scale", "backlog", "vacated_places"):
        meta.pop(key, None)


def _from_dcp4(status: Values) -> Values:
    records = {key: status.get(key) for key in ("name", "has_run", "waiting", "missed")}
    records["trains"] = status["trains"]
    records["may_train"] = status["may_train"]
    records["is_copy"] = bool(status["frozen"])
    records["lacks_state"] = status.get("lacks_state")
    if status.get("parked"):
        records["parked"] = (*status["parked"], True)
    elif status["is_discarded"]:
        # A load had put the discarded state back into the operation.
        records["is_discarded"] = True
    return records


def _as_plain_status(status: Any) -> Values:
    plain = dict(vars(status))
    plain["waiting"] = _as_dict(status.waiting) if status.waiting else None
    if status.backlog and not status.backlog.has_registered:
        # The updates since the load were counted by the process, and are not in the pickle.
        plain["missed"] = status.backlog.state.missed_updates
    plain["lacks_state"] = status.load_without_state and status.load_without_state.has_weights
    return plain


def _from_dcp2_or_dcp3(attributes: Values) -> Values:
    progress = attributes.pop("_fp8_progress", None)
    lifecycle = attributes.pop("_fp8_lifecycle", None)
    backlog = attributes.pop("_fp8_backlog", None)
    lack = attributes.pop("_fp8_lack", None)
    for name in ("_fp8_clock", "_fp8_weights_due_at", "_fp8_awaits_pass", "_fp8_awaits_forward"):
        attributes.pop(name, None)

    records: Values = {"has_run": attributes.get("_quantizers") is not None}
    records["lacks_state"] = bool(lack and lack.is_key_missing)
    if progress:
        records.update(name=progress.name, has_run=progress.running, waiting=progress.loaded)
        backlog = progress.backlog
    elif lifecycle:
        records["name"] = lifecycle.origin.name if lifecycle.origin else ""
        records["has_run"] = lifecycle.phase is _Phase.RUNNING
        if lifecycle.phase is _Phase.WAITING:
            records["waiting"] = _as_dict(lifecycle.held)
    if backlog and records.get("waiting") is not None:
        elapsed = getattr(backlog.clock, "elapsed", (0, 0))
        records["missed"] = tuple(map(sum, zip(backlog.saved, elapsed)))
    return records


def _as_dict(state: Any) -> Values:
    """The dict form of an old `FP8State` object."""
    return {**vars(state), **state.tensors}
