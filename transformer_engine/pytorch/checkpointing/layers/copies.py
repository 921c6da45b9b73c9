"""Copy and pickle a whole layer. Its records go along as plain data, which stock can read too."""

from __future__ import annotations

from .. import migrations
from ..format.state import FP8State, Values
from . import saving
from .loading import STASH
from .records import Records
from .view import Layer, LayerView, add_layer

_RECORDS = "_fp8_records"
_PLAIN_RECORDS = "_fp8_plain_records"


def add_records(module: Layer) -> None:
    """Called when a layer is constructed."""
    vars(module)[_RECORDS] = Records()
    add_layer(module)


class _Original:
    """Leads a shallow copy to its original's records. A deep copy or a pickle of it is None."""

    def __init__(self, records: Records) -> None:
        self.records = records

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def attributes_for_copy(module: Layer, attributes: Values) -> Values:
    """Return what a layer's `__getstate__` does, given what that of `torch.nn.Module` returned."""
    records: Records = module._fp8_records
    plain = {**records.as_plain_data(), "original": _Original(records)}
    attributes = {**attributes, _PLAIN_RECORDS: plain}
    attributes.pop(_RECORDS, None)
    return attributes


def add_copied_records(module: Layer) -> None:
    """Called when a layer has been given its attributes. The next view of it calls `restore`."""
    attributes = vars(module)
    add_layer(module)
    if _PLAIN_RECORDS in attributes:
        plain = attributes.pop(_PLAIN_RECORDS)
    elif _RECORDS in attributes:
        # A subclass's own `__getstate__` has left them there, and they have copied themselves.
        return
    else:
        plain = migrations.take_old_records(attributes)
    if plain.get("original") is not None:
        # A shallow copy shares its original's buffers, and so all that is known of them.
        attributes[_RECORDS] = plain["original"].records
        return
    attributes[_RECORDS] = Records()
    attributes[_RECORDS].lifecycle.copy(plain)


def restore(layer: LayerView, plain: Values) -> None:
    """Fill a copy's new records from what `Records.as_plain_data` returned for its original."""
    add_layer(layer.module)
    records = layer.records
    layer.restore_parked(plain)
    for meta in layer.metas():
        migrations.remove_old_keys(meta)
        # The scales that are stashed for recompute are the original's.
        meta.pop(STASH, None)

    if plain.get("waiting") is not None:
        state = FP8State.from_dict(plain["waiting"])
        records.lifecycle.wait(state, is_initial=bool(plain.get("is_initial")))
    elif layer.is_provisional():
        records.lifecycle.construct(layer.buffers())
    elif plain["has_run"]:
        records.lifecycle.run()
    else:
        records.lifecycle.start_anew()

    records.training.note_copied(bool(plain.get("trains")), bool(plain.get("may_train")))
    has_state = layer.is_waiting() or layer.has_run()
    records.last_load.note_copied(plain.get("name", ""), has_state, bool(plain["lacks_state"]))
    behind = saving.snapshot(layer) if any(plain.get("missed") or ()) else None
    if behind is not None:
        behind.missed_updates = plain["missed"]
    records.registration.note_copied(layer.metas(), bool(plain.get("is_copy")), behind)
    if plain.get("was_loaded"):
        records.registration.note_loaded_original()
