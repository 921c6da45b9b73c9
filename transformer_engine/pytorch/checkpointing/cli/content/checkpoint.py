"""A checkpoint of any kind, whose tensors are still on disk."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from ...format.layout import EXTRA_STATE, Layout, with_suffix
from ..errors import CommandError
from ..locations import Location
from .tensors import is_tensor
from .tree import edited, is_extra_state, leaves, name_of


@dataclasses.dataclass
class RankItem:
    """The FP8 states of one rank, which a checkpoint packs under one key."""

    rank: int
    # The suffix of that key.
    suffix: str
    # The bytes of each state, by its dotted name.
    states: dict[str, torch.Tensor]
    # Why it could not be unpacked.
    error: str | None = None


@dataclasses.dataclass
class Checkpoint:
    """What the readers in `files/` return. Editing it changes nothing on disk."""

    # "DCP", "torch.save" or "safetensors".
    kind: str
    path: Location
    content: object
    # The files that hold the content, with their index.
    files: list[Location]
    # The number of ranks that have left a file.
    ranks: int = 1
    from_megatron: bool = False
    # The models, if a folder holds several. Their names are the content's keys.
    models: Mapping[str, Checkpoint] = dataclasses.field(default_factory=dict)
    # The metadata of safetensors files: each key, and the values that the files give it.
    metadata: Mapping[str, set[str]] = dataclasses.field(default_factory=dict)
    # Sentences on what the files may lack, where they cannot tell.
    doubts: list[str] = dataclasses.field(default_factory=list)
    # These are taken out of the content when the checkpoint is opened.
    rank_items: list[RankItem] = dataclasses.field(default_factory=list)
    # The notes on ranks in DCP's metadata, which `layout.py` describes.
    layout_notes: dict[str, object] = dataclasses.field(default_factory=dict)

    def layout(self) -> Layout:
        """Which keys belong to single ranks."""
        item_keys = [with_suffix(EXTRA_STATE, item.suffix) for item in self.rank_items]
        return Layout.read([*self.values(), *item_keys], self.layout_notes)

    def named_values(self) -> list[tuple[str, object]]:
        """Every state, tensor and other value with its dotted name, which two may share."""
        found = leaves(self.content, lambda key, value: is_extra_state(key) or is_tensor(value))
        return [(name_of(keys), value) for keys, value in found]

    def values(self) -> dict[str, object]:
        """Every state, tensor and other value, by its dotted name."""
        values: dict[str, object] = {}
        for name, value in self.named_values():
            if name in values and is_extra_state(name):
                raise CommandError(f"Two states have the name {name}. Rename one of their keys.")
            values[name] = value
        return values

    def edit(self, changes: Mapping[str, object], cut_suffix: str = "") -> None:
        """Put new values, or `REMOVED`, under some dotted names, and cut a suffix from all keys."""
        self.content = edited(self.content, changes, cut_suffix)
