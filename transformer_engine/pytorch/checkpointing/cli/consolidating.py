"""Make the content of a DCP folder what `torch.save` would have been given."""

from __future__ import annotations

import collections
import re

from .checkpoint import Checkpoint, Keys, is_extra_state, leaves, name_of
from .tensors import materialized
from .torch_files import read_item

_INTEGER = re.compile(r"-?[0-9]+")


def restore_keys(value: object, keys: Keys = ()) -> list[str]:
    """DCP makes all keys strings, and omits empty dicts. Undo that for optimizers and schedulers.

    They would load it all the same, and then start anew or never change the learning rate.
    Returns the names of the other dicts that may have had integer keys.
    """
    if isinstance(value, list):
        return [name for n, item in enumerate(value) for name in restore_keys(item, (*keys, n))]
    if not isinstance(value, dict) or (keys and is_extra_state(keys[-1])):
        return []
    groups = leaves(materialized("param_groups", value.get("param_groups")))
    numbers = {str(n): n for place, n in groups if place[1:2] == ("params",)}
    if numbers and isinstance(state := value.get("state", {}), dict):
        value["state"] = {numbers.get(key, key): item for key, item in state.items()}
    milestones = value.get("milestones")
    if "last_epoch" in value and isinstance(milestones, dict) and all(map(_is_number, milestones)):
        value["milestones"] = collections.Counter({int(k): n for k, n in milestones.items()})
    names = [name_of(keys) or "the top level"] if any(map(_is_number, value)) else []
    return names + [n for key, item in value.items() for n in restore_keys(item, (*keys, key))]


def _is_number(key: object) -> bool:
    return isinstance(key, str) and _INTEGER.fullmatch(key) is not None


def merge_lightning_file(checkpoint: Checkpoint) -> list[str]:
    """Lightning keeps the step, loops and schedulers in meta.pt. Join them as its own tool does."""
    file, content = checkpoint.path / "meta.pt", checkpoint.content
    if not (file.is_file() and isinstance(content, dict)):
        return []
    rest = read_item(file, 0, file.stat().st_size)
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
