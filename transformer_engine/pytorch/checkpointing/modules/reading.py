"""Read the state out of a module's ``fp8_meta``."""

import functools
from typing import Any

from ...quantization import FP8GlobalStateManager
from ..recipes import describe_recipe, recipe_name
from ..state import TENSOR_KEYS, FP8State, Tensors, ranks_in_job


@functools.cache
def kind_of(cls: type) -> str:
    """The Transformer Engine class that a module extends, such as "Linear" or "ops.BasicLinear"."""
    base = next(c for c in cls.__mro__ if c.__module__.startswith("transformer_engine."))
    return f"ops.{base.__name__}" if ".ops." in base.__module__ else base.__name__


def buffers_in(fp8_meta: dict[str, Any]) -> Tensors:
    """The scales and amax histories that the kernels use."""
    buffers = {}
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        recipe_state: Any = fp8_meta.get(f"scaling_{direction}")
        if (scale := getattr(recipe_state, "scale", None)) is not None:
            buffers[scale_key], buffers[history_key] = scale, recipe_state.amax_history
    return buffers


def registration(fp8_meta: dict[str, Any]) -> tuple[Any, Any] | None:
    """The recipe and the amax group with which a module's scales are updated."""
    positions = fp8_meta.get(FP8GlobalStateManager.get_buffer_info())
    arguments = FP8GlobalStateManager.quantization_state.autocast_arguments
    return arguments.get(positions[1].partition("_")[2]) if positions else None


def live_recipe_name(fp8_meta: dict[str, Any]) -> str:
    """The name of the user's recipe. Attention keeps one of its own making beside it."""
    recipe = fp8_meta.get("recipe") or fp8_meta["scaling_fwd"].recipe
    return recipe_name(recipe if recipe.custom() else fp8_meta.get("global_recipe", recipe))


def describe(fp8_meta: dict[str, Any], kind: str, tensors: Tensors, holders: int) -> FP8State:
    """The state with these values. `holders` is the number of ranks that have the module."""
    direction = "fwd" if "scale_fwd" in tensors else "bwd"
    recipe_state = fp8_meta[f"scaling_{direction}"]
    inner_recipe = getattr(recipe_state, "_inner_delayed_scaling_recipe", None)
    recipe, group = registration(fp8_meta) or (
        inner_recipe or fp8_meta.get("recipe") or recipe_state.recipe,
        fp8_meta.get("fp8_group"),
    )
    description = describe_recipe(recipe)
    description["amax_history_len"] = tensors[f"amax_history_{direction}"].shape[0]
    description["name"] = live_recipe_name(fp8_meta)
    missed = (0, 0) if FP8GlobalStateManager.get_buffer_info() in fp8_meta else None
    may_differ = not recipe.reduce_amax or (group is not None and group.size() < holders)
    return FP8State(kind, description, missed, ranks_in_job(), may_differ, False, tensors)
