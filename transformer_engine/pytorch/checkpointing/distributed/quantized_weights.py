"""Save, stage, gather and broadcast quantized and grouped weights. `weight_load.py` loads them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from ...tensor.grouped_tensor import GroupedTensor
from ..layers import fp8_weights, weight_formats, weight_pieces
from ..layers.fp8_weights import finds_its_scale, is_quantized, local, shard_group
from ..layers.layer_state import living_layers
from ..layers.view import Layer
from ..warnings import ROUNDED_WEIGHTS, warn_once

_CPU = torch.device("cpu")


def for_saving(value: object) -> object:
    """Return what a save takes in place of a state dict's value, which is mostly that value.

    A stager takes a GroupedTensor for a plain tensor, and copies none of its values.
    """
    if not isinstance(value, torch.Tensor) or not isinstance(local(value), GroupedTensor):
        return value
    grouped: GroupedTensor = local(value)
    plain = grouped.cpu() if grouped.quantizer else grouped.rowwise_data.view(grouped.shape)
    if not isinstance(value, DTensor):
        return plain.detach()
    sharded = value.detach()
    sharded._local_tensor = plain.detach()  # type: ignore[attr-defined]
    return sharded


def part(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    """Return the region of this rank's tensor that is to be written as one chunk.

    A quantized tensor keeps its bytes and scales, unless the region cuts through a block of it.
    """
    if tuple(sizes) == tuple(tensor.shape):
        return tensor
    if not is_quantized(tensor):
        return weight_pieces.region(tensor, offsets, sizes)
    if weight_formats.is_known(tensor):
        if weight_formats.holds_whole_blocks(tensor, offsets, sizes):
            return weight_formats.copy_of_region(tensor, offsets, sizes, tensor.device)
    return weight_pieces.region(tensor.dequantize().detach(), offsets, sizes).clone()


def needs_own_staging(value: object) -> bool:
    """Whether `BlockingAsyncStager` would lose a value's scales. If so, use `staged`."""
    return is_quantized(value) and weight_formats.is_known(local(value))  # type: ignore[arg-type]


def staged(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy on the CPU of a quantized weight, sharded or not, with its scales."""
    shard = local(weight)
    copy = weight_formats.copy_of_region(shard, [0] * shard.dim(), shard.shape, _CPU)
    if isinstance(weight, DTensor):
        return DTensor(copy, weight._spec, requires_grad=False)
    return copy


def before_gather(state_dict: dict[str, object]) -> dict[str, object]:
    """Return the state dict to gather into a full one, which holds weights in high precision.

    It warns of the weights that a load cannot cast back to the same values. It is no collective.
    """
    for key, value in state_dict.items():
        is_sharded = isinstance(value, DTensor) and value.device_mesh.size() > 1
        if is_sharded and is_quantized(value):
            if not fp8_weights.survives_dequantizing(local(value)):  # type: ignore[arg-type]
                warn_once(ROUNDED_WEIGHTS, key, "a full state dict loses their scales")
    return state_dict


def needs_state_first(layers: Iterable[Layer]) -> bool:
    """Whether these layers need their FP8 state before `broadcast_from_rank0` writes weights."""
    return any(fp8_weights.fp8_parameters(layer) for layer in layers)


@contextlib.contextmanager
def receiving_broadcast(layers: Iterable[Layer]) -> Iterator[None]:
    """Have `broadcast_from_rank0` cast these layers' weights as they were cast before the save."""
    with contextlib.ExitStack() as casts:
        for layer in layers:
            if fp8_weights.fp8_parameters(layer):
                casts.enter_context(layer._fp8_state().casting_weights())
            for weight in fp8_weights.fp8_parameters(layer):
                casts.enter_context(fp8_weights.sharing_scales_in_views(weight))
        yield


def unchanged_by(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Undo the casts of the step with which PyTorch gives an optimizer its first state."""
    if optimizer.state:
        return contextlib.nullcontext()
    optimized = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    weights = []
    for layer in living_layers():
        for weight in fp8_weights.fp8_parameters(layer):
            # Before the first pass, that step would give each shard a scale of its own.
            shares_a_scale = finds_its_scale(weight) and shard_group(weight) is not None
            if shares_a_scale or layer._fp8_state().was_loaded():
                weights.append(weight)
    return fp8_weights.unchanged(weight for weight in weights if id(weight) in optimized)
