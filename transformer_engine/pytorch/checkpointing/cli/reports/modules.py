"""Each module's FP8 states: one for every rank and tensor-parallel shard that has its own."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from ...format.layout import without_suffix
from ..content.checkpoint import Checkpoint
from ..content.states import Saved, module_of, read_state
from ..content.tree import is_extra_state
from ..files.state_files import state_files
from ..files.torch_files import open_torch_file
from ..locations import Location


@dataclasses.dataclass
class Copy:
    """One of a module's states, which is still on disk."""

    # Whose it is, such as "rank 3". It is empty for the one under the module's usual key.
    owner: str
    key: str
    stored: object
    # Whether some rank loads it that has no state of its own.
    is_shared: bool = False

    def read(self) -> Saved:
        return read_state(self.key, self.stored)


def modules_in(checkpoint: Checkpoint) -> dict[str, list[Copy]]:
    """The states of each module in a checkpoint, by the module's name."""
    modules = defaultdict(list)
    for copy in _copies(checkpoint):
        modules[module_of(copy.key)].append(copy)
    return dict(zip(_short_names(list(modules), checkpoint), modules.values()))


def modules_beside(folder: Location, prefix: str) -> dict[str, list[Copy]]:
    """The same for the files of `te.save_fp8_state`, with a prefix before each name."""
    modules = defaultdict(list)
    for rank, file in state_files(folder).items():
        for key, value in open_torch_file(file).values().items():
            if is_extra_state(key):
                modules[prefix + module_of(key)].append(Copy(f"rank {rank}", key, value))
    return dict(modules)


def _copies(checkpoint: Checkpoint) -> Iterator[Copy]:
    layout = checkpoint.layout()
    with_copies = {*layout.copies, *(key for item in checkpoint.rank_items for key in item.states)}
    for key, value in checkpoint.values().items():
        if not is_extra_state(key):
            continue
        suffix = without_suffix(key)[1]
        is_replaced = key in with_copies and layout.has_every_rank
        is_shared = not suffix.startswith("@rank") and not is_replaced
        yield Copy(suffix.removeprefix("@"), key, value, is_shared)
    for item in checkpoint.rank_items:
        for key, state in item.states.items():
            yield Copy(f"rank {item.rank}", key, state)


def _short_names(names: list[str], checkpoint: Checkpoint) -> list[str]:
    """In a folder of several models, the model's name stays in front only if that is needed."""
    if not checkpoint.models:
        return names
    models = [max(filter(name.startswith, checkpoint.models), key=len) for name in names]
    short = [name[len(model) + 1 :] for model, name in zip(models, names)]
    if len(set(short)) == len(short):
        return short
    return [f"{model}:{name}" for model, name in zip(models, short)]
