"""Delayed-scaling state as plain data: a dict, and the byte tensor that holds it in a state dict.

The tensor consists of a magic number, a padded line of JSON, the scales and amax histories as
little-endian FP32, and a CRC-32 of all that. Unlike the size of a pickle, its size depends only on
the module and on the length of the amax history, so a checkpoint can be loaded into it in place.
"""

from __future__ import annotations

import json
import warnings
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..common.recipe import DelayedScaling, Format
from .quantized_tensor import QuantizedTensor

_VERSION = 2
_MAGIC = b"\0TEFP8\r\n"  # No pickle starts with a zero byte.
_DIRECTIONS = ("fwd", "bwd")
_TENSOR_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
_PLAIN_KEYS = ("version", "recipe", "world_size", "may_differ", "same_on")
_SETTINGS = ("margin", "amax_history_len", "reduce_amax", "fp8_dpa", "fp8_mha")


class InexactResumeWarning(UserWarning):
    """A run that resumes from this checkpoint may differ from the run that saved it."""


def _rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def get_state(module: torch.nn.Module, meta: dict[str, Any], weights: slice) -> dict[str, Any]:
    """Copy FP8 metadata to the CPU. ``weights`` selects the forward scales of the weights."""
    buffers = {}
    for direction in _DIRECTIONS:
        if f"scaling_{direction}" in meta:
            buffers[f"scale_{direction}"] = meta[f"scaling_{direction}"].scale
            buffers[f"amax_history_{direction}"] = meta[f"scaling_{direction}"].amax_history

    # Use a single GPU-CPU transfer
    flat = torch.cat([buffer.flatten() for buffer in buffers.values()]).cpu()
    parts = flat.split([buffer.numel() for buffer in buffers.values()])
    tensors = {key: part.view(buffers[key].shape) for key, part in zip(buffers, parts)}

    # Row 0 of a history has not been reduced yet. The ranks agree there only on the amaxes
    # of weights, and not even on those if each has cast its own shard.
    unreduced = {key: value[0] != 0 for key, value in tensors.items() if value.dim() == 2}
    has_fp8_shards = any(
        isinstance(param, DTensor) and isinstance(param._local_tensor, QuantizedTensor)
        for param in module.parameters(recurse=False)
    )
    if "amax_history_fwd" in unreduced and not has_fp8_shards:
        unreduced["amax_history_fwd"][weights] = False
    recipe = meta["recipe"]
    is_reduced = recipe.reduce_amax and not any(row.any() for row in unreduced.values())
    same_on = _ranks_with_same_state(is_reduced, meta["fp8_group"])
    _, world_size = _rank_and_world_size()

    # Functions are not saved. The recipe of the next autocast provides them.
    settings = {name: getattr(recipe, name) for name in _SETTINGS}
    return {
        "version": _VERSION,
        "recipe": {"name": "DelayedScaling", "fp8_format": recipe.fp8_format.name, **settings},
        "world_size": world_size,
        "may_differ": len(same_on) < world_size,
        "same_on": (same_on.start, same_on.stop, same_on.step),
        **tensors,
    }


def _ranks_with_same_state(is_reduced: bool, group: dist.ProcessGroup | None) -> range:
    rank, world_size = _rank_and_world_size()
    if is_reduced and group is None:
        return range(world_size)
    ranks = sorted(dist.get_process_group_ranks(group)) if is_reduced else [rank]
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    evenly_spaced = range(ranks[0], ranks[-1] + 1, step)
    return evenly_spaced if list(evenly_spaced) == ranks else range(rank, rank + 1)


def is_state(value: Any) -> bool:
    """Whether a value is a state from ``get_state`` or ``pack``."""
    if isinstance(value, torch.Tensor):
        return value.dim() == 1 and value[: len(_MAGIC)].tolist() == list(_MAGIC)
    return isinstance(value, dict) and "version" in value and "may_differ" in value


def is_empty(value: Any) -> bool:
    """Whether a value is the extra state of a module that had no FP8 state."""
    return isinstance(value, torch.Tensor) and value.numel() == 0


