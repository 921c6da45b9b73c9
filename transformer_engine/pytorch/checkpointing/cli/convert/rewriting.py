"""What `convert` changes in a checkpoint's FP8 state and FP8 weights."""

from __future__ import annotations

import torch

from ...format.forms import no_state, to_pickle, to_tensor
from ...format.state import ALL_KEYS, FP8State
from ..content import fp8_tensors
from ..content.checkpoint import Checkpoint
from ..content.fp8_chunks import is_stored_in_fp8, joined_in_fp8
from ..content.notes import Notes
from ..content.ranks import values_by_rank
from ..content.slots import is_operation, product_count
from ..content.states import Saved, other_ranks, read_sound_state, read_state
from ..content.tensors import LazyTensor, as_lazy, reading
from ..content.tree import REMOVED, is_extra_state, leaves


def drop_state(checkpoint: Checkpoint, notes: Notes) -> None:
    """Remove every FP8 state, even a damaged one."""
    changes = {}
    for key, value in checkpoint.values().items():
        if not is_extra_state(key):
            continue
        if read_state(key, value).format == "foreign":
            notes.add("Entries kept, as they are not Transformer Engine's: {}.", key)
        else:
            notes.add("Entries of FP8 state dropped: {}.", key)
            changes[key] = REMOVED
    checkpoint.edit(changes)
    checkpoint.rank_items = []


def rewrite_state(checkpoint: Checkpoint, for_stock: bool, notes: Notes) -> None:
    """Put every FP8 state into the tensor form, or into the form that stock loads."""
    values = checkpoint.values()
    with_copies = values_by_rank(checkpoint)
    changes = {}
    for key in filter(is_extra_state, values):
        saved = read_sound_state(checkpoint, key, values[key])
        if _is_from_other_code(saved):
            notes.add("Entries left as they are, as other code has written them: {}.", key)
        elif saved.state is None:
            changes[key] = values[key] if saved.value is None else no_state()
        else:
            is_only_copy = "@rank" not in key and key not in with_copies
            if is_only_copy and saved.state.module is None:
                _record_stocks_ranks(checkpoint, key, saved.state, notes)
            changes[key] = _for_stock(key, saved, notes) if for_stock else to_tensor(saved.state)
            form = "stock's form" if for_stock else "the tensor form"
            notes.add(f"States written in {form}: {{}}.", key)
    checkpoint.edit(changes)


def _is_from_other_code(saved: Saved) -> bool:
    """Whether it is another library's state, or ours with keys that a subclass has added."""
    fields = saved.value
    if saved.format == "dict" and isinstance(fields, (tuple, list)):
        fields = fields[1]
    has_other_keys = isinstance(fields, dict) and bool(fields.keys() - ALL_KEYS)
    return saved.format == "foreign" or has_other_keys


def _record_stocks_ranks(checkpoint: Checkpoint, key: str, state: FP8State, notes: Notes) -> None:
    """A load takes stock's state to be from a job like its own, but our forms give a number."""
    lost, _ = other_ranks(state, checkpoint)
    state.world_size = max(state.world_size, checkpoint.ranks)
    if lost:
        notes.add("States that may have differed between ranks, of which stock kept one: {}.", key)


def _for_stock(key: str, saved: Saved, notes: Notes) -> torch.Tensor:
    state = saved.state
    assert state is not None
    is_up_to_date = state.missed_updates == (0, 0)
    if saved.format == "pickle" and is_up_to_date:
        # It holds the recipe itself, with any functions.
        return torch.as_tensor(saved.value, dtype=torch.uint8)
    is_delayed = state.recipe["name"] == "DelayedScaling"
    if not (is_delayed and is_up_to_date) or state.discarded or state.is_copy:
        notes.add(
            "States that stock does not resume exactly, as they are of idle modules or of another"
            " recipe than DelayedScaling: {}.",
            key,
        )
    return to_pickle(state, None if is_operation(state) else product_count(state))


def rewrite_weights(checkpoint: Checkpoint, keep_fp8: bool, remark: str, notes: Notes) -> None:
    """Make each FP8 weight one tensor, which is a plain one unless it can be kept.

    `remark` follows the sentence that names the dequantized weights.
    """
    changes: dict[str, object] = {}
    for key, value in checkpoint.values().items():
        name = f"{key} in {checkpoint.path}"
        with reading(name):
            if isinstance(value, LazyTensor):
                if checkpoint.kind != "DCP" or not is_stored_in_fp8(value):
                    continue
                if keep_fp8 and (joined := joined_in_fp8(value)):
                    changes[key] = joined
                    continue
                # A format that cannot be dequantized is refused before hours have gone by.
                as_lazy(name, value.filled_chunks()[0].read())
            elif keep_fp8 or not _holds_fp8(value):
                continue
            else:
                changes[key] = as_lazy(name, value)
        notes.add(f"FP8 weights dequantized: {{}}.{remark}", key)
    checkpoint.edit(changes)


def _holds_fp8(value: object) -> bool:
    """Whether a value is an FP8 weight, or a tensor around one, such as a DTensor."""
    inside = leaves([value], lambda _, part: fp8_tensors.is_quantized(part))
    return any(fp8_tensors.is_quantized(part) for _, part in inside)
