"""The content of a checkpoint as safetensors holds it: plain tensors, by their dotted names."""

from __future__ import annotations

import collections

from ..content.checkpoint import Checkpoint
from ..content.notes import Notes
from ..content.tensors import LazyTensor, as_lazy, is_tensor, reading
from ..content.tree import Keys, is_extra_state, leaves, name_of
from ..errors import CommandError
from ..files.safetensors_files import can_hold


def plain_tensors(checkpoint: Checkpoint, notes: Notes) -> dict[str, LazyTensor]:
    """Every tensor. The other values are left out, and named in the notes."""
    tensors = {}
    path = checkpoint.path
    for keys, value in leaves(checkpoint.content, lambda _, value: is_tensor(value)):
        key = name_of(keys)
        if not is_tensor(value):
            notes.add("Values left out, as safetensors holds only tensors: {}.", key)
            continue
        if key in tensors:
            raise CommandError(f"{path} has two values named {key}: choose one with --only.")
        with reading(f"{key} in {path}"):
            tensors[key] = as_lazy(f"{key} in {path}", value)
        if not can_hold(tensors[key].dtype):
            raise CommandError(
                f"{key} in {path} is {tensors[key].dtype}, which safetensors cannot hold: name a"
                " destination that ends in .pt, or leave it out with --only."
            )
    if not tensors:
        raise CommandError(f"{path} has no tensors there, and safetensors holds nothing else.")
    return tensors


def check_weights_at_top(checkpoint: Checkpoint, prefix: str | None) -> None:
    """Refuse weights in a nested dict. `prefix` is what --only has already taken off.

    from_pretrained would find none under their names, and initialise the model at random.
    """
    names_in: dict[Keys, list[str]] = collections.defaultdict(list)
    found = leaves(checkpoint.content, lambda key, value: is_extra_state(key) or is_tensor(value))
    for keys, value in found:
        if is_tensor(value):
            names_in[keys[:-1]].append(name_of(keys[-1:]))
    place = max(names_in, key=lambda keys: _likelihood(keys, len(names_in[keys])), default=())
    if not place:
        return
    only = name_of((prefix.removesuffix("."), *place) if prefix else place)
    advice = f"pass --only {only}"
    first, *others = {name.partition(".")[0] for name in names_in[place]}
    if not others and first not in names_in[place]:
        advice += f", or --only {only}.{first} if a wrapper holds the model as {first}"
    raise CommandError(
        f"{checkpoint.path} has its weights in a nested dict, where from_pretrained would not find"
        f" them: {advice}."
    )


def _likelihood(keys: Keys, tensor_count: int) -> tuple[bool, bool, int, bool]:
    """What to sort dicts by, so that the one with the model's weights comes last."""
    is_optimizers = "state" in keys[-2:-1]
    has_usual_name = name_of(keys[-1:]) in ("state_dict", "model", "module")
    return not is_optimizers, has_usual_name, tensor_count, bool(keys)
