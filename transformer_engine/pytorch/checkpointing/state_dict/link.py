"""The tie between an entry of a state dict and the layer that it was taken from.

The weights in a state dict are aliases: DCP loads them in place, and saves them as they are by
then. FP8 state is a snapshot. The link lets it follow the weights in both directions all the same.
It keeps nothing alive, and no copy or file has it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch
from torch.distributed.tensor import DTensor

from ..format.forms import to_pickle, to_tensor
from ..format.state import FP8State, Values
from ..job import current_job, moment, optimizer_steps
from ..layers.fp8_weights import address
from ..layers.layer_state import Layer, LayerState
from ..warnings import OLD_STATE_DICT, warn_once


class Link:
    """What an entry knows of its layer, and of the weight beside it in the state dict.

    Args:
        layer: The layer that the entry is being taken from.
        name: The layer's name in the state dict.
        form: The form of the entry.
        weight: The state dict's value for the layer's first weight, or for the weight before the
            layer.
    """

    def __init__(
        self, layer: LayerState, name: str, form: str, weight: torch.Tensor | None
    ) -> None:
        self.module: Callable[[], Layer] = weakref.ref(layer.module)
        self.name = name
        self.form = form
        # Whether the entry is the whole extra state of a subclass, which loads it in its own way.
        self.is_for_subclass = False
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
        self._has_alias = weight is not None and not isinstance(weight, torch.nn.Parameter)
        self._alias = weakref.ref(weight) if self._has_alias else _no_alias
        self._thread = threading.get_ident()
        self._job: object = current_job().identity
        self._note_present(layer)

    def __deepcopy__(self, memo: dict[int, object]) -> None:
        # Stagers copy the attributes of a tensor, and a copy must be tied to nothing.
        return None

    def _layer(self) -> LayerState:
        return self.module()._fp8_state()

    def _note_present(self, layer: LayerState) -> None:
        self._moment = moment()
        self._loads = layer.load_count()
        self._steps = self._weight_steps()

    def _weight_steps(self) -> tuple[int, int]:
        """Two counts, as fused optimizers do not raise a tensor's version."""
        alias = self._alias()
        version = 0 if alias is None or alias.is_inference() else alias._version
        return optimizer_steps(), version

    def take_age_of(self, other: Link) -> None:
        """Note that the entry has been overwritten with another one of the same layer."""
        self._moment = other._moment
        self._loads = other._loads
        self._steps = other._steps

    def note_checkpoint(self) -> None:
        """Note that the entry now holds what a checkpoint had."""
        self._job = None

    def is_from_another_layer(self, target: LayerState) -> bool:
        """Whether the entry comes straight from another layer in this run, and from no file."""
        return self._job is current_job().identity and self.module() is not target.module

    def address(self) -> int:
        """That of the layer's first weight. A layer without one goes with the layer before it."""
        alias = self._alias()
        weight = first_parameter(self.module())
        if weight is None and not self._has_alias:
            weight = next(self.module().parameters(), None)
        # FSDP2 leaves gathered weights in a module after an evaluation.
        is_gathered = isinstance(alias, DTensor) and not isinstance(weight, DTensor)
        return address(alias if weight is None or is_gathered else weight)

    def has_live_weight(self) -> bool:
        """Whether the state dict's weight is still there, and still the layer's."""
        return 0 != address(self._alias()) == self.address()

    def may_load_layer(self) -> bool:
        """Whether writing into the state dict's weights, if it has any, would change the layer."""
        return self.has_live_weight() or not self._has_alias

    def is_behind(self) -> bool:
        """Whether the layer's state may have changed since the entry was taken."""
        layer = self._layer()
        if self._moment != moment() or self._loads != layer.load_count():
            return True
        # An optimizer step leaves an amax in the state of a layer with FP8 weights.
        return layer.has_fp8_weights()

    def can_catch_up(self) -> bool:
        """Whether the layer's present state is that of the weights which are being saved.

        A save on another thread runs beside the next training step.
        """
        return self._thread == threading.get_ident()

    def warn_if_behind(self) -> None:
        """Warn if the weight beside the entry has trained since, which the entry cannot follow."""
        if self._moment == moment() or not self.has_live_weight():
            return
        if self._steps != self._weight_steps() and self._layer().buffers():
            warn_once(OLD_STATE_DICT, self.name or type(self.module()).__name__)

    def present(self) -> torch.Tensor | Values:
        """The layer's present state, in the form of the entry."""
        layer = self._layer()
        return encode(layer, layer.snapshot(), self.form)

    def load(self, value: object, is_sync: bool = False) -> None:
        """Give the layer a state that has been written into the entry."""
        layer = self._layer()
        layer.set_name(self.name)
        if self.is_for_subclass and isinstance(value, torch.Tensor):
            layer.module.set_extra_state(value)
        else:
            layer.load(value, is_sync)
        self._note_present(layer)


def _no_alias() -> None:
    return None


def first_parameter(module: torch.nn.Module) -> torch.Tensor | None:
    """The weight by which a state dict is known to hold a layer's own weights."""
    return next((weight for weight in module._parameters.values() if weight is not None), None)


def encode(layer: LayerState, state: FP8State | None, form: str) -> torch.Tensor | Values:
    """A layer's snapshot in the form "dict", "tensor" or "pickle"."""
    if state is None or form == "tensor":
        return to_tensor(state)
    if form == "dict":
        return state.to_dict()
    # The settings do not describe a CustomRecipe, so the pickle takes the live one.
    is_custom = state.recipe["name"] == "CustomRecipe" and not layer.is_waiting()
    recipe = layer.metas()[0]["recipe"] if is_custom else None
    if layer.kind.startswith("ops."):
        return to_pickle(state, None, recipe)
    return to_pickle(state, layer.module.fp8_meta.get("num_gemms", 1), recipe)
