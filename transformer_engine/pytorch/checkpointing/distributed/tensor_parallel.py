"""Tell the shards of tensor-parallel layers from copies.

They are plain tensors, and DCP takes the tensors that several ranks offer under one key for copies,
and keeps one. Megatron-Core describes its shards itself.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..format.layout import tensor_parallel_suffix
from ..format.state import ExtraStateError
from ..layers.fp8_weights import address
from ..layers.layer_state import living_layers

# A layer is split if it has one of these. `tensor_model_parallel` is set without that too.
_MODES = ("parallel_mode", "set_parallel_mode", "tensor_parallel_mode", "tensor_parallel")


def _group(module: torch.nn.Module) -> dist.ProcessGroup | None:
    """The group of a layer that is split, once it has been given one."""
    own = vars(module)
    if own.get("tp_size", own.get("tensor_parallel_size", 1)) == 1 or not dist.is_initialized():
        return None
    is_split = any(map(own.get, _MODES)) or "num_gqa_groups_per_partition" in own
    if not is_split or hasattr(module, "sharded_state_dict"):
        return None
    if "tp_size" in own and not own.get("tp_group_initialized"):
        return None
    return own.get("tp_group", own.get("tensor_parallel_group")) or dist.group.WORLD


def suffix_for(module: torch.nn.Module) -> str | None:
    """The suffix of the keys of a layer that is split."""
    group = _group(module)
    return None if group is None else tensor_parallel_suffix(group.rank(), group.size())


def _declares_its_shards(value: torch.Tensor) -> bool:
    """A DTensor may declare only those of FSDP2. A ShardedTensor warns if its shape is read."""
    has_hooks = hasattr(value, "__create_write_items__") or hasattr(value, "local_shards")
    return has_hooks and not isinstance(value, DTensor)


class Shards:
    """The weights of this process's layers, and what has their shapes, as their moments do."""

    def __init__(self) -> None:
        self.groups: dict[torch.Size, dist.ProcessGroup] = {}
        self.suffixes: set[str] = set()
        # Addresses of weights. A bias alone may be the same on every rank.
        self.split: set[int] = set()
        self.whole: set[int] = set()
        for module in living_layers():
            weights = [p for p in module._parameters.values() if p is not None]
            if (group := _group(module)) is None:
                self.whole.update(filter(None, map(address, weights)))
            else:
                self.split.update(filter(None, (address(w) for w in weights if w.dim() > 1)))
                self.groups.update({weight.shape: group for weight in weights})
                self.suffixes.add(tensor_parallel_suffix(group.rank(), group.size()))

    def by_shape(self) -> dict[torch.Size, str]:
        """The suffix that a shard of each shape has."""
        return {n: tensor_parallel_suffix(g.rank(), g.size()) for n, g in self.groups.items()}

    def are_in(self, values: Iterable[object]) -> bool:
        """Whether a split layer's own weight is there, and has not been described to DCP."""
        return bool(self.split) and any(address(v) in self.split and self.suffix(v) for v in values)

    def suffix(self, value: object) -> str:
        """The suffix for a value in a state dict that holds a split layer."""
        if not isinstance(value, torch.Tensor) or _declares_its_shards(value):
            return ""
        if (group := self.groups.get(value.shape)) is None:
            return ""
        if isinstance(value, DTensor):
            mesh = value.device_mesh.mesh.flatten().tolist()
            # A mesh that reaches over the group tells DCP of the shards itself.
            if len({*mesh} & {*dist.get_process_group_ranks(group)}) > 1:
                return ""
        if address(value) in self.whole - self.split:
            return ""
        return tensor_parallel_suffix(group.rank(), group.size())

    def stored_suffix(self, key: str, value: object, own: str, stored: Collection[str]) -> str:
        """Which of a checkpoint's shards is for a value. `own` is its suffix, if it knows one."""
        known = own or self.suffix(value)
        for suffix in [known] if known else sorted(self.suffixes):
            if suffix in stored:
                return suffix
        size = next(iter(stored)).rpartition("of")[2]
        if known.endswith(f"of{size}"):
            raise ExtraStateError(
                f"Cannot load {key!r}: the checkpoint lacks the shard {known[1:]}, as its rank did"
                " not save. Save on every rank of a tensor-parallel group."
            )
        # A norm's weight may only have had the shape of a split layer's bias.
        if not known and not own and isinstance(value, torch.Tensor) and value.dim() == 1:
            return min(stored)
        raise ExtraStateError(
            f"Cannot load {key!r}: it was saved in shards by a tensor-parallel group of {size}"
            " ranks, and this layer is in no such group. Build the model with that"
            " tensor-parallel size, and call set_tensor_parallel_group before the load."
        )
