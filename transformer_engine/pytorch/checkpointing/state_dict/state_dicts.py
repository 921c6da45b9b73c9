"""The methods that PyTorch calls to save and to load a layer."""

from __future__ import annotations

import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ...export import is_in_onnx_export_mode
from ..distributed.tensor_parallel import suffix_for
from ..format.forms import chosen_format, decode, is_average, is_native, is_tensor_form, to_tensor
from ..format.layout import EXTRA_STATE, Layout, merge_copies
from ..format.state import ALL_KEYS, FP8State, Values, ranks_in_job, this_rank
from ..job import current_job
from ..layers.layer_state import Layer, LayerState, cached_by_class
from ..warnings import OTHER_RANKS, warn_once
from .entry import DictEntry, Entry, Link, encode, entry_in, is_sync, link_of

StateDict = dict[str, Any]


def has_own_extra_state(layer: Layer) -> bool:
    """Whether a subclass saves or loads more than FP8 state."""
    return _overrides_extra_state(layer.__class__)


@cached_by_class
def _overrides_extra_state(cls: type) -> bool:
    # By class and not by function, as NeMo Automodel wraps the methods of our own classes.
    names = "get_extra_state", "set_extra_state"
    owners = (next(base for base in cls.__mro__ if name in vars(base)) for name in names)
    return not all(owner.__module__.startswith("transformer_engine.") for owner in owners)


def _is_megatrons(layer: Layer) -> bool:
    return hasattr(type(layer), "sharded_state_dict")


def _form(own: LayerState) -> str | None:
    form = chosen_format()
    # The exporter takes every value in a state dict for a tensor.
    if form != "pickle" and is_in_onnx_export_mode():
        return "tensor"
    # Megatron-Core unpickles the state of a GroupedLinear, to split it by expert.
    return form or ("pickle" if _is_megatrons(own.module) else None)


def get_extra_state(own: LayerState) -> Values | torch.Tensor:
    """A finished snapshot."""
    state = own.snapshot()
    if state is None:
        return to_tensor(None)
    if own.kind == "GroupedLinear" and _is_megatrons(own.module):
        # It splits the pickle only while this is set, which a pass outside FP8 ends.
        own.module.fp8_meta["fp8_checkpoint"] = True
    return encode(own, state, _form(own) or "dict")


def set_extra_state(own: LayerState, value: object) -> None:
    """Check a saved state in any form, and apply it."""
    if _is_absent(value):
        own.note_load_without_state()
    elif (link := link_of(value)) and link.module() is own.module:
        own.load_own_entry(value)
    elif value is not None:
        own.load(value, is_sync(value, own))


def _is_absent(value: object) -> bool:
    """Whether a value is what DCP leaves for a key that a checkpoint lacks, or as little use."""
    if (entry := entry_in(value)) is not None:
        return entry.is_absent
    return type(value).__name__ == "_EXTRA_STATE" or is_average(value)


def add_entry(own: LayerState, state_dict: StateDict, prefix: str) -> None:
    """Called when a layer has put its weights and its extra state into a state dict."""
    key = prefix + EXTRA_STATE
    if key in state_dict and not is_in_onnx_export_mode():
        state_dict[key] = _as_entry(state_dict[key], own, state_dict, prefix)
        if link := link_of(state_dict[key]):
            link.is_for_subclass = has_own_extra_state(own.module)


def _as_entry(value: object, own: LayerState, state_dict: StateDict, prefix: str) -> object:
    entry: Entry | DictEntry
    form = _form(own)
    is_ours = is_optional = not has_own_extra_state(own.module)
    if is_native(value):
        is_ours = is_ours or value.keys() <= ALL_KEYS
        if form == "dict" or not is_ours:
            entry, form = DictEntry(value), "dict"
        else:
            entry = to_tensor(FP8State.from_dict(value)).as_subclass(Entry)
    elif type(value) is torch.Tensor and value.dtype == torch.uint8 and value.dim() == 1:
        is_ours = is_ours or not value.numel() or is_tensor_form(value)
        # A subclass's own pickle changes its size with the state that is in it.
        if not is_ours and value[0] != pickle.PROTO[0]:
            return value
        entry, form = value.as_subclass(Entry), "pickle" if form == "pickle" else "tensor"
    elif isinstance(value, dict) and type(value) in (dict, OrderedDict):
        # A subclass may nest the state in its own.
        return type(value)({n: _as_entry(v, own, state_dict, prefix) for n, v in value.items()})
    elif type(value) is list:
        return [_as_entry(item, own, state_dict, prefix) for item in value]
    else:
        return value
    entry.te_suffix, entry.is_optional = suffix_for(own.module) or "", is_optional
    if is_ours and own.delayed_slot_counts():
        weight = _weight_beside(own.module, state_dict, prefix)
        entry.link = Link(own, prefix[:-1], form or "tensor", weight)
    return (entry["version"], entry) if isinstance(entry, DictEntry) else entry


