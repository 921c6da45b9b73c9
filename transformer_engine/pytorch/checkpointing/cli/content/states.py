"""Read the `_extra_state` values in a checkpoint, and tell ours from other libraries'."""

from __future__ import annotations

import dataclasses
import io

import torch

from ...format.forms import TENSOR_MAGIC, decode, to_tensor
from ...format.layout import without_suffix
from ...format.state import ExtraStateError, FP8State, slot_counts
from ..errors import CommandError, StorageError
from .checkpoint import Checkpoint
from .tensors import materialized
from .tree import is_extra_state

# Every state of ours holds one of these, as a key or among its bytes.
_MARKS = ("scale_fwd", "scale_bwd", "may_differ", "extra_fp8_variables", "transformer_engine")
_SHORTEST_STATE = 640
_SEARCHED_BYTES = 2**20


@dataclasses.dataclass
class Saved:
    """One `_extra_state` value."""

    # The form of the state, or "none", "foreign" or "unreadable".
    format: str
    value: object = None
    state: FP8State | None = None
    error: str | None = None


def fingerprint(state: FP8State | None) -> bytes:
    """Bytes that are equal for ranks whose states agree."""
    if state is not None:
        state = dataclasses.replace(state, rank=None, per_rank=False)
    return to_tensor(state).numpy().tobytes()


def module_of(key: str) -> str:
    """The name of the module that a state's key belongs to, without any suffix for ranks."""
    head, mark, tail = without_suffix(key)[0].rpartition("_extra_state")
    return (head + mark + tail.partition("@")[0]).removesuffix("._extra_state")


def read_state(name: str, stored: object) -> Saved:
    """Read and decode the value under a state's key. What is wrong with it is in the result."""
    try:
        value = materialized(name, stored)
    except StorageError:
        raise
    except CommandError as error:
        return Saved("unreadable", error=str(error))
    try:
        state = decode(value)
    # A pickle that the user trusts may import what is not installed, or what needs a GPU driver.
    except (ExtraStateError, ImportError) as error:
        return Saved("unreadable", error=str(error)) if _is_ours(value) else Saved("foreign")
    return Saved("none" if state is None else _format_of(value), value, state)


def read_sound_state(checkpoint: Checkpoint, name: str, stored: object) -> Saved:
    """`read_state` for work that cannot go on with a state that is unreadable."""
    saved = read_state(name, stored)
    if saved.error:
        raise CommandError(
            f"{checkpoint.path} has state that cannot be read, in {name}:"
            f" {saved.error.rstrip('.')}. To keep only the weights, convert it with --state drop."
        )
    return saved


def job_size(checkpoint: Checkpoint) -> int | None:
    """The number of ranks in the job that saved it, if its state says. Stock's does not."""
    for name, value in checkpoint.values().items():
        if is_extra_state(name) and (state := read_state(name, value).state):
            return None if state.module is None else state.world_size
    return None


def other_ranks(state: FP8State, checkpoint: Checkpoint) -> tuple[bool, bool]:
    """Where one copy was kept: whether others may be lost, and whether that cannot be told."""
    if state.per_rank:
        return False, False
    had_other_ranks = max(state.world_size, checkpoint.ranks) > 1
    if state.module is not None:
        return state.may_differ and had_other_ranks, False
    # Stock recorded neither its ranks nor what kind of weights the module had.
    weight_slots = range(1, slot_counts(state.tensors).get("fwd", 0), 3)
    differs = state.may_differ or state.has_waiting_amaxes(weight_slots)
    # One rank's DCP files are most likely from a job of one, but rank 0 may have saved alone.
    if differs and (checkpoint.kind != "DCP" or had_other_ranks):
        return True, False
    return False, differs or state.has_waiting_amaxes()


def _is_ours(value: object) -> bool:
    """Whether a value that did not decode is damaged FP8 state, and not another library's."""
    if isinstance(value, (tuple, list)):
        return len(value) == 2 and isinstance(value[1], dict) and _is_ours(value[1])
    if isinstance(value, dict):
        return any(mark in value for mark in _MARKS)
    data = _bytes_in(value)
    # A write that was lost leaves zeros.
    if len(data) > _SHORTEST_STATE and not any(data):
        return isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return TENSOR_MAGIC[1:-2] in data or any(mark.encode() in data for mark in _MARKS)


def _bytes_in(value: object) -> bytes:
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, torch.Tensor) and value.ndim == 1:
        return value[:_SEARCHED_BYTES].to(torch.uint8).numpy().tobytes()
    return b""


def _format_of(value: object) -> str:
    if isinstance(value, io.BytesIO):
        return "BytesIO"
    if isinstance(value, torch.Tensor):
        return "tensor" if value.flatten()[0] == TENSOR_MAGIC[0] else "pickle"
    return "dict"
