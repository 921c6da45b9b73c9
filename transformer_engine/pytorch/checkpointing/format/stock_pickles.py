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

# Our own pickles keep the values that stock does not record under this key, which stock ignores.
FIELDS_KEY = "native_fields"
# Fusible operations pickled one dict for each mode. 1.x had input, param and grad_output.
_OP_MODES = ("forward", "backward", "input", "param", "grad_output")

_RECIPE_MODULE = "transformer_engine.common.recipe"
_RECIPE_CLASSES = (
    recipes.CustomRecipe,
    recipes.DelayedScaling,
    recipes.Float8BlockScaling,
    recipes.Float8CurrentScaling,
    recipes.MXFP8BlockScaling,
    recipes.NVFP4BlockScaling,
)
_RECIPES = {f"{_RECIPE_MODULE}.{cls.__name__}": cls for cls in _RECIPE_CLASSES}
_RECIPES["megatron.core.extensions.transformer_engine.TEDelayedScaling"] = recipes.DelayedScaling
_TENSOR = "torch._utils._rebuild_tensor_v2"
_FLOAT_STORAGE = "torch.FloatStorage"
_FORMAT = f"{_RECIPE_MODULE}.Format"
# A pickle that names only these can be read from its records. Any other has to be run.
_KNOWN_GLOBALS = {
    _TENSOR,
    _FLOAT_STORAGE,
    _FORMAT,
    *_RECIPES,
    f"{_RECIPE_MODULE}.MMParams",
    f"{_RECIPE_MODULE}.QParams",
    f"{_RECIPE_MODULE}._FormatHelper",
    f"{_RECIPE_MODULE}._OverrideLinearPrecision",
    "torch.storage._load_from_bytes",
    # Importing Megatron-Core replaces the function above with this one.
    "megatron.core.safe_globals.safe_load_from_bytes",
    # The first releases of Python 3.11 pickled a member of an enum as an attribute of its class.
    "builtins.getattr",
    "__builtin__.getattr",
}
# Reading a damaged pickle can raise any of these.
_MALFORMED = (
    AttributeError,
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


def read_stock_state(data: bytes, from_torch_save: bool) -> FP8State | None:
    """Return the state in a pickle, or None if its recipe has no state.

    `from_torch_save` says that `data` is what `torch.save` wrote into a `BytesIO`, as it was in
    releases 1.x. Raises `ExtraStateError` if the data is damaged, or if it would have to be run and
    the user has not allowed that.
    """
    try:
        archive = _uncompressed_archive(data) if from_torch_save else None
        content = _read_content(data, archive)
        return None if content is None else _state_in(content, archive)
    except ExtraStateError:
        raise
    except _MALFORMED as error:
        raise damaged(f"its bytes are truncated, or are no pickle of a state ({error})") from error


def _uncompressed_archive(data: bytes) -> Archive:
    """A compressed archive could unpack to any size, and `torch.save` never writes one."""
    archive = Archive(io.BytesIO(data))
    if sum(info.file_size for info in archive.members.values()) > len(data):
        raise ValueError("torch.save does not compress")
    return archive


def _read_content(data: bytes, archive: Archive | None) -> Any:
    pickled = data if archive is None else archive.read("data.pkl")
    check_limits(pickled)
    unpickler = RecordUnpickler(pickled)
    content = unpickler.load()
    # Our own pickles describe their recipe in plain values, so it may name any function.
    is_ours = isinstance(content, dict) and FIELDS_KEY in content
    unknown = [name for name in unpickler.classes if name not in _KNOWN_GLOBALS]
    if is_ours or not unknown:
        return content
    return _unpickle_if_trusted(data, archive is not None, unknown[0])


def _unpickle_if_trusted(data: bytes, from_torch_save: bool, unknown: str) -> object:
    """Run a pickle that names the global `unknown`, if the user has set stock's opt-in."""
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


def _state_in(content: Values, archive: Archive | None) -> FP8State | None:
    # An operation's pickle has a part for each mode. A module's is all one part.
    parts = [content[mode] for mode in _OP_MODES if content.get(mode)] or [content]
    if FIELDS_KEY in content:
        return validate({**content[FIELDS_KEY], **_joined_tensors(parts, archive)})
    recipe = _as_recipe(parts[0].get("recipe"))
    if recipe is not None and is_stateless_recipe(recipe):
        return None
    tensors = _joined_tensors(parts, archive)
    if not tensors:
        if recipe is not None and recipe.delayed():
            raise damaged("it has a delayed-scaling recipe, but no scales")
        return None
    description = _described_recipe(recipe, parts[0])
    description["amax_history_len"] = history_length(tensors)
    state = FP8State(
        module=None,
        recipe=description,
        # Stock saves scales only for a module that takes part in their updates.
        missed_updates=(0, 0),
        # Stock does not record it, and most jobs resume on as many ranks as they had.
        world_size=ranks_in_job(),
        may_differ=not description.get("reduce_amax", True),
        per_rank=False,
        tensors=tensors,
    )
    return validate(state.to_dict())


def _described_recipe(recipe: Any, part: Values) -> Values:
    # Releases 1.x saved no recipe, and had only delayed scaling.
    if recipe is None:
        return {"name": "DelayedScaling"}
    if not recipe.delayed():
        return {"name": recipe_name(recipe)}
    # Under current scaling, FP8 attention makes itself a delayed recipe and saves that. The user's
    # recipe is then the first of these.
    local_recipes = part.get("extra_fp8_variables", {}).get("local_recipes")
    users_recipe = _as_recipe(local_recipes[0]) if local_recipes else recipe
    return {**describe_recipe(recipe), "name": recipe_name(users_recipe)}


def _joined_tensors(parts: list[Mapping[str, object]], archive: Archive | None) -> Tensors:
    """The tensors of all parts. In 1.x, an operation's input and weight were two forward parts."""
    joined: Tensors = {}
    for part in parts:
        tensors = {key: _as_tensor(value, archive) for key, value in tensors_in(part).items()}
        if not tensors:
            continue
        for key, tensor in checked_tensors(tensors).items():
            if key not in joined:
                joined[key] = tensor
            elif joined[key].shape[:-1] == tensor.shape[:-1]:
                joined[key] = torch.cat([joined[key], tensor], dim=-1)
            else:
                raise damaged("its inputs and weights have different history lengths")
    return joined


def _as_recipe(value: Any) -> Any:
    """Build the recipe that a record stands for. Fields that it lacks keep today's defaults."""
    if not isinstance(value, Record):
        return value
    recipe = object.__new__(_RECIPES[value.name])
    fields = vars(recipe)
    for name, field in value.state.items():
        # A pickle must not replace a method.
        if not hasattr(recipes.Recipe, name):
            fields[name] = field
    if isinstance(fields.get("fp8_format"), Record):
        fields["fp8_format"] = _as_format(fields["fp8_format"])
    return recipe


def _as_format(member: Record) -> recipes.Format:
    """A member of the enum is pickled as a call with its value, or as `getattr` with its name."""
    if member.name != _FORMAT:
        return recipes.Format[member.arguments[1]]
    limits = member.arguments[0]
    if isinstance(limits, Record):
        limits = limits.arguments
    return recipes.Format(tuple(map(float, limits)))


def _as_tensor(value: object, archive: Archive | None) -> object:
    """Build the tensor that a record stands for. It is a view, so a false shape costs no memory."""
    if not isinstance(value, Record) or value.name != _TENSOR:
        return value
    storage, offset, shape, strides = value.arguments[:4]
    if archive is not None and isinstance(storage, PersistentId):
        floats = archive.read(f"data/{storage.arguments[2]:s}")
    else:
        floats = _floats_in_storage(storage.arguments[0])
    check_size(4 * math.prod(map(int, shape)))
    values = torch.from_numpy(np.frombuffer(floats, "<f4").astype(np.float32))
    return values.as_strided(list(shape), list(strides), offset)


def _floats_in_storage(data: bytes) -> bytes:
    """A pickled tensor's storage is five more pickles, a length, and the values."""
    stream = io.BytesIO(data)
    names = []
    for _ in range(5):
        for opcode, argument, _position in pickletools.genops(stream):
            if opcode.name == "GLOBAL":
                names.append(argument)
    length = int.from_bytes(stream.read(8), "little")
    floats = stream.read()
    if names != [_FLOAT_STORAGE.replace(".", " ")] or len(floats) != 4 * length:
        raise ValueError("a storage is cut short, or holds no floats")
    return floats


def interleave_experts(state: FP8State) -> FP8State:
    """Return the state from a GroupedLinear's pickle with its slots in today's order.

    Before 2.3 the slots held all inputs, then all weights, then all outputs. Today they go expert
    by expert. A pickle does not name its release, but no release writes to the output slots, so
    the unused slots show the order.
    """
    used = used_slots(state.tensors, "fwd")
    fits_old_order = not used[2 * len(used) // 3 :].any()
    fits_new_order = not used[2::3].any()
    if fits_new_order or not fits_old_order:
        return state
    tensors = {}
    for direction, slots_per_expert in (("fwd", 3), ("bwd", 2)):
        for key in TENSOR_KEYS[direction]:
            by_kind = state.tensors[key].unflatten(-1, (slots_per_expert, -1))
            tensors[key] = by_kind.transpose(-1, -2).flatten(-2)
    return dataclasses.replace(state, tensors=tensors)
