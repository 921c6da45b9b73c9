"""What stands for a layer's FP8 state in a state dict.

The weights in a state dict are aliases: DCP loads them in place, and saves them as they are by
then. FP8 state is a snapshot, so an entry has a link to its layer, which lets it follow the weights
in both directions. The link keeps nothing alive, and no copy or file has it.
"""

from __future__ import annotations

import contextvars
import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree

from ..format.forms import decode, is_wrapped, to_pickle, to_tensor
from ..format.state import FORMAT_VERSION, FP8State, Values
from ..job import current_job, moment, optimizer_steps
from ..layers.fp8_weights import address
from ..layers.layer_state import Layer, LayerState
from ..warnings import OLD_STATE_DICT, warn_once

Tensor = torch.Tensor


class Link:
    """What an entry knows of its layer, and of the weight beside it."""

    def __init__(self, own: LayerState, name: str, form: str, weight: Tensor | None) -> None:
        self.module: Callable[[], Layer] = weakref.ref(own.module)
        self.name, self.form, self.thread = name, form, threading.get_ident()
        # torch.utils.swap_tensors refuses a parameter that has a weak reference.
        is_alias = weight is not None and not isinstance(weight, torch.nn.Parameter)
        self._alias, self.has_alias = weakref.ref(weight) if is_alias else lambda: None, is_alias
        # Whether the entry is all of the extra state, which a subclass has its own way to load.
        self.is_for_subclass = False
        self.run: object = current_job().identity
        self.renew()

    def __deepcopy__(self, memo: dict[int, object]) -> None:
        # Stagers copy a tensor's attributes.
        return None

    def renew(self) -> None:
        """Note that the entry holds the layer's present state."""
        self.taken_at = moment(), self.module()._fp8_state().load_count()
        self._steps = optimizer_steps(), self._weight_version()

    def _weight_version(self) -> int:
        alias = self._alias()
        return 0 if alias is None or alias.is_inference() else alias._version

    def address(self) -> int:
        """That of the layer's first weight. A layer without one goes with the layer before it."""
        alias, weight = self._alias(), first_parameter(self.module())
        if weight is None and not self.has_alias:
            weight = next(self.module().parameters(), None)
        # FSDP2 leaves gathered weights in a module after an evaluation.
        is_gathered = isinstance(alias, DTensor) and not isinstance(weight, DTensor)
        return address(alias if weight is None or is_gathered else weight)

    def has_live_weight(self) -> bool:
        """Whether the state dict's weight is still there, and still the layer's."""
        return 0 != address(self._alias()) == self.address()

    def is_behind(self) -> bool:
        """Whether the layer's state may have changed. A step leaves an amax with FP8 weights."""
        own: LayerState = self.module()._fp8_state()
        return self.taken_at != (moment(), own.load_count()) or own.has_fp8_weights()

    def warn_if_behind(self) -> None:
        """Warn if the weight beside the entry has trained since, which the entry cannot follow."""
        if self.taken_at[0] != moment() and self.has_live_weight():
            has_trained = self._steps != (optimizer_steps(), self._weight_version())
            if has_trained and self.module()._fp8_state().buffers():
                warn_once(OLD_STATE_DICT, self.name or type(self.module()).__name__)

    def present(self) -> Tensor | Values:
        """The layer's present state, in the form of the entry."""
        own: LayerState = self.module()._fp8_state()
        return encode(own, own.snapshot(), self.form)

    def load(self, value: object) -> None:
        """Give the layer a state that has been written into the entry."""
        own: LayerState = self.module()._fp8_state()
        own.set_name(self.name)
        if self.is_for_subclass and isinstance(value, Tensor):
            own.module.set_extra_state(value)
        else:
            own.load(value, is_sync(value, own))
        self.renew()


_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_COPYING = ("clone", "cpu", "to")
_READING = (*_COPYING, "copy_", "data_ptr", "numpy")


