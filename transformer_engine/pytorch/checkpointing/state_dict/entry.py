"""What stands for a layer's FP8 state in a state dict.

An entry behaves as the plain tensor or dict that a file holds in its place. Beyond that it can
change its size, and it has a link to its layer.
"""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..format.forms import decode, with_checksum
from ..format.state import Values
from ..layers.fp8_weights import address
from ..layers.layer_state import LayerState
from ..layers.tensor_parallel import Split
from .link import Link
from .walker import FOR_PICKLE, Node, walk


@dataclasses.dataclass(frozen=True)
class Origin:
    """What an entry says of the layer that it came from. Copies of the entry keep it."""

    # The layer's tensor-parallel parameters, by their names.
    splits: Mapping[str, Split] = dataclasses.field(default_factory=dict)
    # Whether a checkpoint may lack the entry's key. A subclass may depend on its extra state.
    is_optional: bool = True
    # Whether the entry holds nothing that a subclass has added.
    is_only_fp8_state: bool = True

    def __deepcopy__(self, memo: dict[int, object]) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A writer may pickle a tensor with its attributes, and a file must need no class of ours.
        return OrderedDict, ()


USUAL_ORIGIN = Origin()


class Outcome(enum.Enum):
    """What the latest DCP load has made of an entry."""

    # It holds the state that was taken, or the one that has been read.
    PRESENT = enum.auto()
    # The checkpoint has no state for it.
    ABSENT = enum.auto()
    # The checkpoint has one, and the load has left it empty.
    UNREAD = enum.auto()


_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_COPYING = ("clone", "cpu", "to")
_READING = (*_COPYING, "copy_", "data_ptr", "numpy")


