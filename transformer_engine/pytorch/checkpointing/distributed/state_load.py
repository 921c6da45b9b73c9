"""Read the FP8 state of one DCP load, in any form and size, and deliver it.

A state is read into a buffer of the saved size, which stands in the planner's flat copy of the
state dict. Only when everything has been read does it go into the entry and into the layer. So a
load that fails leaves both as they were.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    TensorProperties,
    TensorStorageMetadata,
)

from ..format import rank_states
from ..format.forms import decode, is_bytes, is_wrapped, no_state, to_tensor
from ..format.layout import EXTRA_STATE
from ..format.state import ALL_KEYS, ExtraStateError, check_size, damaged
from ..layers.fp8_weights import address
from ..layers.layer_state import Layer, living_layers
from ..state_dict.entry import DictEntry, Entry, Outcome, entry_in, live_links
from ..state_dict.joined_files import merged_state
from ..state_dict.link import Link, first_parameter
from ..state_dict.saving import has_custom_extra_state
from ..state_dict.walker import walk
from .roles import FlatStateDict, origin_of
from .sources import Sources, View

# torchtitan casts every tensor when it exports a model, and these hold a byte without loss.
_DTYPES_OF_BYTES = (torch.uint8, torch.bfloat16, torch.float16, torch.float32)
_NOTHING = TensorStorageMetadata(TensorProperties(dtype=torch.uint8), torch.Size([0]), [])


@dataclasses.dataclass
class _Target:
    """One FP8 state of the user's state dict."""

    value: object
    # The stored keys for it: none if it is absent, and several if the job has other ranks.
    sources: list[str]


