"""Find the `_extra_state` values in a checkpoint, and tell ours from other libraries'."""

from __future__ import annotations

import dataclasses
import io

import torch

from ..format.forms import TENSOR_MAGIC, decode, to_tensor
from ..format.state import ExtraStateError, FP8State
from .checkpoint import Checkpoint, CommandError, is_extra_state, leaves, name_of
from .tensors import is_tensor, materialized

# Every state of ours holds one of these, as a key or among its bytes.
_MARKS = ("scale_fwd", "scale_bwd", "may_differ", "extra_fp8_variables", "transformer_engine")
_SHORTEST_STATE = 640


@dataclasses.dataclass
class Saved:
    """One `_extra_state` value."""

    # The form of the state, or "none", "foreign" or "unreadable".
    format: str
    value: object = None
    state: FP8State | None = None
    error: str | None = None

    def fingerprint(self) -> bytes:
        """What is equal for ranks whose states agree."""
        state = self.state and dataclasses.replace(self.state, rank=None, per_rank=False)
        return to_tensor(state).numpy().tobytes()


def values_in(content: object) -> dict[str, object]:
    """Every state, tensor and other value, by its name."""
    found = leaves(content, lambda key, value: is_extra_state(key) or is_tensor(value))
    values: dict[str, object] = {}
    for keys, value in found:
        name = name_of(keys)
        if name in values and is_extra_state(name):
            raise CommandError(f"Two states have the name {name}. Rename one of their keys.")
        values[name] = value
    return values


def read_state(name: str, stored: object) -> Saved:
    try:
        value = materialized(name, stored)
    except CommandError as error:
        return Saved("unreadable", error=str(error))
    try:
        state = decode(value)
    # A pickle that the user trusts may import what is not installed, or what needs a GPU driver.
    except (ExtraStateError, ImportError) as error:
        return Saved("unreadable", error=str(error)) if _is_ours(value) else Saved("foreign")
    return Saved("none" if state is None else _format_of(value), value, state)


def job_size(checkpoint: Checkpoint) -> int | None:
    """The number of ranks in the job that saved it, if its state says. Stock's does not."""
    for name, value in values_in(checkpoint.content).items():
        if is_extra_state(name) and (state := read_state(name, value).state):
            return None if state.module is None else state.world_size
    return None


def _is_ours(value: object) -> bool:
    """Whether a value that did not decode is damaged FP8 state, and not another library's."""
    if isinstance(value, (tuple, list)):
        return len(value) == 2 and isinstance(value[1], dict) and _is_ours(value[1])
    if isinstance(value, dict):
        return any(mark in value for mark in _MARKS)
    if isinstance(value, torch.Tensor):
        data = value[: 2**20].to(torch.uint8).numpy().tobytes() if value.ndim == 1 else b""
    else:
        data = value.getvalue() if isinstance(value, io.BytesIO) else b""
    # A write that was lost leaves zeros.
    if len(data) > _SHORTEST_STATE and not any(data):
        return isinstance(value, torch.Tensor) and value.dtype == torch.uint8
    return TENSOR_MAGIC[1:-2] in data or any(mark.encode() in data for mark in _MARKS)


def _format_of(value: object) -> str:
    if isinstance(value, io.BytesIO):
        return "BytesIO"
    if isinstance(value, torch.Tensor):
        return "tensor" if value.flatten()[0] == TENSOR_MAGIC[0] else "pickle"
    return "dict"
