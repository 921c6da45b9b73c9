"""The tensor form: a magic number, a JSON header, and the raw floats, as bytes."""

import functools
import json
import operator
from typing import Any

import numpy as np
import torch

from ..state import TENSOR_KEYS, FP8State
from ..validation import check_version, damaged, validate

# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# Fixed, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640


def to_tensor(state: FP8State) -> torch.Tensor:
    """Encode a state."""
    tensors, values = state.tensors, state.plain_values()
    values["recipe"] = tuple(state.recipe.items())
    shapes = [
        (name, tensors[key].shape) for name, (_, key) in TENSOR_KEYS.items() if key in tensors
    ]
    floats = [np.ascontiguousarray(tensor.numpy(), "<f4") for tensor in tensors.values()]
    data = bytearray().join([_header(**values, shapes=tuple(shapes)), *floats])
    return torch.frombuffer(data, dtype=torch.uint8)


# Most modules of a model have the same one.
@functools.lru_cache(typed=True)
def _header(**values: Any) -> bytes:
    values.update(recipe=dict(values["recipe"]), shapes=dict(values["shapes"]))
    text = json.dumps(values, separators=(",", ":"))
    return TENSOR_MAGIC + text.encode().ljust(_HEADER_BYTES - 1) + b"\n"


def is_tensor_form(tensor: torch.Tensor) -> bool:
    """Whether a byte tensor starts as the tensor form does."""
    return bytes(tensor[: len(TENSOR_MAGIC)].tolist()) == TENSOR_MAGIC


def from_bytes(data: bytes) -> FP8State:
    """Decode and check a state."""
    try:
        end = data.index(b"\n", len(TENSOR_MAGIC), 16 * _HEADER_BYTES)
        saved = json.loads(data[len(TENSOR_MAGIC) : end].decode().rstrip())
        check_version(saved["version"])
        rest = np.frombuffer(data, dtype="<f4", offset=end + 1).astype(np.float32)
        for direction, shape in saved.pop("shapes").items():
            length, slots = map(operator.index, shape)
            end = slots + slots * length
            scale, history, rest = rest[:slots], rest[slots:end], rest[end:]
            scale_key, history_key = TENSOR_KEYS[direction]
            saved[scale_key] = torch.from_numpy(scale)
            saved[history_key] = torch.from_numpy(history.reshape(length, slots))
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise damaged("its bytes are truncated, or do not match their header") from e
    if rest.size:
        raise damaged("it has more bytes than its header declares")
    return validate(saved)
