"""Make the content of a DCP folder what `torch.save` would have been given."""

from __future__ import annotations

import collections
import re

from ..content.checkpoint import Checkpoint
from ..content.tensors import materialized
from ..content.tree import Keys, LazyObject, is_extra_state, leaves, name_of
from ..files.torch_files import read_item
from ..locations import size_of

_INTEGER = re.compile(r"-?[0-9]+")


def restore_keys(value: object, keys: Keys = ()) -> list[str]:
    """DCP makes all keys strings, and omits empty dicts. Undo that for optimizers and schedulers.

    They would load it all the same, and then start anew or never change the learning rate.
    Returns the names of the other dicts that may have had integer keys.
    """
    names = []
    if isinstance(value, list):
        for index, item in enumerate(value):
            names += restore_keys(item, (*keys, index))
    elif isinstance(value, dict) and not (keys and is_extra_state(keys[-1])):
        _restore_optimizer(value)
        _restore_milestones(value)
        if any(map(_is_number, value)):
            names.append(name_of(keys) or "the top level")
        for key, item in value.items():
            names += restore_keys(item, (*keys, key))
    return names


def _restore_optimizer(holder: dict[object, object]) -> None:
    groups = leaves(materialized("param_groups", holder.get("param_groups")))
    numbers = {str(number): number for keys, number in groups if keys[1:2] == ("params",)}
    state = holder.get("state", {})
    if numbers and isinstance(state, dict):
        holder["state"] = {numbers.get(key, key): item for key, item in state.items()}


def _restore_milestones(holder: dict[object, object]) -> None:
    milestones = holder.get("milestones")
    if "last_epoch" in holder and isinstance(milestones, dict) and all(map(_is_number, milestones)):
        counts = {int(epoch): count for epoch, count in milestones.items()}
        holder["milestones"] = collections.Counter(counts)


def _is_number(key: object) -> bool:
    return isinstance(key, str) and _INTEGER.fullmatch(key) is not None


def merge_lightning_file(checkpoint: Checkpoint) -> list[str]:
    """Lightning keeps the step, loops and schedulers in meta.pt. Join them as its own tool does.

    Returns a sentence if there was such a file.
    """
    file = checkpoint.path / "meta.pt"
    content = checkpoint.content
    if not (file.is_file() and isinstance(content, dict)):
        return []
    rest = read_item(file, 0, size_of(file))
    if not isinstance(rest, dict) or rest.keys() & content.keys():
        return []
    # The Trainer has other keys in a file than in a folder. Fabric has the user's in both.
    if "pytorch-lightning_version" in rest:
        if "model" in content:
            content["state_dict"] = content.pop("model")
        optimizers: list[object] = []
        while (key := f"optimizer_{len(optimizers)}") in content:
            optimizers.append(content.pop(key))
        if optimizers:
            content["optimizer_states"] = optimizers
    content.update(rest)
    checkpoint.files.append(file)
    return ["Merged meta.pt into it, as Lightning's consolidation does."]


def read_objects(checkpoint: Checkpoint) -> None:
    """Read the values that DCP has pickled by themselves, which may hold FP8 weights too."""
    found = leaves(checkpoint.content)
    checkpoint.edit(
        {name_of(keys): value.read() for keys, value in found if isinstance(value, LazyObject)}
    )
