"""Turn what earlier releases saved into a state."""

import io
import pickle
from typing import Any

import torch

from ..._extra_state import (
    extra_state_pickle_advisory,
    is_stateless_recipe,
    should_load_extra_state_pickle,
    unsafe_pickle_extra_state_enabled,
)
from ..recipes import describe_recipe, recipe_name
from ..slots import history_length
from ..state import ExtraStateError, FP8State, Tensors, ranks_in_job, tensors_in
from ..validation import check_size, checked_tensors, damaged, validate
from .pickle_reader import FIELDS_KEY, NotAdmitted, read_pickle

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


def read_old_state(data: bytes, from_torch_save: bool) -> FP8State | None:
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


def _convert(content: Any) -> FP8State | None:
    if content is None:
        return None
    parts = [content[mode] for mode in _OP_MODES if content.get(mode)] or [content]
    recipe = parts[0].get("recipe")
    if recipe is not None and is_stateless_recipe(recipe):
        return None
    pieces = [checked_tensors(part) for part in parts if tensors_in(part)]
    if not pieces:
        if recipe is not None and recipe.delayed():
            raise damaged("it has a delayed-scaling recipe, but no scales")
        return None
    check_size(4 * sum(tensor.numel() for piece in pieces for tensor in piece.values()))
    tensors: Tensors = {}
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
        "world_size": ranks_in_job(),
        "may_differ": not description.get("reduce_amax", True),
        "per_rank": False,
    }
    return validate({**fields, **tensors})
