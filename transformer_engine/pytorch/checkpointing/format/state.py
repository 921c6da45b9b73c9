"""What the FP8 state of a module holds, and its validation.

Each tensor that a module quantizes has a slot: one scale, and one column of the amax history.
"""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ....common.recipe import DelayedScaling, Format, Recipe
from ..migrations import RETIRED_KEYS, upgrade_state

FORMAT_VERSION = 2
# The dict form has this key in a file, and not where `get_extra_state` has returned it.
CHECKSUM_KEY = "checksum"
# For each direction: the key of its scales, and the key of its amax history.
TENSOR_KEYS = {"fwd": ("scale_fwd", "amax_history_fwd"), "bwd": ("scale_bwd", "amax_history_bwd")}
# What `RecipeState` calls each direction.
MODES = {"fwd": "forward", "bwd": "backward"}
# A GroupedLinear with 1024 experts and the default history length has 20 MiB.
MAX_STATE_BYTES = 256 * 2**20
# A function in a recipe is saved as this text. After a load, the live recipe supplies the function.
CALLABLE = "<callable>"

Tensors = dict[str, torch.Tensor]
# A state as `get_extra_state` returns it, or a recipe as plain values.
Values = dict[str, Any]

_NONE = type(None)
# The types that each key may have. An optional key is left out of a state where it is None.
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
    "is_copy": (bool, _NONE),
    "discarded": (bool, _NONE),
    "weight_scale_inv": (tuple, list, _NONE),
    "tied_weights": (tuple, list, _NONE),
}
# This package always writes these keys. A writer that does not track them leaves them out.
_DEFAULTS = {"module": None, "missed_updates": (0, 0), "per_rank": False}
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
ALL_KEYS = {"version", CHECKSUM_KEY, *_REQUIRED_FIELDS, *_OPTIONAL_FIELDS, *_ALL_TENSOR_KEYS}
ALL_KEYS |= RETIRED_KEYS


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
    # The number of ranks in the job that saved it.
    world_size: int
    # Whether other ranks may have held other values.
    may_differ: bool
    # Whether the checkpoint gives each rank the copy that suits it, although they may differ.
    per_rank: bool
    tensors: Tensors
    # The rank that saved it, if the ranks may differ.
    rank: int | None = None
    # The ranks of its amax group, which held the same values, as the arguments of a `range`.
    same_on: tuple[int, ...] | None = None
    # Whether it was taken inside an autocast, whose end was to update it.
    update_is_due: bool | None = None
    # Whether the module had run in FP8 with gradients.
    trains: bool | None = None
    # Whether the module was a copy that had not trained, and so took no part in updates yet.
    is_copy: bool | None = None
    # Whether an operation had last run outside FP8, so that its next FP8 pass starts anew.
    discarded: bool | None = None
    # What FP8 weights were cast with, if their scales have moved on since.
    weight_scale_inv: tuple[float, ...] | None = None
    # The positions of those of its FP8 weights that took their scale from another module.
    tied_weights: tuple[int, ...] | None = None

    @classmethod
    def from_dict(cls, saved: Values) -> FP8State:
        """Build a state from a dict that `to_dict` has made. Use `validate` for any other dict."""
        saved = upgrade_state(saved)
        fields = {name: saved.get(name) for name in (*_REQUIRED_FIELDS, *_OPTIONAL_FIELDS)}
        return cls(**fields, tensors=tensors_in(saved))  # type: ignore[arg-type]

    def plain_values(self) -> Values:
        """Return the keys of `to_dict` that do not hold a tensor."""
        values: Values = {"version": FORMAT_VERSION}
        for name in _REQUIRED_FIELDS:
            values[name] = getattr(self, name)
        for name in _OPTIONAL_FIELDS:
            value = getattr(self, name)
            if value is not None:
                values[name] = value
        values["recipe"] = dict(self.recipe)
        return values

    def to_dict(self) -> Values:
        """Return the dict that `get_extra_state` gives. It shares this state's tensors."""
        return self.plain_values() | self.tensors

    def is_of_a_new_layer(self) -> bool:
        """Whether the layer that saved it was no copy, and had neither trained nor registered."""
        return self.trains is False and self.missed_updates is None and not self.is_copy

    def has_waiting_amaxes(self, ignored_slots: Container[int] = ()) -> bool:
        """Whether row 0 of a history holds amaxes that have not been reduced across ranks yet.

        `ignored_slots` are the forward slots that do not count, because every rank has the same
        amax there.
        """
        if any(self._waiting_amaxes("bwd")):
            return True
        forward = self._waiting_amaxes("fwd")
        return any(amax and slot not in ignored_slots for slot, amax in enumerate(forward))

    def _waiting_amaxes(self, direction: str) -> list[float]:
        _, history_key = TENSOR_KEYS[direction]
        if history_key not in self.tensors:
            return []
        return self.tensors[history_key].cpu().numpy()[0].tolist()

    def is_this_ranks(self) -> bool:
        """Whether the ranks may have differed, and the rank with this number saved it."""
        return self.may_differ and self.rank == this_rank() and self.world_size == ranks_in_job()

    def may_be_another_ranks(self) -> bool:
        """Whether this rank may have held other values than these when they were saved."""
        if not self.may_differ or self.world_size == 1 or self.per_rank:
            return False
        was_in_its_amax_group = (
            self.same_on is not None
            and self.world_size == ranks_in_job()
            and this_rank() in range(*self.same_on)
        )
        return not was_in_its_amax_group and not self.is_this_ranks()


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
    """Return a state in which no value of either rank overflows.

    It has the larger of each two amaxes, the smaller of each two scales, and the plain values of
    `one`.
    """
    first = one.tensors
    second = other.tensors
    if _shapes(first) != _shapes(second):
        raise ExtraStateError(
            f"its ranks saved states of different shapes, {_shapes(first)} and {_shapes(second)},"
            " which cannot be merged. Resume on the ranks that saved it."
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


def _shapes(tensors: Tensors) -> dict[str, list[int]]:
    return {key: list(tensor.shape) for key, tensor in tensors.items()}


def recipe_name(recipe: Recipe) -> str:
    """The name of a recipe's class, or of the stateful class that it extends."""
    if recipe.delayed():
        return "DelayedScaling"
    return "CustomRecipe" if recipe.custom() else type(recipe).__name__


def describe_recipe(recipe: DelayedScaling) -> Values:
    """The settings of a recipe as plain values, with `CALLABLE` in place of its functions."""
    amax_algo = recipe.amax_compute_algo
    scale_algo = recipe.scaling_factor_compute_algo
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
    settings = {name: value for name, value in description.items() if value != CALLABLE}
    settings.pop("name", None)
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
    """Return the state in a dict, on the CPU, or raise `ExtraStateError` if it is not valid.

    The state may share tensors with the dict. Keys that the format does not have are ignored.
    """
    check_version(saved.get("version"))
    saved = _DEFAULTS | saved
    _check_types(saved)
    state = FP8State.from_dict(saved)
    state.tensors = checked_tensors(saved)
    state.recipe = _checked_recipe(state.recipe)
    # JSON has turned tuples into lists.
    if state.missed_updates is not None:
        state.missed_updates = _checked_missed_updates(state.missed_updates)
    if state.same_on is not None:
        state.same_on = _checked_range(state.same_on)
    if state.weight_scale_inv is not None:
        state.weight_scale_inv = _checked_weight_scales(state.weight_scale_inv)
    if state.tied_weights is not None:
        state.tied_weights = _checked_positions(state.tied_weights)
    return state


def _check_types(saved: Values) -> None:
    for key, types in _REQUIRED_FIELDS.items():
        if key not in saved or not isinstance(saved[key], types):
            raise damaged(f"{key} is missing, or has the wrong type")
    for key, types in _OPTIONAL_FIELDS.items():
        if not isinstance(saved.get(key), types):
            raise damaged(f"{key} has the wrong type")


def _checked_recipe(description: Values) -> Values:
    if "name" not in description:
        raise damaged("its recipe has no name")
    for key, value in description.items():
        if not isinstance(value, _RECIPE_FIELDS.get(key, ())):
            raise damaged(f"its recipe has an unknown or mistyped {reprlib.repr(key)}")
    return dict(description)


def _checked_missed_updates(counts: Sequence[Any]) -> tuple[int, ...]:
    are_counts = all(isinstance(count, int) and count >= 0 for count in counts)
    if len(counts) != 2 or not are_counts:
        raise damaged("missed_updates is not two counts")
    return tuple(counts)


def _checked_range(arguments: Sequence[Any]) -> tuple[int, ...]:
    are_three_integers = len(arguments) == 3 and all(isinstance(n, int) for n in arguments)
    if not are_three_integers or arguments[2] == 0:
        raise damaged("same_on is not a range of ranks")
    return tuple(arguments)


def _checked_weight_scales(scales: Sequence[Any]) -> tuple[float, ...]:
    if not all(isinstance(scale, float) and scale > 0 for scale in scales):
        raise damaged("weight_scale_inv holds a value that is not positive")
    return tuple(scales)


def _checked_positions(positions: Sequence[Any]) -> tuple[int, ...]:
    if not all(isinstance(position, int) and position >= 0 for position in positions):
        raise damaged("tied_weights is not a list of positions")
    return tuple(positions)


def checked_tensors(saved: Mapping[str, Any]) -> Tensors:
    """Return the scales and amax histories in a dict, on the CPU, or raise `ExtraStateError`."""
    tensors = {key: _checked_floats(key, value) for key, value in tensors_in(saved).items()}
    if not tensors:
        raise damaged("it holds no scales")
    check_size(sum(tensor.nbytes for tensor in tensors.values()))
    for scale_key, history_key in TENSOR_KEYS.values():
        if (scale_key in tensors) != (history_key in tensors):
            raise damaged(f"it has only one of {scale_key} and {history_key}")
        if scale_key in tensors:
            _check_direction(tensors, scale_key, history_key)
    return tensors


def _checked_floats(key: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        raise damaged(f"{key} is not a dense tensor with data")
    if value.dtype != torch.float32:
        raise damaged(f"{key} has dtype {value.dtype}, not torch.float32")
    if value.is_cpu and not value.requires_grad:
        return value
    check_size(value.nbytes)
    return value.detach().cpu()


def _check_direction(tensors: Tensors, scale_key: str, history_key: str) -> None:
    scales = tensors[scale_key].numpy()
    history = tensors[history_key].numpy()
    has_a_column_for_each_scale = history.ndim == 2 and scales.shape == history.shape[1:]
    if not has_a_column_for_each_scale or history.size == 0:
        raise damaged(
            f"{history_key} has shape {list(history.shape)}, and {scale_key} {list(scales.shape)}"
        )
    # argmin is faster than min, and it too finds a NaN.
    if not scales[scales.argmin()] > 0:
        raise damaged(f"{scale_key} holds a negative value or a NaN, or is zero")
    # An overflow leaves NaN amaxes. They are valid, but hide a negative value from argmin.
    has_negative_or_nan = not history.flat[history.argmin()] >= 0
    if has_negative_or_nan and (history < 0).any():
        raise damaged(f"{history_key} holds a negative value")
