"""Read what stock Transformer Engine saves, from 1.0 on, without running its pickle."""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....common import recipe as recipes
from ..._extra_state import (
    extra_state_pickle_advisory,
    is_stateless_recipe,
    should_load_extra_state_pickle,
    unsafe_pickle_extra_state_enabled,
)
from .state import (
    TENSOR_KEYS,
    ExtraStateError,
    FP8State,
    Tensors,
    Values,
    check_size,
    checked_tensors,
    damaged,
    describe_recipe,
    history_length,
    ranks_in_job,
    recipe_name,
    tensors_in,
    used_slots,
    validate,
)
from .unpickling import Archive, PersistentId, Record, RecordUnpickler, check_limits

# Stock ignores this key, in which a pickle of ours keeps what stock does not record.
FIELDS_KEY = "native_fields"
# Fusible operations pickled one dict for each mode. 1.x had input, param and grad_output.
_OP_MODES = ("forward", "backward", "input", "param", "grad_output")

_RECIPE_MODULE = "transformer_engine.common.recipe"
_RECIPES = {
    f"{_RECIPE_MODULE}.{name}": getattr(recipes, name)
    for name in (
        *("CustomRecipe", "DelayedScaling", "Float8BlockScaling", "Float8CurrentScaling"),
        *("MXFP8BlockScaling", "NVFP4BlockScaling"),
    )
} | {"megatron.core.extensions.transformer_engine.TEDelayedScaling": recipes.DelayedScaling}
_TENSOR = "torch._utils._rebuild_tensor_v2"
_FLOAT_STORAGE = "torch.FloatStorage"
_FORMAT = f"{_RECIPE_MODULE}.Format"
_KNOWN_GLOBALS = {
    *(_TENSOR, _FLOAT_STORAGE, _FORMAT, *_RECIPES),
    *(f"{_RECIPE_MODULE}.{name}" for name in ("MMParams", "QParams", "_FormatHelper")),
    f"{_RECIPE_MODULE}._OverrideLinearPrecision",
    # Importing Megatron-Core replaces the first of these with the second.
    *("torch.storage._load_from_bytes", "megatron.core.safe_globals.safe_load_from_bytes"),
    # Python 3.11 began by pickling enum members by name.
    *("builtins.getattr", "__builtin__.getattr"),
}
_MALFORMED = (
    *(AttributeError, EOFError, LookupError, OverflowError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, zipfile.BadZipFile),
)


def read_stock_state(data: bytes, from_torch_save: bool) -> FP8State | None:
    """Return the state in a pickle, or in the bytes that 1.x got from `torch.save`."""
    try:
        archive = Archive(io.BytesIO(data)) if from_torch_save else None
        if archive and sum(info.file_size for info in archive.members.values()) > len(data):
            raise ValueError("torch.save does not compress")
        check_limits(pickled := archive.read("data.pkl") if archive else data)
        unpickler = RecordUnpickler(pickled)
        content = unpickler.load()
        unknown = [name for name in unpickler.classes if name not in _KNOWN_GLOBALS]
        # With its plain values beside it, the recipe is not needed, and may name a factory.
        if unknown and not (isinstance(content, dict) and FIELDS_KEY in content):
            content = _unpickle_if_trusted(data, from_torch_save, unknown[0])
        return None if content is None else _convert(content, archive)
    except ExtraStateError:
        raise
    except _MALFORMED as error:
        raise damaged(f"its bytes are truncated, or are no pickle of a state ({error})") from error


def _unpickle_if_trusted(data: bytes, from_torch_save: bool, unknown: str) -> object:
    context = f"this module, because it uses the global {unknown[:200]!r}"
    if from_torch_save:
        if not unsafe_pickle_extra_state_enabled():
            raise ExtraStateError(extra_state_pickle_advisory(context))
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    try:
        has_state = should_load_extra_state_pickle(data, context)
    except RuntimeError as advisory:
        raise ExtraStateError(str(advisory)) from None
    return _CpuUnpickler(io.BytesIO(data)).load() if has_state else None


class _CpuUnpickler(pickle.Unpickler):
    """Keeps tensors off the GPU that saved them, which may belong to another rank."""

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        return super().find_class(module, name)


