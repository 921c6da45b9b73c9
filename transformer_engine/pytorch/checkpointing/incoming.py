"""Load a module's FP8 state before its parameters, and again after FP8 weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .formats import is_absent
from .load import Load
from .state import State

if TYPE_CHECKING:
    from .lifecycle import FP8State


class Incoming:
    """A context for `torch.nn.Module._load_from_state_dict`, which loads extra state last.

    The cast to FP8 weights needs the scales, and a refused state must change nothing. A hook loads
    the state first, because the user's own hooks may rewrite it before that.
    """

    load: Load
    name = ""
    # What has been loaded already, so that it is decoded once.
    value: Any = None
    state: State | None = None

    def __init__(self, view: FP8State) -> None:
        self.view = view

    def __enter__(self) -> None:
        # Registering it by the method for that would double the cost of loading an empty state.
        self.view.module._load_state_dict_pre_hooks["fp8_state"] = self._load_state

    def __exit__(self, *_: Any) -> None:
        del self.view.module._load_state_dict_pre_hooks["fp8_state"]
        vars(self.view.module).pop("_fp8_incoming", None)

    def _load_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, view = f"{prefix}_extra_state", self.view
        if key in state_dict and is_absent(state_dict[key]):
            del state_dict[key]
        if key in state_dict:
            self.load, self.name = Load.of(rest[-1]), prefix[:-1]
            used_scale = self._scale_of_early_cast(state_dict, prefix)
            vars(view.module)["_fp8_incoming"] = self
            view.module.set_extra_state(state_dict[key])
            if used_scale is not None and not used_scale.equal(view.buffers()["scale_fwd"]):
                self.load.warn_of_early_cast()

    def _scale_of_early_cast(self, state_dict: dict[str, Any], prefix: str) -> torch.Tensor | None:
        """PyTorch's broadcast from rank 0 writes into the parameters, and then passes those."""
        if self.view.has_fp8_weights() and "scale_fwd" in self.view.buffers():
            for name, parameter in self.view.module.named_parameters(recurse=False):
                if state_dict.get(prefix + name) is parameter:
                    return self.view.buffers()["scale_fwd"].clone()
        return None
