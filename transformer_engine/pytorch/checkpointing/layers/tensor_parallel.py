"""How a layer's parameters are split over the ranks of its tensor-parallel group.

Everything here is read from what the layer, or the module that built it, was constructed with.
Megatron-Core's layers describe their shards themselves, and are left alone.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .layer_state import living_layers

# The attributes in which a module tells the layers that it has built what they cannot know.
_SECTIONS = "_tensor_parallel_sections"
_ROW_GROUP = "_row_parallel_group"
# These operations may stand between a linear operation and its gate.
_KEEP_THE_FEATURES = {"Bias", "ConstantScale", "Dropout", "Identity", "Quantize"}


class Group(NamedTuple):
    """A tensor-parallel group as plain data."""

    # Its members, by their ranks in the whole job.
    ranks: tuple[int, ...]
    # This process's position among them.
    rank: int

    @property
    def size(self) -> int:
        """The number of its members."""
        return len(self.ranks)


class Span(NamedTuple):
    """Rows or columns that are neighbours both in a rank's shard and in the whole tensor."""

    shard_start: int
    whole_start: int
    length: int


@dataclasses.dataclass(frozen=True)
class Split:
    """The place of one rank's shard in a whole parameter.

    Along `dim`, the whole parameter is a row of sections, such as the gate and the values of a
    gated MLP. Each rank holds an equal part of every section, and `sections` has the lengths of
    those parts. With no `dim`, the whole parameter is the sum of the ranks' tensors.
    """

    dim: int | None
    sections: tuple[int, ...]
    size: int
    # It is None until `set_tensor_parallel_group` has been called.
    group: Group | None

    def __deepcopy__(self, memo: dict[int, object]) -> Split:
        return self

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape can be the shard, or optimizer state that follows it."""
        dim = self.dim or 0
        return len(shape) > dim and shape[dim] == sum(self.sections)

    def whole_shape(self, shard_shape: Sequence[int]) -> torch.Size:
        """The shape of the tensor that a shard of this shape is a part of."""
        factors = [self.size if dim == self.dim else 1 for dim in range(len(shard_shape))]
        return torch.Size(length * factor for length, factor in zip(shard_shape, factors))

    def spans(self) -> Iterator[Span]:
        """Where this rank's part of each section lies."""
        assert self.group is not None
        start = 0
        for length in self.sections:
            yield Span(start, start * self.size + self.group.rank * length, length)
            start += length

    def shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Cut this rank's shard out of a whole tensor."""
        assert self.dim is not None
        parts = [whole.narrow(self.dim, span.whole_start, span.length) for span in self.spans()]
        return torch.cat(parts, self.dim)


def splits_of(layer: torch.nn.Module) -> dict[str, Split]:
    """The parameters of a module or an operation that are split, by their names."""
    attributes = vars(layer)
    if _ROW_GROUP in attributes:
        return _splits_in_row_parallel_op(layer, _as_data(attributes[_ROW_GROUP]))
    size = attributes.get("tp_size", attributes.get("tensor_parallel_size", 1))
    if size == 1 or not dist.is_initialized() or hasattr(layer, "sharded_state_dict"):
        return {}
    group = None
    if "tensor_parallel_size" in attributes:
        group = _as_data(attributes["tensor_parallel_group"])
    elif attributes.get("tp_group_initialized"):
        group = _as_data(attributes["tp_group"])
    return {
        name: Split(dim, sections, size, group)
        for name, dim, sections in _split_parameters(layer)
        if layer._parameters.get(name) is not None
    }


def living_splits() -> list[Split]:
    """Those of every layer in this process."""
    return [split for layer in living_layers() for split in splits_of(layer).values()]


def largest_group(splits: Iterable[Split]) -> Group | None:
    """The group for what is not split itself. Experts may be split over a smaller one."""
    groups = (split.group for split in splits if split.group is not None)
    return max(groups, key=lambda group: group.size, default=None)


def _as_data(group: dist.ProcessGroup | None) -> Group | None:
    group = group or dist.group.WORLD
    try:
        return Group(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group))
    except (KeyError, ValueError):
        # A layer may outlive its process group.
        return None


def _splits_in_row_parallel_op(op: torch.nn.Module, group: Group | None) -> dict[str, Split]:
    if group is None:
        return {}
    attributes = vars(op)
    if "local_size" in attributes:
        # Each rank adds its bias before the ranks' outputs are summed.
        return {"bias": Split(None, (attributes["local_size"],), group.size, group)}
    return {"weight": Split(1, (attributes["local_in_features"],), group.size, group)}


_Parameters = Iterator[tuple[str, int, tuple[int, ...]]]


