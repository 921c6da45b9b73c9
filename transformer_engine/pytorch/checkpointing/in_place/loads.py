"""Apply a state that `dcp.load` has left in a state dict, even if no `load_state_dict` follows."""

import warnings
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from .. import activity
from ..entries.dict_entry import wrap
from ..entries.making import Entry, entry_in
from ..entries.tensor_entry import TensorEntry
from ..forms.codec import is_wrapped
from ..modules import loading
from ..modules.operation_owner import before_reset
from ..modules.owner import Owner, before_pass, before_snapshot
from ..modules.visits import on_visit, visit_at_next_autocast
from ..state import InexactResumeWarning
from .link import Link, after_link, link_of, on_transfer
from .search import Found, search
from .transfers import Transfer

_REASON = "load in place"
# A run that saves and never enters an autocast must not collect links for ever.
_LINKS_KEPT = 4
# For each module: the links whose state dicts may have been loaded into, oldest first, each with
# its delivery. An entry must not lead to that, or the state dict would keep itself alive.
_watched: weakref.WeakKeyDictionary[Any, dict[Link, Any]] = weakref.WeakKeyDictionary()
# The modules that DCP is known to have loaded into, until they receive that.
expecting: weakref.WeakSet[Any] = weakref.WeakSet()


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

    def relink(self, link: Link) -> None:
        """Make the delivered value an entry, so that the state dict can be saved and loaded on."""
        value, key, own = self.value(), self.path[-1], self._container(as_dcp=False)
        if is_wrapped(value):
            value = wrap(value[1])
        elif isinstance(value, torch.Tensor):
            value = value.as_subclass(type(value) if entry_in(value) is not None else TensorEntry)
        else:
            return
        if self.is_beside():
            self._container(as_dcp=True).pop(key, None)
        link.attach(value[1] if isinstance(value, tuple) else value)
        own[key] = value

    def is_beside(self) -> bool:
        """Whether DCP delivers to another place than the entry's."""
        return self._container(as_dcp=True) is not self._container(as_dcp=False)


def watch(link: Link, delivery: Delivery | None = None) -> None:
    """Look at a link when its module next runs, saves or loads."""
    module = link.module()
    links = _watched.setdefault(module, {})
    earlier = links.pop(link, None)
    links[link] = delivery or earlier
    if len(links) > _LINKS_KEPT:
        del links[next(iter(links))]
    visit_at_next_autocast(module)


@after_link.add
def _watch_weights(_: Owner, link: Link, *__: Any) -> None:
    if link.address:
        watch(link)


@on_transfer.add
def _expect_deliveries(link: Link, _: Entry, transfer: Transfer) -> None:
    """The first entry that a load looks at prepares all of them."""
    if not transfer.loads:
        return
    load = id(transfer.state_dicts[0])
    is_expected = _watched.get(link.module(), {}).get(link)
    if link.notes.get("load") == load and (is_expected or not link.notes["is live"]):
        return
    link.notes.update({"load": load, "is live": False})
    misdelivered = []
    for item in search(transfer.state_dicts):
        item.link.notes.update({"load": load, "is live": item.is_live})
        delivery = Delivery(item)
        if item.is_live:
            watch(item.link, delivery)
            expecting.add(item.link.module())
            item.link.module()._fp8_owner().await_pass(_REASON, True)
        elif delivery.is_beside() and not hasattr(transfer.planner, "delivers_under_true_keys"):
            misdelivered.append(item.path)
    if misdelivered:
        warnings.warn(
            f"DCP's default planner cannot deliver FP8 state to {misdelivered[0]}, as a key on that"
            " path is no string. Use strings, or load with te.TELoadPlanner().",
            InexactResumeWarning,
            stacklevel=1,
        )


def _latest_arrival(owner: Owner) -> tuple[Link, Any] | None:
    """The link of the latest load in place, and the value that it brought, if it brought one."""
    for link, delivery in reversed(_watched.get(owner.module, {}).items()):
        value = None if delivery is None else delivery.value()
        if value is None and delivery is not None and link.was_read_into:
            value = delivery.entry
        if value is not None or link.weights_were_written():
            return link, value
    return None


@before_snapshot.add
@before_pass.add
@before_reset.add
def receive(owner: Owner) -> None:
    """Apply what `dcp.load` has left in a state dict of this module, if anything."""
    if not loading.is_being_loaded(owner) and (arrival := _latest_arrival(owner)):
        loading.load_without_weights(loading.ModuleLoad(owner, arrival[0].name, has_value=False))
    owner.await_pass(_REASON, False)


@activity.before_update.add
def _receive_before_update() -> None:
    """A step outside FP8 may update the scales too, which a loaded module must count."""
    for module in list(expecting) if expecting else ():
        receive(module._fp8_owner())


@loading.before_state.add
def _prefer_arrival(load: loading.ModuleLoad) -> None:
    """The entry that DCP was given says nothing about the checkpoint."""
    if arrival := _latest_arrival(load.owner):
        link, value = arrival
        is_outdated = _watched[load.owner.module][link] is not None and link_of(load.value) is link
        if load.value is None or is_outdated:
            load.value, load.has_value = value, value is not None


@loading.after_weights.add
def _mark_as_received(load: loading.ModuleLoad) -> None:
    _wait_for_next_load(load.owner)


@on_visit.add
def _stop_watching(owner: Owner, _: Any) -> None:
    """Once training goes on, a write to the weights is no sign of a load."""
    if not loading.is_being_loaded(owner):
        receive(owner)
        _wait_for_next_load(owner)
        _watched.pop(owner.module, None)


def _wait_for_next_load(owner: Owner) -> None:
    links = _watched.get(owner.module, {})
    for link, delivery in links.items():
        if delivery is not None:
            delivery.relink(link)
        links[link] = None
        link.forget_writes()
    expecting.discard(owner.module)
    owner.await_pass(_REASON, False)
