"""Make the one FP8 state in a gathered state dict suit every rank, where that can be done."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..format.forms import decode, to_tensor
from ..format.state import ExtraStateError, FP8State, ranks_in_job
from ..state_dict.entry import Entry, entry_in, link_of


class _Summary(NamedTuple):
    """What the ranks compare of a state."""

    # Of all but row 0 of the histories. It is None if the ranks have not agreed on that.
    checksum: int | None
    # By the key of each history: row 0, whose amaxes have not been reduced yet.
    waiting: dict[str, list[float]]


def with_every_ranks_amaxes(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Give each state of a state dict that is being gathered the amaxes that wait on other ranks.

    The next update would take their maximum anyway, so such a state resumes exactly on any rank.
    Only the ranks that hold shards of the same weights are asked. They all come to the gather,
    which the other replicas under HSDP need not do.
    """
    sharded = _most_widely_sharded(state_dict)
    if sharded is None or all(entry_in(value) is None for value in state_dict.values()):
        return state_dict
    states = _states_that_may_differ(state_dict)
    summaries = {key: _summary(state) for key, state in states.items()}
    for group in _shard_groups(sharded):
        everyone: list[Any] = [None] * group.size()
        dist.all_gather_object(everyone, summaries, group)
        summaries = {key: _joined([each.get(key) for each in everyone]) for key in summaries}

    entries = {}
    for key, state in states.items():
        summary = summaries[key]
        is_complete = _shard_count(sharded) == ranks_in_job()
        is_complete = is_complete or _is_same_on_replicas(state_dict[key], summary)
        if summary.checksum is not None and state.recipe.get("reduce_amax") and is_complete:
            for name, amaxes in summary.waiting.items():
                state.tensors[name][0] = torch.tensor(amaxes, device="cpu")
            entries[key] = to_tensor(dataclasses.replace(state, per_rank=True)).as_subclass(Entry)
    return state_dict | entries


def _most_widely_sharded(state_dict: Mapping[str, object]) -> DTensor | None:
    """A weight whose mesh has every rank of the job. With a smaller one, some state is unknown."""
    tensors = (value for value in state_dict.values() if isinstance(value, DTensor))
    spanning = (tensor for tensor in tensors if 1 < tensor.device_mesh.size() == ranks_in_job())
    return max(spanning, key=_shard_count, default=None)


def _shard_dims(tensor: DTensor) -> list[int]:
    return [dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def _shard_count(tensor: DTensor) -> int:
    return torch.Size(tensor.device_mesh.size(dim) for dim in _shard_dims(tensor)).numel()


def _shard_groups(tensor: DTensor) -> list[dist.ProcessGroup]:
    return [tensor.device_mesh.get_group(dim) for dim in _shard_dims(tensor)]


def _states_that_may_differ(state_dict: Mapping[str, object]) -> dict[str, FP8State]:
    states = {}
    for key, value in state_dict.items():
        entry = entry_in(value)
        if entry is None or not entry.te_origin.is_only_fp8_state:
            continue
        try:
            state = decode(value)
        except ExtraStateError:
            # This rank must still come to the collective, and the load will name the damage.
            continue
        if state and state.may_differ:
            states[key] = state
    return states


def _summary(state: FP8State) -> _Summary:
    checksum = 0
    waiting = {}
    for name, tensor in state.tensors.items():
        settled = tensor
        if tensor.dim() == 2:
            waiting[name] = tensor[0].tolist()
            settled = tensor[1:]
        checksum = zlib.crc32(settled.numpy().tobytes(), checksum)
    return _Summary(checksum, waiting)


def _joined(summaries: list[Any]) -> _Summary:
    if None in summaries or len({summary.checksum for summary in summaries}) > 1:
        return _Summary(None, {})
    waiting = {}
    for name in summaries[0].waiting:
        rows = torch.tensor([summary.waiting[name] for summary in summaries], device="cpu")
        waiting[name] = rows.amax(dim=0).tolist()
    return _Summary(summaries[0].checksum, waiting)


def _is_same_on_replicas(value: object, summary: _Summary) -> bool:
    """Whether only the amaxes of FP8 weights wait, which every replica has alike."""
    link = link_of(value)
    if link is None or summary.checksum is None:
        return False
    layer = link.module()._fp8_state()
    groups = [meta.get("fp8_group") for meta in layer.metas()]
    reduces_over_the_job = all(group is None or group.size() == ranks_in_job() for group in groups)
    # Each matrix product has a slot for its input, then its weight, and in a module its output.
    slots_per_product = 2 if layer.kind.startswith("ops.") else 3
    forward = summary.waiting.get("amax_history_fwd", [])
    others = [amax for slot, amax in enumerate(forward) if slot % slots_per_product != 1]
    others += summary.waiting.get("amax_history_bwd", [])
    return layer.has_fp8_weights() and reduces_over_the_job and not any(others)
