"""Tell which values of a flat state dict are our layers' weights, or their optimizer state.

DCP takes the plain tensors that several ranks offer under one key for copies, and keeps one. That
loses the shards of tensor-parallel layers, and experts that have the same name on every rank.

A weight is known by the entry beside it, or by being an alias of a layer's parameter. Optimizer
state is known by its parameter's place in the optimizer, or by that parameter's name. A shape
never makes a tensor ours, and only confirms that a declared shard has not been gathered.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor

from ..format.forms import is_bytes, is_tensor_form, is_wrapped
from ..format.layout import EXTRA_STATE
from ..format.state import ranks_in_job, this_rank
from ..layers.fp8_weights import address, local
from ..layers.layer_state import living_layers
from ..layers.tensor_parallel import Group, Split, largest_group, living_splits, splits_of
from ..state_dict.entry import USUAL_ORIGIN, Origin
from ..state_dict.saving import appearances

FlatStateDict = Mapping[str, object]
# For each key of a weight of ours or of its optimizer state: how it is split, if it is.
Weights = dict[str, Split | None]

# DDP, torch.compile, activation checkpointing and FSDP put these into a layer's name.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_PARAM_GROUPS = re.compile(r"(.*\.|)param_groups\.")
# FusedAdam keeps a copy of each parameter in high precision under this name.
_MASTER_WEIGHT = ".master_param"

# The optimizers that have given a state dict, by `id`, as an optimizer need not be hashable.
_optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()


def note_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Called when an optimizer gives a state dict, which names its parameters only by number."""
    _optimizers[id(optimizer)] = optimizer


@dataclasses.dataclass
class Roles:
    """What a rank knows of a flat state dict.

    It is plain data, as the processes of an `async_save` have no layers and other ranks.
    """

    rank: int
    world_size: int
    # The keys of entries, and of any other FP8 state.
    states: list[str] = dataclasses.field(default_factory=list)
    # Those that hold a subclass's state, each with whether its layer is tensor-parallel.
    custom_states: dict[str, bool] = dataclasses.field(default_factory=dict)
    weights: Weights = dataclasses.field(default_factory=dict)
    # The keys of any other optimizer state beside them, which may be for copies of those weights.
    followers: set[str] = dataclasses.field(default_factory=set)
    # The tensor-parallel group of the model in the state dict, or else of any in this process.
    group: Group | None = None
    # The tensor-parallel size of the model in the state dict.
    tensor_parallel_size: int = 1

    @classmethod
    def of(cls, flat: FlatStateDict) -> Roles:
        """Look at a flat state dict. On a single rank nothing can differ, so nothing is sought."""
        roles = cls(this_rank(), ranks_in_job())
        if roles.world_size == 1:
            return roles
        origins = {key: origin for key, value in flat.items() if (origin := origin_of(key, value))}
        roles.states = list(origins)
        for key, origin in origins.items():
            if not origin.is_only_fp8_state:
                roles.custom_states[key] = bool(origin.splits)
        search = _Search(flat, origins)
        weights = search.weights()
        if weights:
            roles.followers = search.optimizer_keys - weights.keys()
        roles.weights = {key: _if_shard(flat[key], split) for key, split in weights.items()}
        splits = [split for origin in origins.values() for split in origin.splits.values()]
        group = largest_group([*splits, *filter(None, weights.values())])
        roles.tensor_parallel_size = group.size if group else 1
        roles.group = group or largest_group(living_splits())
        return roles

    def renamed(self, names: Mapping[str, str]) -> Roles:
        """The roles of a state dict that has the same values under other keys."""
        return dataclasses.replace(
            self,
            states=[names[key] for key in self.states],
            custom_states={names[key]: is_split for key, is_split in self.custom_states.items()},
            followers={names[key] for key in self.followers},
            weights={names[key]: split for key, split in self.weights.items()},
        )


def origin_of(key: str, value: object) -> Origin | None:
    """What is known of the layer that a value is the FP8 state of. None for any other value."""
    if is_wrapped(value):
        return getattr(value[1], "te_origin", USUAL_ORIGIN)
    if not isinstance(value, torch.Tensor):
        return None
    if isinstance(origin := vars(value).get("te_origin"), Origin):
        return origin
    # A stager or a file leaves only the bytes.
    if (
        key.endswith(EXTRA_STATE)
        and is_bytes(value)
        and not value.is_meta
        and is_tensor_form(value)
    ):
        return USUAL_ORIGIN
    return None


