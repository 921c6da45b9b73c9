"""Read and write the pickled state of earlier releases."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from ....common.recipe import Recipe
from ..._extra_state import (
    extra_state_pickle_advisory,
    should_load_extra_state_pickle,
    unsafe_pickle_extra_state_enabled,
)
from ..state import (
    FIELDS_KEY,
    TENSOR_KEYS,
    ExtraStateError,
    State,
    build_recipe,
    check_size,
    checked_tensors,
    damaged,
    describe_recipe,
    fields_of,
    history_length,
    recipe_name,
    tensors_of,
    used_slots,
    validate,
    world_size,
)
from .pickle_reader import NotAdmitted, read_pickle

# Fusible operations pickled one dict for each mode. 1.x had input, param and grad_output.
_OP_MODES = ("forward", "backward", "input", "param", "grad_output")

_MALFORMED = (
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
)


def to_pickle(state: State, custom_recipe: Recipe | None, num_gemms: int | None) -> torch.Tensor:
    """The pickle form. Fusible operations have no `num_gemms`, and another layout."""
    recipe = custom_recipe or build_recipe(state["recipe"])
    # A pickled view would take the whole storage with it.
    tensors = {key: tensor.clone() for key, tensor in tensors_of(state).items()}
    content: dict[str, Any] = {}
    if num_gemms is None:
        for mode, keys in zip(_OP_MODES, TENSOR_KEYS.values()):
            if keys[0] in tensors:
                content[mode] = {"recipe": recipe, "extra_fp8_variables": {}}
                content[mode].update((key, tensors[key]) for key in keys)
    else:
        limits = recipe.fp8_format.value
        extra = {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        extra.update(fp8_checkpoint=True, num_gemms=num_gemms)
        content = {"recipe": recipe, **tensors, "extra_fp8_variables": extra}
    content[FIELDS_KEY] = fields_of(state)
    return torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)


def read_legacy_state(data: bytes, from_torch_save: bool) -> State | None:
    """Return the state in a pickle, or in the bytes that 1.x got from `torch.save`."""
    try:
        return _convert(_unpickle(data, from_torch_save))
    except ExtraStateError:
        raise
    except _MALFORMED as error:
        raise damaged(f"its pickle is not laid out like FP8 state ({error})") from error


def _unpickle(data: bytes, from_torch_save: bool) -> Any:
    context = "this module"
    try:
        return read_pickle(data, from_torch_save)
    except NotAdmitted as refusal:
        context += f", because it uses {refusal}"
    if from_torch_save:
        if not unsafe_pickle_extra_state_enabled():
            raise ExtraStateError(extra_state_pickle_advisory(context))
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
    try:
        allowed = should_load_extra_state_pickle(data, context)
    except RuntimeError as advisory:
        raise ExtraStateError(str(advisory)) from None
    return _CpuUnpickler(io.BytesIO(data)).load() if allowed else None


class _CpuUnpickler(pickle.Unpickler):
    """Keeps tensors off the GPU that saved them, which may belong to another rank."""

    def find_class(self, module: str, name: str) -> Any:
        """Replace the function that restores a storage to its device."""
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        return super().find_class(module, name)


def _convert(content: Any) -> State | None:
    if content is None:
        return None
    parts = [content[mode] for mode in _OP_MODES if content.get(mode)] or [content]
    recipe = parts[0].get("recipe")
    pieces = [checked_tensors(part) for part in parts if tensors_of(part)]
    if not pieces:
        if recipe is not None and recipe.delayed():
            raise damaged("it has a delayed-scaling recipe, but no scales")
        return None
    check_size(4 * sum(tensor.numel() for piece in pieces for tensor in piece.values()))
    tensors: State = {}
    for piece in pieces:
        for key, tensor in piece.items():
            if key in tensors and tensors[key].shape[:-1] != tensor.shape[:-1]:
                raise damaged("its inputs and weights have different history lengths")
            tensors[key] = torch.cat([tensors[key], tensor], dim=-1) if key in tensors else tensor
    if FIELDS_KEY in content:
        return validate({**content[FIELDS_KEY], **tensors})

    # 1.x saved no recipe, and had only delayed scaling.
    description = describe_recipe(recipe) if recipe is not None and recipe.delayed() else {}
    description["amax_history_len"] = history_length(tensors)
    if recipe is not None and recipe.delayed():
        # FP8 attention saved a delayed recipe of its own making under current scaling.
        recipe = (parts[0].get("extra_fp8_variables", {}).get("local_recipes") or [recipe])[0]
    description["name"] = "DelayedScaling" if recipe is None else recipe_name(recipe)
    fields = {
        "version": 1,
        "module": None,
        "recipe": description,
        # Earlier releases saved scales only for a module that took part in their updates.
        "missed_updates": (0, 0),
        # It was not recorded, and most jobs resume on as many ranks as they had.
        "world_size": world_size(),
        "may_differ": not description.get("reduce_amax", True),
        "per_rank": False,
    }
    return validate({**fields, **tensors})


def interleave_experts(state: State) -> State:
    """Put the state of a GroupedLinear from before 2.3 into today's order.

    It held all inputs, then all weights, then all outputs. Today the slots go expert by expert.
    The pickle does not tell 2.2 from 2.3, but no release writes to the output slots.
    """
    used = used_slots(state, "fwd")
    if used[2 * len(used) // 3 :].any() or not used[2::3].any():
        return state
    state = dict(state)
    for kinds, keys in zip((3, 2), TENSOR_KEYS.values()):
        for key in keys:
            state[key] = state[key].unflatten(-1, (kinds, -1)).transpose(-1, -2).flatten(-2)
    return state