class Entry(Tensor):
    """The tensor form, the pickle form or no state.

    A string indexes it as it does the dict form: ``entry["scale_fwd"]``.
    """

    link: Link | None = None
    # A stager may put this attribute on a plain tensor, so its name says whose it is.
    te_origin = USUAL_ORIGIN
    outcome = Outcome.PRESENT

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        entry = args[0] if args and isinstance(args[0], Entry) else None
        if entry is not None:
            result = entry._call_as_entry(func, name, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        if name == "_foreach_copy_":
            return [target.copy_(source) for target, source in zip(*args[:2])]
        if name == "mul" and any(isinstance(factor, float) for factor in args):
            # This is a term of a moving average, whose other term may have another length.
            return torch.empty(0, device="cpu")
        if name in _READING:
            for link in filter(None, map(link_of, args)):
                link.warn_if_behind()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if entry is not None and name in _COPYING and result.dtype == torch.uint8:
                return entry._as_copy(result)
        return result

    def _call_as_entry(
        self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The result of a method that differs from a plain tensor's, or else NotImplemented."""
        if name == "detach" or func == _GET_DATA:
            return self
        if name == "copy_" and args:
            return self._write(args[0])
        if name == "__setitem__" and _is_whole(args[0]) and isinstance(args[1], Tensor):
            return self._write(args[1])
        if name in ("resize_", "resize_as_"):
            # Its memory is NumPy's, which cannot grow.
            self.replace(func(self.plain().clone(), *args, **kwargs))
            return self
        if name == "__getitem__" and isinstance(args[0], str):
            state = decode(self)
            return (state.to_dict() if state else {})[args[0]]
        return NotImplemented

    def _as_copy(self, content: Tensor) -> Entry:
        # `cpu` and `to` may return the tensor itself, which a later load would overwrite.
        if content is self and len(self):
            content = content.clone()
        twin = content.as_subclass(Entry)
        vars(twin).update(vars(self), link=None)
        return twin

    def _write(self, source: Tensor) -> Entry:
        # An average of bytes is no state.
        if source.dtype != torch.uint8:
            return self
        link = link_of(self)
        source_link = link_of(source)
        if link and source_link and source_link.module() is link.module():
            # This is how torchtitan renews the state dict that it has cached.
            link.take_age_of(source_link)
        elif link and link.may_load_layer():
            # Two state dicts that were cached before the first step say nothing of the scales.
            if self.numel() or source.numel() or not source_link:
                link.load(source, is_sync(source, link.module()._fp8_state()))
        self.replace(source)
        return self

    def plain(self) -> Tensor:
        """The same memory as an ordinary tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def replace(self, content: Tensor) -> None:
        """Take other bytes, of any length. The layer is not told."""
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()):
            if self.shape == content.shape:
                self.copy_(content)
            else:
                self.data = content.to(self.device, torch.uint8, copy=True)
        self.outcome = Outcome.PRESENT

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _for_file(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.plain())


class DictEntry(dict):
    """The dict form. It stands in the tuple (version, dict), which DCP stores as one item."""

    link: Link | None = None
    te_origin = USUAL_ORIGIN
    outcome = Outcome.PRESENT

    def plain(self) -> Values:
        """An ordinary dict. `weights_only=True` admits no call of `dict` itself."""
        return OrderedDict(self)

    def replace(self, content: Values) -> None:
        """Take other items. The layer is not told."""
        self.clear()
        self.update(content)
        self.outcome = Outcome.PRESENT

    def __deepcopy__(self, memo: dict[int, object]) -> DictEntry:
        if link := link_of(self):
            link.warn_if_behind()
        twin = DictEntry(copy.deepcopy(dict(self), memo))
        vars(twin).update(vars(self), link=None)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        content = _for_file(self)
        # A layer that has lost its state since gives an empty tensor.
        items = with_checksum(content).items() if len(content) else ()
        return OrderedDict, (), None, None, iter(items)


def _is_whole(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def entry_in(value: object) -> Entry | DictEntry | None:
    """The entry in a state dict's value, if there is one."""
    if isinstance(value, tuple) and len(value) == 2:
        value = value[1]
    return value if isinstance(value, (Entry, DictEntry)) else None


def link_of(value: object) -> Link | None:
    """The link of a state dict's value, if it has one and its layer is alive."""
    entry = entry_in(value)
    link = None if entry is None else entry.link
    return link if link is not None and link.module() is not None else None


def is_sync(value: object, target: LayerState) -> bool:
    """Whether a value comes straight from another layer in this run, and not from a checkpoint."""
    entry = entry_in(value)
    return entry is not None and entry.link is not None and entry.link.is_from_another_layer(target)


def live_links(nodes: Iterable[Node]) -> dict[int, Link]:
    """The links whose layers' own weights stand in the same dict as their entries.

    Those are the entries that follow their layers. The result has them by the entry's `id`.
    """
    values_by_dict: dict[Node, list[object]] = {}
    for node in nodes:
        values_by_dict.setdefault(node.owner or node, []).extend(node.leaves.values())
    live: dict[int, Link] = {}
    for values in values_by_dict.values():
        live.update(_live_links_among(values))
    return live


def _live_links_among(values: list[object]) -> dict[int, Link]:
    links = {id(entry_in(value)): link for value in values if (link := link_of(value))}
    if not links:
        return {}
    present = set(map(address, values)) - {0}
    addresses = {identity: link.address() for identity, link in links.items()}
    if present.isdisjoint(addresses.values()):
        return {}
    # A layer that has no address on this rank goes with the others.
    present.add(0)
    return {identity: link for identity, link in links.items() if addresses[identity] in present}


class FileInProgress:
    """The object that `torch.save` is writing. It is searched only for entries that are behind."""

    current: contextvars.ContextVar[FileInProgress | None]
    current = contextvars.ContextVar("file_in_progress", default=None)

    def __init__(self, root: object) -> None:
        self._unvisited = walk(root, FOR_PICKLE)
        self._nodes: dict[int, Node] = {}
        self._live_links_in = functools.cache(_live_links_around)

    def find(self, entry: Entry | DictEntry) -> Node | None:
        """The container of an entry, unless it is hidden in an object that we do not read."""
        while id(entry) not in self._nodes:
            node = next(self._unvisited, None)
            if node is None:
                return None
            for leaf in node.leaves.values():
                self._nodes.setdefault(id(entry_in(leaf)), node)
        return self._nodes[id(entry)]

    def has_weights_of(self, entry: Entry | DictEntry) -> bool:
        """Whether the file gets the live weights of the entry's layer beside the entry."""
        node = self.find(entry)
        return node is not None and id(entry) in self._live_links_in(node)


def _live_links_around(node: Node) -> dict[int, Link]:
    return live_links([node.owner, node] if node.owner else [node])


def _for_file(entry: Entry | DictEntry) -> Any:
    """What is pickled in an entry's place: the state that belongs to the weights beside it."""
    link = link_of(entry)
    if link is None or not link.is_behind():
        return entry.plain()
    file = FileInProgress.current.get()
    has_live_weights = file is not None and file.has_weights_of(entry)
    if has_live_weights and link.can_catch_up():
        return link.present()
    # Beside copies of the weights, the state of the earlier moment is the right one.
    if has_live_weights or file is None or file.find(entry) is None:
        link.warn_if_behind()
    return entry.plain()
