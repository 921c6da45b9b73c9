"""The saved FP8 state of one module: what it holds, and what makes it valid."""

from __future__ import annotations

import reprlib
from collections.abc import Container, Sequence
from typing import Any

import torch

from ...common.recipe import DelayedScaling, Format, Recipe
from .packing import flatten, pack_with_values

FORMAT_VERSION = 1
# A GroupedLinear with 1024 experts and the default history length has 20 MiB.
MAX_STATE_BYTES = 256 * 2**20
# Stands for a function in a recipe. The live recipe supplies the function itself.
CALLABLE = "<callable>"
# Earlier releases ignore this key, in which the pickle form keeps what they did not record.
FIELDS_KEY = "native_fields"

# For each direction: the key of its scales, and the key of its amax history.
TENSOR_KEYS = {"fwd": ("scale_fwd", "amax_history_fwd"), "bwd": ("scale_bwd", "amax_history_bwd")}
# For each direction: its name in `RecipeState`, and the key of its recipe state in ``fp8_meta``.
MODES = {"fwd": "forward", "bwd": "backward"}
META_KEYS = {"fwd": "scaling_fwd", "bwd": "scaling_bwd"}

PER_RANK_ADVICE = (
    "Under DCP, call te.use_dcp_planners() or set NVTE_USE_DCP_PLANNERS=1, both to save and to"
    " load; a script of your own can pass te.TESavePlanner() and te.TELoadPlanner() instead."
    " Elsewhere, reduce amaxes over all ranks, and save before an FP8 evaluation or evaluate"
    " outside FP8."
)

State = dict[str, Any]
Tensors = dict[str, torch.Tensor]

_ALL_TENSOR_KEYS = (*TENSOR_KEYS["fwd"], *TENSOR_KEYS["bwd"])
_NONE = type(None)
_FIELD_TYPES = {
    "version": (int,),
    "module": (str, _NONE),
    "recipe": (dict,),
    "missed_updates": (tuple, list, _NONE),
    "world_size": (int,),
    "may_differ": (bool,),
    "per_rank": (bool,),
}
_RECIPE_TYPES = {
    "name": (str,),
    "margin": (int, float),
    "fp8_format": (str,),
    "amax_history_len": (int,),
    "amax_compute_algo": (str,),
    "scaling_factor_compute_algo": (str, _NONE),
    "reduce_amax": (bool,),
    "fp8_dpa": (bool,),
    "fp8_mha": (bool,),
}


class ExtraStateError(RuntimeError):
    """FP8 state cannot be loaded or saved. The message names the cause and the fix."""


class InexactResumeWarning(UserWarning):
    """A run that is resumed from this checkpoint may differ from the uninterrupted one.

    To make every such warning an error:

    .. code-block:: python

        warnings.simplefilter("error", te.InexactResumeWarning)
    """


def damaged(cause: str) -> ExtraStateError:
    """The error for state that no release could have written."""
    return ExtraStateError(
        f"the state is damaged: {cause}. Load another checkpoint, or remove this _extra_state key"
        " and pass strict=False to start this module from fresh scales."
    )


def tensors_of(state: State) -> Tensors:
    """The scales and amax histories in a state, in their fixed order."""
    return {key: state[key] for key in _ALL_TENSOR_KEYS if key in state}


def fields_of(state: State) -> State:
    """The plain values in a state."""
    return {key: state[key] for key in _FIELD_TYPES}


def slot_counts(tensors: Tensors) -> dict[str, int]:
    """The number of quantized tensors in each direction."""
    return {way: tensors[key].numel() for way, (key, _) in TENSOR_KEYS.items() if key in tensors}


def history_length(tensors: Tensors) -> int:
    """The number of rows in the first amax history."""
    return tensors["amax_history_fwd" if "scale_fwd" in tensors else "amax_history_bwd"].shape[0]


def used_slots(state: State, way: str) -> torch.Tensor:
    """For each slot of a direction, whether it has left its initial scale and empty history."""
    scale_key, history_key = TENSOR_KEYS[way]
    return (state[scale_key] != 1) | (state[history_key] != 0).any(dim=0)


def has_waiting_amaxes(
    state: State, ignored: Container[int] = (), values: Sequence[float] = ()
) -> bool:
    """Whether row 0 of a history holds amaxes that have not been reduced across ranks yet.

    `ignored` are forward slots that do not count. `values` are the state's tensors in a row.
    """
    values, start = values or pack_with_values(tensors_of(state))[1], 0
    for way, (scale_key, history_key) in TENSOR_KEYS.items():
        if scale_key in state:
            slots = state[scale_key].numel()
            row = values[start + slots : start + 2 * slots]
            if any(row) and (way == "bwd" or any(a for n, a in enumerate(row) if n not in ignored)):
                return True
            start += slots + state[history_key].numel()
    return False


