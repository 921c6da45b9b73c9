"""Quantize and dequantize the block-scaled formats in PyTorch, in the layouts of the real kernels.

The buffers' shapes come from Transformer Engine's quantizers, and NVFP4's bytes from its reference
quantizer. Nothing here uses the package's own description of the formats, which it serves to test.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformer_engine.pytorch as te
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.custom_recipes import reference_nvfp4
from transformer_engine.pytorch.custom_recipes.reference_utils import Fp4Formats

QUANTIZERS = (te.Float8BlockQuantizer, te.MXFP8Quantizer, te.NVFP4Quantizer)
STORAGES = (te.Float8BlockwiseQTensorStorage, te.MXFP8TensorStorage, te.NVFP4TensorStorage)
# The largest FP4 value, times the largest block scale.
NVFP4_RANGE = 6 * 448


def empty(quantizer, shape, dtype, device):
    description = quantizer.create_metadata(shape, dtype=dtype)
    if "with_gemm_swizzled_scales" in description["nontensor_kwargs"]:
        description["nontensor_kwargs"]["with_gemm_swizzled_scales"] = False
    buffers = quantizer.alloc_tensors(shape, device=device)
    for buffer in buffers.values():
        # The real ones are uninitialised, so nothing may depend on their padding.
        buffer.random_(1, 100, generator=torch.Generator().manual_seed(id(buffer)))
    return description["cls"].__tensor_unflatten__(buffers, description, shape, None)


def _matrix(values):
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _spread(scales, block, shape):
    """One scale for each value."""
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scales[: shape[0], : shape[1]]


def _block_amaxes(matrix, block):
    padded = F.pad(matrix.abs(), (0, -matrix.size(1) % block[1], 0, -matrix.size(0) % block[0]))
    return F.max_pool2d(padded[None], block)[0]


def _fp8_bytes(matrix, scales, block, dtype):
    limit = torch.finfo(dtype).max
    scaled = matrix * _spread(scales, block, matrix.shape)
    return scaled.clamp(-limit, limit).to(dtype).view(torch.uint8)


def _block_scaled(matrix, quantizer, columnwise):
    dtype = TE_DType_To_Torch[quantizer.dtype]
    matrix = matrix.T if columnwise else matrix
    is_2d = quantizer.block_scaling_dim == 2
    block = (128, 128) if is_2d else (1, 128)
    amaxes = _block_amaxes(matrix, block).clamp(min=quantizer.amax_epsilon)
    scales = torch.where(amaxes > 0, torch.full_like(amaxes, torch.finfo(dtype).max) / amaxes, 1)
    if quantizer.force_pow_2_scales:
        scales = scales / scales.frexp().mantissa / 2
    inverses = scales.reciprocal()
    return _fp8_bytes(matrix, scales, block, dtype), inverses if is_2d else inverses.T


def _mxfp8(matrix, quantizer, columnwise):
    dtype = TE_DType_To_Torch[quantizer.dtype]
    block = (32, 1) if columnwise else (1, 32)
    amaxes = _block_amaxes(matrix, block)
    exponents = (amaxes / torch.finfo(dtype).max).log2().ceil().clamp(-127, 127)
    return _fp8_bytes(matrix, (-exponents).exp2(), block, dtype), (exponents + 127).to(torch.uint8)


def _nvfp4(matrix, quantizer, columnwise, amax):
    data, scales = reference_nvfp4.NVFP4QuantizerRef(Fp4Formats.E2M1)._quantize_blockwise_reference(
        (matrix.T if columnwise else matrix).contiguous(),
        amax,
        16,
        16 if quantizer.with_2d_quantization else 1,
        pow_2_scales=False,
        eps=0.0,
    )
    return data, scales.view(torch.uint8)


def quantize(values, quantizer, output):
    matrix = _matrix(values)
    amax = matrix.abs().max().reshape(1)
    if getattr(quantizer, "with_amax_reduction", False):
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    new = quantizer.alloc_tensors(values.shape, device="cpu")
    for name in ("data", "scale_inv"):
        for way in ("rowwise", "columnwise"):
            attribute = f"_{way}_{name}"
            if attribute not in new or getattr(output, attribute) is None:
                setattr(output, attribute, new.get(attribute))
    for way, is_used in quantizer.get_usages().items():
        if not is_used:
            continue
        columnwise = way == "columnwise"
        if isinstance(quantizer, te.NVFP4Quantizer):
            data, scales = _nvfp4(matrix, quantizer, columnwise, amax)
            getattr(output, f"_amax_{way}").copy_(amax)
        elif isinstance(quantizer, te.MXFP8Quantizer):
            data, scales = _mxfp8(matrix, quantizer, columnwise)
        else:
            data, scales = _block_scaled(matrix, quantizer, columnwise)
        buffer = getattr(output, f"_{way}_data")
        buffer.data.copy_(data.reshape(buffer.shape))
        getattr(output, f"_{way}_scale_inv").data[: scales.size(0), : scales.size(1)] = scales
    return output


def dequantize(tensor, columnwise=False):
    """The values in FP32, from the row-wise or the column-wise data."""
    columnwise = columnwise or tensor._rowwise_data is None
    way = "columnwise" if columnwise else "rowwise"
    data = getattr(tensor, f"_{way}_data")
    scales = getattr(tensor, f"_{way}_scale_inv")
    assert data is not None, f"The operand is missing {way} usage."
    if isinstance(tensor, te.MXFP8TensorStorage):
        matrix = _matrix(data).view(TE_DType_To_Torch[tensor._fp8_dtype]).float()
        block = (32, 1) if columnwise else (1, 32)
        factors = _spread((scales.float() - 127).exp2(), block, matrix.shape)
        return (matrix * factors).view(data.shape)
    data = data.flatten(1) if columnwise else _matrix(data)
    if isinstance(tensor, te.NVFP4TensorStorage):
        matrix = reference_nvfp4.cast_from_fp4x2(data, torch.float32)
        scales = scales.view(torch.float8_e4m3fn).float() * getattr(tensor, f"_amax_{way}")
        factors = _spread(scales / NVFP4_RANGE, (1, 16), matrix.shape)
    else:
        matrix = data.view(TE_DType_To_Torch[tensor._fp8_dtype]).float()
        if tensor._is_2D_scaled:
            factors = _spread(scales, (128, 128), matrix.shape)
        else:
            factors = _spread(scales.T, (1, 128), matrix.shape)
    values = matrix * factors
    return (values.T if columnwise else values).reshape(tensor.shape)


def nvfp4_data_transpose(data, out=None):
    values = torch.stack([data % 16, data // 16], -1).flatten(1).T
    packed = (values[:, ::2] + 16 * values[:, 1::2]).contiguous()
    return packed if out is None else out.copy_(packed)


def nvfp4_2d_scale_transpose(rowwise, columnwise, row_tiles, column_tiles):
    tiles = rowwise[: 16 * row_tiles : 16, :column_tiles]
    columnwise[: 16 * column_tiles, :row_tiles] = tiles.T.repeat_interleave(16, 0)