def _convert(content: Values, archive: Archive | None) -> FP8State | None:
    parts = [content[mode] for mode in _OP_MODES if content.get(mode)] or [content]
    if FIELDS_KEY in content:
        return validate({**content[FIELDS_KEY], **_joined_tensors(parts, archive)})
    recipe = _as_recipe(parts[0].get("recipe"))
    if recipe is not None and is_stateless_recipe(recipe):
        return None
    # 1.x saved no recipe, and had only delayed scaling.
    is_delayed = recipe is not None and recipe.delayed()
    if not (tensors := _joined_tensors(parts, archive)):
        if is_delayed:
            raise damaged("it has a delayed-scaling recipe, but no scales")
        return None
    description = describe_recipe(recipe) if is_delayed else {}
    description["amax_history_len"] = history_length(tensors)
    if is_delayed:
        # FP8 attention saved a delayed recipe of its own making under current scaling.
        own = parts[0].get("extra_fp8_variables", {}).get("local_recipes")
        recipe = _as_recipe(own[0]) if own else recipe
    description["name"] = "DelayedScaling" if recipe is None else recipe_name(recipe)
    state = FP8State(
        module=None,
        recipe=description,
        # Stock saves scales only for a module that takes part in their updates.
        missed_updates=(0, 0),
        # It was not recorded, and most jobs resume on as many ranks as they had.
        world_size=ranks_in_job(),
        may_differ=not description.get("reduce_amax", True),
        per_rank=False,
        tensors=tensors,
    )
    return validate(state.to_dict())


def _joined_tensors(parts: list[Mapping[str, object]], archive: Archive | None) -> Tensors:
    tensors: Tensors = {}
    for part in filter(tensors_in, parts):
        piece = checked_tensors({k: _as_tensor(v, archive) for k, v in tensors_in(part).items()})
        for key, tensor in piece.items():
            if key in tensors and tensors[key].shape[:-1] != tensor.shape[:-1]:
                raise damaged("its inputs and weights have different history lengths")
            tensors[key] = torch.cat([tensors[key], tensor], dim=-1) if key in tensors else tensor
    return tensors


def _as_recipe(value: Any) -> Any:
    """Fields that an old release lacked keep today's defaults."""
    if not isinstance(value, Record):
        return value
    recipe = object.__new__(_RECIPES[value.name])
    vars(recipe).update({k: v for k, v in value.state.items() if not hasattr(recipes.Recipe, k)})
    if isinstance(member := vars(recipe).get("fp8_format"), Record):
        if member.name == _FORMAT:
            limits = member.arguments[0]
            limits = limits.arguments if isinstance(limits, Record) else limits
            vars(recipe)["fp8_format"] = recipes.Format(tuple(map(float, limits)))
        else:
            vars(recipe)["fp8_format"] = recipes.Format[member.arguments[1]]
    return recipe


def _as_tensor(value: object, archive: Archive | None) -> object:
    """A view of a storage, which allocates nothing whatever shape it declares."""
    if not isinstance(value, Record) or value.name != _TENSOR:
        return value
    storage, offset, shape, strides = value.arguments[:4]
    if archive and isinstance(storage, PersistentId):
        floats = archive.read(f"data/{storage.arguments[2]:s}")
    else:
        floats = _floats_in_storage(storage.arguments[0])
    check_size(4 * math.prod(map(int, shape)))
    values = torch.from_numpy(np.frombuffer(floats, "<f4").astype(np.float32))
    return values.as_strided(list(shape), list(strides), offset)


def _floats_in_storage(data: bytes) -> bytes:
    """A pickled tensor's storage is five more pickles, a length, and the values."""
    stream = io.BytesIO(data)
    opcodes = (item for _ in range(5) for item in pickletools.genops(stream))
    names = [argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"]
    length, floats = int.from_bytes(stream.read(8), "little"), stream.read()
    if names != [_FLOAT_STORAGE.replace(".", " ")] or len(floats) != 4 * length:
        raise ValueError("a storage is cut short, or holds no floats")
    return floats


def interleave_experts(state: FP8State) -> FP8State:
    """Before 2.3, a GroupedLinear's slots held all inputs, then all weights, then all outputs.

    Today they go expert by expert. A pickle does not tell 2.2 from 2.3, but no release writes to
    the output slots.
    """
    used = used_slots(state.tensors, "fwd")
    if used[2 * len(used) // 3 :].any() or not used[2::3].any():
        return state
    tensors = {
        key: state.tensors[key].unflatten(-1, (kinds, -1)).transpose(-1, -2).flatten(-2)
        for kinds, keys in zip((3, 2), TENSOR_KEYS.values())
        for key in keys
    }
    return dataclasses.replace(state, tensors=tensors)
