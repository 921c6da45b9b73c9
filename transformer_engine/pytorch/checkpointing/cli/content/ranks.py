"""Values that differed between ranks: keep one rank's, or merge their FP8 states."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from ...format.forms import to_tensor
from ...format.layout import Layout
from ...format.rank_states import MergedState
from ...format.state import ExtraStateError, FP8State
from ..errors import CommandError
from .checkpoint import Checkpoint
from .notes import Notes
from .rank_items import check_rank_items
from .states import fingerprint, read_sound_state
from .tree import REMOVED, is_extra_state

MERGED_WITH_LOSS = (
    "States that differed between ranks: {}. They now hold the largest amaxes and the smallest"
    " scales, so a resume is not exact. --rank N keeps one rank's own."
)
_MERGED_WITHOUT_LOSS = (
    "States whose ranks differed only in amaxes that await a reduction: {}. They now hold its"
    " result, which loses nothing."
)


def values_by_rank(checkpoint: Checkpoint) -> dict[str, dict[int, object]]:
    """For each key that differs: the values of those ranks that do not load the key's own."""
    values = checkpoint.values()
    found = {
        key: {rank: values[stored] for rank, stored in copies.items()}
        for key, copies in checkpoint.layout().copies.items()
    }
    for item in checkpoint.rank_items:
        for key, state in item.states.items():
            found.setdefault(key, {})[item.rank] = state
    return found


def distinct(values: Iterable[object]) -> list[object]:
    """Each object once. Several ranks may share a key, which need not be read for each."""
    return list({id(value): value for value in values}.values())


def keep_rank(checkpoint: Checkpoint, rank: int, notes: Notes) -> None:
    """Leave this rank's value under each key for which the ranks have values of their own."""
    check_rank_items(checkpoint)
    layout = checkpoint.layout()
    if layout.world_size and not 0 <= rank < layout.world_size:
        raise CommandError(
            f"{checkpoint.path} has ranks 0 to {layout.world_size - 1}, and no --rank {rank}."
        )
    changes: dict[str, object] = {}
    for key, copies in values_by_rank(checkpoint).items():
        changes.update(dict.fromkeys(layout.copies.get(key, {}).values(), REMOVED))
        if rank in copies:
            changes[key] = copies[rank]
        notes.add(f"Keys that hold only the value of rank {rank}: {{}}.", key)
    checkpoint.edit(changes)
    checkpoint.rank_items = []


def merge_ranks(checkpoint: Checkpoint, notes: Notes) -> None:
    """Leave one FP8 state under each key, which suits every rank. Other tensors stay apart."""
    check_rank_items(checkpoint)
    values = checkpoint.values()
    layout = checkpoint.layout()
    changes: dict[str, object] = {}
    for key, copies in values_by_rank(checkpoint).items():
        if not is_extra_state(key) or key not in values:
            continue
        changes.update(dict.fromkeys(layout.copies.get(key, {}).values(), REMOVED))
        sources = distinct([values[key], *copies.values()])
        changes[key] = merged_state(checkpoint, key, sources, layout, notes)
    checkpoint.edit(changes)
    checkpoint.rank_items = []


def refuse_tensors_of_ranks(checkpoint: Checkpoint) -> None:
    """Stop if the ranks have kept different tensors under one key, which cannot be merged."""
    if keys := list(checkpoint.layout().copies):
        raise CommandError(
            f"{checkpoint.path} holds another {keys[0]} for each of several ranks, as under expert"
            " parallelism. Convert each rank by itself, with --rank N."
        )


def merged_state(
    checkpoint: Checkpoint, key: str, sources: Sequence[object], layout: Layout, notes: Notes
) -> object:
    """The value for a key that stands for all of `sources`, which are its ranks' states."""
    saved = [read_sound_state(checkpoint, key, source) for source in sources]
    if any(copy.format == "foreign" for copy in saved):
        notes.add("Entries of other libraries, of which one rank's is kept: {}.", key)
        return sources[0]
    states = [copy.state for copy in saved]
    merger = MergedState()
    try:
        for state in states:
            merger.add(state)
    except ExtraStateError as error:
        raise CommandError(f"{checkpoint.path} needs --rank N for {key}: {error}") from error
    merged = merger.result(layout)
    if merged is None:
        return sources[0]
    if len({state.weight_scale_inv for state in states if state}) > 1:
        # One rank's scale could clip another rank's part of the weight.
        merged.weight_scale_inv = None
    if merger.differed and layout.has_every_rank and _differ_only_in_waiting_amaxes(states):
        notes.add(_MERGED_WITHOUT_LOSS, key)
    elif merger.differed:
        # With this, a load warns too.
        merged.per_rank = False
        notes.add(MERGED_WITH_LOSS, key)
    return to_tensor(merged)


def _differ_only_in_waiting_amaxes(states: Sequence[FP8State | None]) -> bool:
    """The next update takes their maximum over all ranks, as a merge does."""
    fingerprints = set()
    for state in states:
        if state is None or not state.recipe.get("reduce_amax"):
            return False
        settled = {
            key: tensor[1:] if tensor.dim() == 2 else tensor
            for key, tensor in state.tensors.items()
        }
        fingerprints.add(fingerprint(dataclasses.replace(state, tensors=settled)))
    return len(fingerprints) == 1
