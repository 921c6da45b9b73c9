"""Quantized weights in every format, whole and in shards."""

import functools

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from support import emulated_blocks

E4M3 = te.DType.kFloat8E4M3


def _current():
    return te.Float8CurrentScalingQuantizer(E4M3, device=torch.device("cuda"))


def _block(dimensions):
    return te.Float8BlockQuantizer(
        E4M3, rowwise=True, columnwise=True, block_scaling_dim=dimensions
    )


QUANTIZERS = {
    "delayed": lambda: te.Float8Quantizer(*torch.tensor([[30.0], [0]], device="cuda"), E4M3),
    "current": _current,
    "block": lambda: _block(2),
    "block_1d": lambda: _block(1),
    "mxfp8": lambda: te.MXFP8Quantizer(E4M3),
    "nvfp4": lambda: te.NVFP4Quantizer(with_2d_quantization=True),
    "identity": te.IdentityQuantizer,
    "hybrid": lambda: te.HybridQuantizer(
        rowwise_quantizer=te.MXFP8Quantizer(E4M3), columnwise_quantizer=_current()
    ),
}

ROWS_ONLY = {
    "mxfp8_rows": lambda: te.MXFP8Quantizer(E4M3, columnwise=False),
    "block_1d_rows": lambda: te.Float8BlockQuantizer(
        E4M3, rowwise=True, columnwise=False, block_scaling_dim=1
    ),
}


def values_of(rows=512, columns=256, seed=0):
    """Later rows are larger, so that each shard would find a scale of its own."""
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    return (values * torch.linspace(0.3, 3, rows)[:, None]).to("cuda", torch.bfloat16)


def both_ways(weight):
    """The values that the forward pass and the backward pass would read, in FP32."""
    weight = weight._local_tensor if isinstance(weight, DTensor) else weight
    if isinstance(weight, te.HybridQuantizedTensor):
        parts = [weight._rowwise_storage, weight._columnwise_storage]
        return torch.stack([part.dequantize(dtype=torch.float32) for part in parts])
    if isinstance(weight, emulated_blocks.STORAGES):
        return torch.stack([emulated_blocks.dequantize(weight, way) for way in (False, True)])
    rows = weight.float().detach()
    if getattr(weight, "_transpose", None) is not None and not weight._transpose_invalid:
        return torch.stack(
            [rows, weight._transpose.T.view(torch.float8_e4m3fn).float() * weight._scale_inv]
        )
    return torch.stack([rows, rows])


@functools.cache
def first_ranks(count):
    """Their mesh, and a group for DCP. Every rank of the job must ask for it."""
    return DeviceMesh("cuda", list(range(count))), dist.new_group(range(count), backend="gloo")


def sharded(make_quantizer, values, count, dimension=0, shares_scale=True):
    """This rank's DTensor of a weight on the first ranks. It is plain if there is no quantizer."""
    mesh, _ = first_ranks(count)
    shard = values.chunk(count, dimension)[dist.get_rank()].clone().contiguous()
    if make_quantizer is not None:
        quantizer = make_quantizer()
        if shares_scale and hasattr(quantizer, "with_amax_reduction"):
            quantizer.with_amax_reduction = True
            quantizer.amax_reduction_group = mesh.get_group()
        shard = quantizer(shard)
    layout = {"shape": values.shape, "stride": values.stride()}
    return DTensor.from_local(shard, mesh, [Shard(dimension)], **layout)
