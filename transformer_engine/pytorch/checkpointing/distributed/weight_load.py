"""Load quantized weights through DCP, which takes them for plain tensors."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import Metadata, ReadItem, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.utils import _pytree

from ...quantized_tensor import QuantizedTensor
from ...tensor.float8_tensor import Float8Tensor
from ..format.state import ExtraStateError
from ..layers import fp8_weights, weight_formats, weight_pieces
from ..layers.fp8_weights import address, finds_its_scale, is_quantized, local, shard_group
from ..layers.layer_state import living_layers
from ..layers.view import Layer
from ..layers.weight_pieces import Piece
from ..warnings import ROUNDED_WEIGHTS, warn_once


class WeightLoad:
    """The quantized weights of one DCP load.

    DCP writes a tensor piece by piece, but the pieces of a quantized weight share their scales. So
    each piece is read into a plain buffer, and the weight is written once it is complete. It gets
    the saved bytes wherever they fit it, and is cast otherwise.

    The load planner calls, in this order:

    1. `plan_reads`, when the items of its plan are final;
    2. `resolve_tensor`, for each tensor that is to be read;
    3. `after_commit`, when the planner's `commit_tensor` has returned;
    4. `finish`, on the thread that started the load, once the FP8 state has been delivered.

    Args:
        state_dict: The planner's flat state dict.
        metadata: The checkpoint's metadata.
    """

    def __init__(self, state_dict: Mapping[str, Any], metadata: Metadata) -> None:
        self._metadata = metadata
        self._weights: dict[str, torch.Tensor] = {
            key: value for key, value in state_dict.items() if is_quantized(value)
        }
        # For each item that reads a whole chunk: the items for the parts of it that are wanted.
        self._wanted: dict[ReadItem, list[ReadItem]] = {}
        self._buffers: dict[ReadItem, _Buffer] = {}
        self._incomplete: dict[str, list[Piece]] = defaultdict(list)
        # The pieces of the weights that have been cast with a scale that may not be the final one.
        self._to_cast: dict[str, list[Piece]] = {}
        # The weights that take only a part of some chunk of the checkpoint.
        self._resharded: set[str] = set()
        self._rounded: list[str] = []

    def plan_reads(self, items: list[ReadItem]) -> list[ReadItem]:
        """Return the items to read in place of these.

        A reader narrows a chunk before the planner sees it, which a block-scaled tensor does not
        survive. Such chunks are asked for whole. That costs little, as they are read whole anyway.
        """
        planned = []
        for item in items:
            read = self._item_to_read(item) if item.dest_index.fqn in self._weights else item
            if read is item:
                planned.append(item)
            elif read in self._wanted:
                self._wanted[read].append(item)
            else:
                self._wanted[read] = [item]
                planned.append(read)
        return planned

    def _item_to_read(self, item: ReadItem) -> ReadItem:
        key = item.dest_index.fqn
        weight = local(self._weights[key])
        chunk_sizes = self._sizes_of_chunk(item)
        if item.lengths == chunk_sizes == weight.shape:
            return item
        if not weight_formats.is_known(weight):
            raise _unknown_format(key, weight)
        if item.lengths == chunk_sizes:
            return item
        self._resharded.add(key)
        # Safetensors' reader reads only the part that is asked for, and holds plain values.
        place = _place_in_files(self._metadata, item)
        is_read_whole = type(place) is _StorageInfo
        if not (is_read_whole and weight_formats.has_blocks(weight)):
            return item
        offsets = [dest - stored for dest, stored in zip(item.dest_offsets, item.storage_offsets)]
        return dataclasses.replace(
            item,
            dest_offsets=torch.Size(offsets),
            storage_offsets=torch.Size([0] * len(offsets)),
            lengths=chunk_sizes,
        )

    def _sizes_of_chunk(self, item: ReadItem) -> torch.Size:
        stored = self._metadata.state_dict_metadata.get(item.storage_index.fqn)
        if not isinstance(stored, TensorStorageMetadata):
            return item.lengths
        index = item.storage_index.index
        if index is not None and stored.chunks[index].offsets == item.storage_index.offset:
            return stored.chunks[index].sizes
        same_place = (c.sizes for c in stored.chunks if c.offsets == item.storage_index.offset)
        return next(same_place, item.lengths)

    def resolve_tensor(self, item: ReadItem) -> torch.Tensor | None:
        """Return the buffer to read an item into, or None if it is not for a quantized weight."""
        if item.dest_index.fqn not in self._weights:
            return None
        if item not in self._buffers:
            weight = local(self._weights[item.dest_index.fqn])
            present = Piece(item.dest_offsets, item.lengths, weight, item.dest_offsets)
            self._buffers[item] = _Buffer.of(present)
        return self._buffers[item]

    def after_commit(self, item: ReadItem) -> None:
        """Take what an item's buffer holds now. Any item may be passed."""
        buffer = self._buffers.pop(item, None)
        if buffer is None:
            return
        key = item.dest_index.fqn
        content = buffer.content()
        pieces = self._incomplete[key]
        for wanted in self._wanted.pop(item, [item]):
            pieces.append(_part_of(content, wanted))
        if weight_pieces.cover(local(self._weights[key]), pieces):
            self._write(key, self._incomplete.pop(key))

    def _write(self, key: str, pieces: list[Piece]) -> None:
        """Ranks read their weights in different orders, so this must start no collective."""
        weight = local(self._weights[key])
        if not weight_formats.is_known(weight):
            self._write_unknown_format(key, pieces[0])
            return
        if weight_pieces.write_bytes(weight, pieces):
            return
        values = weight_pieces.joined(weight, pieces)
        if _have_delayed_scales(weight, pieces):
            weight_pieces.cast_with_scale(weight, values, _largest_scale_inverse(pieces))
        else:
            weight_pieces.cast(weight, values, group=None)
        if weight_formats.tensor_scales(weight):
            self._to_cast[key] = pieces
        self._note_rounding(key, pieces, values)

    def _write_unknown_format(self, key: str, piece: Piece) -> None:
        """Copy as stock does, unless the shards might need a scale in common."""
        weight = local(self._weights[key])
        is_sharded = shard_group(self._weights[key]) is not None
        if is_sharded and not weight_pieces.have_format_of(weight, [piece]):
            raise _unknown_format(key, weight)
        if piece.source is not weight:
            weight.detach().copy_(piece.source)

    def _note_rounding(self, key: str, pieces: list[Piece], values: torch.Tensor) -> None:
        weight = local(self._weights[key])
        if weight_pieces.have_format_of(weight, pieces) and not weight.float().equal(values):
            self._rounded.append(key)

    def finish(
        self,
        layers: Iterable[Layer],
        state_comes_later: bool,
        ranks: Collection[int] | None = None,
        has_other_layout: bool = False,
    ) -> None:
        """Give the weights their final scales, and warn of any that have been rounded.

        Args:
            layers: The layers that this load has given FP8 state.
            state_comes_later: Whether FP8 state was read that no layer has received yet.
            ranks: The ranks that are certain to make this call now, or None for all of the job's.
                The shards of a weight agree on a scale only if all their ranks are among these.
            has_other_layout: Whether the checkpoint is known to be of other ranks than the job's.
        """
        for key, pieces in self._incomplete.items():
            self._complete_from_the_weight(key, pieces)
        self._incomplete.clear()
        if has_other_layout:
            self._resharded.update(self._weights)
        self._cast_with_loaded_scales(layers, state_comes_later)
        for group, keys in self._keys_by_shard_group().items():
            if ranks is None or set(dist.get_process_group_ranks(group)) <= set(ranks):
                self._agree_on_scales(group, keys)
            else:
                self._refuse_scales_found_alone(keys)
        self._to_cast.clear()
        if self._rounded:
            cause = "their shards had different scales, or their blocks have moved"
            warn_once(ROUNDED_WEIGHTS, self._rounded[0], cause, at=object())

    def _complete_from_the_weight(self, key: str, pieces: list[Piece]) -> None:
        """A planner may load a smaller tensor into a part of a weight, and leave the rest."""
        weight = local(self._weights[key])
        origin = [0] * weight.dim()
        values = weight_pieces.joined(
            weight, [Piece(origin, weight.shape, weight, origin), *pieces]
        )
        self._write(key, [Piece(origin, weight.shape, values.cpu(), origin)])

    def _cast_with_loaded_scales(self, layers: Iterable[Layer], state_comes_later: bool) -> None:
        """Plain values for a weight under delayed scaling were read before its scale was."""
        waiting = {}
        for key, pieces in list(self._to_cast.items()):
            weight = local(self._weights[key])
            if fp8_weights.has_delayed_scale(weight) and not _have_delayed_scales(weight, pieces):
                waiting[key] = self._to_cast.pop(key)
        by_address = defaultdict(list)
        for key in waiting:
            by_address[address(self._weights[key])].append(key)
        for layer in layers:
            with layer._fp8_state().casting_weights(), torch.no_grad():
                for weight in fp8_weights.delayed_weights(layer):
                    for key in by_address.pop(address(weight), []):
                        weight.quantize_(weight_pieces.joined(weight, waiting.pop(key)))
        if waiting and state_comes_later:
            cause = "they are cast before their scales are loaded"
            warn_once(ROUNDED_WEIGHTS, next(iter(waiting)), cause)

    def _keys_by_shard_group(self) -> dict[dist.ProcessGroup, list[str]]:
        """Return the sharded weights that have a per-tensor scale, in one order on every rank."""
        keys = defaultdict(list)
        for key, weight in sorted(self._weights.items()):
            group = shard_group(weight)
            if group is not None and weight_formats.is_known(local(weight)):
                if weight_formats.tensor_scales(local(weight)):
                    keys[group].append(key)
        return keys

    def _refuse_scales_found_alone(self, keys: list[str]) -> None:
        for key in keys:
            if key in self._to_cast and finds_its_scale(self._weights[key]):
                raise ExtraStateError(
                    f"Cannot load {key!r}: its shards have to be cast with one scale, but not all"
                    " of their ranks take part in this load. Call dcp.load on all of them"
                    " together, without no_dist=True."
                )

    def _agree_on_scales(self, group: dist.ProcessGroup, keys: list[str]) -> None:
        """One all-reduce shows whose shards differ, and whether they were meant to."""
        device = self._weights[keys[0]].device_mesh.device_type  # type: ignore[attr-defined]
        in_layers = {address(w) for m in living_layers() for w in fp8_weights.fp8_parameters(m)}
        rows = []
        for key in keys:
            weight = local(self._weights[key])
            scales = weight_formats.tensor_scales(weight)
            scale = torch.cat([scale.flatten() for scale in scales]).to(device)
            is_moved = key in self._to_cast or key in self._resharded
            # In training, a layer's shards find their scale together. If these differ, they were
            # saved by tensor-parallel ranks.
            is_found_together = finds_its_scale(weight) and address(weight) in in_layers
            must_agree = scale.new_full((1,), is_moved or is_found_together)
            rows.append(torch.cat([must_agree, scale, -scale]))
        maxima = torch.cat(rows)
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
        for key, row in zip(keys, maxima.cpu().split([len(row) for row in rows])):
            largest, minus_smallest = row[1:].chunk(2)
            if row[0] and (largest > -minus_smallest).any():
                self._cast_together(key, group, largest[0].item())

    def _cast_together(self, key: str, group: dist.ProcessGroup, scale_inverse: float) -> None:
        weight = local(self._weights[key])
        origin = [0] * weight.dim()
        pieces = self._to_cast.get(key, [Piece(origin, weight.shape, weight, origin)])
        values = weight_pieces.joined(weight, pieces)
        if finds_its_scale(weight):
            weight_pieces.cast(weight, values, group)
        else:
            weight_pieces.cast_with_scale(weight, values, scale_inverse)
        self._note_rounding(key, pieces, values)


