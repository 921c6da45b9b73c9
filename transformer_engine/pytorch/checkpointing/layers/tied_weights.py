"""Keep an FP8 weight that several layers share tied to the scale that it had at the save.

Such a weight is cast with the scale of one of its layers. A layer ties it to its own whenever it
builds new quantizers, so the last to set itself up wins. After a resume, they may run in another
order than in the run's first step.
"""

from __future__ import annotations

from .fp8_weights import delayed_weights
from .view import LayerView


def positions(layer: LayerView) -> tuple[int, ...] | None:
    """Return which of a layer's delayed FP8 weights take their scale from another layer, if any."""
    scales = layer.buffers().get("scale_fwd")
    if scales is None:
        return None
    addresses = range(scales.data_ptr(), scales.data_ptr() + scales.nbytes)
    weights = delayed_weights(layer.module)
    tied = [n for n, w in enumerate(weights) if w._quantizer.scale.data_ptr() not in addresses]
    return tuple(tied) or None


def remember(layer: LayerView) -> None:
    """Called before a layer sets itself up."""
    records = layer.records
    if records.lifecycle.waiting is not None:
        records.tied_positions = tuple(records.lifecycle.waiting.tied_weights or ())
    if records.tied_positions and not records.ties:
        weights = enumerate(delayed_weights(layer.module))
        records.ties = tuple((w, w._quantizer) for n, w in weights if n in records.tied_positions)


def restore(layer: LayerView, in_pass: bool) -> None:
    """Called after the set-up. One that was not in a pass may be followed by another."""
    records = layer.records
    for weight, quantizer in records.ties:
        weight._quantizer = quantizer  # type: ignore[attr-defined]
    records.ties = ()
    if in_pass:
        records.tied_positions = ()
