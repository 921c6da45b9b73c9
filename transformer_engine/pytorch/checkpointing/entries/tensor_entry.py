"""A byte tensor that DCP's default planner loads in place, whatever size the saved one has."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.utils.weak import WeakIdKeyDictionary

from ..callers import frames
from ..validation import check_size

# Neither can be an attribute, as stagers copy a tensor's attributes into the checkpoint.
watchers = WeakIdKeyDictionary()
_saved_sizes = WeakIdKeyDictionary()


class TensorEntry(torch.Tensor):
    """The tensor form, the pickle form or no state, in a state dict. A file holds a plain tensor.

    To load one, DCP calls:

    1. `size`, which it compares with the saved size;
    2. `__create_chunk_list__`, for the parts to read;
    3. `__get_tensor_shard__`, for the memory to read into.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable, _types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        own = args[0] if args and isinstance(args[0], TensorEntry) else None
        watcher = None if own is None else watchers.get(own)
        with torch._C.DisableTorchFunctionSubclass():
            if watcher is not None:
                watcher.touch(own)
            result = func(*args, **(kwargs or {}))
            if func in (torch.Tensor.clone, torch.Tensor.detach):
                result = result.as_subclass(cls)
        if func is torch.Tensor.detach and watcher is not None:
            watchers[result] = watcher
        elif func is torch.Tensor.copy_ and own is not None and isinstance(args[1], TensorEntry):
            # This is how torchtitan renews the state dict that it has cached.
            watchers[own] = watchers.get(args[1])
        return result

    def plain(self) -> torch.Tensor:
        """The same memory as an ordinary tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(torch.Tensor)

    def replace(self, content: torch.Tensor) -> None:
        """Take other bytes, of any length."""
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(self.is_inference()):
            if self.numel() or content.numel():
                self.data = content.clone()

    def size(self, *args: Any, **kwargs: Any) -> Any:
        """The true size, except for DCP's test `saved_size != tensor.size()`.

        That test is the one step of a load for which DCP has no hook.
        """
        if sys._getframe(1).f_code.co_name == "create_default_local_load_plan":
            return _AnySize(self)
        return super().size(*args, **kwargs)

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        size = _saved_sizes.get(self, self.shape)
        if self in _saved_sizes and size.numel() == 0:
            # DCP has nothing to read, and makes no further call.
            self._take_saved_size()
        return [ChunkStorageMetadata(torch.Size([0] * len(size)), size)]

    def __get_tensor_shard__(self, _index: Any) -> torch.Tensor:
        if self in _saved_sizes and planner_that_reads() is not None:
            self._take_saved_size()
        return self.plain()

    def _take_saved_size(self) -> None:
        self.replace(torch.zeros(_saved_sizes.pop(self), dtype=torch.uint8, device="cpu"))
        if (watcher := watchers.get(self)) is not None:
            watcher.note_read()

    def touch(self) -> None:
        """Tell the watcher that the entry is being looked at."""
        if (watcher := watchers.get(self)) is not None:
            watcher.touch(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.touch()
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorEntry:
        return copy.deepcopy(self.plain()).as_subclass(type(self))

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self.plain())


class MissingEntry(TensorEntry):
    """Empty because the checkpoint lacks the key, and not because the module had no state."""


def missing_entry() -> torch.Tensor:
    """What stands for a key that a checkpoint lacks."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").as_subclass(MissingEntry)


def planner_that_reads() -> Any:
    """The load planner that is asking for a tensor to read into, if one is."""
    for _, frame in frames():
        if frame.f_code.co_name == "resolve_tensor" and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


class _AnySize:
    """Differs from no size, and remembers the one that it was compared with."""

    def __init__(self, tensor: TensorEntry) -> None:
        self.tensor = tensor

    def __ne__(self, saved: Any) -> bool:
        check_size(saved.numel())
        _saved_sizes[self.tensor] = saved
        return False
