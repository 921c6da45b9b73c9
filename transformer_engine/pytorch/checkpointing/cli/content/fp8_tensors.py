"""Dequantize saved FP8 weights in plain PyTorch, as Transformer Engine's kernels need a GPU.

Each class of weight pickles as a call, whose arguments `parse` takes apart.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from ...format.unpickling import Record

_PACKAGE = "transformer_engine.pytorch.tensor."


def _reconstructors(module: str, name: str) -> tuple[str, str]:
    """Today's function, and the method of earlier releases, which has the same arguments."""
    return (
        f"{_PACKAGE}{module}._make_{module}_in_reduce_ex",
        f"{_PACKAGE}{module}.{name}._make_in_reduce_ex",
    )


PER_TENSOR = _reconstructors("float8_tensor", "Float8Tensor")
_BLOCKWISE = _reconstructors("float8_blockwise_tensor", "Float8BlockwiseQTensor")
_MXFP8 = _reconstructors("mxfp8_tensor", "MXFP8Tensor")
# An enum member is pickled by its value or by its name, depending on Python's version.
_FP8_DTYPES: dict[object, torch.dtype] = {
    **dict.fromkeys((7, "kFloat8E4M3"), torch.float8_e4m3fn),
    **dict.fromkeys((8, "kFloat8E5M2"), torch.float8_e5m2),
}
# So many values are held in FP32 at a time.
_STEP = 2**20


class Unsupported(ValueError):
    """A tensor cannot be made a plain one. The message goes after the tensor's name."""

    def __init__(self, kind: str) -> None:
        super().__init__(
            f"is {kind}, which this command cannot turn into a plain tensor. Load it with the"
            " library that saved it, and save it dequantized and whole."
        )


@dataclasses.dataclass
class Weight:
    """A saved FP8 weight. `data` and `scales` are records of tensors."""

    shape: tuple[int, ...]
    dtype: type[Record]
    fp8_dtype: torch.dtype
    data: object
    scales: object
    # The rows and columns of `data` that share a scale. None if all of it does.
    block: tuple[int, int] | None = None
    # Whether `data` has the last dimension first.
    is_transposed: bool = False
    are_scales_transposed: bool = False

    def dequantize(
        self, data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """The values, given the loaded data and scales. It rounds once, as the kernels do."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype)
        last = self.shape[-1] if self.shape else 1
        matrix = data.reshape((last, -1) if self.is_transposed else (-1, last))
        rows, columns = matrix.shape
        height, width = self.block or matrix.shape
        scales = self._as_matrix(scales)
        # Indexing leaves out the padding of the scales.
        column_blocks = torch.arange(columns) // width
        result = torch.empty(rows, columns, dtype=dtype)
        for some_rows in torch.arange(rows).split(math.ceil(_STEP / columns)):
            factors = scales[some_rows // height][:, column_blocks]
            values = matrix[some_rows].view(self.fp8_dtype).float()
            result[some_rows] = (values * factors).to(dtype)
        return (result.T if self.is_transposed else result).reshape(self.shape)

    def _as_matrix(self, scales: torch.Tensor) -> torch.Tensor:
        """The factor of each block, laid out as the blocks are."""
        if self.block is None:
            return scales.reshape(1, 1)
        if scales.dtype == torch.uint8:
            # MXFP8's scales are bare exponents.
            scales = scales.view(torch.float8_e8m0fnu).float()
        return scales.T if self.are_scales_transposed else scales


def class_name(record: Record) -> str:
    """The class of a tensor subclass, or else the function that builds the tensor."""
    if record.name.startswith("torch._utils._rebuild_parameter"):
        return class_name(record.arguments[0])
    if record.name.endswith("from_type_v2"):
        return record.arguments[1].name
    return record.name


def is_quantized(value: object) -> bool:
    """Whether a value is the record of one of Transformer Engine's own classes of tensor."""
    if not isinstance(value, Record):
        return False
    name = class_name(value)
    is_ours = name.startswith((_PACKAGE, "transformer_engine.pytorch.float8_tensor."))
    return is_ours and not name.endswith("Quantizer")


def parse(record: Record) -> Weight:
    """The FP8 weight in a record. Raises `Unsupported` for other records and other layouts."""
    # Later releases have added arguments at the end.
    arguments: tuple[Any, ...] = (*record.arguments, None, None)
    if record.name in PER_TENSOR:
        return _parse_per_tensor(arguments)
    if record.name in _BLOCKWISE:
        return _parse_blockwise(arguments)
    if record.name in _MXFP8:
        return _parse_mxfp8(arguments)
    name = class_name(record)
    raise Unsupported("an NVFP4Tensor" if ".nvfp4_tensor." in name else f"a {name}")


def _parse_per_tensor(arguments: tuple[Any, ...]) -> Weight:
    data, fp8_dtype, scale, dtype, shape, transpose = arguments[:6]
    weight = Weight(_shape(shape), dtype, _fp8_dtype(fp8_dtype), data, scale)
    if data is None:
        weight.data = transpose
        weight.is_transposed = True
    return weight


def _parse_blockwise(arguments: tuple[Any, ...]) -> Weight:
    shape, data, scales, columnwise, columnwise_scales, fp8_dtype, dtype = arguments[:7]
    is_2d, data_format = arguments[8:10]
    if data_format is not None and _member(data_format) not in (0, "GEMM_READY"):
        raise Unsupported("a block-scaled tensor in the compact format")
    weight = Weight(_shape(shape), dtype, _fp8_dtype(fp8_dtype), data, scales)
    weight.block = (128, 128) if is_2d else (1, 128)
    weight.are_scales_transposed = not is_2d
    if data is None:
        weight.data = columnwise
        weight.scales = columnwise_scales
        weight.is_transposed = True
    return weight


def _parse_mxfp8(arguments: tuple[Any, ...]) -> Weight:
    data, scales, columnwise, columnwise_scales, fp8_dtype, dtype, shape = arguments[:7]
    is_swizzled = arguments[8]
    if is_swizzled:
        raise Unsupported("an MXFP8 tensor with swizzled scales")
    weight = Weight(_shape(shape), dtype, _fp8_dtype(fp8_dtype), data, scales, block=(1, 32))
    if data is None:
        weight.data = columnwise
        weight.scales = columnwise_scales
        weight.block = (32, 1)
    return weight


def _shape(size: Record | tuple[int, ...] | list[int] | None) -> tuple[int, ...]:
    if size is None:
        raise Unsupported("an FP8 tensor from a release that did not save its shape")
    return tuple(size.arguments[0] if isinstance(size, Record) else size)


def _member(member: Record | type[Record]) -> object:
    """The value or name of an enum's member. pybind11 keeps the value as the object's state."""
    if isinstance(member, Record):
        return member.arguments[0] if member.arguments else member.state
    return member.name.rpartition(".")[2]


def _fp8_dtype(member: Record | type[Record]) -> torch.dtype:
    value = _member(member)
    if value not in _FP8_DTYPES:
        raise Unsupported(f"a tensor whose DType is {value}, by another release's numbering")
    return _FP8_DTYPES[value]