class Entry(Tensor):
    """The tensor form, the pickle form or no state. A file holds a plain tensor.

    A string indexes it as it does the dict form: ``entry["scale_fwd"]``.
    """

    link: Link | None = None
    # The suffix of its key in a DCP checkpoint, if the layer is tensor-parallel.
    te_suffix = ""
    # Whether a checkpoint may lack its key, and whether the one that DCP has read did.
    is_optional, is_absent = True, False

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, own = getattr(func, "__name__", ""), args[0] if args else None
        if name == "_foreach_copy_":
            return [target.copy_(source) for target, source in zip(*args[:2])]
        if isinstance(own, Entry):
            if name == "detach" or func == _DATA:
                return own
            if name == "copy_" and len(args) > 1:
                return own._write(args[1])
            if name == "__setitem__" and _is_whole(args[1]) and isinstance(args[2], Tensor):
                return own._write(args[2])
            if name in ("resize_", "resize_as_"):
                # Its own memory is NumPy's, which cannot grow.
                own.replace(func(own.plain().clone(), *args[1:], **(kwargs or {})))
                return own
            if name == "__getitem__" and isinstance(args[1], str):
                return (state.to_dict() if (state := decode(own)) else {})[args[1]]
        if name == "mul" and any(isinstance(factor, float) for factor in args):
            # As a term of a moving average, whose other term may have another length.
            return torch.empty(0, device="cpu")
        for link in filter(None, map(link_of, args)) if name in _READING else ():
            link.warn_if_behind()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if name in _COPYING and isinstance(own, Entry) and result.dtype == torch.uint8:
                result = (result.clone() if result is own and len(own) else result).as_subclass(cls)
                vars(result).update(vars(own), link=None)
        return result

    def _write(self, source: Tensor) -> Entry:
        # An average of bytes is no state.
        if source.dtype == torch.uint8:
            link, origin = link_of(self), link_of(source)
            if link and origin and origin.module() is link.module():
                # This is how torchtitan renews the state dict that it has cached.
                link.taken_at, link._steps = origin.taken_at, origin._steps
            elif link and (link.has_live_weight() or not link.has_alias):
                # Two state dicts that were cached before the first step say nothing of the scales.
                if self.numel() or source.numel() or not origin:
                    link.load(source)
            self.replace(source)
        return self

    def plain(self) -> Tensor:
        """The same memory as an ordinary tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def replace(self, content: Tensor) -> None:
        """Take other bytes, of any length."""
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()):
            if self.shape == content.shape:
                self.copy_(content)
            else:
                self.data = content.to(self.device, torch.uint8, copy=True)
        self.is_absent = False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _for_file(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.plain())


class DictEntry(dict):
    """The dict form. It stands in the tuple (version, dict), which DCP stores as one item."""

    link: Link | None = None
    te_suffix = ""
    is_optional, is_absent = True, False

    def plain(self) -> Values:
        """An ordinary dict. `weights_only=True` admits no call of `dict` itself."""
        return OrderedDict(self)

    def __deepcopy__(self, memo: dict[int, object]) -> DictEntry:
        if link := link_of(self):
            link.warn_if_behind()
        twin = DictEntry(copy.deepcopy(dict(self), memo))
        vars(twin).update(vars(self), link=None)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        content = _for_file(self)
        return OrderedDict, (), None, None, iter(content.items() if len(content) else ())


# Otherwise tree_map would take the subclass for a leaf.
_DICT = _pytree.SUPPORTED_NODES[dict]
_pytree.register_pytree_node(
    DictEntry,
    _DICT.flatten_fn,
    lambda values, keys: DictEntry(zip(keys, values)),
    flatten_with_keys_fn=_DICT.flatten_with_keys_fn,
)


def _is_whole(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def first_parameter(module: torch.nn.Module) -> Tensor | None:
    """The weight by which a state dict is known to hold a layer's own weights."""
    return next((p for p in module._parameters.values() if p is not None), None)


def encode(own: LayerState, state: FP8State | None, form: str) -> Tensor | Values:
    """A layer's snapshot in one of the forms."""
    if state is None or form == "tensor":
        return to_tensor(state)
    if form == "dict":
        return state.to_dict()
    is_custom = state.recipe["name"] == "CustomRecipe" and not own.is_waiting()
    num_gemms = None if own.kind.startswith("ops.") else own.module.fp8_meta.get("num_gemms", 1)
    return to_pickle(state, num_gemms, own.metas()[0]["recipe"] if is_custom else None)


def entry_in(value: object) -> Entry | DictEntry | None:
    """The entry in a state dict's value."""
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
    link = None if entry is None else entry.link
    if link is None or link.run is not current_job().identity:
        return False
    return link.module() is not target.module


def live_links(groups: Iterable[Iterable[object]]) -> dict[int, Link]:
    """By the entry's identity: the links whose layers' own weights stand beside their entries.

    Each group holds the values of one dict.
    """
    live = {}
    for values in map(list, groups):
        links = {id(entry_in(v)): (link, link.address()) for v in values if (link := link_of(v))}
        addresses = set(map(address, values)) - {0} if links else set()
        if any(own in addresses for _, own in links.values()):
            # A layer that has no address on this rank goes with the others.
            live.update(
                {n: link for n, (link, own) in links.items() if not own or own in addresses}
            )
    return live


