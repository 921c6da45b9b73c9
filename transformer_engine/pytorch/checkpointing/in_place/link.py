"""Tie an entry of a state dict to its module.

The weights in a state dict are aliases: DCP loads them in place, and saves them as they are by
then. FP8 state is a snapshot. The link makes it follow the weights in both directions.
"""

import threading
import weakref
from typing import Any

import torch

from .. import activity
from ..entries.dict_entry import DictEntry
from ..entries.making import Entry, after_entry, entry_in
from ..entries.tensor_entry import TensorEntry, watchers
from ..hooks import After
from ..modules.owner import Owner
from ..weights.tensors import address, local
from .transfers import transfer_under_way

after_link = After()  # (owner, link, state dict, prefix)
on_transfer = After()  # (link, entry, transfer), when a load or a save looks at an entry


class Link:
    """What an entry knows of its module and of the weights beside it. It keeps neither alive."""

    # Of the first weight.
    address = weight_version = _alias_version = 0
    weight_name = ""
    _alias_witness: torch.Tensor | None = None
    # Whether DCP has read into the entry, or into a weight that has no version counter.
    was_read_into = weights_were_read_into = False

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module: Any = weakref.ref(module)
        self.name = name
        self.thread, self.taken_at = threading.get_ident(), self.module_age()
        # What loads and saves remember about this entry.
        self.notes: dict[str, Any] = {}

    def attach(self, entry: Entry) -> None:
        """Have an entry report to this link."""
        if isinstance(entry, DictEntry):
            entry.watcher = self
        else:
            watchers[entry] = self

    def touch(self, entry: Entry) -> None:
        """Called whenever an entry is looked at."""
        transfer = transfer_under_way()
        if transfer is not None and self.module() is not None:
            with torch._C.DisableTorchFunctionSubclass():
                on_transfer.run(self, entry, transfer)

    def note_read(self) -> None:
        """Called when DCP reads into the entry."""
        self.was_read_into = True

    def watch_first_weight(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Prepare to notice writes to the weights that the module has put into a state dict."""
        for name, parameter in self.module()._parameters.items():
            alias = state_dict.get(prefix + name)
            self.address = 0 if alias is None else address(alias)
            if self.address:
                if alias is not parameter and not local(alias).is_inference():
                    self.weight_name, self.weight_version = name, parameter._version
                    state_dict[prefix + name] = self._with_own_counter(alias)
                return

    def _with_own_counter(self, alias: torch.Tensor) -> torch.Tensor:
        """`data` has a version counter of its own, which no write to the parameter raises."""
        own = local(alias)
        if type(own) is not torch.Tensor:  # pylint: disable=unidiomatic-typecheck
            return alias
        if own is alias:
            own = alias = alias.data
        else:
            own = alias._local_tensor = own.data
        # This shares that counter, and holds no memory.
        witness = self._alias_witness = own.detach()
        witness.data = own.new_empty(0)
        self._alias_version = witness._version
        return alias

    def module_age(self) -> tuple[int, ...]:
        """A value that changes whenever the module's state may have."""
        return (*activity.moment(), self.module()._fp8_lifecycle.transitions)

    def weights_were_written(self) -> bool:
        """Whether something has written through the state dict since the last `forget_writes`."""
        witness = self._alias_witness
        is_newer = witness is not None and witness._version != self._alias_version
        return is_newer or self.weights_were_read_into

    def forget_writes(self) -> None:
        """Start to wait for the next load."""
        self.was_read_into = self.weights_were_read_into = False
        if self._alias_witness is not None:
            self._alias_version = self._alias_witness._version


def link_of(value: Any) -> Any:
    """The link of a state dict's value, if it has one."""
    entry = entry_in(value)
    return (
        watchers.get(entry) if isinstance(entry, TensorEntry) else getattr(entry, "watcher", None)
    )


@after_entry.add
def _link(owner: Owner, entry: Entry, state_dict: dict[str, Any], prefix: str) -> None:
    link = Link(owner.module, prefix[:-1] or type(owner.module).__name__)
    link.attach(entry)
    link.watch_first_weight(state_dict, prefix)
    after_link.run(owner, link, state_dict, prefix)
