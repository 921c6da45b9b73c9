"""What the modules that are loaded together have in common."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Hashable

import torch

from ....common.recipe import Recipe
from ...quantization import RecipeState
from .. import activity
from ..recipes import build_recipe
from ..slots import MODES, history_length, slot_counts
from ..state import FP8State, InexactResumeWarning
from ..validation import damaged


class LoadSession:
    """The loads of modules with no FP8 pass between them, until one of the modules comes again."""

    def __init__(self) -> None:
        self.moment = activity.moment()
        self._modules: set[int] = set()
        self._warned: set[Hashable] = set()
        self._templates: dict[Hashable, dict[str, RecipeState]] = {}

    @classmethod
    def join(cls, module: torch.nn.Module) -> LoadSession:
        """The session of a module that is being loaded."""
        session = activity.shared(cls)
        if session.moment != activity.moment() or id(module) in session._modules:
            session = activity.shared(cls, anew=True)
        session._modules.add(id(module))
        return session

    def warn_once(self, cause: Hashable, message: str) -> None:
        """Warn for the first module that has this cause, and not for the thousand after it."""
        if cause not in self._warned:
            warnings.warn(message, InexactResumeWarning, stacklevel=2)
            self._warned.add(cause)

    def recipe_states(self, state: FP8State) -> dict[str, RecipeState]:
        """New recipe states under the saved recipe, which still have to be given buffers."""
        description = {**state.recipe, "amax_history_len": history_length(state.tensors)}
        slots = slot_counts(state.tensors)
        key = (*description.items(), *slots.items())
        if key not in self._templates:
            try:
                recipe = build_recipe(description)
            except (AssertionError, KeyError, ValueError) as error:
                raise damaged(f"{description} is not a valid recipe") from error
            self._templates[key] = build_recipe_states(recipe, slots, "meta")
        return {direction: copy.copy(built) for direction, built in self._templates[key].items()}


def build_recipe_states(
    recipe: Recipe, slots: dict[str, int], device: str
) -> dict[str, RecipeState]:
    """A recipe state for each direction."""
    return {
        direction: RecipeState.create(
            recipe, mode=MODES[direction], num_quantizers=count, device=device
        )
        for direction, count in slots.items()
    }
