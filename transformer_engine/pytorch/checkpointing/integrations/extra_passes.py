"""Undo the forward passes that a resumed job makes, and that the uninterrupted job did not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...quantization import FP8GlobalStateManager
from ..layers.layer_state import is_layer, living_layers
from .state_apart import layers_in


def keep_states(*models: torch.nn.Module) -> Callable[[], None]:
    """Call it before such passes. The function that it returns undoes them."""
    kept = [(layer, layer.snapshot()) for model in models for layer in layers_in(model).values()]
    # The module that takes this flag updates the scales in its backward pass.
    is_first_fp8_module = FP8GlobalStateManager.quantization_state.is_first_fp8_module

    def put_back() -> None:
        FP8GlobalStateManager.quantization_state.is_first_fp8_module = is_first_fp8_module
        for layer, state in kept:
            if state is not None:
                layer.restore(state)

    return put_back


@contextlib.contextmanager
def finding_shapes(schedule: Any) -> Iterator[None]:
    """Around the passes on made-up values, with which a pipeline schedule finds its shapes."""
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    models = [stage.submod for stage in stages] if living_layers() else []
    put_back: Callable[[], None] | None = None

    # A schedule that has been told its shapes makes no pass, and then nothing is to be kept.
    @torch.compiler.disable
    def before_pass(*_: object) -> None:
        nonlocal put_back
        put_back = put_back or keep_states(*models)

    with contextlib.ExitStack() as hooks:
        for model in models:
            if any(map(is_layer, model.modules())):
                hooks.enter_context(model.register_forward_pre_hook(before_pass))
        yield
    if put_back is not None:
        put_back()