def declares_its_shards(tensor: torch.Tensor, group: Group | None = None) -> bool:
    """Whether a tensor tells DCP by itself how it is split, over a group or in any way.

    A DTensor does so only for the ranks of its mesh, which may be FSDP2's alone.
    """
    if isinstance(tensor, DTensor) and "__create_write_items__" not in vars(tensor):
        return group is not None and _spans(tensor.device_mesh, group)
    signs = ("__create_write_items__", "local_shards", "global_offsets")
    return any(hasattr(tensor, sign) for sign in signs)


def _spans(mesh: torch.distributed.DeviceMesh, group: Group) -> bool:
    known = _meshes_with_groups.setdefault(mesh, {})
    if group not in known:
        known[group] = len({*mesh.mesh.flatten().tolist()} & {*group.ranks}) > 1
    return known[group]


# Every weight of a model asks the same question, and a mesh may have thousands of ranks.
_meshes_with_groups: weakref.WeakKeyDictionary[torch.distributed.DeviceMesh, dict[Group, bool]]
_meshes_with_groups = weakref.WeakKeyDictionary()


def _if_shard(value: object, split: Split | None) -> Split | None:
    """The split, unless the user has gathered the value or has described it to DCP."""
    if split is None or not isinstance(value, torch.Tensor):
        return None
    if declares_its_shards(value, split.group) or not split.fits(value.shape):
        return None
    return split


@dataclasses.dataclass
class _Parameter:
    """A parameter of one of our layers."""

    shape: torch.Size | None
    split: Split | None


