"""Look at a module once more before FP8 training goes on, whether or not the module then runs."""

import weakref
from typing import Any

import torch

from .. import activity
from ..hooks import Before

on_visit = Before()  # (owner, the recipe of the autocast)
_to_visit: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def visit_at_next_autocast(module: torch.nn.Module) -> None:
    """Have the hooks called for this module."""
    _to_visit[module] = None


@activity.before_autocast.add
def _visit(recipe: Any, _: Any) -> None:
    for module in list(_to_visit) if _to_visit else ():
        # An error is raised here once. After that, only this module's own passes raise it.
        _to_visit.pop(module, None)
        on_visit.run(module._fp8_owner(), recipe)
