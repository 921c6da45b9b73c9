"""Save and load a model's FP8 state apart, for frameworks that leave it out of a checkpoint."""

from __future__ import annotations

import dataclasses
import os
import re
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from ..format.layout import EXTRA_STATE
from ..format.state import ranks_in_job, this_rank
from ..job import Load, counts
from ..layers.layer_state import LayerState, is_layer
from ..warnings import OTHER_STEPS, warn_once

FILE = "fp8_state_{}.pt"
_STAMP_KEY = "save_fp8_state"
# Fabric, torch.compile, activation checkpointing and FSDP put these into a module's name.
_WRAPPERS = re.compile(
    r"(?<![^.])_(forward_module|original_module|orig_mod|(checkpoint|fsdp)_wrapped_module)\."
)


@dataclasses.dataclass(frozen=True)
class _Stamp:
    """When a file was written. Each rank writes its own file, so a kill can leave some behind.

    Both counts go on from those of the file that the model was loaded from. Neither is enough
    alone: pipeline stages make different numbers of updates, and one rank may save once more.
    """

    saves: int
    updates: int
    world_size: int

    def is_of_another_step(self, other: _Stamp) -> bool:
        return self.saves != other.saves and self.updates != other.updates


# For each model: its last stamp, and the number of updates in this process at that time.
_last_stamps: weakref.WeakKeyDictionary[torch.nn.Module, tuple[_Stamp, int]]
_last_stamps = weakref.WeakKeyDictionary()


def layers_in(model: torch.nn.Module) -> dict[str, LayerState]:
    """Return a model's layers, by the key that their state has without any wrapper's name."""
    layers = {}
    for name, module in model.named_modules():
        if is_layer(module):
            key = _WRAPPERS.sub("", f"{name}.{EXTRA_STATE}".lstrip("."))
            layers[key] = module._fp8_state()
    return layers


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
    layers = layers_in(model)
    states = OrderedDict({key: layer.module.get_extra_state() for key, layer in layers.items()})
    # A state dict has this attribute too, and `load_state_dict` reads only its modules' names.
    vars(states)["_metadata"] = {
        _STAMP_KEY: dataclasses.asdict(_next_stamp(_anchor(model, layers)))
    }
    path = Path(folder, FILE.format(this_rank()))
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    torch.save(states, unfinished)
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
    layers = layers_in(model)
    if Path(path).is_dir():
        saved, stamp = _read_folder(Path(path), weights_only)
        if stamp is not None:
            _last_stamps[_anchor(model, layers)] = (stamp, counts.updates[0])
    else:
        saved = _read(Path(path), weights_only)
    _give_states(layers, saved if key is None else saved[key])


def _anchor(model: torch.nn.Module, layers: dict[str, LayerState]) -> torch.nn.Module:
    """What stands for a model, with or without a wrapper around it."""
    return next((layer.module for layer in layers.values()), model)


def _next_stamp(anchor: torch.nn.Module) -> _Stamp:
    last, updates_then = _last_stamps.get(anchor, (_Stamp(0, 0, 0), 0))
    updates = last.updates + counts.updates[0] - updates_then
    stamp = _Stamp(last.saves + 1, updates, ranks_in_job())
    _last_stamps[anchor] = (stamp, counts.updates[0])
    return stamp


def _read(file: Path, weights_only: bool | None) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=weights_only)


def _stamp_of(saved: object) -> _Stamp | None:
    """Release dcp.4 wrote no stamp."""
    fields = getattr(saved, "_metadata", {}).get(_STAMP_KEY)
    return None if fields is None else _Stamp(**fields)


def _read_folder(folder: Path, weights_only: bool | None) -> tuple[Any, _Stamp | None]:
    """Return this rank's states, and rank 0's stamp. Warn if the files are not of one save."""
    first_file = folder / FILE.format(0)
    this_file = folder / FILE.format(this_rank())
    if this_file.exists() and not first_file.exists():
        # Each host may have a folder of its own.
        saved = _read(this_file, weights_only)
        return saved, _stamp_of(saved)
    first = _read(first_file, weights_only)
    stamp = _stamp_of(first)
    if this_rank() == 0:
        # Most launchers show only the output of rank 0, so it looks at every file.
        ranks = 0 if stamp is None else min(stamp.world_size, ranks_in_job())
        for file in (folder / FILE.format(rank) for rank in range(1, ranks)):
            if file.exists():
                _compare(first_file, stamp, file, _read(file, weights_only))
        return first, stamp
    # A larger job than the one that saved has ranks without a file, or with an older job's.
    if not this_file.exists() or (stamp is not None and this_rank() >= stamp.world_size):
        return first, stamp
    saved = _read(this_file, weights_only)
    _compare(first_file, stamp, this_file, saved)
    return saved, stamp


def _compare(first_file: Path, first_stamp: _Stamp | None, file: Path, saved: object) -> None:
    stamp = _stamp_of(saved)
    if stamp is None or first_stamp is None:
        is_other_save = stamp is not first_stamp
    else:
        is_other_job = stamp.world_size != first_stamp.world_size
        is_other_save = is_other_job or stamp.is_of_another_step(first_stamp)
    if is_other_save:
        warn_once(OTHER_STEPS, first_file, file.name)


def _give_states(layers: dict[str, LayerState], state_dict: Mapping[str, Any]) -> None:
    load = Load(has_weights=True, is_resume=True)
    for key, layer in layers.items():
        prefix = key.removesuffix(EXTRA_STATE)
        layer.set_name(prefix[:-1])
        names = [name for name, _ in layer.module.named_parameters(recurse=False)]
        if key not in state_dict:
            layer.note_load_without_state(load)
        elif layer.has_fp8_weights() and all(prefix + name in state_dict for name in names):
            # The framework has cast these weights with fresh scales, so they are loaded again.
            values = {name: state_dict[prefix + name] for name in (*names, EXTRA_STATE)}
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(layer.module, values, options=options)
        else:
            layer.module.set_extra_state(state_dict[key])
