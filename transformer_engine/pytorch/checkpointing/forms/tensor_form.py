"""The tensor form: a magic number, a JSON header, and the raw floats, as bytes."""

import json
import operator

import numpy as np
import torch

from ..state import TENSOR_KEYS, FP8State
from ..validation import check_version, damaged, validate

# No pickle starts with a zero byte.
TENSOR_MAGIC = b"\0TEFP8\r\n"
# Fixed, so that a module's tensor has the same length in every checkpoint.
_HEADER_BYTES = 640
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def to_tensor(state: FP8State) -> torch.Tensor:
    """Encode a state."""
    tensors = state.tensors
    shapes = {name: tensors[key].shape for name, (_, key) in TENSOR_KEYS.items() if key in tensors}
    header = _to_json({**state.plain_values(), "shapes": shapes}).encode().ljust(_HEADER_BYTES - 1)
    floats = [np.ascontiguousarray(tensor.numpy(), "<f4") for tensor in tensors.values()]
    data = bytearray().join([TENSOR_MAGIC, header, b"\n", *floats])
    return torch.frombuffer(data, dtype=torch.uint8)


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
