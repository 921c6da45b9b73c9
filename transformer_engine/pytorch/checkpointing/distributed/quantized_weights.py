"""Carry quantized and grouped weights through DCP, which takes them for plain tensors."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.distributed.checkpoint import Metadata, ReadItem
from torch.distributed.tensor import DTensor

from ...tensor.grouped_tensor import GroupedTensor
from ..layers import fp8_weights
from ..layers.fp8_weights import Pieces, address, is_quantized, local
from ..layers.layer_state import living_layers
from ..warnings import ROUNDED_WEIGHTS, warn_once


class WeightLoad:
    """The quantized weights of one DCP load.

    DCP writes a tensor piece by piece, but the pieces of a quantized weight share their scales. So
    each piece is read into a plain buffer, and the weight is written once it is complete.

    The load planner calls, in this order:

    1. `plan_reads`, when the items of its plan are final;
    2. `resolve_tensor`, for each tensor that is to be read;
    3. `after_commit`, when the planner's `commit_tensor` has returned;
    4. `finish`, on the thread that started the load, once the FP8 state has been delivered.

    Args:
        state_dict: The planner's flat state dict.
        metadata: The checkpoint's metadata.
    """

    def __init__(self, state_dict: Mapping[str, object], metadata: Metadata) -> None:
        self._metadata = metadata
        self._weights: dict[str, torch.Tensor] = {
            key: value  # type: ignore[misc]
            for key, value in state_dict.items()
            if is_quantized(value)
        }
        self._buffers: dict[ReadItem, _Buffer] = {}
        self._pieces: dict[str, Pieces] = defaultdict(dict)
        # The values of the weights that are cast again when their scales have been loaded.
        self._to_cast: dict[str, torch.Tensor] = {}
        self._rounded: list[str] = []

    def plan_reads(self, items: list[ReadItem]) -> list[ReadItem]:
        """Return the items to read in place of these."""
        return items

    def resolve_tensor(self, item: ReadItem) -> torch.Tensor | None:
        """Return the buffer to read an item into, or None if it is not for a quantized weight."""
        if item.dest_index.fqn not in self._weights:
            return None
        if item not in self._buffers:
            weight = local(self._weights[item.dest_index.fqn])
            values = torch.zeros(item.lengths, dtype=weight.dtype, device=weight.device)
            self._buffers[item] = values.as_subclass(_Buffer)
        return self._buffers[item]

    def after_commit(self, item: ReadItem) -> None:
        """Take what an item's buffer holds now. Any item may be passed."""
        buffer = self._buffers.pop(item, None)
        if buffer is None:
            return
        key = item.dest_index.fqn
        weight = local(self._weights[key])
        pieces = self._pieces[key]
        pieces[tuple(item.dest_offsets)] = buffer.content()
        if sum(piece.numel() for piece in pieces.values()) < weight.numel():
            return
        is_exact, values = fp8_weights.write_pieces(weight, self._pieces.pop(key))
        if not is_exact:
            self._rounded.append(key)
        if values is not None:
            self._to_cast[key] = values

    def finish(self, layers: Iterable[torch.nn.Module], state_comes_later: bool) -> None:
        """Cast the weights that were read before their scales, and warn of any that are rounded.

        Args:
            layers: The layers that this load has given FP8 state.
            state_comes_later: Whether FP8 state was read that no layer has received yet.
        """
        keys = {address(self._weights[key]): key for key in self._to_cast}
        for layer in layers:
            with layer._fp8_state().casting_weights(), torch.no_grad():
                for weight in fp8_weights.fp8_parameters(layer):
                    values = self._to_cast.pop(keys.get(address(weight), ""), None)
                    if values is not None:
                        local(weight).quantize_(values.to(weight.device))  # type: ignore[attr-defined]
        if self._rounded:
            cause = "their shards had different scales"
            warn_once(ROUNDED_WEIGHTS, self._rounded[0], cause, at=self)
        for key in self._to_cast:
            if state_comes_later and fp8_weights.has_delayed_scale(self._weights[key]):
                warn_once(ROUNDED_WEIGHTS, key, "they are cast before their scales are loaded")


class _Buffer(torch.Tensor):
    """Plain values, which remember the stored tensor that a reader has copied into them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: torch.Tensor | None = None

    def detach(self) -> _Buffer:
        return self

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> _Buffer:  # type: ignore[override]
        self._source = other
        super().copy_(self._plain(other))
        return self

    def content(self) -> torch.Tensor:
        """Return the stored tensor with its scales, unless a planner has changed the values."""
        if self._source is not None and self.equal(self._plain(self._source)):
            return self._source
        return self.as_subclass(torch.Tensor).cpu()

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(self.device)
        if is_quantized(tensor):
            tensor = tensor.dequantize()
        return tensor.to(self.dtype)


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


def needs_own_staging(value: object) -> bool:
    """Whether `BlockingAsyncStager` would lose a value's scales. If so, use `staged`."""
    return is_quantized(value)


def staged(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy on the CPU of a quantized weight, sharded or not, with its scales."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    return StateDictStager().stage([weight])[0]  # type: ignore[arg-type,index]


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


def needs_state_first(layers: Iterable[torch.nn.Module]) -> bool:
    """Whether these layers need their FP8 state before `broadcast_from_rank0` writes weights."""
    return any(fp8_weights.fp8_parameters(layer) for layer in layers)


@contextlib.contextmanager
def receiving_broadcast(layers: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Have `broadcast_from_rank0` cast these layers' weights as they were cast before the save."""
    with contextlib.ExitStack() as casts:
        for layer in layers:
            if fp8_weights.fp8_parameters(layer):
                casts.enter_context(layer._fp8_state().casting_weights())
        yield


def unchanged_by(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Undo the casts of the step with which PyTorch gives an optimizer its state before a load."""
    if optimizer.state:
        return contextlib.nullcontext()
    optimized = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    loaded = [layer for layer in living_layers() if layer._fp8_state().was_loaded()]
    weights = [weight for layer in loaded for weight in fp8_weights.fp8_parameters(layer)]
    return fp8_weights.unchanged(weight for weight in weights if id(weight) in optimized)
