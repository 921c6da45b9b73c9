"""Keep a loaded state out of the warm-up passes of CUDA graph capture."""

from collections.abc import Callable, Iterable

import torch

from .lifecycle import Phase


def set_aside_loaded_state(modules: Iterable[torch.nn.Module]) -> Callable[[], None]:
    """Note the states that wait for a first pass. The result loads them again."""
    waiting = []
    for module in modules:
        for submodule in module.modules() if isinstance(module, torch.nn.Module) else ():
            if getattr(submodule, "_fp8_awaits_pass", ()):
                owner = submodule._fp8_owner()
                owner.begin_pass(set_up=None, trains=False)
                owner.begin_setup()
                if owner.phase is Phase.WAITING:
                    waiting.append((owner, owner.lifecycle))

    def put_back() -> None:
        for owner, lifecycle in waiting:
            owner.apply(lifecycle.held, lifecycle.origin)

    return put_back