def _place_in_files(metadata: Metadata, item: ReadItem) -> object:
    if not isinstance(metadata.storage_data, Mapping):
        return None
    return metadata.storage_data.get(item.storage_index)


def _unknown_format(key: str, weight: torch.Tensor) -> ExtraStateError:
    names = [type(storage).__name__ for storage in weight_formats.storages(weight)]
    return ExtraStateError(
        f"Cannot load {key!r}: it would have to be cut, joined or cast shard by shard, and the"
        f" layout of {' with '.join(names)} is not known. Load it on the ranks that saved it, or"
        " load a model with plain weights and quantize that."
    )


def _part_of(content: Piece, wanted: ReadItem) -> Piece:
    shifts = [inner - outer for inner, outer in zip(wanted.dest_offsets, content.offsets)]
    start = [first + shift for first, shift in zip(content.start, shifts)]
    source = content.source
    if not isinstance(source, QuantizedTensor) and source.shape != wanted.lengths:
        # The rest of the chunk would stay in memory until the end of the load.
        source = weight_pieces.region(source, start, wanted.lengths).clone()
        start = [0] * len(start)
    return Piece(wanted.dest_offsets, wanted.lengths, source, start)


def _have_delayed_scales(weight: QuantizedTensor, pieces: Sequence[Piece]) -> bool:
    """Whether FP8 pieces bring their scales to a weight that cannot find one by itself."""
    is_per_tensor = isinstance(weight, Float8Tensor) and not finds_its_scale(weight)
    return is_per_tensor and weight_pieces.have_format_of(weight, pieces)


