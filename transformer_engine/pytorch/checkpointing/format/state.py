"""What the FP8 state of a module holds, and its validation.

Each tensor that a module quantizes has a slot: one scale, and one column of the amax history.
"""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Container, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ....common.recipe import DelayedScaling, Format, Recipe

FORMAT_VERSION = 1
# For each direction: the key of its scales, and the key of its amax history.
TENSOR_KEYS = {"fwd": ("scale_fwd", "amax_history_fwd"), "bwd": ("scale_bwd", "amax_history_bwd")}
# What `RecipeState` calls each direction.
MODES = {"fwd": "forward", "bwd": "backward"}
# A GroupedLinear with 1024 experts and the default history length has 20 MiB.
MAX_STATE_BYTES = 256 * 2**20
# Stands for a function in a recipe. The live recipe supplies the function itself.
CALLABLE = "<callable>"

Tensors = dict[str, torch.Tensor]
# A state as `get_extra_state` returns it, or a recipe as plain values.
Values = dict[str, Any]

_NONE = type(None)
_REQUIRED_FIELDS = {
    "module": (str, _NONE),
    "recipe": (dict,),
    "missed_updates": (tuple, list, _NONE),
    "world_size": (int,),
    "may_differ": (bool,),
    "per_rank": (bool,),
}
_OPTIONAL_FIELDS = {
    "rank": (int, _NONE),
    "same_on": (tuple, list, _NONE),
    "update_is_due": (bool, _NONE),
    "trains": (bool, _NONE),
    "frozen": (str, _NONE),
    "discarded": (bool, _NONE),
    "weight_scale_inv": (tuple, list, _NONE),
}
_RECIPE_FIELDS = {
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
_ALL_TENSOR_KEYS = (*TENSOR_KEYS["fwd"], *TENSOR_KEYS["bwd"])
ALL_KEYS = {"version", *_REQUIRED_FIELDS, *_OPTIONAL_FIELDS, *_ALL_TENSOR_KEYS}


class ExtraStateError(RuntimeError):
    """FP8 state cannot be loaded or saved. The message names the module, the cause and the fix.

    A module that refuses a state keeps its own, so another checkpoint can be tried:

    .. code-block:: python

        try:
            model.load_state_dict(torch.load(newest))
        except te.ExtraStateError:
            model.load_state_dict(torch.load(older))
    """


@dataclasses.dataclass(eq=False)
class FP8State:
    """The delayed-scaling state of one module. Outside this package, it is a plain dict."""

    # The kind of module that saved it, such as "Linear". Stock's pickles do not say.
    module: str | None
    recipe: Values
    # The forward and backward updates that it is behind by, or None if it takes no part in them.
    missed_updates: tuple[int, ...] | None
    world_size: int
    # Whether other ranks may have held other values, and whether this copy suits every rank anyway.
    may_differ: bool
    per_rank: bool
    tensors: Tensors
    # The rank that saved it, if the ranks may differ.
    rank: int | None = None
    # The arguments of a range of ranks that had the same values all the same: its amax group.
    same_on: tuple[int, ...] | None = None
    # Whether it was taken inside an autocast, whose end was to update it.
    update_is_due: bool | None = None
    # Whether the module had run in FP8 with gradients.
    trains: bool | None = None
    # "always" or "until_trained" for a copy of a model, whose scales no update reaches.
    frozen: str | None = None
    # Whether an operation had last run outside FP8, so that its next FP8 pass starts anew.
    discarded: bool | None = None
    # What FP8 weights were cast with, if their scales have moved on since.
    weight_scale_inv: tuple[float, ...] | None = None

    @classmethod
    def from_dict(cls, saved: Values) -> FP8State:
        """Undo `to_dict`."""
        fields = {name: saved.get(name) for name in (*_REQUIRED_FIELDS, *_OPTIONAL_FIELDS)}
        return cls(**fields, tensors=tensors_in(saved))  # type: ignore[arg-type]

    def plain_values(self) -> Values:
        """Everything but the tensors."""
        values: Values = {"version": FORMAT_VERSION}
        for name, value in vars(self).items():
            if name in _REQUIRED_FIELDS or (value is not None and name != "tensors"):
                values[name] = value
        values["recipe"] = dict(self.recipe)
        return values

    def to_dict(self) -> Values:
        """What `get_extra_state` returns."""
        return self.plain_values() | self.tensors

    def has_waiting_amaxes(self, ignored_slots: Container[int] = ()) -> bool:
        """Whether row 0 of a history holds amaxes that have not been reduced across ranks yet."""
        for direction, (_, key) in TENSOR_KEYS.items():
            row = self.tensors[key].cpu().numpy()[0].tolist() if key in self.tensors else ()
            ignored = ignored_slots if direction == "fwd" else ()
            if any(row) and any(amax for slot, amax in enumerate(row) if slot not in ignored):
                return True
        return False

    def is_this_ranks(self) -> bool:
        """Whether the ranks may have differed, and the rank with this number saved it."""
        return self.may_differ and (self.rank, self.world_size) == (this_rank(), ranks_in_job())

    def may_be_another_ranks(self) -> bool:
        """Whether the ranks may have differed, and nothing vouches for this copy."""
        if not self.may_differ or self.world_size == 1:
            return False
        if self.world_size == ranks_in_job() and this_rank() in range(*self.same_on or (0,)):
            return False
        return not self.per_rank and not self.is_this_ranks()


def this_rank() -> int:
    """The rank in the whole job, whichever group of ranks saves or loads."""
    return dist.get_rank() if dist.is_initialized() else 0


def ranks_in_job() -> int:
    """The number of ranks in this job."""
    return dist.get_world_size() if dist.is_initialized() else 1


def tensors_in(saved: Mapping[str, Any]) -> Tensors:
    """The scales and amax histories in a dict, in their fixed order."""
    return {key: saved[key] for key in _ALL_TENSOR_KEYS if key in saved}


def slot_counts(tensors: Tensors) -> dict[str, int]:
    """The number of slots in each direction."""
    return {name: tensors[key].numel() for name, (key, _) in TENSOR_KEYS.items() if key in tensors}


def history_length(tensors: Tensors) -> int:
    """The number of rows in the first amax history."""
    return tensors["amax_history_fwd" if "scale_fwd" in tensors else "amax_history_bwd"].shape[0]


def used_slots(tensors: Tensors, direction: str) -> torch.Tensor:
    """For each slot of a direction, whether it has left its initial scale and empty history."""
    scale_key, history_key = TENSOR_KEYS[direction]
    return (tensors[scale_key] != 1) | (tensors[history_key] != 0).any(dim=0)


def merge(one: FP8State, other: FP8State) -> FP8State:
    """One state in which no value of either rank overflows: the larger amax, the smaller scale."""
    first, second = one.tensors, other.tensors
    shapes = [{key: [*t.shape] for key, t in tensors.items()} for tensors in (first, second)]
    if shapes[0] != shapes[1]:
        raise ExtraStateError(
            f"its ranks saved states of different shapes, {shapes[0]} and {shapes[1]}, which cannot"
            " be merged. Resume on the ranks that saved it."
        )
    merged = dict(first)
    for direction in slot_counts(first):
        scale_key, history_key = TENSOR_KEYS[direction]
        scales = torch.stack([first[scale_key], second[scale_key]])
        # The initial scale of a slot that a rank never used says nothing about its values.
        used = torch.stack([used_slots(first, direction), used_slots(second, direction)])
        merged[scale_key] = torch.where(used, scales, scales.flip(0)).amin(dim=0)
        merged[history_key] = torch.fmax(first[history_key], second[history_key])
    return dataclasses.replace(one, tensors=merged)


def recipe_name(recipe: Recipe) -> str:
    """The name of a recipe's class, or of the stateful class that it extends."""
    if recipe.delayed():
        return "DelayedScaling"
    return "CustomRecipe" if recipe.custom() else type(recipe).__name__


def describe_recipe(recipe: DelayedScaling) -> Values:
    """The settings of a recipe."""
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


def build_recipe(description: Values) -> DelayedScaling:
    """A recipe with the described settings, and defaults in place of its functions."""
    settings = {k: v for k, v in description.items() if k != "name" and v != CALLABLE}
    try:
        settings["fp8_format"] = Format[settings.get("fp8_format", "HYBRID")]
        return DelayedScaling(**settings)
    except (AssertionError, KeyError, ValueError) as error:
        raise damaged(f"{description} is not a valid recipe") from error


def damaged(cause: str) -> ExtraStateError:
    """The error for state that no release could have written."""
    return ExtraStateError(
        f"the state is damaged: {cause}. Load another checkpoint, or remove this _extra_state key"
        " to load the module without FP8 state."
    )


def check_version(version: object) -> None:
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


def validate(saved: Values) -> FP8State:
    """Return the checked state in a dict, on the CPU. It may share tensors with the dict."""
    check_version(saved.get("version"))
    for fields, default in ((_REQUIRED_FIELDS, ...), (_OPTIONAL_FIELDS, None)):
        for key, types in fields.items():
            if not isinstance(saved.get(key, default), types):
                raise damaged(f"{key} is missing, or has the wrong type")
    state = FP8State.from_dict(saved)
    state.recipe, state.tensors = dict(state.recipe), checked_tensors(saved)
    if "name" not in state.recipe:
        raise damaged("its recipe has no name")
    for key, value in state.recipe.items():
        if not isinstance(value, _RECIPE_FIELDS.get(key, ())):
            raise damaged(f"its recipe has an unknown or mistyped {reprlib.repr(key)}")
    if state.missed_updates is not None:
        missed = state.missed_updates = tuple(state.missed_updates)
        if len(missed) != 2 or not all(isinstance(n, int) and n >= 0 for n in missed):
            raise damaged("missed_updates is not two counts")
    if state.same_on is not None:
        ranks = state.same_on = tuple(state.same_on)
        if len(ranks) != 3 or not all(isinstance(n, int) for n in ranks) or not ranks[2]:
            raise damaged("same_on is not a range of ranks")
    if state.weight_scale_inv is not None:
        state.weight_scale_inv = tuple(state.weight_scale_inv)
        if not all(isinstance(n, float) and n > 0 for n in state.weight_scale_inv):
            raise damaged("weight_scale_inv holds a value that is not positive")
    if state.frozen not in (None, "always", "until_trained"):
        raise damaged(f"frozen is {reprlib.repr(state.frozen)}")
    return state


def checked_tensors(saved: Mapping[str, Any]) -> Tensors:
    """The scales and amax histories in a dict, on the CPU."""
    tensors = tensors_in(saved)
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
    for key, tensor in tensors.items():
        # argmin finds a NaN too. An overflow leaves NaN amaxes, but never such scales.
        values = tensor.numpy()
        least = values.flat[values.argmin()]
        if values.ndim == 1 and not least > 0:
            raise damaged(f"{key} holds a negative value or a NaN, or is zero")
        if not least >= 0 and (values < 0).any():
            raise damaged(f"{key} holds a negative value")
    return tensors