class StateLoad:
    """The FP8 state of one load.

    Args:
        flat: The planner's flat state dict, before a framework's planner has changed it.
    """

    def __init__(self, flat: FlatStateDict) -> None:
        self._by_first_key = {k: v for k, v in flat.items() if origin_of(k, v) is not None}
        self._targets: dict[str, _Target] = {}
        # Bytes under an `_extra_state` key, which a user may have put in an entry's place.
        self._unknown: dict[str, torch.Tensor] = {}
        # By key: the states that are stored as objects, once they have been read.
        self._objects: dict[str, object] = {}
        # The stored keys of other copies, each with the key of its state. Those that hold all
        # states of a rank have None.
        self._copies: dict[str, str | None] = {}
        self._own_states: dict[str, torch.Tensor] = {}
        self._merged: dict[str, rank_states.MergedState] = defaultdict(rank_states.MergedState)
        self._is_same_job = True

    def users_values(self, flat: FlatStateDict) -> dict[str, object]:
        """A flat state dict with the user's own values wherever a planner has put others.

        The usual workaround for stock is a planner that puts buffers of the saved sizes into it.
        Their bytes say nothing, as `torch.empty` may have returned the memory of an earlier state.
        """
        values = dict(flat)
        identities = set(map(id, self._by_first_key.values()))
        for key, value in flat.items():
            if key in self._by_first_key and id(value) not in identities:
                if isinstance(value, io.BytesIO) or is_bytes(value):
                    values[key] = self._by_first_key[key]
        return values

    def plan(
        self, flat: FlatStateDict, sources: Sources, fills_empty_entries: bool
    ) -> tuple[dict[str, torch.Tensor], dict[str, View]]:
        """Choose what to read, and return each state's buffer and its view of the checkpoint.

        Args:
            flat: The flat state dict with its final keys, and with the user's values.
            sources: Where this rank's values are.
            fills_empty_entries: Whether the planner's metadata tells the saved sizes.
        """
        self._sources = sources
        buffers = {}
        views = {}
        for key, value in flat.items():
            origin = origin_of(key, value)
            if origin is None:
                if key.endswith(EXTRA_STATE) and is_bytes(value):
                    self._unknown[key] = value
                continue
            is_empty = isinstance(value, torch.Tensor) and not value.numel()
            keys = self._keys_for(key) if fills_empty_entries or not is_empty else []
            if not keys and not origin.is_optional:
                # The planner reports the missing key.
                continue
            if is_empty and keys and isinstance(value, Entry):
                # Should no reader fill it, the layer must not take it for a state from step 0.
                value.outcome = Outcome.UNREAD
            self._targets[key] = _Target(value, keys)
            self._copies.update(dict.fromkeys(keys[:-1], key))
            source = keys[-1] if keys else key
            stored = sources.stored[source] if keys else _NOTHING
            buffers[key] = _buffer_for_state(source, stored)
            views[key] = View(_readable(stored), source)
        self._plan_rank_states()
        return buffers, views

    def _keys_for(self, key: str) -> list[str]:
        keys = self._sources.keys_for(key)
        if not keys and key.endswith(EXTRA_STATE):
            # Transformer Engine 1.6 and 1.7 kept attention's state here.
            old_key = key.removesuffix(EXTRA_STATE) + f"fused_attention.{EXTRA_STATE}"
            return self._sources.keys_for(old_key)
        return keys

    def _plan_rank_states(self) -> None:
        layout = self._sources.layout
        roles = self._sources.roles
        is_same_split = self._sources.other_saved_size is None
        self._is_same_job = layout.world_size == roles.world_size and is_same_split
        if self._is_same_job and (self._targets or self._unknown):
            self._copies.update(dict.fromkeys(layout.rank_states.get(roles.rank, [])))
        elif self._targets:
            for keys in layout.rank_states.values():
                self._copies.update(dict.fromkeys(keys))

    def copies_to_read(self) -> dict[str, torch.Tensor]:
        """Buffers for what has to be read beside the state dict's own keys, by its stored key."""
        buffers = {}
        for key in self._copies:
            with _naming(key):
                buffers[key] = _buffer(self._sources.stored[key])
        return buffers

    def merges_copies(self) -> bool:
        """Whether the states of ranks that are not this job's are read, to be merged."""
        return bool(self._copies) and not self._is_same_job

    def reads(self, key: str) -> bool:
        """Whether a key of the flat state dict is for FP8 state."""
        return key in self._targets or key in self._copies

    def take_object(self, key: str, content: io.BytesIO) -> None:
        """Called with the bytes of a state that is stored as an object."""
        self._objects[key] = torch.load(content, map_location="cpu", weights_only=False)

    def after_read(self, key: str, flat: dict[str, Any]) -> None:
        """Merge another copy as soon as it is there, as a large job has gigabytes of them."""
        if key not in self._copies:
            return
        value = self._objects.pop(key, flat.pop(key, None))
        with _naming(key):
            if (usual := self._copies[key]) is not None:
                self._add_copy(usual, value)
            elif self._is_same_job:
                self._own_states.update(rank_states.unpack(value, key))  # type: ignore[arg-type]
            else:
                for usual, state in rank_states.unpack(value, key).items():  # type: ignore[arg-type]
                    self._add_copy(usual, state)

    def _add_copy(self, key: str, value: object) -> None:
        if key not in self._targets:
            return
        origin = origin_of(key, self._targets[key].value)
        # What a subclass has saved cannot be merged, and is the first rank's.
        if origin and origin.is_optional or _is_decodable(value):
            with _naming(key):
                self._merged[key].add(decode(value))

    def _value_for(self, key: str, flat: FlatStateDict) -> object:
        """The state that has been read for a key, or None if the checkpoint has none."""
        if not self._targets[key].sources:
            return None
        usual = self._objects.get(key, flat[key])
        layout = self._sources.layout
        # In layout 1, a rank's own copy does not say that it is, which a merge mends.
        if key in self._merged or (layout.is_version_1 and key in layout.copies):
            self._add_copy(key, usual)
            state = merged_state(self._merged[key], key, layout, self._sources.load)
            return _with_subclass_keys(state, usual)
        if key in self._own_states:
            return _with_subclass_keys(self._own_states[key], usual)
        return usual

    def deliver(
        self, state_dict: object, flat: dict[str, Any], read: set[str]
    ) -> tuple[list[Layer], bool]:
        """Put each state into the state dict, and into its layer if that has been loaded in place.

        Returns those layers, and whether there was state that only the state dict has received.

        Args:
            state_dict: The user's nested state dict.
            flat: The planner's flat copy of it, which gets the user's values back.
            read: The keys that the plan had items for.
        """
        values = {key: self._value_for(key, flat) for key in self._delivered_keys(flat, read)}
        nodes = list(walk(state_dict))
        live = live_links(nodes)
        replaced: dict[int, object] = {}
        for key, buffer in self._unknown.items():
            if key in self._own_states and not _fill(buffer, self._own_states[key]):
                replaced[id(buffer)] = self._own_states[key].clone()
        with_state: dict[int, Layer] = {}
        without_state: list[Layer] = []
        for key, value in values.items():
            target = self._targets[key].value
            link = live.get(id(entry_in(target)))
            if link and value is None:
                without_state.append(link.module())
            elif link:
                with_state[id(link.module())] = link.module()
            if not _write(target, value, link):
                replaced[id(target)] = value
            flat[key] = replaced.get(id(target), target)
        for node in nodes:
            for place, leaf in node.leaves.items():
                if id(leaf) in replaced:
                    node.content[place] = replaced[id(leaf)]
        self._note_weights_without_state(flat, read, with_state, without_state)
        has_state = any(value is not None for value in values.values())
        return list(with_state.values()), has_state and not live

    def _delivered_keys(self, flat: FlatStateDict, read: set[str]) -> Iterator[str]:
        """A planner may have left a state out of its plan, or have loaded its bytes by itself."""
        for key, target in self._targets.items():
            stored = self._sources.stored[target.sources[-1]] if target.sources else _NOTHING
            if not isinstance(stored, TensorStorageMetadata):
                is_read = key in self._objects
            else:
                is_read = key in read or not stored.size.numel()
            if key in flat and is_read:
                yield key

    def _note_weights_without_state(
        self,
        flat: FlatStateDict,
        read: set[str],
        with_state: dict[int, Layer],
        without_state: list[Layer],
    ) -> None:
        """Tell the layers that have been loaded in place, and have not been given state."""
        keys = {address(flat.get(key)): key for key in read}
        keys.pop(0, None)
        for module in living_layers():
            key = keys.get(address(first_parameter(module)))
            if key and id(module) not in with_state and not has_custom_extra_state(module):
                module._fp8_state().set_name(key.rpartition(".")[0])
                without_state.append(module)
        for module in without_state:
            if id(module) not in with_state:
                module._fp8_state().note_load_without_state()