def _weight_beside(
    module: torch.nn.Module, state_dict: StateDict, prefix: str
) -> torch.Tensor | None:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            return state_dict.get(prefix + name)
    earlier = (value for value in reversed(state_dict.values()) if isinstance(value, torch.Tensor))
    return next((value for value in earlier if value.is_floating_point()), None)


@contextlib.contextmanager
def state_first(
    own: LayerState, state_dict: StateDict, prefix: str, missing_keys: list[str]
) -> Iterator[None]:
    """Load the state before the weights, around `torch.nn.Module._load_from_state_dict`.

    PyTorch loads extra state last. But a cast to FP8 weights needs the scales, and a refused state
    must change nothing.
    """
    module, key = own.module, prefix + EXTRA_STATE
    load = current_job().load_in_progress(missing_keys)
    known, taken = len(missing_keys), {}

    def load_state(*_: object) -> None:
        if any("@" in name for name in state_dict):
            _choose_own_values(module, state_dict, prefix)
        has_weights = any(prefix + name in state_dict for name in module._parameters)
        load.note_layer(bool(module._parameters), has_weights)
        own.set_name(prefix[:-1])
        # Otherwise PyTorch would load the state again.
        if key in state_dict:
            taken[key] = state_dict.pop(key)
        if key in taken and not _is_absent(taken[key]):
            if has_own_extra_state(module):
                # A subclass expects PyTorch's call, after its weights.
                state_dict[key] = taken[key]
                at_end.callback(own.note_subclass_load, has_weights)
            if key not in state_dict or own.has_fp8_weights():
                module.set_extra_state(taken[key])
                if has_weights:
                    at_end.enter_context(own.casting_weights())
        elif load.covers_layer:
            own.note_load_without_state(load)
        else:
            own.note_passed_over()

    with contextlib.ExitStack() as at_end:
        at_end.callback(state_dict.update, taken)
        if module._load_state_dict_pre_hooks:
            # As the last hook, it sees what the user's hooks have made of the state dict.
            at_end.enter_context(module.register_load_state_dict_pre_hook(load_state))
        else:
            load_state()
        yield
    if key in missing_keys[known:] and (key in taken or not has_own_extra_state(module)):
        del missing_keys[missing_keys.index(key, known)]


def _choose_own_values(module: Layer, state_dict: StateDict, prefix: str) -> None:
    """A file that `dcp_to_torch_save` has made has the keys of every rank."""
    for key in (prefix + name for name in (*module._parameters, EXTRA_STATE)):
        names = [name for name in state_dict if name.partition("@")[0] == key]
        stored = key if key in names else key + (suffix_for(module) or "")
        if stored in names:
            values, layout = {name: state_dict.pop(name) for name in names}, Layout.read(names)
            copies = [values[name] for name in layout.sources(stored, this_rank(), ranks_in_job())]
            state_dict[key] = copies[-1]
            if len(copies) > 1 and key.endswith(EXTRA_STATE):
                state_dict[key] = merged_state(copies, key, layout)
            elif len(copies) > 1:
                warn_once(OTHER_RANKS, key, layout.world_size, ranks_in_job())


def merged_state(
    copies: list[object], key: str, layout: Layout, at: Hashable = None
) -> torch.Tensor:
    """One state from the copies of ranks that are not this job's."""
    state, differed = merge_copies([decode(value) for value in copies], layout)
    if differed:
        warn_once(OTHER_RANKS, key, layout.ranks_that_saved(), ranks_in_job(), at=at)
    return to_tensor(state)