def _largest_scale_inverse(pieces: Sequence[Piece]) -> float:
    return max(piece.source._scale_inv.item() for piece in pieces)  # type: ignore[attr-defined]


_READS_NO_VALUES = {
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.numel,
    torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.dtype.__get__,  # type: ignore[attr-defined]
    torch.Tensor.device.__get__,  # type: ignore[attr-defined]
}


class _Buffer(torch.Tensor):
    """The plain tensor that readers and planners get in place of a piece of a weight.

    It remembers the tensor that a reader copies into it, with its scales, and dequantizes that only
    if someone looks at the values.
    """

    _piece: Piece
    # The values that it was filled with, to see if they have been changed since.
    _filled_with: torch.Tensor | None = None

    @classmethod
    def of(cls, piece: Piece) -> _Buffer:
        """Make a buffer for a piece whose source is the weight."""
        weight = piece.source
        values = torch.empty(piece.sizes, dtype=weight.dtype, device=weight.device)
        buffer = values.as_subclass(cls)
        buffer._piece = piece
        return buffer

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.detach:
                return args[0]
            if func is torch.Tensor.copy_ and len(args) > 1 and _is_read(args[0], args[1]):
                return args[0]._take(args[1])
            if func not in _READS_NO_VALUES:
                for value in _pytree.tree_leaves((args, kwargs)):
                    if isinstance(value, cls):
                        value._fill()
            return func(*args, **(kwargs or {}))

    def _take(self, source: torch.Tensor) -> _Buffer:
        if not isinstance(source, QuantizedTensor):
            # A reader may use its memory again.
            source = source.detach().to("cpu", copy=True)
        self._piece = dataclasses.replace(self._piece, source=source, start=[0] * source.dim())
        if self._filled_with is not None:
            # Someone may hold a view of the values.
            self._filled_with = None
            self._fill()
        return self

    def _fill(self) -> None:
        if self._filled_with is not None:
            return
        values = self._piece.values(self.device)
        if values.shape == self.shape:
            self.copy_(values)
        else:
            # A whole chunk that has not been read yet reaches beyond the weight.
            self.zero_()
        self._filled_with = self.clone()

    def content(self) -> Piece:
        """Return the piece as it was read, or its new values if a planner has changed them."""
        with torch._C.DisableTorchFunctionSubclass():
            if self._filled_with is None or self.equal(self._filled_with):
                return self._piece
            values = self.as_subclass(torch.Tensor).cpu()
        return dataclasses.replace(self._piece, source=values, start=[0] * values.dim())


def _is_read(target: object, source: object) -> bool:
    """Whether a copy is that of a stored tensor into a whole buffer."""
    if not isinstance(target, _Buffer) or isinstance(source, _Buffer):
        return False
    return isinstance(source, torch.Tensor) and source.shape == target.shape
