"""The scales and amax histories that the kernels use, and their way to and from the CPU.

A module's four buffers share one storage, so that a save or a load moves them with one transfer.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ....common.recipe import DelayedScaling, Recipe
from ...quantization import DelayedScalingRecipeState
from ..format.state import MODES, TENSOR_KEYS, Tensors

# A module's `fp8_meta`. A fusible operation has one for each direction.
Meta = dict[str, Any]
# A module quantizes an input, a weight and an output, and two gradients.
SLOTS_PER_GEMM = {"fwd": 3, "bwd": 2}


def buffers_in(meta: Meta) -> Tensors:
    """The buffers of the recipe states in an ``fp8_meta``."""
    buffers = {}
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        recipe_state: Any = meta.get(f"scaling_{direction}")
        scale = getattr(recipe_state, "scale", None)
        if scale is not None:
            buffers[scale_key] = scale
            buffers[history_key] = recipe_state.amax_history
    return buffers


def offer_packed_buffers(meta: Meta, recipe: Recipe) -> None:
    """Called before a module first builds its recipe states, which inherit these buffers."""
    if not isinstance(recipe, DelayedScaling) or "scaling_fwd" in meta:
        return
    shapes: dict[str, Sequence[int]] = {}
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        slots = SLOTS_PER_GEMM[direction] * meta["num_gemms"]
        shapes[scale_key] = (slots,)
        shapes[history_key] = (recipe.amax_history_len, slots)
    size = sum(map(math.prod, shapes.values()))
    views = _unflatten(torch.zeros(size, dtype=torch.float32, device="cuda"), shapes)
    for direction, (scale_key, history_key) in TENSOR_KEYS.items():
        offer = DelayedScalingRecipeState(recipe, mode=MODES[direction], device="cpu")
        offer.scale = views[scale_key].fill_(1)
        offer.amax_history = views[history_key]
        meta[f"scaling_{direction}"] = offer


def synchronize(buffers: Tensors) -> None:
    """Wait for every stream, as the last or the next step may run on any of them."""
    if buffers:
        torch.cuda.synchronize(next(iter(buffers.values())).get_device())


def reset(buffers: Tensors) -> None:
    """Give buffers their initial values."""
    for buffer in buffers.values():
        buffer.fill_(1 if buffer.dim() == 1 else 0)


def copy_into(buffers: Tensors, tensors: Tensors) -> None:
    """Copy in place, as the global amax buffers and captured graphs refer to this memory.

    A history of another length is cut or padded at its end, as `adjust_amax_history_length` does.
    If the slots differ in number, as attention's do between recipes, the last ones are copied.
    """
    for key, buffer in buffers.items():
        source = tensors[key]
        if source.shape != buffer.shape:
            reset({key: buffer})
            slots = min(source.shape[-1], buffer.shape[-1])
            source = source[..., -slots:]
            buffer = buffer[..., -slots:]
            rows = min(len(source), len(buffer))
            source = source[:rows]
            buffer = buffer[:rows]
        # From ordinary host memory, this returns once the source has been read.
        buffer.copy_(source, non_blocking=True)


def copy_to_host(tensors: Tensors) -> Tensors:
    """Copies on the CPU. NumPy cuts them several times faster than PyTorch."""
    values = _flatten(tensors.values()).to("cpu", copy=True).numpy()
    copies = {}
    start = 0
    for key, tensor in tensors.items():
        copies[key] = torch.from_numpy(np.ndarray(tensor.shape, np.float32, values, start))
        start += tensor.nbytes
    return copies


def copy_to_gpu(tensors: Tensors) -> Tensors:
    """Copies on the GPU, as the parts of one tensor."""
    values = np.concatenate([tensor.cpu().numpy() for tensor in tensors.values()], axis=None)
    flat = torch.from_numpy(values).to("cuda", non_blocking=True)
    return _unflatten(flat, {key: tensor.shape for key, tensor in tensors.items()})


def _flatten(tensors: Collection[torch.Tensor]) -> torch.Tensor:
    """The values of float32 tensors in a row. It is a copy unless they are the parts of one."""
    base = next(iter(tensors))._base
    if base is not None and _are_the_parts_of(base, tensors):
        return base
    return torch._utils._flatten_dense_tensors(list(tensors))


def _are_the_parts_of(base: torch.Tensor, tensors: Collection[torch.Tensor]) -> bool:
    if base.dim() != 1 or base.dtype != torch.float32:
        return False
    end = base.data_ptr()
    for tensor in tensors:
        if tensor.data_ptr() != end or not tensor.is_contiguous():
            return False
        end += tensor.nbytes
    return end == base.data_ptr() + base.nbytes


def _unflatten(flat: torch.Tensor, shapes: dict[str, Sequence[int]]) -> Tensors:
    """Views of one and two dimensions, in which `_flatten` finds `flat` again."""
    views = {}
    offset = 0
    for key, shape in shapes.items():
        views[key] = flat.as_strided(shape, (shape[1], 1) if len(shape) == 2 else (1,), offset)
        offset += math.prod(shape)
    return views