def _split_parameters(layer: torch.nn.Module) -> _Parameters:
    """The name, the dimension and the sections of each parameter that the layer may have split."""
    attributes = vars(layer)
    if "num_gqa_groups_per_partition" in attributes:
        yield "softmax_offset", 0, (attributes["num_attention_heads"] // attributes["tp_size"],)
    elif attributes.get("set_parallel_mode"):
        yield from _of_mlp(attributes)
    elif attributes.get("parallel_mode") and "parameter_split_sizes" in attributes:
        yield from _of_linear(attributes)
    elif attributes.get("parallel_mode"):
        yield from _of_grouped_linear(attributes)
    elif attributes.get("tensor_parallel_mode") == "row":
        yield "weight", 1, (attributes["local_in_features"],)
    elif attributes.get("tensor_parallel_mode") == "column":
        yield "weight", 0, _sections(attributes, attributes["local_out_features"])
    elif attributes.get("tensor_parallel"):
        yield "bias", 0, _sections(attributes, attributes["local_size"])


def _of_mlp(attributes: dict) -> _Parameters:
    width = attributes["size_per_partition"]
    # A gated activation takes twice as many features as it gives.
    is_gated = attributes["activation"].endswith("glu")
    sections = (width, width) if is_gated else (width,)
    yield "fc1_weight", 0, sections
    yield "fc1_bias", 0, sections
    yield "fc2_weight", 1, (width,)


def _of_linear(attributes: dict) -> _Parameters:
    names = attributes["weight_names"], attributes["bias_names"]
    for weight, bias, rows in zip(*names, attributes["parameter_split_sizes"]):
        if attributes["parallel_mode"] == "row":
            yield weight, 1, (attributes["in_features"],)
        else:
            yield weight, 0, _sections(attributes, rows)
            yield bias, 0, _sections(attributes, rows)


def _of_grouped_linear(attributes: dict) -> _Parameters:
    is_row_parallel = attributes["parallel_mode"] == "row"
    dim = 1 if is_row_parallel else 0
    sections = (attributes["in_features" if is_row_parallel else "out_features"],)
    for expert in range(attributes["num_gemms"]):
        yield f"weight{expert}", dim, sections
    # A single grouped weight has the experts as its first dimension.
    yield "weight", dim + 1, sections


def _sections(attributes: dict, rows: int) -> tuple[int, ...]:
    shares = attributes.get(_SECTIONS, (1,))
    return tuple(rows * share // sum(shares) for share in shares)


def declare_fused_projections(attention: torch.nn.Module) -> None:
    """Tell the projections of a new `MultiheadAttention` which rows are queries, keys and values.

    Interleaved rows go head by head, so they need no sections.
    """
    attributes = vars(attention)
    if attributes["tp_size"] == 1 or attributes["qkv_weight_interleaved"]:
        return
    queries = attributes["hidden_size_q"]
    keys = attributes["hidden_size_kv"]
    shares = {
        "layernorm_qkv": (queries, keys, keys),
        "qkv": (queries, keys, keys),
        "key_value": (keys, keys),
    }
    for name, layer in attention.named_children():
        if name in shares and len(vars(layer)["weight_names"]) == 1:
            vars(layer)[_SECTIONS] = shares[name]


def declare_row_parallel(linear: torch.nn.Module, group: dist.ProcessGroup | None) -> None:
    """Tell the parts of a row-parallel `ops.Linear` their group, as it builds them without one."""
    for op in linear.modules():
        if op is not linear and op._parameters:
            vars(op)[_ROW_GROUP] = group


def declare_gates(sequential: torch.nn.Module) -> None:
    """Tell each operation of an `ops.Sequential` that feeds a gate that its rows are two halves."""
    ops = [op for child in sequential.children() for op in getattr(child, "basic_ops", [child])]
    for position, op in enumerate(ops):
        attributes = vars(op)
        is_column_parallel = attributes.get("tensor_parallel_mode") == "column"
        if is_column_parallel or attributes.get("tensor_parallel"):
            readers = itertools.dropwhile(_keeps_the_features, ops[position + 1 :])
            if _gates_by_halves(next(readers, None)):
                attributes[_SECTIONS] = (1, 1)


def _class_names(op: object) -> set[str]:
    # The operations import this package, so their classes cannot be imported here.
    classes = type(op).__mro__
    return {cls.__name__ for cls in classes if cls.__module__.startswith("transformer_engine.")}


def _keeps_the_features(op: object) -> bool:
    return not _KEEP_THE_FEATURES.isdisjoint(_class_names(op))


def _gates_by_halves(op: object) -> bool:
    is_gate = any(name.endswith("GLU") for name in _class_names(op))
    return is_gate and getattr(op, "glu_interleave_size", None) is None
