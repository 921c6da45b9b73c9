"""Find values that are not finite, about as fast as memory can be read."""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from ..content.blocks import read_blocks
from ..content.tensors import LazyTensor, as_bits

# In these dtypes, a value is not finite if its bits without the sign are at least this number.
_FIRST_NON_FINITE = {
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
# These have no value that is not finite, and PyTorch cannot convert them.
_ALWAYS_FINITE = ("torch.float4_e2m1fn_x2",)
_BLOCK_VALUES = 2**20


def may_be_non_finite(data: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether some bytes hold an infinity or a NaN, when they are read as a dtype."""
    values = data[: len(data) - len(data) % dtype.itemsize].view(dtype)
    if len(values) == 0 or str(dtype) in _ALWAYS_FINITE:
        return False
    if dtype in _FIRST_NON_FINITE:
        bits = as_bits(values).numpy()
        sign = 1 << (8 * dtype.itemsize - 1)
        # As signed integers the positive values are the largest, and as unsigned the negative.
        positive = int(np.max(bits.view(f"i{dtype.itemsize}")))
        negative = int(np.max(bits.view(f"u{dtype.itemsize}"))) - sign
        return max(positive, negative) >= _FIRST_NON_FINITE[dtype]
    if dtype.is_floating_point or dtype.is_complex:
        return not _widened(values).isfinite().all()
    return False


@dataclasses.dataclass
class Counts:
    """How many values of a tensor are of each kind."""

    nan: int = 0
    infinite: int = 0
    # Those that an attention mask is made of: zeros, and negative infinities.
    of_a_mask: int = 0


def count_non_finite(tensor: LazyTensor) -> Counts:
    """Count them exactly, which is much slower than `may_be_non_finite`."""
    counts = Counts()
    for block in read_blocks(tensor, _BLOCK_VALUES):
        values = _widened(block)
        counts.nan += int(values.isnan().sum())
        counts.infinite += int(values.isinf().sum())
        counts.of_a_mask += int(((values == 0) | (values == -torch.inf)).sum())
    return counts


def _widened(values: torch.Tensor) -> torch.Tensor:
    """PyTorch computes little in dtypes of one byte."""
    return values.float() if values.dtype.itemsize == 1 else values
