"""A DCP load planner for FP8 state of any form, from any number of ranks."""

from __future__ import annotations

import dataclasses
import functools
import io
import operator
import warnings
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from ..entries.dict_entry import wrap
from ..entries.making import entry_in, leaves
from ..entries.tensor_entry import missing_entry
from ..forms.codec import decode, is_wrapped, no_state
from ..forms.tensor_form import to_tensor
from ..state import ExtraStateError, InexactResumeWarning, ranks_in_job
from ..validation import check_size, damaged
from .ranks import RankLayout, group_key, is_fp8_state, merge, this_rank

# torchtitan casts every tensor when it exports a model, and these hold a byte without loss.
_DTYPES_OF_BYTES = (torch.uint8, torch.bfloat16, torch.float16)


class TELoadPlanner(DefaultLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that gives each rank its own FP8 state.

    Use it for checkpoints that hold each rank's state or no ``_extra_state`` keys, and to load a
    checkpoint of any form into a model that has trained. It warns once if the resume cannot be
    exact. A load that fails leaves the FP8 state in the state dict as it was.

    .. code-block:: python

        dcp.load(state_dict, checkpoint_id=path, planner=te.TELoadPlanner())

    It takes the arguments of ``DefaultLoadPlanner``.
    """

    metadata: Any
    delivers_under_true_keys = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start()

    def _start(self) -> None:
        self._layout: RankLayout | None = None
        # For each key that is read from the checkpoint: its key in the state dict.
        self._destinations: dict[str, str] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        # For each key in the state dict: what has been read for it.
        self._received: dict[str, list[Any]] = {}
        self._unread: set[int] = set()

    def create_local_plan(self) -> LoadPlan:
        """Plan the FP8 state by what the checkpoint holds, and leave the rest to the default."""
        self._start()
        metadata = self.metadata
        stored = metadata.state_dict_metadata
        self._layout = RankLayout.read(metadata)
        # Another library's bytes must be in the checkpoint, as with the default planner.
        offered = [
            key
            for key, value in self.state_dict.items()
            if is_fp8_state(key, value)
            and (
                key in stored
                or is_wrapped(value)
                or entry_in(value) is not None
                or not value.numel()
            )
        ]

        # The default plan takes no offence at an item of bytes, whatever the module offers.
        masked = {**stored, **dict.fromkeys(offered, BytesStorageMetadata())}
        self.metadata = dataclasses.replace(metadata, state_dict_metadata=masked)
        try:
            plan = super().create_local_plan()
        finally:
            self.metadata = metadata

        wanted: dict[str, Any] = {}
        for key in offered:
            self._received[key] = []
            for source in self._sources(key):
                if source in stored and _has_data(stored[source]):
                    self._destinations[source] = key
                    wanted[source] = self._placeholder(source)
        self._warn_of_merges([key for key in offered if len(self._sources(key)) > 1])
        items = [item for item in plan.items if item.dest_index.fqn not in self._received]
        items += create_default_local_load_plan(wanted, metadata).items
        return dataclasses.replace(plan, items=items)

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """Begin to count the items down, as DCP does not tell a planner when it is done."""
        plan = super().finish_plan(new_plan)
        self._unread = set(map(hash, plan.items))
        self._note_read(None)
        return plan

    def _sources(self, key: str) -> list[str]:
        """The key of this rank's own state, or of every group's if it has none."""
        if self._layout is None or key not in self._layout.groups:
            return [key]
        groups = self._layout.groups[key]
        if self._layout.world_size == ranks_in_job():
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
            if stored.properties.dtype not in _DTYPES_OF_BYTES or len(stored.chunks) != 1:
                raise damaged(f"it is not one torch.uint8 tensor, but {stored.properties.dtype}")
            check_size(stored.size.numel())
        except ExtraStateError as error:
            raise ExtraStateError(f"Cannot load {source!r}: {error}") from error
        self._tensors[source] = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
        return self._tensors[source]

    def _warn_of_merges(self, merged: list[str]) -> None:
        if merged and self._layout:
            warnings.warn(
                f"The FP8 state of {len(merged)} modules, such as {merged[0]!r}, differed between"
                f" the {self._layout.world_size} ranks that saved it, and this job's"
                f" {ranks_in_job()} ranks are not the same. It is merged by taking the largest amax"
                " and the smallest scale, so nothing overflows, but the resume is not exact.",
                InexactResumeWarning,
                stacklevel=2,
            )

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Load an item that is not a tensor."""
        source = read_item.dest_index.fqn
        if source in self._destinations:
            self._receive(source, torch.load(value, map_location="cpu", weights_only=False))
        else:
            super().load_bytes(read_item, value)
            if not self.flatten_state_dict:
                # The default planner has put it into a copy of the state dict.
                self.original_state_dict[source] = self.state_dict[source]
        self._note_read(read_item)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        """The tensor to read into."""
        if read_item.dest_index.fqn in self._tensors:
            return self.transform_tensor(read_item, self._tensors[read_item.dest_index.fqn])
        return super().resolve_tensor(read_item)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Take a tensor that has been read."""
        super().commit_tensor(read_item, tensor)
        source = read_item.dest_index.fqn
        if source in self._tensors:
            self._receive(source, self._tensors.pop(source))
        self._note_read(read_item)

    def _receive(self, source: str, value: Any) -> None:
        self._received[self._destinations[source]].append(value)

    def _note_read(self, read_item: ReadItem | None) -> None:
        self._unread.discard(hash(read_item))
        if not self._unread and self._received:
            received, self._received = self._received, {}
            self._deliver({key: self._own_state(key, values) for key, values in received.items()})

    def _own_state(self, key: str, values: list[Any]) -> Any:
        """Merge the groups' states, and mark the result as meant for this rank."""
        if not values:
            return no_state() if key in self.metadata.state_dict_metadata else missing_entry()
        if self._layout is None:
            return values[0]
        try:
            first, *others = filter(None, map(decode, values))
            for other in others:
                first = merge(first, other)
        except (ExtraStateError, ValueError) as error:
            if len(values) > 1:
                raise ExtraStateError(f"Cannot load {key!r}: {error}") from error
            # The module decides: it may not be one of ours.
            return values[0]
        state = dataclasses.replace(first, per_rank=True)
        return wrap(state.to_dict()) if is_wrapped(values[0]) else to_tensor(state)

    def _deliver(self, values: dict[str, Any]) -> None:
        """DCP's own delivery turns every key on the way into a string."""
        for path, _ in list(leaves(self.original_state_dict)):
            if (key := ".".join(map(str, path))) in values:
                container = functools.reduce(operator.getitem, path[:-1], self.original_state_dict)
                container[path[-1]] = values[key]


def _has_data(stored: Any) -> bool:
    return not isinstance(stored, TensorStorageMetadata) or stored.size.numel() > 0
