"""Prepare layers for `make_graphed_callables`, whose replays make no call of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from ..format.state import FP8State
from . import loading, passes, saving
from .lifecycle import Phase
from .view import LayerView, is_layer


def before_graph_capture(callables: Iterable[object]) -> Callable[[], None]:
    """Keep loaded states out of the warm-up passes. Call the result afterwards to put them back."""
    set_aside: list[tuple[LayerView, FP8State | None]] = []
    for layer in _layers_in(callables):
        records = layer.records
        # Upstream captures the backward pass of a module that is in train() mode.
        if layer.module.training:
            records.training.note_graph()
            records.registration.release_copy(layer.metas())
        if records.lifecycle.awaits_setup:
            passes.begin_setup(layer)
        if records.lifecycle.phase in (Phase.WAITING, Phase.INITIALIZED):
            set_aside.append((layer, saving.snapshot(layer)))

    def put_back() -> None:
        for layer, state in set_aside:
            if state is not None:
                loading.restore(layer, state)

    return put_back


def _layers_in(callables: Iterable[object]) -> list[LayerView]:
    models = [model for model in callables if isinstance(model, torch.nn.Module)]
    modules = [module for model in models for module in model.modules()]
    return [module._fp8_state() for module in modules if is_layer(module)]  # type: ignore[operator]
