"""Have a DCP load read FP8 state of any form and size, and each rank's own values."""

from __future__ import annotations

import dataclasses
import io
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.format_utils import DynamicMetaLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from ..format.forms import decode, is_tensor_form, is_wrapped, no_state, to_tensor
from ..format.layout import EXTRA_STATE, Layout
from ..format.state import ALL_KEYS, ExtraStateError, check_size, damaged, ranks_in_job, this_rank
from ..layers.fp8_weights import address
from ..layers.layer_state import LayerState, living_layers
from ..state_dict.entry import (
    DictEntry,
    Entry,
    Link,
    entry_in,
    first_parameter,
    groups_in,
    live_links,
)
from ..state_dict.state_dicts import has_own_extra_state, merged_state
from ..warnings import OTHER_RANKS, warn_once
from .quantized_weights import WeightLoad
from .tensor_parallel import Shards

# torchtitan casts every tensor when it exports a model, and these hold a byte without loss.
_DTYPES_OF_BYTES = (torch.uint8, torch.bfloat16, torch.float16, torch.float32)


@dataclasses.dataclass
class _Reading:
    """One load."""

    layout: Layout
    quantized: WeightLoad
    # For warnings, which each load gives anew.
    identity: object = dataclasses.field(default_factory=object)
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    # For each key of FP8 state in the state dict: the checkpoint's keys for it, if it has any.
    sources: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # By the checkpoint's key: the tensor to read into, or the object that has been read.
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    weights: set[str] = dataclasses.field(default_factory=set)
    unread: set[ReadItem] = dataclasses.field(default_factory=set)


