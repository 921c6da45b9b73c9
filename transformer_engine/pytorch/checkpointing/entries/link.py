"""Tie an entry of a state dict to its module.

The weights in a state dict are aliases: DCP loads them in place, and saves them as they are by
then. FP8 state is a snapshot. The link makes it follow the weights in both directions.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import activity
from ..callers import transfer_under_way
from ..fp8_weights import address, is_quantized, local, sample
from .loads import before_load, watch
from .saved_state import SavedState
from .saves import before_save
from .state_tensor import StateTensor, links
from .weight_pieces import WrittenWeight, weight_links


class Link:
    """What an entry knows of its module and of the weights beside it. It keeps neither alive."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = weakref.ref(module), name
        self.thread = threading.get_ident()
        self.taken_at = self.module_age()
        self.fused_adam_steps = activity.counts.fused_adam_steps
        # Of the first weight.
        self.address = self.weight_version = 0
        self._parameter_witness: torch.Tensor | None = None
        self._alias_witness: torch.Tensor | None = None
        self._alias_version = 0
        # Saves: the module's age and the state dict's identity at the last one.
        self.last_save: tuple[Any, int] | None = None
        self.checked_ranks_at: Any = None
        self.ranks_may_differ = False
        # Loads: the state dict's identity at the last one, and whether it held the weights.
        self.load, self.is_live = 0, False
        self.was_read_into = False
        self.written_weights: dict[str, WrittenWeight] = {}

    def attach(self, entry: StateTensor | SavedState) -> None:
        """Have an entry report to this link."""
        if isinstance(entry, SavedState):
            entry.link = self
        else:
            links[entry] = self

    def touch(self, entry: StateTensor | SavedState) -> None:
        """Called whenever an entry is looked at."""
        transfer = transfer_under_way()
        if transfer is not None and self.module() is not None:
            with torch._C.DisableTorchFunctionSubclass():
                (before_load if transfer.loads else before_save)(self, entry, transfer)

    def watch_weights(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Prepare to notice writes to the weights that the module has put into a state dict."""
        module: Any = self.module()
        for name, parameter in module._parameters.items():
            alias = state_dict.get(prefix + name)
            if alias is None or not address(alias):
                continue
            is_first, self.address = not self.address, self.address or address(alias)
            if alias is parameter or local(alias).is_inference():
                continue
            if is_first:
                self.weight_version = parameter._version
            if is_quantized(local(alias)):
                weight_links[local(alias)] = self, name
            elif is_first and type(local(alias)) is torch.Tensor:  # pylint: disable=C0123
                # `data` has a version counter of its own, which no write to the parameter raises.
                if isinstance(alias, DTensor):
                    alias._local_tensor = alias._local_tensor.data
                else:
                    self._parameter_witness = _witness(alias)
                    alias = state_dict[prefix + name] = alias.data
                self._alias_witness = _witness(local(alias))
                self._alias_version = self._alias_witness._version
        if self.address:
            watch(self)

    def module_age(self) -> tuple[int, ...]:
        """A value that changes whenever the module's state may have."""
        return (*activity.moment(), getattr(self.module(), "_fp8_loads", 0))

    def weights_were_written(self) -> bool:
        """Whether something has written through the state dict since the last `forget_writes`."""
        witness = self._alias_witness
        if witness is not None and witness._version != self._alias_version:
            return True
        return bool(self.written_weights)

    def note_written_weight(self, name: str, weight: Any, values: torch.Tensor | None) -> None:
        """Called when DCP has loaded an FP8 weight, which has no version counter to tell."""
        if self.module() is not None:
            self.written_weights[name] = WrittenWeight(address(weight), sample(weight), values)
            watch(self)

    def forget_writes(self) -> None:
        """Start to wait for the next load."""
        self.was_read_into, self.written_weights = False, {}
        if self._alias_witness is not None:
            self._alias_version = self._alias_witness._version

    def weights_have_trained(self, weight: torch.Tensor | None) -> bool:
        """Whether an optimizer has stepped since the snapshot. `weight` is the state dict's."""
        counter = weight if isinstance(weight, DTensor) else self._parameter_witness
        if counter is not None and counter._version != self.weight_version:
            return True
        return activity.counts.fused_adam_steps != self.fused_adam_steps


def _witness(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares a version counter, and holds no memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness
