"""Move the tensors of a state between devices with one transfer."""

from collections.abc import Collection

import numpy as np
import torch

from .state import Tensors


def flatten(tensors: Collection[torch.Tensor]) -> torch.Tensor:
    """The values of float32 tensors in a row. It is a copy unless they are the parts of one."""
    base = next(iter(tensors))._base
    if base is not None and base.dim() == 1 and base.dtype == torch.float32:
        end = base.data_ptr()
        for tensor in tensors:
            if tensor.data_ptr() != end or not tensor.is_contiguous():
                break
            end += tensor.nbytes
        else:
            if end == base.data_ptr() + base.nbytes:
                return base
    return torch._utils._flatten_dense_tensors(list(tensors))


def copy_to_host(tensors: Tensors) -> Tensors:
    """Copies on the CPU. NumPy cuts them several times faster than PyTorch."""
    values, copies, start = flatten(tensors.values()).to("cpu", copy=True).numpy(), {}, 0
    for key, tensor in tensors.items():
        copies[key] = torch.from_numpy(np.ndarray(tensor.shape, np.float32, values, start))
        start += tensor.nbytes
    return copies


def copy_to_gpu(tensors: Tensors) -> Tensors:
    """Copies on the GPU, as the parts of one tensor."""
    values = np.concatenate([tensor.cpu().numpy() for tensor in tensors.values()], axis=None)
    flat = torch.from_numpy(values).to("cuda", non_blocking=True)
    return unflatten(flat, {key: tensor.shape for key, tensor in tensors.items()})


def unflatten(flat: torch.Tensor, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """Views of one and two dimensions, in which `flatten` finds `flat` again."""
    views, offset = {}, 0
    for key, shape in shapes.items():
        is_matrix = len(shape) == 2
        views[key] = flat.as_strided(shape, (shape[1], 1) if is_matrix else (1,), offset)
        offset += shape[0] * shape[1] if is_matrix else shape[0]
    return views
