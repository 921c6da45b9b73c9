"""A layer's side of `state_dict()`: its extra state, and the entry that is made of it."""

from __future__ import annotations

import contextvars
import pickle
import weakref
from collections import OrderedDict
from typing import Any, NamedTuple, TypeGuard

import torch

from ...export import is_in_onnx_export_mode
from ..format.forms import chosen_format, is_bytes, is_native, is_tensor_form, to_tensor
from ..format.layout import EXTRA_STATE
from ..format.state import ALL_KEYS, FP8State, Values, ranks_in_job
from ..layers.layer_state import Layer, LayerState, cached_by_class
from ..layers.tensor_parallel import splits_of
from .entry import USUAL_ORIGIN, DictEntry, Entry, Origin, link_of
from .link import Link, encode

StateDict = dict[str, Any]

_METHODS = ("get_extra_state", "set_extra_state")
# What `get_extra_state` has last returned. Its bytes cannot tell an empty state from a subclass's.
_latest_result: contextvars.ContextVar[object] = contextvars.ContextVar("result", default=None)


class Appearance(NamedTuple):
    """How a layer stood in its latest state dict."""

    # That of its keys, which names its weights in copies too.
    prefix: str
    # The `id` of each parameter by its name. FSDP2 puts others in their place during a pass.
    parameters: dict[str, int]


appearances: weakref.WeakKeyDictionary[Layer, Appearance] = weakref.WeakKeyDictionary()


def has_custom_extra_state(module: Layer) -> bool:
    """Whether a subclass, or a method that is bound to this one layer, handles its extra state."""
    attributes = vars(module)
    is_bound_to_layer = _METHODS[0] in attributes or _METHODS[1] in attributes
    return is_bound_to_layer or _overrides_extra_state(module.__class__)


@cached_by_class
def _overrides_extra_state(cls: type) -> bool:
    # This goes by class and not by function, as NeMo Automodel wraps the methods of our classes.
    owners = (next(base for base in cls.__mro__ if name in vars(base)) for name in _METHODS)
    return not all(owner.__module__.startswith("transformer_engine.") for owner in owners)


def _is_megatrons(module: Layer) -> bool:
    return hasattr(type(module), "sharded_state_dict")


def _form_for(module: Layer) -> str | None:
    """The form that the user or the framework needs, if either has a wish."""
    form = chosen_format()
    # The exporter takes every value in a state dict for a tensor.
    if form != "pickle" and is_in_onnx_export_mode():
        return "tensor"
    # Megatron-Core unpickles the state of a GroupedLinear, to split it by expert.
    return form or ("pickle" if _is_megatrons(module) else None)


def get_extra_state(layer: LayerState) -> Values | torch.Tensor:
    """A finished snapshot of a layer's FP8 state, or an empty tensor if it has none."""
    state = layer.snapshot()
    if state is not None and layer.kind == "GroupedLinear" and _is_megatrons(layer.module):
        # It splits the pickle only while this is set, which a pass outside FP8 ends.
        layer.module.fp8_meta["fp8_checkpoint"] = True
    result = encode(layer, state, _form_for(layer.module) or "dict")
    _latest_result.set(result)
    return result


def add_entry(layer: LayerState, state_dict: StateDict, prefix: str) -> None:
    """Make an entry of the extra state that PyTorch has just put into a state dict."""
    key = prefix + EXTRA_STATE
    if ranks_in_job() > 1:
        parameters = {name: id(weight) for name, weight in layer.module.named_parameters()}
        appearances[layer.module] = Appearance(prefix, parameters)
    if key not in state_dict or is_in_onnx_export_mode():
        return
    state_dict[key] = _with_entries(state_dict[key], layer, state_dict, prefix)
    if has_custom_extra_state(layer.module) and (link := link_of(state_dict[key])):
        link.is_for_subclass = True


def _with_entries(value: object, layer: LayerState, state_dict: StateDict, prefix: str) -> object:
    """The value with an entry for each FP8 state in it, as a subclass may nest that in its own."""
    if is_native(value) or _may_hold_fp8_state(value):
        return _as_entry(value, layer, state_dict, prefix)
    if isinstance(value, dict) and type(value) in (dict, OrderedDict):
        items = {key: _with_entries(item, layer, state_dict, prefix) for key, item in value.items()}
        return type(value)(items)
    if type(value) is list:
        return [_with_entries(item, layer, state_dict, prefix) for item in value]
    return value


def _may_hold_fp8_state(value: object) -> TypeGuard[torch.Tensor]:
    if not is_bytes(value):
        return False
    if value is _latest_result.get():
        return True
    # A subclass's own pickle changes its size with the state that is in it.
    return not value.numel() or is_tensor_form(value) or bool(value[0] == pickle.PROTO[0])


def _as_entry(
    value: Values | torch.Tensor, layer: LayerState, state_dict: StateDict, prefix: str
) -> object:
    entry: Entry | DictEntry
    form = _form_for(layer.module) or "tensor"
    if isinstance(value, torch.Tensor):
        is_only_fp8_state = value is _latest_result.get() or is_tensor_form(value)
        entry = value.as_subclass(Entry)
        form = "pickle" if form == "pickle" else "tensor"
    else:
        is_only_fp8_state = value.keys() <= ALL_KEYS
        if is_only_fp8_state and form != "dict":
            entry = to_tensor(FP8State.from_dict(value)).as_subclass(Entry)
        else:
            entry = DictEntry(value)
    entry.te_origin = _origin(layer.module, is_only_fp8_state)
    # Anything else is saved as it was returned, so it gets no link to bring it up to date.
    if is_only_fp8_state and layer.delayed_slot_counts():
        weight = _weight_beside(layer.module, state_dict, prefix)
        entry.link = Link(layer, prefix[:-1], form, weight)
    return (entry["version"], entry) if isinstance(entry, DictEntry) else entry


def _origin(module: Layer, is_only_fp8_state: bool) -> Origin:
    splits = splits_of(module)
    is_optional = not has_custom_extra_state(module)
    if is_optional and is_only_fp8_state and not splits:
        return USUAL_ORIGIN
    return Origin(splits, is_optional, is_only_fp8_state)


def _weight_beside(module: Layer, state_dict: StateDict, prefix: str) -> torch.Tensor | None:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            return state_dict.get(prefix + name)
    earlier = (value for value in reversed(state_dict.values()) if isinstance(value, torch.Tensor))
    return next((value for value in earlier if value.is_floating_point()), None)
