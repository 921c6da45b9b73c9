"""A layer's side of `load_state_dict()`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..format.forms import is_average
from ..format.layout import EXTRA_STATE
from ..job import Load, current_job
from ..layers.fp8_weights import share_current_scales
from ..layers.layer_state import LayerState
from .entry import Outcome, entry_in, is_sync, link_of
from .joined_files import choose_values
from .saving import StateDict, has_custom_extra_state


def set_extra_state(layer: LayerState, value: object) -> None:
    """Check a saved state in any form, and apply it to a layer."""
    link = link_of(value)
    if _is_absent(value):
        layer.note_load_without_state(Load(has_weights=True, is_resume=_is_unread(value)))
    elif link and link.module() is layer.module:
        layer.load_own_entry(value)
    elif value is not None:
        layer.load(value, is_sync(value, layer))


def _is_absent(value: object) -> bool:
    """Whether a value is what DCP leaves for a key that a checkpoint lacks, or of as little use."""
    if (entry := entry_in(value)) is not None:
        return entry.outcome is not Outcome.PRESENT
    return type(value).__name__ == "_EXTRA_STATE" or is_average(value)


def _is_unread(value: object) -> bool:
    entry = entry_in(value)
    return entry is not None and entry.outcome is Outcome.UNREAD


@contextlib.contextmanager
def state_first(
    layer: LayerState, state_dict: StateDict, prefix: str, missing_keys: list[str]
) -> Iterator[None]:
    """Load a layer's state before its weights, around `torch.nn.Module._load_from_state_dict`.

    PyTorch loads extra state last. But a cast to FP8 weights needs the scales, and a refused state
    must change nothing. The arguments after `layer` are those of that method.
    """
    module = layer.module
    key = prefix + EXTRA_STATE
    known_missing = len(missing_keys)
    load = current_job().load_in_progress(missing_keys)
    with contextlib.ExitStack() as after_weights:

        def load_state(*_: object) -> None:
            _load_state(layer, state_dict, prefix, load, after_weights)

        if module._load_state_dict_pre_hooks:
            # As the last hook, it sees what the user's hooks have made of the state dict.
            after_weights.enter_context(module.register_load_state_dict_pre_hook(load_state))
        else:
            load_state()
        yield
    # PyTorch has missed the key if we had taken it, and FP8 state may be absent anyway.
    if key in missing_keys[known_missing:]:
        if key in state_dict or not has_custom_extra_state(module):
            del missing_keys[missing_keys.index(key, known_missing)]


def _load_state(
    layer: LayerState,
    state_dict: StateDict,
    prefix: str,
    load: Load,
    after_weights: contextlib.ExitStack,
) -> None:
    module = layer.module
    key = prefix + EXTRA_STATE
    choose_values(module, state_dict, prefix, load)
    has_weights = any(prefix + name in state_dict for name in module._parameters)
    load.note_layer(bool(module._parameters), has_weights)
    layer.set_name(prefix[:-1])

    if has_weights and layer.has_fp8_weights():
        share_current_scales(module)
    has_key = key in state_dict
    value = state_dict.get(key)
    has_state = has_key and not _is_absent(value)
    # A subclass expects PyTorch's own call, which comes after its weights.
    is_left_to_pytorch = has_state and has_custom_extra_state(module)
    if is_left_to_pytorch:
        after_weights.callback(layer.note_subclass_load, has_weights)
    elif has_key:
        after_weights.callback(state_dict.__setitem__, key, state_dict.pop(key))

    if not has_state:
        load.is_resume |= _is_unread(value)
        _note_no_state(layer, load)
    elif not is_left_to_pytorch or layer.has_fp8_weights():
        module.set_extra_state(value)
        if has_weights:
            after_weights.enter_context(layer.casting_weights())


def _note_no_state(layer: LayerState, load: Load) -> None:
    if load.covers_layer:
        layer.note_load_without_state(load)
    else:
        layer.note_passed_over()
