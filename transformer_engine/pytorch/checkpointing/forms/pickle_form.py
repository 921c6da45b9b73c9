"""The pickle form: a state as earlier releases save and read it."""

import dataclasses
import functools
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from ....common.recipe import Recipe
from ..recipes import build_recipe
from ..state import TENSOR_KEYS, FP8State
from .pickle_reader import FIELDS_KEY


def to_pickle(state: FP8State, custom_recipe: Recipe | None, num_gemms: int | None) -> torch.Tensor:
    """Fusible operations have no `num_gemms`, and another layout."""
    recipe = custom_recipe or build_recipe(state.recipe)
    tensors = {key: _for_pickle(tensor) for key, tensor in state.tensors.items()}
    content: dict[str, Any] = {}
    if num_gemms is None:
        for mode, keys in zip(("forward", "backward"), TENSOR_KEYS.values()):
            if keys[0] in tensors:
                content[mode] = {"recipe": recipe, "extra_fp8_variables": {}}
                content[mode].update((key, tensors[key]) for key in keys)
    else:
        limits = recipe.fp8_format.value
        extra = {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        extra.update(fp8_checkpoint=True, num_gemms=num_gemms)
        content = {"recipe": recipe, **tensors, "extra_fp8_variables": extra}
    content[FIELDS_KEY] = state.plain_values()
    return torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)


@dataclasses.dataclass
class _Call:
    """Unpickles as the result of a call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _for_pickle(tensor: torch.Tensor) -> _Call:
    """What PyTorch would pickle, without the `torch.save` that it runs for each tensor."""
    data = _storage_header(tensor.numel()) + tensor.numpy().astype("<f4", copy=False).tobytes()
    storage = _Call(torch.storage._load_from_bytes, (data,))
    layout = 0, tuple(tensor.shape), (*tensor.shape[1:], 1)
    return _Call(torch._utils._rebuild_tensor_v2, (storage, *layout, False, OrderedDict()))


@functools.cache
def _storage_header(count: int) -> bytes:
    """The bytes that come before the floats."""
    storage = torch.empty(count, dtype=torch.float32, device="cpu")._typed_storage()
    return storage.__reduce__()[1][0][: -4 * count]
