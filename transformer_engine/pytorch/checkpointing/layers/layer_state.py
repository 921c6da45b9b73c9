"""What the state dict, the planners and the integrations may ask of a layer.

`module._fp8_state()` returns a `LayerState`. lifecycle.py describes the life of a layer.
"""

from __future__ import annotations

import contextlib

from ..format.state import FP8State
from ..job import Load
from . import copies, fp8_weights, loading, saving
from .last_load import Given
from .view import Layer, LayerView, cached_by_class, is_layer, living_layers

__all__ = ["Layer", "LayerState", "cached_by_class", "is_layer", "living_layers"]


class LayerState(LayerView):
    """A view of one layer, with the methods that save and load it."""

    def __init__(self, module: Layer) -> None:
        super().__init__(module)
        copied = self.records.lifecycle.copied
        if copied is not None:
            copies.restore(self, copied)

    def snapshot(self) -> FP8State | None:
        """Return the state on the CPU, or None if the layer has none. It starts no collective."""
        return saving.snapshot(self)

    def restore(self, snapshot: FP8State) -> None:
        """Put the layer back to a snapshot of its own, to undo the passes that it made since."""
        loading.restore(self, snapshot)

    def set_name(self, name: str) -> None:
        """Called before a load, with the layer's name in the state dict. Messages use it."""
        self.records.last_load.set_name(name)

    def load(self, value: object, is_sync: bool = False) -> None:
        """Give the layer a saved state in any form. One that is refused changes nothing.

        `is_sync` says that it comes straight from another layer in this run.
        """
        loading.load(self, value, is_sync)

    def load_own_entry(self, value: object) -> None:
        """Load an entry that was taken from this very layer.

        NeMo Automodel hands a new layer its own empty entry back where a checkpoint has none.
        """
        is_new = self.load_count() == 0 and not self.metas()
        self.load(value)
        if is_new and not self.is_waiting():
            self.records.last_load.note_left_out()

    def note_load_without_state(self, load: Load | None = None) -> None:
        """Remember to warn, should the layer turn out to need a state that it was not given.

        `load` is the call of `load_state_dict`, in which no layer may turn out to have weights.
        Leave it out where weights are known to have been loaded.
        """
        loading.note_weights_alone(self, load or Load(has_weights=True))

    def note_passed_over(self) -> None:
        """Called for a load that has neither weights nor state for the layer, as an adapter's."""
        self.records.last_load.note_passed_over(self.has_frozen_weights())

    def note_subclass_load(self, has_weights: bool) -> None:
        """Called when a subclass has loaded its extra state, which it does after any weights."""
        self.records.last_load.note_weights(have_come=has_weights)

    def casting_weights(self) -> contextlib.AbstractContextManager[None]:
        """Around the writing of the weights that belong to the state that has just been loaded."""
        last_load = self.records.last_load
        last_load.note_weights(have_come=True)
        if not self.has_fp8_weights():
            return contextlib.nullcontext()
        fp8_weights.share_current_scales(self.module)
        # Without a state, the amax of the cast is all that the next scale can come from.
        if last_load.given is not Given.STATE:
            return contextlib.nullcontext()
        return fp8_weights.casting(self.module, last_load.weight_scale_inv)

    def load_count(self) -> int:
        """Return a number that rises whenever the layer is given a state, even an empty one."""
        return self.records.last_load.count

    def was_loaded(self) -> bool:
        """Whether a checkpoint has been loaded into the layer, with or without FP8 state."""
        return self.records.registration.was_loaded()
