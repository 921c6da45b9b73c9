"""Keep loaded FP8 state out of the warm-up passes of `make_graphed_callables`."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch


def set_aside_loaded_state(modules: Iterable[torch.nn.Module]) -> Callable[[], None]:
    """Withdraw the state that waits for a first forward pass. The result puts it back."""
    waiting = []
    for module in modules:
        for submodule in module.modules() if isinstance(module, torch.nn.Module) else ():
            if getattr(submodule, "_fp8_awaits_forward", False):
                view = submodule._fp8_state()
                view.before_autocast(None)
                view.withdraw()
                if view.progress.loaded is not None:
                    waiting.append((view, view.progress.loaded))

    def put_back() -> None:
        for view, state in waiting:
            view.restore(state, view.progress.load, view.progress.name)

    return put_back
