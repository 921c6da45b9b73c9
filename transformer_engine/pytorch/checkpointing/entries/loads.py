"""Notice what `dcp.load` has put into a state dict, even if no `load_state_dict` follows."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from ..activity import visit_at_next_autocast
from ..callers import Transfer
from ..forms.codec import is_wrapped
from ..state import InexactResumeWarning
from .saved_state import SavedState, wrap
from .search import Found, entry_in, link_of, search
from .state_tensor import StateTensor, missing_state
from .weight_pieces import WrittenWeight

# A run that saves and never enters an autocast must not collect links for ever.
_LINKS_KEPT = 4
# For each module: the links whose state dicts may have been loaded into, oldest first, each with
# its delivery. An entry must not lead to that, or the state dict would keep itself alive.
_watched: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Delivery:
    """The place at which DCP will leave a value, which replaces the entry unless it is a tensor."""

    def __init__(self, item: Found) -> None:
        self.entry = item.entry
        # Hold as little of the state dict as will do: DCP rebuilds lists, and where a key is no
        # string, it delivers beside it.
        self.holder, self.path = item.root, item.path
        while len(self.path) > 1 and isinstance(self.path[0], str):
            if not isinstance(self.holder[self.path[0]], Mapping):
                break
            self.holder, self.path = self.holder[self.path[0]], self.path[1:]

    def _container(self, as_dcp: bool) -> Any:
        container = self.holder
        for key in self.path[:-1]:
            if isinstance(container, Mapping):
                container = container.get(str(key) if as_dcp else key)
            elif container is not None:
                container = container[key] if key < len(container) else None
        return container if isinstance(container, MutableMapping) else {}

    def value(self) -> Any:
        """What stands in place of the entry, if anything does."""
        for container in (self._container(as_dcp=True), self._container(as_dcp=False)):
            value = container.get(self.path[-1])
            if value is not None and entry_in(value) is not self.entry:
                return value
        return None

    def relink(self, link: Any) -> None:
        """Make the delivered value an entry, so that the state dict can be saved and loaded on."""
        value, key, own = self.value(), self.path[-1], self._container(as_dcp=False)
        if is_wrapped(value):
            value = wrap(value[1])
        elif isinstance(value, torch.Tensor):
            value = value.as_subclass(type(value) if entry_in(value) is not None else StateTensor)
        else:
            return
        if self.is_beside():
            self._container(as_dcp=True).pop(key, None)
        link.attach(entry_in(value))
        own[key] = value

    def is_beside(self) -> bool:
        """Whether DCP delivers to another place than the entry's."""
        return self._container(as_dcp=True) is not self._container(as_dcp=False)


@dataclasses.dataclass
class Arrival:
    """What loads in place have brought for a module."""

    value: Any
    name: str
    weights: dict[str, WrittenWeight]


def watch(link: Any, delivery: Delivery | None = None) -> None:
    """Look at a link when its module next runs, saves or loads."""
    module = link.module()
    links = _watched.setdefault(module, {})
    earlier = links.pop(link, None)
    links[link] = delivery or earlier
    if len(links) > _LINKS_KEPT:
        del links[next(iter(links))]
    visit_at_next_autocast(module)


def before_load(link: Any, entry: StateTensor | SavedState, transfer: Transfer) -> None:
    """The first entry that a load looks at prepares all of them."""
    load = id(transfer.state_dicts[0])
    if link.load == load and (_watched.get(link.module(), {}).get(link) or not link.is_live):
        return
    link.load, link.is_live = load, False
    misdelivered = []
    for item in search(transfer.state_dicts):
        item.link.load, item.link.is_live = load, item.is_live
        delivery = Delivery(item)
        if item.is_live:
            watch(item.link, delivery)
            item.link.module()._fp8_state().update_forward_hook(expects_load=True)
        elif delivery.is_beside() and not hasattr(transfer.planner, "delivers_under_true_keys"):
            misdelivered.append(item.path)
    if misdelivered:
        warnings.warn(
            f"DCP's default planner cannot deliver FP8 state to {misdelivered[0]}, as a key on that"
            " path is no string. Use strings, or load with te.TELoadPlanner().",
            InexactResumeWarning,
            stacklevel=1,
        )


def arrival_for(module: torch.nn.Module, offered: Any = None) -> Arrival | None:
    """The latest load in place. `offered` is the state that `load_state_dict` has been given."""
    for link, delivery in reversed(_watched.get(module, {}).items()):
        value = None if delivery is None else delivery.value()
        if value is None and delivery is not None and link.was_read_into:
            value = delivery.entry
        if value is None and not link.weights_were_written():
            continue
        # The entry that DCP was given says nothing about the checkpoint.
        is_outdated = offered is None or (delivery is not None and link_of(offered) is link)
        if not is_outdated:
            value = offered
        return Arrival(missing_state() if value is None else value, link.name, link.written_weights)
    return None


def mark_as_received(module: torch.nn.Module, keep_watching: bool) -> None:
    """Called when the module has taken what has arrived, or something newer."""
    links = _watched.get(module, {}) if keep_watching else _watched.pop(module, {})
    for link, delivery in links.items():
        if delivery is not None:
            delivery.relink(link)
        links[link] = None
        link.forget_writes()
