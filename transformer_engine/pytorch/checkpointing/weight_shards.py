"""Join the saved shards of an FP8 weight, which may each have a scale of their own."""

from __future__ import annotations

import warnings

import torch

from ..tensor.float8_tensor import Float8Tensor


class ShardJoiner:
    """Brings the shards of each weight to one scale, during one DCP load."""

    def __init__(self) -> None:
        self._inverse_scales: dict[str, float] = {}
        self._warned = False

    def add(self, key: str, whole: Float8Tensor, piece: Float8Tensor) -> None:
        """Take a shard that has been read into a part of `whole`.

        It has overwritten the weight's only scale, which would change the shards before it.
        """
        if piece.shape == whole.shape:
            return
        new = piece._scale_inv.item()
        old = self._inverse_scales.get(key, new)
        largest = self._inverse_scales[key] = max(old, new)
        whole._scale_inv.fill_(largest)
        if old == new:
            return
        dtype = torch.float8_e5m2 if whole._fp8_dtype.name.endswith("E5M2") else torch.float8_e4m3fn
        data, piece_data = whole._data.view(dtype), piece._data.view(dtype)
        piece_values = piece_data.float() * (new / largest)
        data.copy_(data.float() * (old / largest))
        piece_data.copy_(piece_values)
        whole._reset_caches()
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The shards of FP8 weights such as {key!r} were saved with different scales. They"
                " are rounded to the scale that fits them all, so the resume is not exact.",
                stacklevel=2,
            )
