"""Load a module's FP8 state before its parameters, and again after FP8 weights."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from ..activity import visit_at_next_autocast
from ..entries.loads import Arrival, arrival_for, mark_as_received
from ..entries.state_tensor import missing_state
from ..forms.codec import is_absent
from ..fp8_weights import (
    address,
    fp8_parameters,
    gathered_copy,
    has_current_scale,
    has_delayed_scale,
    has_transpose,
    local,
    renew_transpose,
    sample,
    share_current_scale,
)
from ..state import State
from .load import Load

if TYPE_CHECKING:
    from .lifecycle import FP8State

# For each module whose FP8 weights were loaded and have not been used yet: see `_remember_weights`.
_loaded_weights: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Incoming:
    """A context for `torch.nn.Module._load_from_state_dict`, which loads extra state last.

    The cast to FP8 weights needs the scales, and a refused state must change nothing. A hook loads
    the state first, because the user's own hooks may rewrite it before that.
    """

    load: Load
    name = ""
    # What has been loaded already, so that it is decoded once.
    value: Any = Ellipsis
    state: State | None = None
    has_begun = False
    # Whether FSDP2 has put gathered weights into the module, which it will free.
    is_gathered = False

    def __init__(self, view: FP8State) -> None:
        self.view, self.module = view, view.module

    def __enter__(self) -> None:
        # Registering it by the method for that would double the cost of loading an empty state.
        self.module._load_state_dict_pre_hooks["fp8_state"] = self._before_parameters

    def __exit__(self, error: Any, *_: Any) -> None:
        del self.module._load_state_dict_pre_hooks["fp8_state"]
        vars(self.module).pop("_fp8_incoming", None)
        if self.has_begun and error is None:
            self._finish()

    def load_without_weights(self, value: Any) -> None:
        """Serve a call of `set_extra_state` from outside `load_state_dict`."""
        arrival = arrival_for(self.module, value)
        self.load = Load.of(self.module)
        self.state = self.view.take(arrival.value if arrival else value, self.load, self.name)
        self._cast_again(arrival)
        self._finish()

    def load_arrival(self, arrival: Arrival) -> None:
        """Finish a `dcp.load` that no `load_state_dict` has followed."""
        self.load, self.name = Load.of(self.module), arrival.name
        try:
            self._begin(arrival.value, arrival)
        finally:
            vars(self.module).pop("_fp8_incoming", None)
        self._finish()

    def _before_parameters(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, module = f"{prefix}_extra_state", self.module
        if key in state_dict and is_absent(state_dict[key]):
            del state_dict[key]
        self.load, self.name = Load.of(module, rest[-1]), prefix[:-1]
        if key not in state_dict and not any(
            prefix + name in state_dict for name in module._parameters
        ):
            # Whether its state is missing shows in the modules that have weights.
            if not module._parameters and self.view.progress.lack is None:
                self.view.note_lack(self.load, self.name, is_key_missing=True)
            return
        arrival = arrival_for(module, state_dict.get(key))
        value = arrival.value if arrival else state_dict.get(key, missing_state())
        if key in state_dict:
            state_dict[key] = value
        early_scales = self._scales_of_early_casts(state_dict, prefix)
        self._begin(value, arrival, has_key=key in state_dict)
        if any(
            used is None or not used.equal(weight._quantizer.scale) for weight, used in early_scales
        ):
            self.load.warn_of_early_cast()

    def _begin(self, value: Any, arrival: Arrival | None, has_key: bool = True) -> None:
        vars(self.module)["_fp8_incoming"] = self
        # A subclass must not be handed a value that the checkpoint does not have.
        is_saved = has_key and type(value) is not type(missing_state())
        (self.module if is_saved else self.view).set_extra_state(value)
        self.has_begun = True
        if self.view.has_fp8_weights():
            for parameter in fp8_parameters(self.module).values():
                share_current_scale(parameter)
        self._cast_again(arrival)

    def _scales_of_early_casts(self, state_dict: dict[str, Any], prefix: str) -> list[Any]:
        """PyTorch's broadcast from rank 0 writes into the parameters, and then passes those."""
        scales = []
        for name, parameter in (
            fp8_parameters(self.module).items() if self.view.has_fp8_weights() else ()
        ):
            weight = local(parameter)
            if state_dict.get(prefix + name) is not parameter:
                continue
            if has_delayed_scale(weight):
                scales.append((weight, weight._quantizer.scale.clone()))
            elif has_current_scale(weight) and isinstance(parameter, DTensor):
                agreed = weight.amax_reduction_group or weight._quantizer.with_amax_reduction
                if not agreed and parameter.device_mesh.size() > 1:
                    scales.append((weight, None))
        return scales

    @torch.no_grad()
    def _cast_again(self, arrival: Arrival | None) -> None:
        """DCP has written the weights before their scales were here."""
        for name, written in arrival.weights.items() if arrival else ():
            parameter = self.module._parameters[name]
            weight = local(parameter)
            if address(weight) != written.address:
                self.is_gathered = True
                if written.values is not None:
                    self.load.warn_of_early_cast()
            elif not sample(weight).equal(written.sample):
                self.load.warn_of_changed_weights(self.view.title(self.name))
            elif written.values is not None:
                share_current_scale(parameter)
                weight.quantize_(written.values.to(weight.device))

    def _finish(self) -> None:
        mark_as_received(self.module, keep_watching=True)
        if self.view.has_fp8_weights():
            # A cast to FP8 weights has written an amax.
            if self.state is not None:
                self.view.restore(self.state, self.load, self.name)
            if not self.is_gathered:
                self._remember_weights()
        self.view.update_forward_hook()

    def _remember_weights(self) -> None:
        weights = []
        for parameter in fp8_parameters(self.module).values():
            renew_transpose(weight := local(parameter))
            if weight is not parameter and has_transpose(
                whole := gathered_copy(self.module, parameter)[0]
            ):
                whole.remove_caches()
            amax = weight._quantizer.amax.clone() if has_delayed_scale(weight) else None
            weights.append((weight, sample(weight), amax))
        _loaded_weights[self.module] = self.load, self.view.title(self.name), weights
        visit_at_next_autocast(self.module)


def receive_load_in_place(view: FP8State, is_last_chance: bool = False) -> None:
    """Apply what `dcp.load` has left in a state dict of this module, if anything."""
    if "_fp8_incoming" not in vars(view.module):
        if (arrival := arrival_for(view.module)) is not None:
            Incoming(view).load_arrival(arrival)
        if is_last_chance:
            mark_as_received(view.module, keep_watching=False)
            view.update_forward_hook()


def has_unchecked_weights(module: Any) -> bool:
    """Whether the module's next forward pass must call `check_loaded_weights`."""
    return module in _loaded_weights


def check_loaded_weights(module: Any, is_last_check: bool) -> None:
    """Undo or report the step with which PyTorch initialises an optimizer after the load."""
    if module in _loaded_weights:
        load, title, weights = _loaded_weights[module]
        for weight, values, amax in weights:
            if not sample(weight).equal(values):
                load.warn_of_changed_weights(title)
            elif amax is not None:
                weight._quantizer.amax.copy_(amax)
        if is_last_check:
            del _loaded_weights[module]
