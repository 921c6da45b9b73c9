"""Refuse to save tensor-parallel shards as if they were copies.

Transformer Engine's tensor-parallel weights are plain tensors. DCP takes the tensors that several
ranks offer under one key for copies, and keeps one.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from ..state import ExtraStateError, InexactResumeWarning
from ..weights.tensors import is_quantized, local, sample

# Every rank sends them to the coordinator.
_VALUES_COMPARED = 16
# Above FP8's rounding, which sets copies apart if their ranks have different scales.
_LARGEST_DISTANCE_OF_COPIES = 0.25

# For each key and position in a device mesh: whether the tensor is in FP8, and some of its values.
Samples = dict[tuple[str, tuple[int, ...]], tuple[bool, bytes]]


def sample_shared_weights(
    state_dict: dict[str, Any], state_keys: Collection[str], ranks: int
) -> Samples:
    """Sample the matrices of our modules and of optimizers that other ranks may offer as well."""
    modules, samples = {key.rpartition(".")[0] for key in state_keys}, {}
    for key, value in state_dict.items() if modules else ():
        if key.rpartition(".")[0] not in modules and "state" not in key.split("."):
            continue
        if not _is_matrix(value):
            continue
        position: tuple[int, ...] = ()
        if isinstance(value, DTensor):
            coordinate = value.device_mesh.get_coordinate() or ()
            position = tuple(
                n for n, p in zip(coordinate, value.placements) if not p.is_replicate()
            )
            has_copies = len(position) < value.device_mesh.ndim and is_quantized(local(value))
            if value.device_mesh.size() == ranks and not has_copies:
                continue
        if local(value).numel() and not local(value).is_meta:
            values = sample(local(value), _VALUES_COMPARED).cpu().numpy().tobytes()
            samples[key, position] = is_quantized(local(value)), values
    return samples


def _is_matrix(value: Any) -> bool:
    # Any other subclass tells DCP of its shards in its own way.
    is_known = type(value) in (torch.Tensor, torch.nn.Parameter, DTensor) or is_quantized(value)
    return is_known and value.dim() >= 2 and value.is_floating_point()


def check_copies_agree(samples_of_ranks: list[Samples]) -> None:
    """Called on the coordinator."""
    first: Samples = {}
    rounded = None
    for samples in samples_of_ranks:
        for place, (is_fp8, values) in samples.items():
            other = first.setdefault(place, (is_fp8, values))[1]
            if values != other and not _are_close(values, other):
                raise ExtraStateError(
                    f"Cannot save {place[0]!r}: ranks hold different values under this one key, as"
                    " with tensor-parallel or expert shards, and DCP would keep only one rank's."
                    " Put each rank's model and optimizer state under a key of its own, as in"
                    ' {f"tp{tp_rank}": {"model": ..., "optimizer": ...}}.'
                )
            if values != other and is_fp8:
                rounded = place[0]
    if rounded:
        warnings.warn(
            f"The copies of FP8 weights such as {rounded!r} were cast with different scales, and"
            " only one is saved, so this checkpoint will not resume exactly. Reduce amaxes over all"
            " the ranks that hold a copy.",
            InexactResumeWarning,
            stacklevel=1,
        )


def _are_close(first: bytes, second: bytes) -> bool:
    if len(first) != len(second):
        return False
    one, other = (np.frombuffer(values, np.float32) for values in (first, second))
    return not np.linalg.norm(one - other) > _LARGEST_DISTANCE_OF_COPIES * np.linalg.norm(one)
