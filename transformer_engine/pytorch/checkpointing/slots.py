"""Each tensor that a module quantizes has a slot: one scale, and one column of amax history."""

import torch

from .state import TENSOR_KEYS, Tensors

# What `RecipeState` calls each direction.
MODES = {"fwd": "forward", "bwd": "backward"}


def slot_counts(tensors: Tensors) -> dict[str, int]:
    """The number of slots in each direction."""
    return {name: tensors[key].numel() for name, (key, _) in TENSOR_KEYS.items() if key in tensors}


def history_length(tensors: Tensors) -> int:
    """The number of rows in the first amax history."""
    return tensors["amax_history_fwd" if "scale_fwd" in tensors else "amax_history_bwd"].shape[0]


def used_slots(tensors: Tensors, direction: str) -> torch.Tensor:
    """For each slot of a direction, whether it has left its initial scale and empty history."""
    scale_key, history_key = TENSOR_KEYS[direction]
    return (tensors[scale_key] != 1) | (tensors[history_key] != 0).any(dim=0)


def copy_into(buffers: Tensors, tensors: Tensors) -> None:
    """Copy in place, as the global amax buffers and captured graphs refer to this memory.

    A history of another length is cut or padded at its end, as `adjust_amax_history_length` does.
    """
    for key, buffer in buffers.items():
        source = tensors[key]
        if source.shape != buffer.shape:
            buffer.fill_(1 if buffer.dim() == 1 else 0)
            slots = min(source.shape[-1], buffer.shape[-1])
            source, buffer = source[..., -slots:], buffer[..., -slots:]
            source, buffer = source[: len(buffer)], buffer[: len(source)]
        # From ordinary host memory, this returns once the source has been read.
        buffer.copy_(source, non_blocking=True)
