"""A DCP load planner for FP8 state of any form, from any number of ranks."""

from __future__ import annotations

import dataclasses
import io
import warnings
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from ..tensor.float8_tensor import Float8Tensor
from .formats import decode, is_wrapped, no_state, wrap
from .rank_layout import RankLayout, group_key, is_fp8_state, merge, this_rank
from .state import ExtraStateError, State, check_size, damaged, world_size
from .weight_shards import ShardJoiner


class TELoadPlanner(DefaultLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that reads FP8 state of any form.

    Use it for checkpoints of earlier releases, of :class:`TESavePlanner` and of
    :func:`extra_state_format`, and for checkpoints that have no FP8 state. It warns once if the
    resume cannot be exact. Call ``load_state_dict`` or ``set_state_dict`` afterwards.

    It takes the arguments of ``DefaultLoadPlanner``.
    """

    metadata: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start()

    def _start(self) -> None:
        self._layout: RankLayout | None = None
        # For each key that is read from the checkpoint: its key in the state dict.
        self._destinations: dict[str, str] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._merged: dict[str, State] = {}
        self._shards = ShardJoiner()

    def create_local_plan(self) -> LoadPlan:
        """Plan the FP8 state by what the checkpoint holds, and leave the rest to the default."""
        self._start()
        metadata = self.metadata
        stored = metadata.state_dict_metadata
        self._layout = RankLayout.read(metadata)
        offered = {key: value for key, value in self.state_dict.items() if is_fp8_state(key, value)}

        # The default plan takes no offence at an item of bytes, whatever the module offers.
        masked = {**stored, **dict.fromkeys(offered, BytesStorageMetadata())}
        self.metadata = dataclasses.replace(metadata, state_dict_metadata=masked)
        try:
            plan = super().create_local_plan()
        finally:
            self.metadata = metadata

        wanted: dict[str, Any] = {}
        lacking, merged = [], []
        for key, value in offered.items():
            sources = self._sources(key)
            if len(sources) > 1:
                merged.append(key)
            found = [source for source in sources if source in stored and _has_data(stored[source])]
            if not found and (key not in stored or is_wrapped(value) or value.numel()):
                lacking.append(key)
            self._deliver(key, no_state())
            for source in found:
                self._destinations[source] = key
                wanted[source] = self._placeholder(source)
        self._warn(lacking, merged)
        items = [item for item in plan.items if item.dest_index.fqn not in offered]
        items += create_default_local_load_plan(wanted, metadata).items
        return dataclasses.replace(plan, items=items)

    def _sources(self, key: str) -> list[str]:
        """The key of this rank's own state, or of every group's if it has none."""
        if self._layout is None or key not in self._layout.groups:
            return [key]
        groups = self._layout.groups[key]
        if self._layout.world_size == world_size():
            rank = this_rank()
            for group, ranks in enumerate(groups):
                if rank in ranks:
                    return [group_key(key, group)]
        return [group_key(key, group) for group in range(len(groups))]

    def _placeholder(self, source: str) -> torch.Tensor | None:
        stored = self.metadata.state_dict_metadata[source]
        if not isinstance(stored, TensorStorageMetadata):
            return None
        try:
            if stored.properties.dtype != torch.uint8 or len(stored.chunks) != 1:
                raise damaged(f"it is not one torch.uint8 tensor, but {stored.properties.dtype}")
            check_size(stored.size.numel())
        except ExtraStateError as error:
            raise ExtraStateError(f"Cannot load {source!r}: {error}") from error
        self._tensors[source] = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
        return self._tensors[source]

    def _warn(self, lacking: list[str], merged: list[str]) -> None:
        if lacking:
            warnings.warn(
                f"The checkpoint has no FP8 state for {len(lacking)} modules, such as"
                f" {lacking[0]!r}. They keep the scales that they have, so a run that uses delayed"
                " scaling does not resume exactly.",
                stacklevel=2,
            )
        if merged and self._layout:
            warnings.warn(
                f"The FP8 state of {len(merged)} modules, such as {merged[0]!r}, differed between"
                f" the {self._layout.world_size} ranks that saved it, and this job's"
                f" {world_size()} ranks are not the same. It is merged by taking the largest amax"
                " and the smallest scale, so nothing overflows, but the resume is not exact.",
                stacklevel=2,
            )

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Load an item that is not a tensor."""
        source = read_item.dest_index.fqn
        if source in self._destinations:
            self._receive(source, torch.load(value, map_location="cpu", weights_only=False))
            return
        super().load_bytes(read_item, value)
        if not self.flatten_state_dict:
            # The default planner has put it into a copy of the state dict.
            self.original_state_dict[source] = self.state_dict[source]

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        """The tensor to read into."""
        if read_item.dest_index.fqn in self._tensors:
            return self.transform_tensor(read_item, self._tensors[read_item.dest_index.fqn])
        return super().resolve_tensor(read_item)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Take a tensor that has been read."""
        source = read_item.dest_index.fqn
        if source in self._tensors:
            self._receive(source, self._tensors.pop(source))
        elif isinstance(tensor, Float8Tensor):
            self._shards.add(source, self.lookup_tensor(read_item.dest_index), tensor)

    def _receive(self, source: str, value: Any) -> None:
        key = self._destinations[source]
        try:
            self._deliver(key, value if self._layout is None else self._as_own_state(key, value))
        except ExtraStateError as error:
            if len(self._sources(key)) > 1:
                raise ExtraStateError(f"Cannot load {key!r}: {error}") from error
            # The module decides: it may not be one of ours.
            self._deliver(key, value)

    def _as_own_state(self, key: str, value: Any) -> Any:
        """Merge a group's state with those before it, and mark it as meant for this rank."""
        state = decode(value)
        if state is None:
            return value
        self._merged[key] = merge(self._merged[key], state) if key in self._merged else state
        return wrap({**self._merged[key], "per_rank": True})

    def _deliver(self, key: str, value: Any) -> None:
        path = self.mappings[key] if self.flatten_state_dict else (key,)
        set_element(self.original_state_dict, path, value)


def _has_data(stored: Any) -> bool:
    return not isinstance(stored, TensorStorageMetadata) or stored.size.numel() > 0
