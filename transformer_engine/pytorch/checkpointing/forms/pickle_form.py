"""The pickle form: a state as earlier releases save and read it."""

import pickle
from typing import Any

import torch

from ....common.recipe import Recipe
from ..recipes import build_recipe
from ..state import TENSOR_KEYS, FP8State
from .pickle_reader import FIELDS_KEY


def to_pickle(state: FP8State, custom_recipe: Recipe | None, num_gemms: int | None) -> torch.Tensor:
    """Fusible operations have no `num_gemms`, and another layout."""
    recipe = custom_recipe or build_recipe(state.recipe)
    # A pickled view would take the whole storage with it.
    tensors = {key: tensor.clone() for key, tensor in state.tensors.items()}
    content: dict[str, Any] = {}
    if num_gemms is None:
        for mode, keys in zip(("forward", "backward"), TENSOR_KEYS.values()):
            if keys[0] in tensors:
                content[mode] = {"recipe": recipe, "extra_fp8_variables": {}}
                content[mode].update((key, tensors[key]) for key in keys)
    else:
        limits = recipe.fp8_format.value
        extra = {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        extra.update(fp8_checkpoint=True, num_gemms=num_gemms)
        content = {"recipe": recipe, **tensors, "extra_fp8_variables": extra}
    content[FIELDS_KEY] = state.plain_values()
    return torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
