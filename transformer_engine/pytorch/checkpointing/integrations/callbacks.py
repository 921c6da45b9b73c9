"""What our callbacks for Lightning and for Transformers have in common.

Each has to extend a class of its framework, which is imported only when the callback is built.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class Callback:
    """Goes before the framework's own base class. Its methods take any event's arguments."""

    # The package and the name of that class.
    base: tuple[str, str]
    # A hook on the model's load, which is needed only until training starts.
    hook: RemovableHandle | None = None
    # What `extra_passes.keep_states` has returned.
    put_back: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # A trainer is pickled for the processes that it spawns.
        return build, (type(self).__bases__[0], *self.base)

    def remove_hook(self, *_: object, **__: object) -> None:
        """Stop watching the model's loads."""
        if self.hook is not None:
            self.hook.remove()
        self.hook = None

    def undo_passes(self, *_: object, **__: object) -> None:
        """Undo the passes since `put_back` was set, if it was."""
        if self.put_back is not None:
            self.put_back()
        self.put_back = None


def build(ours: type, package: str, name: str) -> Any:
    """Return a new callback that extends one of ours, and the class `name` of `package`."""
    return _subclass(ours, package, name)()


@functools.cache
def _subclass(ours: type, package: str, name: str) -> type:
    base = getattr(importlib.import_module(package), name)
    return type("TransformerEngineCallback", (ours, base), {"base": (package, name)})
