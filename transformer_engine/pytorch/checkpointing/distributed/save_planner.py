"""Have a DCP save keep what differs between ranks. `layout.py` describes the keys."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.tensor import DTensor

from ..format.forms import decode, is_tensor_form, to_tensor
from ..format.layout import EXTRA_STATE, SAVERS_KEY, rank_suffix
from ..format.state import ExtraStateError, FP8State, ranks_in_job, this_rank
from ..layers.fp8_weights import is_quantized, local
from ..layers.layer_state import living_layers
from ..state_dict.entry import edited, for_dcp, groups_in, live_links, suffix_of
from ..warnings import SAFETENSORS, warn_once
from . import quantized_weights
from .tensor_parallel import Shards

# The ranks compare a checksum of about so many values of each tensor that may be a shard.
_SAMPLE_SIZE = 2**14
# The key of a rank's `_Samples` in the `planner_data` of its plan.
_SAMPLES = "te_samples"
_SAFETENSORS_PLAN = {"fqn_to_index_mapping", "shard_index"}


def before_staging(state_dict: Any) -> Any:
    """A state dict in which each entry is that of the weights beside it, and tied to nothing."""
    groups = list(groups_in(state_dict))
    live, values = live_links(groups), [value for group in groups for value in group]
    # Copies of the weights may have been gathered, and are left to the coordinator to compare.
    has_shards = any(map(suffix_of, values)) and Shards().are_in(values)

    def change(value: object) -> dict[str, object] | None:
        if (weight := quantized_weights.for_saving(value)) is not value:
            return {"": weight}
        return None if (content := for_dcp(value, live, has_shards)) is None else {"": content}

    return edited(state_dict, change)


def own_keys(flat: Mapping[str, object], writes_safetensors: bool) -> dict[int, dict[str, object]]:
    """By the identity of a value: what stands in its place, by the suffix of its key."""
    if ranks_in_job() == 1 or any(f"{EXTRA_STATE}@" in key for key in flat):
        return {}
    suffixes = {key: own for key, value in flat.items() if (own := _suffix(key, value)) is not None}
    states = {key: _state_in(flat[key]) for key in suffixes}
    differing = [key for key, state in states.items() if state and state.is_this_ranks()]
    shards = Shards()
    if any(suffixes.values()) or shards.are_in(flat.values()):
        suffixes = {key: shards.suffix(value) for key, value in flat.items()} | suffixes
    if writes_safetensors:
        if differing := differing or [key for key, suffix in suffixes.items() if suffix]:
            warn_once(SAFETENSORS, differing[0])
        return {}
    changes = {id(flat[key]): {suffix: flat[key]} for key, suffix in suffixes.items() if suffix}
    # Empty ones too, or this rank would load another's state.
    for key in states if differing else ():
        value, own = flat[key], suffixes[key] + rank_suffix([this_rank()], ranks_in_job())
        changes[id(value)] = {suffixes[key]: value, own: value}
    return changes


def _suffix(key: str, value: object) -> str | None:
    """The suffix of a value that is FP8 state. A stager may have left a bare tensor of it."""
    suffix = suffix_of(value)
    if suffix is None and key.endswith(EXTRA_STATE) and type(value) is torch.Tensor:
        if value.dtype == torch.uint8 and value.dim() == 1 and is_tensor_form(value):
            return ""
    return suffix


def _state_in(value: object) -> FP8State | None:
    try:
        return decode(value)
    except ExtraStateError:
        # A subclass saves bytes of its own.
        return None


def as_safetensor(value: object) -> dict[str, object] | None:
    """Safetensors cannot hold the dict form."""
    is_dict_form = isinstance(value, tuple) and suffix_of(value) is not None
    return {"": to_tensor(decode(value))} if is_dict_form else None


@dataclasses.dataclass
class _Samples:
    """What a rank tells the coordinator of the tensors that other ranks offer as copies."""

    rank: int
    world_size: int
    # For each key: a checksum, and the ranks that hold the whole tensor between them.
    tensors: dict[str, tuple[int, tuple[int, ...]]]
    # For the keys that have the shape of a tensor-parallel shard.
    suffixes: dict[str, str]


class Job:
    """What a planner needs to know, as the processes of an `async_save` have a job of their own."""

    def __init__(self) -> None:
        self.rank, self.world_size = this_rank(), ranks_in_job()
        layers = living_layers() if self.world_size > 1 else ()
        # Of the weights of our layers that may differ between ranks, and so of their moments.
        self.shapes = {p.shape for m in layers for p in m.parameters(False) if self._peers(p)}
        self.suffixes = Shards().by_shape() if self.shapes else {}

    def possible_shards(self, flat: Mapping[str, object]) -> dict[str, tuple[int, ...]]:
        """The tensors that DCP takes for copies and that may differ, with who holds their parts.

        Those are the ones in the shape of our weights, and the state of optimizers.
        """
        if self.world_size == 1:
            return {}
        tensors = {k: v for k, v in flat.items() if isinstance(v, torch.Tensor)}
        # A state dict may outlive its model.
        layers = {key.rpartition(".")[0] for key, v in flat.items() if suffix_of(v) is not None}
        weights = [v for key, v in tensors.items() if key.rpartition(".")[0] in layers]
        if not (shapes := self.shapes | {v.shape for v in weights if self._peers(v)}):
            return {}
        parts = (key.partition("param_groups") for key in flat)
        optimizers = tuple({f"{prefix}state." for prefix, found, _ in parts if found})
        return {
            key: peers
            for key, value in tensors.items()
            if (peers := self._peers(value))
            and (value.shape in shapes or key.startswith(optimizers))
        }

    def _peers(self, value: torch.Tensor) -> tuple[int, ...] | None:
        if not isinstance(value, DTensor):
            # Any other subclass tells DCP of its shards in its own way.
            is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) or is_quantized(value)
            has_values = is_plain and value.layout == torch.strided and not value.is_meta
            return (self.rank,) if has_values and suffix_of(value) is None else None
        mesh, placements = value.device_mesh, value.placements
        # Replicas of FP8 weights differ if they were cast with different scales.
        has_replicas = is_quantized(value) and any(p.is_replicate() for p in placements)
        if mesh.size() == self.world_size and not has_replicas:
            return None
        if (coordinate := mesh.get_coordinate()) is None:
            return None
        index = [n if p.is_replicate() else slice(None) for n, p in zip(coordinate, placements)]
        return tuple(mesh.mesh[tuple(index)].flatten().tolist())


class TESavePlanner(DefaultSavePlanner):
    """Save planner for ``torch.distributed.checkpoint`` that keeps what differs between ranks.

    That is each rank's FP8 state, and the shards of tensor-parallel and expert-parallel layers. It
    takes the arguments of ``DefaultSavePlanner``. Every planner does the same unless
    ``NVTE_USE_DCP_PLANNERS=0`` is set, so this one is needed only then.

    .. code-block:: python

        dcp.save(state_dict, checkpoint_id=path, planner=te.TESavePlanner())

    DCP calls:

    1. `set_up_planner`, which gives this rank's FP8 state and declared shards keys of their own;
    2. `create_local_plan`, which adds samples of the tensors that may be undeclared shards;
    3. `create_global_plan` on the coordinator, which gives keys to those that differ;
    4. `finish_plan`, which finds the values of those keys.
    """

    writes_safetensors = False
    job: Job | None = None

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(before_staging(state_dict), storage_meta, is_coordinator)
        self.add_own_keys()

    def add_own_keys(self) -> None:
        """Called when the keys of the flat state dict are final."""
        changes = own_keys(self.state_dict, self.writes_safetensors)
        if not changes and not self.writes_safetensors:
            return
        flat, paths = {}, dict(self.mappings)
        for key, value in self.state_dict.items():
            change = as_safetensor(value) if self.writes_safetensors else changes.get(id(value))
            *parents, last = paths.pop(key, (key,))
            for suffix, new in (change or {"": value}).items():
                flat[key + suffix] = new
                if suffix and not isinstance(last, str):
                    paths[key + suffix] = (key + suffix,)
                else:
                    paths[key + suffix] = (*parents, f"{last}{suffix}" if suffix else last)
        self.state_dict, self.mappings = flat, paths

    def create_local_plan(self) -> SavePlan:
        plan, job, flat = super().create_local_plan(), self.job or Job(), self.state_dict
        if not (peers := job.possible_shards(flat)):
            return plan
        # A cached plan would hide that the ranks have come to differ.
        plan = plan if plan.usable else self.plan
        if not isinstance(paths := plan.planner_data or {}, dict):
            return plan
        samples = {key: (_checksum(flat[key]), ranks) for key, ranks in peers.items()}
        suffixes = {key: job.suffixes.get(flat[key].shape, "") for key in peers if "@" not in key}
        own = {_SAMPLES: _Samples(job.rank, job.world_size, samples, suffixes)}
        return dataclasses.replace(plan, planner_data=paths | own)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        plans, samples = _without_samples(all_plans)
        for position, suffixes in _suffixes_of_shards(samples).items():
            if self.writes_safetensors:
                warn_once(SAFETENSORS, next(iter(suffixes)))
                break
            plans[position] = _with_suffixes(plans[position], suffixes)
            if len(plans) < samples[position].world_size:
                plans[position].planner_data[SAVERS_KEY] = [own.rank for own in samples.values()]
        return super().create_global_plan(_with_one_usual_copy(plans))

    def _create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """DCP seeks each key in one plan after another: minutes, if 1,000 ranks have their own."""
        if not self.flatten_state_dict:
            return super()._create_global_plan(all_plans)
        paths = {key: path for plan in all_plans[::-1] for key, path in plan.planner_data.items()}
        first = dataclasses.replace(all_plans[0], planner_data=paths)
        plans, metadata = super()._create_global_plan([first, *all_plans[1:]])
        plans[0] = dataclasses.replace(plans[0], planner_data=all_plans[0].planner_data)
        return plans, metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        plan = super().finish_plan(new_plan)
        keys = [item.index.fqn for item in plan.items if "@" in item.index.fqn]
        flat = self.state_dict
        if given := {key: flat[key.rpartition("@")[0]] for key in keys if key not in flat}:
            self.state_dict = flat | given
        # Without our wraps, only this shows the safetensors writer, whose ranks may share a file.
        if isinstance(plan.storage_data, dict) and plan.storage_data.keys() <= _SAFETENSORS_PLAN:
            if own := [key for key in keys if "@rank" in key]:
                warn_once(SAFETENSORS, own[0].rpartition("@")[0])
                items = [item for item in plan.items if "@rank" not in item.index.fqn]
                return dataclasses.replace(plan, items=items)
        return plan


@torch.no_grad()
def _checksum(tensor: torch.Tensor) -> int:
    values = local(tensor)
    values = (values.float() if is_quantized(values) else values).flatten()
    sample = values[:: len(values) // _SAMPLE_SIZE | 1].clone(memory_format=torch.contiguous_format)
    return zlib.crc32(sample.view(torch.uint8).numpy(force=True).data)


def _without_samples(plans: list[SavePlan]) -> tuple[list[SavePlan], dict[int, _Samples]]:
    plans, samples = list(plans), {}
    for position, plan in enumerate(plans):
        if isinstance(plan.planner_data, dict) and _SAMPLES in plan.planner_data:
            paths = dict(plan.planner_data)
            samples[position] = paths.pop(_SAMPLES)
            plans[position] = dataclasses.replace(plan, planner_data=paths)
    return plans, samples


def _suffixes_of_shards(samples: dict[int, _Samples]) -> dict[int, dict[str, str]]:
    """By the position of a plan: the suffixes of those of its tensors that are no copies."""
    by_rank = {own.rank: own.tensors for own in samples.values()}
    groups: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    wholes: dict[object, int] = {}
    for position, own in samples.items():
        for key, (_, peers) in own.tensors.items():
            if (key, peers) not in wholes:
                parts = [by_rank.get(peer, {}).get(key, (None,))[0] for peer in peers]
                wholes[key, peers] = hash(tuple(parts))
            groups[key][wholes[key, peers]].append(position)

    suffixes: dict[int, dict[str, str]] = defaultdict(dict)
    for key, by_values in groups.items():
        if len(by_values) == 1:
            continue
        first, *others = by_values.values()
        kinds = {(v, samples[n].suffixes.get(key)) for v, group in by_values.items() for n in group}
        # If each tensor-parallel rank has one value, its key fits any number of other ranks.
        if len({suffix for _, suffix in kinds if suffix}) == len(kinds):
            for position in itertools.chain(first, *others):
                suffixes[position][key] = samples[position].suffixes[key]
            continue
        for group in others:
            suffix = rank_suffix([samples[n].rank for n in group], samples[group[0]].world_size)
            for position in group:
                suffixes[position][key] = suffix
    return suffixes


def _with_suffixes(plan: SavePlan, suffixes: dict[str, str]) -> SavePlan:
    for key, suffix in suffixes.items():
        *parents, last = plan.planner_data.pop(key, (key,))
        path = (*parents, last + suffix) if isinstance(last, str) else (key + suffix,)
        plan.planner_data[key + suffix] = path
    items = [_renamed(item, suffixes.get(item.index.fqn, "")) for item in plan.items]
    return dataclasses.replace(plan, items=items)


def _renamed(item: WriteItem, suffix: str) -> WriteItem:
    index = MetadataIndex(item.index.fqn + suffix, item.index.offset, item.index.index)
    return dataclasses.replace(item, index=index) if suffix else item


def _with_one_usual_copy(plans: list[SavePlan]) -> list[SavePlan]:
    """Choose who writes FP8 state under its usual key, which ranks without their own will load.

    That is such a rank if there is one, and otherwise the first rank that has state.
    """
    best: dict[str, tuple[int, int]] = {}
    keys = [{item.index.fqn for item in plan.items} for plan in plans]
    with_copies = [_keys_with_copies(own) for own in keys]
    contested = set().union(*with_copies)
    for position, plan in enumerate(plans) if contested else ():
        for item in plan.items:
            if (key := item.index.fqn) in contested:
                is_empty = item.tensor_storage_size() == 0
                rating = (1 + is_empty) * (key in with_copies[position]), position
                best[key] = min(best.get(key, rating), rating)
    return [
        dataclasses.replace(
            plan, items=[i for i in plan.items if best.get(i.index.fqn, (0, n))[1] == n]
        )
        for n, plan in enumerate(plans)
    ] if contested else plans  # fmt: skip


def _keys_with_copies(keys: Collection[str]) -> set[str]:
    return {usual for key in keys if (usual := key.rpartition("@rank")[0]) in keys}


def merge_waiting_amaxes(state_dict: Mapping[str, object]) -> dict[str, FP8State]:
    """For a full state dict, which all ranks gather: each state with the amaxes of every rank.

    The next update would take their maximum anyway, so that state resumes exactly on any rank.
    """
    states = {}
    for key, value in state_dict.items():
        if suffix_of(value) is not None and (state := _state_in(value)) and state.may_differ:
            states[key] = state
    # All but row 0 is the same, if amaxes are reduced over all ranks.
    own = {key: _split_waiting_amaxes(state) for key, state in states.items()}
    everyone: list[Any] = [None] * ranks_in_job()
    dist.all_gather_object(everyone, own)
    merged = {}
    for key, state in states.items():
        others = [rank.get(key, (None, None)) for rank in everyone]
        if state.recipe.get("reduce_amax") and all(rest == own[key][0] for rest, _ in others):
            for name in own[key][1]:
                rows = torch.tensor([amaxes[name] for _, amaxes in others], device="cpu")
                state.tensors[name][0] = rows.amax(dim=0)
            merged[key] = dataclasses.replace(state, per_rank=True)
    return merged


def _split_waiting_amaxes(state: FP8State) -> tuple[int, dict[str, list[float]]]:
    checksum, amaxes = 0, {}
    for name, tensor in state.tensors.items():
        if tensor.dim() == 2:
            amaxes[name], tensor = tensor[0].tolist(), tensor[1:]
        checksum = zlib.crc32(tensor.numpy().tobytes(), checksum)
    return checksum, amaxes