class TELoadPlanner(DefaultLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that gives each rank its own FP8 state.

    It reads every form of state, or none, into a model in any condition. A load that fails leaves
    the FP8 state as it was. It takes the arguments of ``DefaultLoadPlanner``. Every planner does
    the same unless ``NVTE_USE_DCP_PLANNERS=0`` is set, so this one is needed only then.

    .. code-block:: python

        dcp.load(state_dict, checkpoint_id=path, planner=te.TELoadPlanner())

    DCP calls:

    1. `create_local_plan`, which picks the keys to read, and buffers of the saved sizes;
    2. `finish_plan`;
    3. `load_bytes`, or `resolve_tensor` and `commit_tensor`, for each item. After the last,
       `finish_load` puts the states into the state dict, and into the layers whose weights it has.
    """

    _reading: _Reading | None = None

    def create_local_plan(self) -> LoadPlan:
        metadata = self.metadata
        assert metadata is not None
        stored = metadata.state_dict_metadata
        layout = Layout.read(stored, metadata.planner_data)
        reading = self._reading = _Reading(layout, WeightLoad(self.state_dict, metadata))
        shards = Shards() if reading.layout.shards else None

        # The default plan is made from metadata in which every key has what is meant for it.
        masked: dict[str, Any] = {}
        renamed: dict[str, str] = {}
        for key, value in self.state_dict.items():
            sources = self._sources(key, value, reading.layout, shards)
            if _is_state(key, value):
                # That planner takes the checkpoint's sizes from the state dict.
                if isinstance(self, DynamicMetaLoadPlanner) and not len(value):  # type: ignore[arg-type]
                    sources = []
                if sources or getattr(entry_in(value), "is_optional", True):
                    reading.sources[key], masked[key] = sources, BytesStorageMetadata()
            elif sources:
                reading.weights.add(key)
                if len(sources) > 1:
                    sizes = reading.layout.ranks_that_saved(), ranks_in_job()
                    warn_once(OTHER_RANKS, key, *sizes, at=reading.identity)
                if sources[-1] != key:
                    renamed[key], masked[key] = sources[-1], stored[sources[-1]]
        self.metadata = dataclasses.replace(metadata, state_dict_metadata={**stored, **masked})
        try:
            plan = super().create_local_plan()
        finally:
            self.metadata = metadata

        items = [item for item in plan.items if item.dest_index.fqn not in reading.sources]
        items = [
            _from(renamed[i.dest_index.fqn], i) if i.dest_index.fqn in renamed else i for i in items
        ]
        for source in (source for sources in reading.sources.values() for source in sources):
            reading.values[source] = _buffer(source, stored[source])
        wanted = {key: v for key, v in reading.values.items() if v is None or v.numel()}
        items += create_default_local_load_plan(wanted, metadata).items
        return dataclasses.replace(plan, items=reading.quantized.plan_reads(items))

    def _sources(self, key: str, value: object, layout: Layout, shards: Shards | None) -> list[str]:
        """The checkpoint's keys for a value: one, or every rank's if this job has other ranks."""
        assert self.metadata is not None
        stored = self.metadata.state_dict_metadata
        if shards and key not in stored and key in layout.shards:
            own = getattr(entry_in(value), "te_suffix", "")
            key += shards.stored_suffix(key, value, own, layout.shards[key])
        if key not in stored and key.endswith(EXTRA_STATE):
            # 1.6 and 1.7 kept attention's state here.
            key = key.removesuffix(EXTRA_STATE) + f"fused_attention.{EXTRA_STATE}"
        return layout.sources(key, this_rank(), ranks_in_job()) if key in stored else []

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        plan = super().finish_plan(new_plan)
        # DCP does not tell a planner when it is done.
        if self._reading:
            self._reading.unread = set(plan.items)
            self._note_read(None)
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        if self._reading and key in self._reading.values:
            self._reading.values[key] = torch.load(value, map_location="cpu", weights_only=False)
        else:
            super().load_bytes(read_item, value)
            if not self.flatten_state_dict and list(_entries_in(self.original_state_dict.get(key))):
                # The default planner has put a whole model's state dict into a copy of the user's.
                self.original_state_dict[key] = self.state_dict[key]
        self._note_read(read_item)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        key = read_item.dest_index.fqn
        if self._reading and key in self._reading.values:
            return self._reading.values[key]
        buffer = self._reading.quantized.resolve_tensor(read_item) if self._reading else None
        return super().resolve_tensor(read_item) if buffer is None else buffer

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        key, reading = read_item.dest_index.fqn, self._reading
        if not reading or key not in reading.values:
            super().commit_tensor(read_item, tensor)
        if reading:
            reading.quantized.after_commit(read_item)
        self._note_read(read_item)

    def _note_read(self, read_item: ReadItem | None) -> None:
        if reading := self._reading:
            reading.unread.discard(read_item)  # type: ignore[arg-type]
            # A reader's own threads do not know this rank's GPU.
            if not reading.unread and reading.thread == threading.get_ident():
                self.finish_load()

    def finish_load(self) -> None:
        """Deliver the FP8 state, once everything has been read."""
        reading, self._reading = self._reading, None
        if reading is None:
            return
        flat = self.state_dict
        loaded = {
            key: self._value(key, sources, reading) for key, sources in reading.sources.items()
        }
        live = live_links(groups_in(self.original_state_dict))
        links = {key: live.get(id(entry_in(flat[key]))) for key in loaded}
        with_state = set()
        for key, value in loaded.items():
            self._deliver(key, value, links[key])
            if (link := links[key]) and value is not None:
                with_state.add(id(link.module()))

        keys = {address(flat.get(k)): k for k in reading.weights}
        keys.pop(0, None)
        for module in living_layers() if keys else ():
            own: LayerState = module._fp8_state()
            key = keys.get(address(first_parameter(module)), "")
            if id(module) not in with_state and key and not has_own_extra_state(module):
                own.set_name(key.rpartition(".")[0])
                own.note_load_without_state()
        for link in filter(None, links.values()):
            if id(link.module()) not in with_state:
                link.module()._fp8_state().note_load_without_state()

        has_state = any(value is not None for value in loaded.values())
        layers = [module for module in living_layers() if id(module) in with_state]
        reading.quantized.finish(layers, state_comes_later=has_state and not live)

    def _value(self, key: str, sources: list[str], reading: _Reading) -> object:
        """The state for a key, or None if the checkpoint has none."""
        values = [reading.values[source] for source in sources]
        # In layout 1, a rank's own copy does not say that it is.
        if len(values) < 2 and not (reading.layout.version == 1 and key in reading.layout.copies):
            return values[0] if values else None
        try:
            return merged_state(values, key, reading.layout, reading.identity)
        except ExtraStateError as error:
            raise ExtraStateError(f"Cannot load {key!r}: {error}") from error

    def _deliver(self, key: str, value: object, link: Link | None) -> None:
        """Write into the entry where possible, as other dicts of the user's may hold it too."""
        target = self.state_dict[key]
        entry = entry_in(target)
        if value is None:
            if entry is not None:
                entry.is_absent = True
            return
        has_more = is_wrapped(value) and not value[1].keys() <= ALL_KEYS
        if link and (not has_own_extra_state(link.module()) or _is_decodable(value)):
            link.load(value)
        if entry is not None and entry.link:
            entry.link.run = None
        if isinstance(entry, Entry) and isinstance(value, torch.Tensor):
            entry.replace(value)
        elif entry is None or has_more or not _is_decodable(value):
            _set(self.original_state_dict, self.mappings.get(key, (key,)), value)
        elif isinstance(entry, DictEntry):
            entry.clear()
            entry.update(state.to_dict() if (state := decode(value)) else {})
            entry.is_absent = False
        else:
            entry.replace(to_tensor(decode(value)))


def _entries_in(value: object) -> list[object]:
    return [v for values in groups_in(value) for v in values if entry_in(v) is not None]


def _is_state(key: str, value: object) -> bool:
    """Whether a value is an entry, or a state that the user has read from a file."""
    if entry_in(value) is not None:
        return True
    if not key.endswith(EXTRA_STATE):
        return False
    if type(value) is torch.Tensor and value.dtype == torch.uint8 and value.dim() == 1:
        return not value.is_meta and is_tensor_form(value)
    return is_wrapped(value)


def _is_decodable(value: object) -> bool:
    try:
        decode(value)
    except ExtraStateError:
        return False
    return True


def _from(source: str, item: ReadItem) -> ReadItem:
    index = MetadataIndex(source, item.storage_index.offset, item.storage_index.index)
    return dataclasses.replace(item, storage_index=index)


def _buffer(key: str, stored: object) -> torch.Tensor | None:
    if not isinstance(stored, TensorStorageMetadata):
        return None
    if stored.size.numel() == 0:
        return no_state()
    try:
        if stored.properties.dtype not in _DTYPES_OF_BYTES or len(stored.chunks) != 1:
            raise damaged(f"it is not one torch.uint8 tensor, but {stored.properties.dtype}")
        check_size(stored.size.numel())
    except ExtraStateError as error:
        raise ExtraStateError(f"Cannot load {key!r}: {error}") from error
    return torch.empty(stored.size, dtype=torch.uint8, device="cpu")


def _set(container: Any, path: tuple[str | int, ...], value: object) -> None:
    """DCP's own delivery turns every key on the way into a string."""
    for number, step in enumerate(path):
        if isinstance(container, Mapping) and step not in container:
            step = next((key for key in container if str(key) == step), step)
        if number == len(path) - 1:
            container[step] = value
        else:
            container = container[step]
