"""Questions about a weight, which may be sharded, and may be stored in FP8."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ...quantized_tensor import QuantizedTensor
from ...tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer


def local(tensor: torch.Tensor) -> Any:
    """This rank's part of a tensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_quantized(tensor: Any) -> bool:
    """Whether a local tensor is stored in FP8 or FP4."""
    return isinstance(tensor, QuantizedTensor)


def has_delayed_scale(weight: Any) -> bool:
    """Whether a cast to a local tensor takes its scale from the module's FP8 state."""
    return isinstance(getattr(weight, "_quantizer", None), Float8Quantizer)


def has_current_scale(weight: Any) -> bool:
    """Whether a cast to a local tensor finds one scale for all of it."""
    return isinstance(getattr(weight, "_quantizer", None), Float8CurrentScalingQuantizer)


def address(tensor: torch.Tensor) -> int:
    """A number that a weight shares with its aliases, or 0 if it has no memory."""
    tensor = local(tensor)
    if is_quantized(tensor):
        tensor = next((data for data in tensor.get_data_tensors() if data is not None), None)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return 0
    return tensor.data_ptr()


def fp8_parameters(module: Any) -> dict[str, torch.Tensor]:
    """A module's own parameters that are stored in FP8."""
    return {name: p for name, p in module._parameters.items() if is_quantized(local(p))}


@torch.no_grad()
def sample(weight: torch.Tensor, size: int = 4096) -> torch.Tensor:
    """Enough of a local tensor's values to tell whether it has changed."""
    values = (weight.dequantize(dtype=torch.float32) if is_quantized(weight) else weight).flatten()
    return values[:: len(values) // size | 1].to(torch.float32, copy=True)