def may_be_another_ranks(state: State) -> bool:
    """Whether the ranks may have differed, and no planner has vouched for this copy."""
    return state["may_differ"] and state["world_size"] > 1 and not state["per_rank"]


def world_size() -> int:
    """The number of ranks in this job."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def recipe_name(recipe: Recipe) -> str:
    """The name of a recipe's class, or of the stateful class that it extends."""
    if recipe.delayed():
        return "DelayedScaling"
    return "CustomRecipe" if recipe.custom() else type(recipe).__name__


def describe_recipe(recipe: DelayedScaling) -> dict[str, Any]:
    """The settings of a recipe as plain data."""
    amax_algo, scale_algo = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    return {
        "margin": recipe.margin,
        "fp8_format": recipe.fp8_format.name,
        "amax_history_len": recipe.amax_history_len,
        "amax_compute_algo": CALLABLE if callable(amax_algo) else amax_algo,
        "scaling_factor_compute_algo": None if scale_algo is None else CALLABLE,
        "reduce_amax": bool(recipe.reduce_amax),
        # Attention sets fp8_dpa in its first forward pass if fp8_mha is set.
        "fp8_dpa": bool(recipe.fp8_dpa or recipe.fp8_mha),
        "fp8_mha": bool(recipe.fp8_mha),
    }


def build_recipe(description: dict[str, Any]) -> DelayedScaling:
    """A recipe with the described settings, and defaults in place of its functions."""
    settings = {key: value for key, value in description.items() if value != CALLABLE}
    settings.pop("name", None)
    try:
        settings["fp8_format"] = Format[settings.get("fp8_format", "HYBRID")]
        return DelayedScaling(**settings)
    except (AssertionError, KeyError, ValueError) as error:
        raise damaged(f"{description} is not a valid recipe") from error


def check_version(version: Any) -> None:
    """Refuse a format that this release does not know."""
    if not isinstance(version, int) or version < 1:
        raise damaged(f"its format version is {reprlib.repr(version)}")
    if version > FORMAT_VERSION:
        raise ExtraStateError(
            "the state has a newer format version than this release reads, which is"
            f" {FORMAT_VERSION}. Upgrade Transformer Engine."
        )


def check_size(size: int) -> None:
    """Refuse a size in bytes that no real state has, before anything is allocated for it."""
    if size > MAX_STATE_BYTES:
        raise damaged(f"it is larger than the limit of {MAX_STATE_BYTES // 2**20} MiB")


def validate(state: State) -> State:
    """Return a checked state on the CPU. It may share tensors with the one given."""
    check_version(state.get("version"))
    for key, types in _FIELD_TYPES.items():
        if not isinstance(state.get(key, ...), types):
            raise damaged(f"{key} is missing, or has the wrong type")
    recipe = dict(state["recipe"])
    if "name" not in recipe:
        raise damaged("its recipe has no name")
    for key, value in recipe.items():
        if not isinstance(value, _RECIPE_TYPES.get(key, ())):
            raise damaged(f"its recipe has an unknown or mistyped {reprlib.repr(key)}")
    missed = state["missed_updates"]
    if missed is not None:
        missed = tuple(missed)
        if len(missed) != 2 or not all(isinstance(n, int) and n >= 0 for n in missed):
            raise damaged("missed_updates is not two counts")
    return {
        **fields_of(state),
        "recipe": recipe,
        "missed_updates": missed,
        **checked_tensors(state),
    }


def checked_tensors(state: State) -> Tensors:
    """The scales and amax histories in a state, on the CPU."""
    tensors = tensors_of(state)
    if not tensors:
        raise damaged("it holds no scales")
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise damaged(f"{key} is not a dense tensor with data")
        if tensor.dtype != torch.float32:
            raise damaged(f"{key} has dtype {tensor.dtype}, not torch.float32")
        if tensor.requires_grad or not tensor.is_cpu:
            check_size(tensor.nbytes)
            tensors[key] = tensor.detach().cpu()
    check_size(4 * sum(map(torch.Tensor.numel, tensors.values())))
    for scale_key, history_key in TENSOR_KEYS.values():
        if (scale_key in tensors) != (history_key in tensors):
            raise damaged(f"it has only one of {scale_key} and {history_key}")
        if scale_key in tensors:
            slots, shape = tensors[scale_key].shape, tensors[history_key].shape
            if len(shape) != 2 or slots != (shape[1],) or 0 in shape:
                raise damaged(f"{history_key} has shape {[*shape]}, and {scale_key} {[*slots]}")

    # One pass clears ordinary state, as argmin finds a NaN too. An overflow leaves NaN amaxes.
    values = flatten(tensors.values()).numpy()
    if not values[values.argmin()] >= 0:
        for key, tensor in tensors.items():
            if (tensor < 0).any() or (tensor.dim() == 1 and tensor.isnan().any()):
                raise damaged(f"{key} holds a negative value or a NaN")
    return tensors
