"""Find the values of two checkpoints that stand for the same thing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...format.state import FP8State
from ..content.checkpoint import Checkpoint
from ..content.fp8_tensors import Unsupported
from ..content.notes import Notes
from ..content.rank_items import check_rank_items
from ..content.ranks import MERGED_WITH_LOSS, merge_ranks, values_by_rank
from ..content.shards import JoinRules, join_shards, sum_terms, tensor_parallel_sizes
from ..content.states import module_of, read_sound_state
from ..content.tensors import as_lazy, is_tensor
from ..content.tree import LazyObject, is_extra_state, leaves, name_of
from ..errors import CommandError
from .differences import Difference

# In place of a value, it says that a checkpoint lacks the key.
ABSENT = object()


@dataclasses.dataclass
class State:
    """The FP8 state of a module, or None if it has none, as a value to compare."""

    state: FP8State | None


def align_ranks(one: Checkpoint, other: Checkpoint, rules: JoinRules) -> list[Difference]:
    """Where the two had other ranks, make whole what their ranks saved apart.

    Returns a difference for each state that cannot be merged without loss, as the other checkpoint
    then lacks something.
    """
    sides = {"A": one, "B": other}
    layouts = [checkpoint.layout() for checkpoint in sides.values()]
    has_same_shards = tensor_parallel_sizes(layouts[0]) == tensor_parallel_sizes(layouts[1])
    has_same_ranks = has_same_shards and layouts[0].world_size == layouts[1].world_size
    differences = []
    for side, checkpoint in sides.items():
        check_rank_items(checkpoint)
        notes = Notes()
        if layouts[0].terms != layouts[1].terms:
            sum_terms(checkpoint, notes)
        if not has_same_ranks:
            merge_ranks(checkpoint, notes)
        if not has_same_shards:
            join_shards(checkpoint, rules, notes)
        for module in dict.fromkeys(map(module_of, notes.names[MERGED_WITH_LOSS])):
            detail = f"the ranks of {side} differ, so their merged state is compared"
            differences.append(Difference(module, "slot", detail))
    return differences


def pairs(one: Checkpoint, other: Checkpoint) -> Iterator[tuple[str, object, object]]:
    """Each name, and its value in both. A value that differs between ranks has a name for each."""
    sides = [_by_name(one), _by_name(other)]
    world_size = max(checkpoint.layout().world_size or 1 for checkpoint in (one, other))
    for name in dict.fromkeys([*sides[0], *sides[1]]):
        by_rank = [side.get(name, {None: ABSENT}) for side in sides]
        ranks = sorted({rank for values in by_rank for rank in values if rank is not None})
        # The value under the plain key counts only if some rank has none of its own.
        owners = [*ranks, None] if len(ranks) < world_size else ranks
        seen = set()
        for rank in owners:
            pair = [values.get(rank, values.get(None, ABSENT)) for values in by_rank]
            if (id(pair[0]), id(pair[1])) not in seen:
                seen.add((id(pair[0]), id(pair[1])))
                yield name if rank is None else f"{name} (rank {rank})", pair[0], pair[1]


def _by_name(checkpoint: Checkpoint) -> dict[str, dict[int | None, object]]:
    """For each name: its value under None, and that of each rank that has its own."""
    stored_apart = {
        key for copies in checkpoint.layout().copies.values() for key in copies.values()
    }
    found: dict[str, dict[int | None, object]] = {}
    for key, stored in checkpoint.named_values():
        if key in stored_apart:
            continue
        for name, value in _opened(checkpoint, key, stored):
            # The parts of an object, or keys with dots in them, can give two values one name.
            while name in found:
                name += "'"
            found[name] = {None: value}
    for key, copies in values_by_rank(checkpoint).items():
        opened: dict[int, list[tuple[str, object]]] = {}
        for rank, stored in copies.items():
            if id(stored) not in opened:
                opened[id(stored)] = list(_opened(checkpoint, key, stored))
            for name, value in opened[id(stored)]:
                found.setdefault(name, {})[rank] = value
    return found


def _opened(checkpoint: Checkpoint, key: str, stored: object) -> Iterator[tuple[str, object]]:
    """A value as a state, or else taken apart as far as any format would take it apart."""
    if is_extra_state(key):
        saved = read_sound_state(checkpoint, key, stored)
        if saved.format != "foreign":
            yield key.replace("._extra_state", ""), State(saved.state)
            return
    for keys, value in leaves([stored], lambda _, value: is_tensor(value)):
        name = name_of((key, *keys[1:]))
        if isinstance(value, LazyObject):
            yield from _opened(checkpoint, name, value.read())
        elif is_tensor(value):
            yield from _tensors_in(checkpoint, name, value)
        # DCP saves nothing for an empty dict.
        elif not isinstance(value, (dict, list, tuple)):
            yield name, value


def _tensors_in(checkpoint: Checkpoint, name: str, value: object) -> list[tuple[str, object]]:
    """The tensor itself, or the plain tensors inside one that cannot be read, such as a DTensor."""
    try:
        return [(name, as_lazy(f"{name} in {checkpoint.path}", value))]
    except Unsupported as error:
        inside = leaves(value, lambda _, part: is_tensor(part))
        parts = [
            (name_of((name, *keys)), part) for keys, part in inside if keys and is_tensor(part)
        ]
        if not parts:
            raise CommandError(f"{name} in {checkpoint.path} {error}") from error
    return [found for part in parts for found in _tensors_in(checkpoint, *part)]