class _Search:
    """Finds the weights of our layers in one flat state dict, and then their optimizer state."""

    def __init__(self, flat: FlatStateDict, states: dict[str, Origin]) -> None:
        self._flat = flat
        self._states = states
        # A ShardedTensor warns if its shape is read.
        self._tensors = {
            key: value
            for key, value in flat.items()
            if isinstance(value, torch.Tensor)
            and key not in states
            and not declares_its_shards(value)
        }
        self._by_identity: dict[int, _Parameter] = {}
        self._by_address: dict[int, _Parameter] = {}
        self._names: set[str] = set()
        for layer in living_layers():
            self._add_layer(layer)
        self._add_optimizer_states()
        self._by_address.pop(0, None)

    def _add_layer(self, layer: torch.nn.Module) -> None:
        splits = splits_of(layer)
        appearance = appearances.get(layer)
        for name, weight in layer.named_parameters():
            parameter = _Parameter(weight.shape, splits.get(name))
            self._by_identity[id(weight)] = parameter
            self._by_address[address(weight)] = parameter
            if appearance and name in appearance.parameters:
                self._by_identity.setdefault(appearance.parameters[name], parameter)
                self._names.add(_WRAPPERS.sub("", appearance.prefix + name))

    def _add_optimizer_states(self) -> None:
        for optimizer in _living_optimizers():
            for weight, state in list(optimizer.state.items()):
                if id(weight) in self._by_identity and isinstance(state, dict):
                    addresses = map(address, list(state.values()))
                    self._by_address.update(dict.fromkeys(addresses, self._by_identity[id(weight)]))

    @functools.cached_property
    def _optimizer_prefixes(self) -> set[str]:
        return {match[1] for match in map(_PARAM_GROUPS.match, self._flat) if match}

    @functools.cached_property
    def optimizer_keys(self) -> set[str]:
        """The keys of the tensors that are an optimizer's state, for any parameter."""
        prefixes = tuple(f"{prefix}state." for prefix in self._optimizer_prefixes)
        return {key for key in self._tensors if key.startswith(prefixes)}

    def weights(self) -> Weights:
        """The keys that have been found, each with its layer's declaration."""
        if not self._states and not self._by_identity:
            return {}
        model_keys = [key for key in self._tensors if key not in self.optimizer_keys]
        weights = self._model_weights(model_keys)
        for prefix in self._optimizer_prefixes:
            weights.update(self._optimizer_state(prefix, model_keys, weights))
        return weights

    def _model_weights(self, keys: list[str]) -> Weights:
        origins = {key.rpartition(EXTRA_STATE)[0]: origin for key, origin in self._states.items()}
        weights: Weights = {}
        for key in keys:
            name = key.rpartition(".")[2]
            prefix = key.removesuffix(name).partition("parametrizations.")[0]
            if parameter := self._by_address.get(address(self._tensors[key])):
                is_same_shape = parameter.shape == self._tensors[key].shape
                weights[key] = parameter.split if is_same_shape else None
            elif prefix in origins:
                weights[key] = origins[prefix].splits.get(key.removeprefix(prefix))
            elif self._has_our_name(key):
                # This is a copy without an entry beside it, such as a moving average.
                weights[key] = None
        return weights | self._tied_weights(keys, weights)

    def _tied_weights(self, keys: list[str], weights: Weights) -> Weights:
        """An embedding may be tied to a split layer, and a copy of the state dict keeps that."""
        places = {key: (address(self._tensors[key]), self._tensors[key].shape) for key in keys}
        splits = {places[key]: split for key, split in weights.items() if split and places[key][0]}
        return {key: splits[place] for key, place in places.items() if place in splits}

    def _has_our_name(self, key: str) -> bool:
        return not self._names.isdisjoint(_endings(_WRAPPERS.sub("", key)))

    def _optimizer_state(self, prefix: str, model_keys: list[str], weights: Weights) -> Weights:
        """The state of our parameters in the optimizer whose keys have this prefix."""
        start = f"{prefix}state."
        keys = [key for key in self._tensors if key.startswith(start)]
        by_label = self._parameters_by_position(prefix)
        if by_label is None:
            by_label = self._parameters_by_name(model_keys, weights)
        found: Weights = {}
        for key in keys:
            labels = list(_beginnings(key.removeprefix(start)))
            label = next((label for label in labels if label in by_label), None)
            if parameter := self._by_address.get(address(self._tensors[key])):
                found[key] = self._split_of_state(key, [parameter])
            elif label is not None and by_label[label]:
                found[key] = self._split_of_state(key, by_label[label])
            elif label is None and labels and (labels[-1].isdecimal() or self._is_named(labels)):
                # Its optimizer is unknown, so it can only be compared between the ranks.
                found[key] = None
        return found

    def _is_named(self, labels: list[str]) -> bool:
        return any(self._has_our_name(label) for label in labels)

    def _split_of_state(self, key: str, parameters: list[_Parameter]) -> Split | None:
        value = self._tensors[key]
        # State of another shape, such as a step count, is no part of a tensor of the whole shape.
        splits = {each.split for each in parameters if each.shape == value.shape}
        # If it may be for parameters that are split in different ways, it is only compared.
        split = splits.pop() if len(splits) == 1 else None
        if split is not None and split.dim is None:
            # The terms of a sum have the same gradient, so only their values are terms too.
            is_term = key.endswith(_MASTER_WEIGHT) and local(value).is_floating_point()
            return split if is_term else None
        return split

    def _parameters_by_position(self, prefix: str) -> dict[str, list[_Parameter]] | None:
        """Pair the labels in a state dict's parameter groups with an optimizer's parameters.

        Several optimizers may have groups of those sizes, so a label may have several parameters.
        """
        groups: list[list[str]] = []
        for number in itertools.count():
            group = self._flat.get(f"{prefix}param_groups.{number}.params")
            if not isinstance(group, list):
                break
            groups.append([str(label) for label in group])
        labels = list(itertools.chain.from_iterable(groups))
        by_label: dict[str, list[_Parameter]] = {}
        for weights in _parameters_of_optimizers([len(group) for group in groups]):
            for label, weight in zip(labels, weights):
                candidates = by_label.setdefault(label, [])
                if id(weight) in self._by_identity:
                    candidates.append(self._by_identity[id(weight)])
        return by_label or None

    def _parameters_by_name(self, keys: list[str], weights: Weights) -> dict[str, list[_Parameter]]:
        """An optimizer's names lack the prefix that the model has in the state dict."""
        by_label: dict[str, list[_Parameter]] = {}
        # Of the keys that end in a name, the shortest has no other layer's name before it.
        for key in sorted(keys, key=lambda key: key.count(".")):
            parameter = _Parameter(self._tensors[key].shape, weights.get(key))
            for name in _endings(key):
                by_label.setdefault(name, [parameter] if key in weights else [])
        return by_label


def _living_optimizers() -> list[torch.optim.Optimizer]:
    # This is a copy, as optimizers may be noted beside the thread of an `async_save`.
    optimizers = (reference() for reference in _optimizers.valuerefs())
    return [optimizer for optimizer in optimizers if optimizer is not None]


def _parameters_of_optimizers(sizes: list[int]) -> Iterator[list[torch.Tensor]]:
    """Those of each optimizer whose groups have these sizes."""
    for optimizer in _living_optimizers():
        groups = [group["params"] for group in optimizer.param_groups]
        if [len(group) for group in groups] == sizes:
            yield list(itertools.chain.from_iterable(groups))


def _endings(key: str) -> Iterator[str]:
    """For "a.b.c", these are "a.b.c", "b.c" and "c"."""
    while key:
        yield key
        key = key.partition(".")[2]


def _beginnings(key: str) -> Iterator[str]:
    """For "a.b.c", these are "a.b" and "a"."""
    while key := key.rpartition(".")[0]:
        yield key