def pack(state: Any) -> Any:
    """Turn a state into a byte tensor. Any other value, e.g. from a subclass, is returned as is."""
    if not isinstance(state, dict) or state.keys() - set(_TENSOR_KEYS) != set(_PLAIN_KEYS):
        return state
    header = {key: state[key] for key in _PLAIN_KEYS}
    header["shapes"] = {
        direction: state[f"amax_history_{direction}"].shape
        for direction in _DIRECTIONS
        if f"amax_history_{direction}" in state
    }
    header_size = 640 + 12 * len(state.get("scale_fwd", ()))  # With room for more keys
    data = bytearray(_MAGIC + json.dumps(header).encode().ljust(header_size - 1) + b"\n")
    for key in _TENSOR_KEYS:
        if key in state:
            data += state[key].numpy().astype("<f4").tobytes()
    data += zlib.crc32(data).to_bytes(4, "little")
    return torch.frombuffer(data, dtype=torch.uint8)


def _unpack(tensor: torch.Tensor, name: str) -> dict[str, Any]:
    data = tensor.to("cpu", torch.uint8).numpy().tobytes()
    if zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:]:
        raise RuntimeError(f"The FP8 state for {name} is damaged. Load another checkpoint.")
    header, _, floats = data[len(_MAGIC) : -4].partition(b"\n")
    state = json.loads(header)
    if state["version"] != _VERSION:
        return state
    values = torch.from_numpy(np.frombuffer(floats, "<f4").astype(np.float32))
    for direction, (length, count) in state.pop("shapes").items():
        state[f"scale_{direction}"] = values[:count]
        end = count + length * count
        state[f"amax_history_{direction}"] = values[count:end].view(length, count)
        values = values[end:]
    return state


def read(value: Any, name: str, counts: tuple[int, int] | None) -> tuple[dict, DelayedScaling]:
    """Return a state as a dict, and its recipe, if it fits the module with the class ``name``.

    ``counts`` is the module's number of forward and of backward scales, if it knows them yet.
    """
    state = _unpack(value, name) if isinstance(value, torch.Tensor) else value
    if state["version"] != _VERSION or state["recipe"]["name"] != "DelayedScaling":
        raise RuntimeError(
            f"The FP8 state for {name} is in a format that this version cannot read."
        )
    saved_counts = tuple(len(state.get(f"scale_{direction}", ())) for direction in _DIRECTIONS)
    if counts not in (None, saved_counts):
        raise RuntimeError(
            f"The FP8 state has {saved_counts} forward and backward scales, but {name} has"
            f" {counts}. It was saved by another kind of module."
        )

    rank, world_size = _rank_and_world_size()
    is_this_ranks = state["world_size"] == world_size and rank in range(*state.get("same_on", [0]))
    if state["may_differ"] and state["world_size"] > 1 and not is_this_ranks:
        warnings.warn(
            "FP8 scales and amaxes may have differed between the ranks that saved this checkpoint,"
            " and this rank is loading those of another. The run may not resume exactly. Reduce"
            " amaxes over all ranks and save right after a training step, or save each rank's"
            " state separately.",
            InexactResumeWarning,
            stacklevel=2,
        )

    settings = {key: state["recipe"][key] for key in _SETTINGS if key in state["recipe"]}
    return state, DelayedScaling(fp8_format=Format[state["recipe"]["fp8_format"]], **settings)


def set_state(meta: dict[str, Any], state: dict[str, Any] | None) -> None:
    """Copy a state into FP8 metadata, or restore the initial values if there is none."""
    # This must be in place, since the quantizers and the amax reduction refer to these buffers
    for direction in _DIRECTIONS:
        buffers = meta.get(f"scaling_{direction}")
        if buffers is None:
            continue
        if state is None:
            buffers.scale.fill_(1)
            buffers.amax_history.zero_()
        else:
            buffers.scale.copy_(state[f"scale_{direction}"])
            buffers.amax_history.copy_(state[f"amax_history_{direction}"])
