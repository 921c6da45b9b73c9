"""The FP8 states of single ranks: the one item that holds a rank's, and the merge of several.

With a key for each layer and each rank, DCP's planning would grow with their product. So a rank's
item is one ``uint8`` tensor: a magic number, a line of JSON with the name and the size of each
state, and then the states' bytes.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping

import numpy as np
import torch

from .layout import Layout, without_suffix
from .state import FP8State, damaged, merge

_MAGIC = b"\0TERANK\n"


def pack(states: Mapping[str, torch.Tensor], named_after: str) -> torch.Tensor:
    """The item for a rank's states.

    Args:
        states: The bytes of each state, by its key in the checkpoint.
        named_after: The key that the item is stored under, without its suffix. Names are kept
            relative to it, so that they still fit when a prefix has been added to every key, or
            taken off.
    """
    prefix = os.path.commonprefix([named_after, *states])
    prefix = prefix[: prefix.rfind(".") + 1]
    sizes = {key.removeprefix(prefix): len(state) for key, state in states.items()}
    header = json.dumps({"key": named_after.removeprefix(prefix), "sizes": sizes})
    parts = [state.numpy(force=True).tobytes() for state in states.values()]
    data = bytearray().join([_MAGIC, header.encode(), b"\n", *parts])
    return torch.frombuffer(data, dtype=torch.uint8)


def unpack(item: torch.Tensor, stored_key: str) -> dict[str, torch.Tensor]:
    """Undo `pack` for the item that was found under a key. The states are views of one copy."""
    data = item.to(torch.uint8).numpy(force=True).tobytes()
    try:
        if not data.startswith(_MAGIC):
            raise ValueError("no magic number")
        start = data.index(b"\n", len(_MAGIC)) + 1
        header = json.loads(data[len(_MAGIC) : start])
        prefix = without_suffix(stored_key)[0].removesuffix(header["key"])
        content = torch.from_numpy(np.frombuffer(data, np.uint8, offset=start).copy())
        states = content.split(list(header["sizes"].values()))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(f"{stored_key!r} is truncated, or does not match its header") from error
    return {prefix + name: state for name, state in zip(header["sizes"], states)}


class MergedState:
    """One state for a job with other ranks. Copies are added singly, as there may be thousands."""

    def __init__(self) -> None:
        self._merged: FP8State | None = None
        self._has_empty_copy = False
        self._has_agreed_copy = False
        self._has_other_values = False

    def add(self, copy: FP8State | None) -> None:
        """Merge one rank's state, or None for a rank on which the layer had none."""
        if copy is None:
            self._has_empty_copy = True
            return
        self._has_agreed_copy |= not copy.may_differ
        earlier = self._merged
        self._merged = copy if earlier is None else merge(earlier, copy)
        if earlier is not None and not self._has_other_values:
            self._has_other_values = not _have_equal_values(earlier, copy)

    @property
    def differed(self) -> bool:
        """Whether the copies were not all the same."""
        return self._merged is not None and (self._has_other_values or self._has_empty_copy)

    def result(self, layout: Layout) -> FP8State | None:
        """The merged state of the copies in a checkpoint with this layout."""
        if self._merged is None:
            return None
        # A rank without states of its own held the state that all agreed on, or did not save.
        is_complete = layout.has_every_rank or self._has_agreed_copy
        # Copies that differed have their own warning, so the layer need not give another.
        return dataclasses.replace(self._merged, rank=None, per_rank=is_complete or self.differed)


def _have_equal_values(one: FP8State, other: FP8State) -> bool:
    pairs = zip(one.tensors.values(), other.tensors.values())
    return all(np.array_equal(a.numpy(), b.numpy(), equal_nan=True) for a, b in pairs)