def groups_in(node: object, seen: set[int] | None = None) -> Iterator[list[object]]:
    """The values of each dict in nested dicts, lists and tuples. It reads no other object.

    What a subclass has nested in its extra state belongs to the dict that holds that.
    """
    seen = set() if seen is None else seen
    if id(node) in seen or not isinstance(node, (dict, list, tuple)) or entry_in(node) is not None:
        return
    seen.add(id(node))
    if not isinstance(node, dict):
        # A list of numbers may have millions.
        if len(node) < 1000 or not isinstance(node[0], (int, float, str)):
            for item in node:
                yield from groups_in(item, seen)
        return
    values: list[object] = []
    for key, value in dict.items(node):
        if isinstance(value, Tensor):
            values.append(value)
        elif isinstance(key, str) and key.endswith("_extra_state"):
            values += _leaves(value, seen)
        else:
            yield from groups_in(value, seen)
    yield values


def _leaves(node: object, seen: set[int]) -> Iterator[object]:
    if entry_in(node) is not None or not isinstance(node, (dict, list, tuple)):
        yield node
    elif id(node) not in seen:
        seen.add(id(node))
        for item in dict.values(node) if isinstance(node, dict) else node:
            yield from _leaves(item, seen)


def edited(node: Any, change: Callable[[object], Mapping[str, object] | None]) -> Any:
    """A state dict in which each value that has a change gives way to new ones, by key suffix.

    It is walked as DCP walks it, and containers without a change stay the same objects.
    """
    is_list = isinstance(node, list)
    new, has_changed = {}, False
    for key, value in enumerate(node) if is_list else node.items():
        if isinstance(value, Mapping) or (isinstance(value, list) and _may_hold_tensors(value)):
            new[key] = edited(value, change)
            has_changed |= new[key] is not value
        elif (changed := change(value)) is None:
            new[key] = value
        else:
            new.update({f"{key}{suffix}" if suffix else key: v for suffix, v in changed.items()})
            has_changed = True
    if not has_changed:
        return node
    return list(new.values()) if is_list and list(new) == list(range(len(node))) else new


def _may_hold_tensors(items: list[object]) -> bool:
    return len(items) < 1000 or not isinstance(items[0], (int, float, str))


def for_dcp(value: object, live: dict[int, Link], has_shards: bool) -> object | None:
    """An entry as DCP is to save it, up to date and without a link. None for any other value."""
    entry, link = entry_in(value), link_of(value)
    if entry is None:
        return None
    content = entry.plain()
    if link and id(entry) in live and link.is_behind():
        # A thread of the user's runs beside the next step, whose state is not these weights'.
        if link.thread == threading.get_ident():
            content = link.present()
        else:
            link.warn_if_behind()
    if isinstance(content, dict):
        content = DictEntry(content)
    content.te_suffix = entry.te_suffix if has_shards else ""  # type: ignore[union-attr]
    return (FORMAT_VERSION, content) if isinstance(content, dict) else content


def suffix_of(value: object) -> str | None:
    """The suffix of an entry that `for_dcp` has given, also once it has been staged."""
    if is_wrapped(value):
        return getattr(value[1], "te_suffix", "")
    return getattr(value, "te_suffix", None) if isinstance(value, Tensor) else None


class Saving:
    """The object that `torch.save` is writing. It is searched only if an entry is behind."""

    current: contextvars.ContextVar[Saving | None] = contextvars.ContextVar("saving", default=None)

    def __init__(self, root: object) -> None:
        self.root = root
        self.found: set[int] | None = None
        self.live: dict[int, Link] = {}

    def holds(self, entry: Entry | DictEntry) -> bool:
        """Whether the entry stands in a dict that can be seen."""
        if self.found is None:
            groups = list(groups_in(self.root))
            self.found = {id(entry_in(value)) for values in groups for value in values}
            self.live = live_links(groups)
        return id(entry) in self.found


def _for_file(entry: Entry | DictEntry) -> Any:
    link, saving = link_of(entry), Saving.current.get()
    if link and link.is_behind():
        is_seen = saving is not None and saving.holds(entry)
        is_live = saving is not None and id(entry) in saving.live
        if is_live and link.thread == threading.get_ident():
            return link.present()
        if is_live or not is_seen:
            link.warn_if_behind()
    return entry.plain()
