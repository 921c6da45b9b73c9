"""A delayed-scaling recipe as plain data."""

from typing import Any

from ...common.recipe import DelayedScaling, Format, Recipe

# Stands for a function in a recipe. The live recipe supplies the function itself.
_CALLABLE = "<callable>"


def recipe_name(recipe: Recipe) -> str:
    """The name of a recipe's class, or of the stateful class that it extends."""
    if recipe.delayed():
        return "DelayedScaling"
    return "CustomRecipe" if recipe.custom() else type(recipe).__name__


def describe_recipe(recipe: DelayedScaling) -> dict[str, Any]:
    """The settings of a recipe."""
    amax_algo, scale_algo = recipe.amax_compute_algo, recipe.scaling_factor_compute_algo
    return {
        "margin": recipe.margin,
        "fp8_format": recipe.fp8_format.name,
        "amax_history_len": recipe.amax_history_len,
        "amax_compute_algo": _CALLABLE if callable(amax_algo) else amax_algo,
        "scaling_factor_compute_algo": None if scale_algo is None else _CALLABLE,
        "reduce_amax": bool(recipe.reduce_amax),
        # Attention sets fp8_dpa in its first forward pass if fp8_mha is set.
        "fp8_dpa": bool(recipe.fp8_dpa or recipe.fp8_mha),
        "fp8_mha": bool(recipe.fp8_mha),
    }


def build_recipe(description: dict[str, Any]) -> DelayedScaling:
    """A recipe with the described settings, and defaults in place of its functions."""
    settings = {k: v for k, v in description.items() if k != "name" and v != _CALLABLE}
    settings["fp8_format"] = Format[settings.get("fp8_format", "HYBRID")]
    return DelayedScaling(**settings)
