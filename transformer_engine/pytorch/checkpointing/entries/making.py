"""Put a module's state into a state dict as an entry, which DCP can load at any size."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...export import is_in_onnx_export_mode
from ..forms.codec import is_native, is_wrapped
from ..forms.switch import chosen_format
from ..forms.tensor_form import to_tensor
from ..hooks import After
from ..modules.lifecycle import Phase
from ..modules.loading import ModuleLoad, before_state
from ..modules.owner import Owner
from ..state import FP8State
from .dict_entry import DictEntry, wrap
from .tensor_entry import MissingEntry, TensorEntry

Entry = DictEntry | TensorEntry
Path = tuple[Any, ...]

after_entry = After()  # (owner, entry, state dict, prefix), if the module may ever have state


def make_entry(owner: Owner, state_dict: dict[str, Any], prefix: str) -> None:
    """Called when the module has put its state into a state dict."""
    key = f"{prefix}_extra_state"
    value: Any = state_dict.get(key)
    # Only a tensor can take any checkpoint, and a fresh model's state dict is there to be loaded.
    if is_native(value) and owner.phase is Phase.FRESH and chosen_format() is None:
        value = to_tensor(FP8State.from_dict(value))
    if is_native(value):
        state_dict[key] = wrap(value)
        entry = state_dict[key][1]
    elif is_bytes(value) and not is_in_onnx_export_mode():
        entry = state_dict[key] = value.as_subclass(TensorEntry)
    else:
        return
    if owner.delayed_slot_counts():
        after_entry.run(owner, entry, state_dict, prefix)


def is_bytes(value: Any) -> bool:
    """Whether a value is a plain tensor of bytes."""
    is_plain = type(value) is torch.Tensor  # pylint: disable=unidiomatic-typecheck
    return is_plain and value.dtype == torch.uint8 and value.dim() == 1


def entry_in(value: Any) -> Entry | None:
    """The entry in a state dict's value."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], DictEntry):
        return value[1]
    return value if isinstance(value, Entry) else None


def leaves(value: Any, path: Path = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Every value in nested containers, with its true keys, which DCP turns into strings."""
    is_state = entry_in(value) is not None or is_wrapped(value)
    if is_state or not isinstance(value, (Mapping, list, tuple)):
        yield path, value
    elif id(value) not in outer:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*path, key), (*outer, id(value)))


@before_state.add
def _notice_missing_key(load: ModuleLoad) -> None:
    if isinstance(load.value, MissingEntry):
        load.has_value = False
