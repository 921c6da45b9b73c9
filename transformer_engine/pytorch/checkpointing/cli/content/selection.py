"""Keep only a part of a checkpoint, as --only asks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from ...format.layout import JOINED_KEY, LONE_SHARDS_KEY
from ...format.unpickling import Record
from ..errors import CommandError
from .checkpoint import Checkpoint
from .notes import examples
from .tensors import is_tensor
from .tree import first_names, part_under

Value = TypeVar("Value")


def has_part(checkpoint: Checkpoint, prefix: str) -> bool:
    """Whether there is a dict under a dotted name."""
    part = part_under(checkpoint.content, prefix.removesuffix("."))
    return isinstance(part, (dict, Record)) and not is_tensor(part)


def keep_only(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """Make what is under a dotted name the whole content. Returns the names of the rest."""
    prefix = prefix.removesuffix(".")
    if not has_part(checkpoint, prefix):
        raise CommandError(
            f"{checkpoint.path} has no dict under --only {prefix}: its keys start with"
            f" {examples(first_names(checkpoint.content))}."
        )
    for name, model in checkpoint.models.items():
        if f"{prefix}.".startswith(f"{name}."):
            checkpoint.files = model.files
            checkpoint.metadata = model.metadata
    rest = _names_outside(checkpoint, prefix)
    checkpoint.content = part_under(checkpoint.content, prefix)
    for item in checkpoint.rank_items:
        item.states = _under(prefix, item.states)
    checkpoint.rank_items = [item for item in checkpoint.rank_items if item.states or item.error]
    if lone_shards := checkpoint.layout().lone_shards:
        checkpoint.layout_notes[LONE_SHARDS_KEY] = _under(prefix, lone_shards)
    if joined := checkpoint.layout().joined:
        checkpoint.layout_notes[JOINED_KEY] = _under(prefix, joined)
    return rest


def _under(prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    return {
        name.removeprefix(f"{prefix}."): value
        for name, value in values.items()
        if name.startswith(f"{prefix}.")
    }


def _names_outside(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """Each name is cut after its first part that is not the prefix's."""
    names = []
    for name, _ in checkpoint.named_values():
        parts = name.split(".")
        for position, (part, wanted) in enumerate(zip(parts, prefix.split("."))):
            if part != wanted:
                names.append(".".join(parts[: position + 1]))
                break
    return list(dict.fromkeys(names))
