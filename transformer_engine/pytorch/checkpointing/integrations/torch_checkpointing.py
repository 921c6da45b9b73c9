"""Have the `torch_checkpointing` package, which torchtitan can save with, load FP8 state.

That package uses no DCP planner. Each rank saves its state dict in a file of its own. If any shape
in a load differs from the saved one, it reads only where the two overlap, and a new layer's entry
is empty. So its resharder is kept away from entries, which get their bytes from a rank's file.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..format.forms import is_tensor_form
from ..format.layout import EXTRA_STATE
from ..format.state import this_rank
from ..state_dict.entry import Entry
from ..state_dict.walker import walk

_MODULE = "torch_checkpointing.default_resharder"
# The keys that lead to a value in a nested state dict.
Keys = tuple[str | int, ...]


def extend_if_imported() -> None:
    """Extend the package's resharder once, if the job uses it. Call it before any load."""
    resharder = getattr(sys.modules.get(_MODULE), "DefaultResharder", None)
    if resharder is not None:
        _extend(resharder)


@functools.cache
def _extend(resharder: Any) -> None:
    from torch_checkpointing.checkpoint_reader import CheckpointReader

    read = CheckpointReader.read
    should_reshard = resharder.should_reshard
    load = resharder.load
    signature = inspect.signature(load)

    @functools.wraps(read)
    def read_into_entries(
        self: Any, path: Any, checkpoint_info: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for item in checkpoint_info.checkpoint_items.values():
            _make_entries(item.value)
        return read(self, path, checkpoint_info, *args, **kwargs)

    @functools.wraps(should_reshard)
    def should_reshard_weights(self: Any, source_metadata: Any, target_metadata: Any) -> bool:
        # Without resharding, each entry is given its rank's bytes by `copy_`, whatever their size.
        if target_metadata is not None:
            target_metadata = {k: v for k, v in target_metadata.items() if not _is_state_key(k)}
        return should_reshard(self, source_metadata, target_metadata)

    @functools.wraps(load)
    def load_entries_whole(*args: Any, **kwargs: Any) -> list[Keys]:
        return _load(load, signature.bind(*args, **kwargs).arguments)

    CheckpointReader.read = read_into_entries
    resharder.should_reshard = should_reshard_weights
    resharder.load = load_entries_whole


def _make_entries(state_dict: object) -> None:
    """torchtitan prepares a load as it does a save, which leaves plain tensors that cannot grow."""
    for node in walk(state_dict, containers=(dict,)):
        for key, value in node.leaves.items():
            is_bytes = type(value) is torch.Tensor and value.dtype == torch.uint8
            if is_bytes and value.dim() == 1 and _is_state_key((key,)):
                if not value.numel() or is_tensor_form(value):
                    node.content[key] = value.as_subclass(Entry)


def _is_state_key(keys: Keys) -> bool:
    return bool(keys) and str(keys[-1]).endswith(EXTRA_STATE)


def _value_at(state_dict: Any, keys: Sequence[str | int]) -> Any:
    for key in keys:
        state_dict = state_dict[key]
    return state_dict


def _load(original: Callable[..., list[Keys]], arguments: dict[str, Any]) -> list[Keys]:
    """Let the resharder load all but the entries, and then read those."""
    from torch_checkpointing.storage.torch_serialization import load_torch_serialized_from_storage

    entries_by_file = _entries_by_file(arguments)
    entries = {keys for in_file in entries_by_file.values() for keys in in_file}
    others = {k: v for k, v in arguments["target_metadata"].items() if k not in entries}
    unhandled = original(**arguments | {"target_metadata": others})
    for file, in_file in entries_by_file.items():
        saved = load_torch_serialized_from_storage(file, arguments["storage"], map_location="cpu")
        for keys in in_file:
            entry: torch.Tensor = _value_at(arguments["target"], keys)
            entry.copy_(_value_at(saved, keys))
    return unhandled


def _entries_by_file(arguments: dict[str, Any]) -> dict[Path, list[Keys]]:
    """Choose a file for each entry that the checkpoint has: this rank's, or else the first."""
    from torch_checkpointing.checkpoint_layout import TorchSerialization

    source = arguments["source_metadata"]
    entries = defaultdict(list)
    for keys in filter(_is_state_key, arguments["target_metadata"]):
        groups = source.nested_path_to_metadata.get(keys, [])
        ranks = {rank for group in groups for rank in group.ranks}
        if not ranks or not isinstance(_value_at(arguments["target"], keys), Entry):
            continue
        rank = this_rank() if this_rank() in ranks else min(ranks)
        layout = source.get_layout_info(rank, arguments["item_key"])
        if isinstance(layout.serialization_format, TorchSerialization):
            entries[arguments["source_path"] / layout.file_path].append(keys)
    return entries
