"""What the modules that are loaded together have in common."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

import torch

from ....common.recipe import DelayedScaling
from .. import activity
from ..recipes import build_recipe
from ..slots import history_length
from ..state import FP8State, InexactResumeWarning
from ..validation import damaged


class LoadSession:
    """The loads of modules with no FP8 pass between them, until one of the modules comes again."""

    def __init__(self) -> None:
        self.moment = activity.moment()
        self._modules: set[int] = set()
        self._warned: set[Hashable] = set()
        self._recipes: dict[Hashable, DelayedScaling] = {}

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

    def recipe_of(self, state: FP8State) -> DelayedScaling:
        """The saved recipe. Modules share it, as they share the live one."""
        description = {**state.recipe, "amax_history_len": history_length(state.tensors)}
        key = tuple(description.items())
        if key not in self._recipes:
            try:
                self._recipes[key] = build_recipe(description)
            except (AssertionError, KeyError, ValueError) as error:
                raise damaged(f"{description} is not a valid recipe") from error
        return self._recipes[key]
