"""For trainers that leave FP8 state out of a checkpoint, or disturb it after a resume."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from ...quantization import FP8GlobalStateManager as manager
from ..format.layout import EXTRA_STATE
from ..format.state import this_rank
from ..job import Load, Moment, moment
from ..layers.layer_state import LayerState, layers
from ..scale_updates.catch_up import has_place
from ..warnings import OPTIMIZER_ALONE, warn_once

FILE = "fp8_state_{}.pt"
# Fabric, torch.compile, activation checkpointing and FSDP put these into a module's name.
_WRAPPERS = re.compile(
    r"(?<![^.])_(forward_module|original_module|orig_mod|(checkpoint|fsdp)_wrapped_module)\."
)


def layers_in(model: torch.nn.Module) -> dict[str, LayerState]:
    """The model's layers, by the key of their state."""
    found: dict[str, Any] = {name: m for name, m in model.named_modules() if m in layers}
    return {
        _WRAPPERS.sub("", f"{name}.{EXTRA_STATE}".lstrip(".")): module._fp8_state()
        for name, module in found.items()
    }


def save_fp8_state(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Save a model's FP8 state beside a checkpoint that leaves it out. Call it on every rank.

    .. code-block:: python

        model.save_pretrained(folder)
        te.save_fp8_state(model, folder)

    Parameters
    ----------
    model : torch.nn.Module
        The model, which may be sharded.
    folder : str or os.PathLike
        Each rank writes ``fp8_state_RANK.pt`` into it.
    """
    states = {key: own.module.get_extra_state() for key, own in layers_in(model).items()}
    path = Path(folder, FILE.format(this_rank()))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(states, unfinished := path.with_suffix(".tmp"))
    unfinished.replace(path)


def load_fp8_state(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    key: str | None = None,
    weights_only: bool | None = None,
) -> None:
    """Load the FP8 state that a framework has left out. Call it on every rank, after its load.

    .. code-block:: python

        fabric.load(path, {"model": model, "optimizer": optimizer})
        te.load_fp8_state(model, path, "model")

    Parameters
    ----------
    model : torch.nn.Module
        The model, which may be sharded.
    path : str or os.PathLike
        A folder of :func:`save_fp8_state`, or a ``torch.save`` file with a full state dict.
    key : str, optional
        The key of that state dict in the file, if it is not the whole file.
    weights_only : bool, optional
        As for ``torch.load``. Pass ``False`` for a trusted file that holds other objects too.
    """
    if (file := Path(path)).is_dir():
        # A larger job than the one that saved has ranks without a file.
        own_file = file / FILE.format(this_rank())
        file = own_file if own_file.exists() else file / FILE.format(0)
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=weights_only)
    _give_states(model, saved if key is None else saved[key])


def _give_states(model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
    load = Load(has_weights=True)
    for key, own in layers_in(model).items():
        prefix = key.removesuffix(EXTRA_STATE)
        own.status.name = prefix[:-1]
        names = [name for name, _ in own.module.named_parameters(recurse=False)]
        if key not in state_dict:
            own.note_load_without_state(load)
        elif own.has_fp8_weights() and all(prefix + name in state_dict for name in names):
            # They were cast with fresh scales.
            values = {name: state_dict[prefix + name] for name in (*names, EXTRA_STATE)}
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(own.module, values, options=options)
        else:
            own.module.set_extra_state(state_dict[key])


def keep_states(*models: torch.nn.Module) -> Callable[[], None]:
    """Call it before passes that an uninterrupted run does not make. The result undoes them."""
    kept = [(own, own.snapshot()) for model in models for own in layers_in(model).values()]
    # The module that takes this flag updates the scales in its backward pass.
    is_first = manager.quantization_state.is_first_fp8_module

    def put_back() -> None:
        manager.quantization_state.is_first_fp8_module = is_first
        for own, state in kept:
            if state is not None:
                own.apply(state, own.status.is_sync)

    return put_back


@contextlib.contextmanager
def without_trace(models: list[torch.nn.Module]) -> Iterator[None]:
    """Undo the passes of these models, if they make any."""
    undo: list[Callable[[], None]] = []

    @torch.compiler.disable
    def before_pass(*_: object) -> None:
        if not undo:
            undo.append(keep_states(*models))

    with contextlib.ExitStack() as hooks:
        for model in models:
            if any(module in layers for module in model.modules()):
                hooks.enter_context(model.register_forward_pre_hook(before_pass))
        yield
    for put_back in undo:
        put_back()


# Of each optimizer, how many of its first steps this process has seen.
_steps: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
_checked: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_checked_at: list[Moment] = []


def check_resume(optimizer: torch.optim.Optimizer) -> None:
    """Before a step: warn if the optimizer was resumed, and a layer that needs state was not.

    No load reaches such a layer, so only the optimizer shows that the run has a past.
    """
    steps = _steps.get(optimizer, 0)
    # PyTorch may spend the first step on initialising the optimizer for a load.
    if steps > 1:
        return
    _steps[optimizer] = steps + 1
    # There may be an optimizer for each parameter.
    if _checked_at == [moment()] or not (taken := _steps_in_state(optimizer)):
        return
    _checked_at[:] = [moment()]
    new = [module._fp8_state() for module in list(layers) if module not in _checked]
    if taken <= steps:
        # A layer that has trained here from the start has no state to miss, should FP8 begin later.
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        _checked.update(
            own.module for own in new if trained & {*map(id, own.module.parameters(False))}
        )
    new = [own for own in new if any(map(has_place, own.metas()))]
    _checked.update(own.module for own in new)
    for own in new:
        status = own.status
        if status.is_left_out or not (status.loads or status.clock or status.name):
            if taken > steps:
                warn_once(OPTIMIZER_ALONE, own.title())
            return


def _steps_in_state(optimizer: torch.optim.Optimizer) -> float:
    """At least so many steps. FusedAdam counts in its groups, and SGD not at all."""
    states = [*optimizer.param_groups, *optimizer.state.values()]
    states = [state for state in states if isinstance(state, dict)]
    for step in (state.get("step", state.get("momentum_buffer") is not None) for state in states):
        is_scalar = isinstance(step, torch.Tensor) and step.numel() == 1
        if (is_scalar or isinstance(step, (int, float))) and step:
            return float(step)
    return 0