def _write(target: object, value: object, link: Link | None) -> bool:
    """Write a state into an entry, which other dicts of the user's may hold too, and its layer.

    The target may also be a plain tensor. Returns False if it cannot hold the value.
    """
    entry = entry_in(target)
    if value is None:
        if entry is not None:
            entry.outcome = Outcome.ABSENT
        return True
    if entry is None:
        return _fill(target, value)
    if link and (not has_custom_extra_state(link.module()) or _is_decodable(value)):
        link.load(value)
    if entry.link:
        entry.link.note_checkpoint()
    if isinstance(entry, Entry) and isinstance(value, torch.Tensor):
        entry.replace(value)
        return True
    if _subclass_keys(value) or not _is_decodable(value):
        return False
    state = decode(value)
    if isinstance(entry, DictEntry):
        entry.replace(state.to_dict() if state else {})
    else:
        entry.replace(to_tensor(state))
    return True


def _fill(buffer: object, value: object) -> bool:
    """Write into a buffer of the user's in place, as DCP would, and return whether that fits."""
    if not is_bytes(buffer) or not is_bytes(value) or buffer.shape != value.shape:
        return False
    buffer.copy_(value)
    return True


def _subclass_keys(value: object) -> dict[str, object]:
    """What a subclass has added to the dict form."""
    if not is_wrapped(value):
        return {}
    return {key: item for key, item in value[1].items() if key not in ALL_KEYS}


def _with_subclass_keys(state: torch.Tensor, usual: object) -> object:
    """A rank's own state has only our keys, and the copy under the usual key has the others."""
    added = _subclass_keys(usual)
    if not added or (decoded := decode(state)) is None:
        return state
    values = decoded.to_dict()
    return values["version"], values | added


def _is_decodable(value: object) -> bool:
    try:
        decode(value)
    except ExtraStateError:
        return False
    return True


def _buffer_for_state(key: str, stored: STORAGE_TYPES) -> torch.Tensor:
    with _naming(key):
        if isinstance(stored, TensorStorageMetadata):
            check_size(stored.size.numel())
        return _buffer(stored)


def _buffer(stored: STORAGE_TYPES) -> torch.Tensor:
    if not isinstance(stored, TensorStorageMetadata) or not stored.size.numel():
        return no_state()
    if stored.properties.dtype not in _DTYPES_OF_BYTES or len(stored.chunks) != 1:
        raise damaged(f"it is not one torch.uint8 tensor, but {stored.properties.dtype}")
    return torch.empty(stored.size, dtype=torch.uint8, device="cpu")


def _readable(stored: STORAGE_TYPES) -> STORAGE_TYPES:
    """Some readers fail on a tensor without values, and there is nothing to read in it."""
    is_empty = isinstance(stored, TensorStorageMetadata) and not stored.size.numel()
    return _NOTHING if is_empty else stored


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except ExtraStateError as error:
        if str(error).startswith("Cannot load"):
            raise
        raise ExtraStateError(f"Cannot load {key!r}: {error}") from error
