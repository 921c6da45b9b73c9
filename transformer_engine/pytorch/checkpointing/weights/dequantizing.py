"""Warn at a save that stores FP8 weights in high precision, if that changes them."""

from typing import Any

from torch.distributed.tensor import DTensor

from ..callers import DCP, frames
from ..entries.making import Entry
from ..in_place.link import Link, after_link, on_transfer
from ..in_place.transfers import Transfer
from ..modules.lifecycle import Phase
from ..modules.owner import Owner
from ..save_warning import warn_once_per_save
from .tensors import fp8_parameters, has_current_scale, has_delayed_scale, local


@on_transfer.add
def _when_staged(link: Link, _: Entry, transfer: Transfer) -> None:
    if transfer.dequantizes and not transfer.loads:
        _warn_if_scales_are_lost(link.module(), link.name)


@after_link.add
def _when_taken(owner: Owner, link: Link, *_: Any) -> None:
    if owner.has_fp8_weights() and owner.phase is Phase.RUNNING:
        weights = owner.module._parameters.values()
        if _will_dequantize(
            any(isinstance(w, DTensor) and w.device_mesh.size() > 1 for w in weights)
        ):
            _warn_if_scales_are_lost(owner.module, link.name)


def _will_dequantize(is_sharded: bool) -> bool:
    """Whether the caller gathers shards or is Megatron-Core, which both dequantize FP8 weights."""
    for module, frame in frames():
        if module == f"{DCP}.state_dict":
            if is_sharded and getattr(frame.f_locals.get("options"), "full_state_dict", False):
                return True
        elif module.startswith("megatron.") and frame.f_code.co_name == "sharded_state_dict":
            return True
    return False


def _warn_if_scales_are_lost(module: Any, name: str) -> None:
    for weight in map(local, fp8_parameters(module).values()):
        if has_delayed_scale(weight):
            product = weight._scale_inv.item() * weight._quantizer.scale.item()
            comes_back = abs(product - 1) < 3e-7
        elif has_current_scale(weight) and not weight._quantizer.force_pow_2_scales:
            # The largest value sets the scale. In both formats, it is 7 times a power of two.
            largest = 7 * weight._scale_inv
            comes_back = abs(largest.to(weight.dtype).item() / largest.item() - 1) < 3e-7
        else:
            # A cast finds scales of its own, which give the same values if they are powers of two.
            is_mxfp8 = type(weight).__name__ == "MXFP8Tensor"
            comes_back = is_mxfp8 or getattr(weight._quantizer, "force_pow_2_scales", False)
        if not comes_back:
            warn_once_per_save(
                "dequantized",
                f"FP8 weights such as those of {name!r} are being saved in high precision, without"
                " the scale that they were cast with, so they will be rounded anew when they are"
                " loaded. Save a sharded state dict with dcp.save, or with dcp.async_save and"
                " async_stager=DefaultStager(): a FileSystemWriter stages by dequantizing.",
            )
