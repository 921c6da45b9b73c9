"""How a later layer of this package joins in the work of an earlier one.

Layers nest: of the hooks before a step the newest runs first, and of those after it, last.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[..., Any])


class After(list):
    """The functions to call after a step."""

    def add(self, hook: Hook) -> Hook:
        """A decorator that adds a function."""
        self.append(hook)
        return hook

    def run(self, *arguments: Any) -> None:
        """Call each function."""
        for hook in self:
            hook(*arguments)


class Before(After):
    """The functions to call before a step."""

    def add(self, hook: Hook) -> Hook:
        self.insert(0, hook)
        return hook
