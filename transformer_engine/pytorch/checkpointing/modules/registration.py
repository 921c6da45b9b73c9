"""Have a loaded module take part in scale updates again, whatever became of its registration.

The updates of a deep copy go to the buffers of the original. So do those of a module that has left
delayed scaling and come back, to the buffers that it had before.
"""

from typing import Any

from ...quantization import FP8GlobalStateManager, registration_hooks
from ..hooks import Before
from ..state import FP8State
from .operation_owner import after_discard
from .owner import Owner, after_apply, after_fit, after_pass
from .reading import buffers_in

# The scales that the updates go to. A change of recipe may give a module others.
REGISTERED_SCALE_KEY = "registered_scale"
_STASH_KEY = "global_fp8_buffer_pos_fwd_recompute"
_REASON = "registration"

on_registration = Before()  # (fp8_meta), when its buffers have joined the global ones
registration_hooks.append(on_registration.run)


def is_updated(fp8_meta: dict[str, Any]) -> bool:
    """Whether the updates reach the scales that this module has now."""
    index, key = fp8_meta.get(FP8GlobalStateManager.get_buffer_info(), (0, ""))[:2]
    scales = FP8GlobalStateManager.quantization_state.global_scale_buffer.get(key, ())
    return index < len(scales) and scales[index] is _first_scale(fp8_meta)


def will_register_anew(owner: Owner) -> bool:
    """Whether its next training pass registers the module."""
    return _REASON in owner.module._fp8_awaits_pass


def _first_scale(fp8_meta: dict[str, Any]) -> Any:
    return next(iter(buffers_in(fp8_meta).values()), None)


@on_registration.add
def _note_registered_scale(fp8_meta: dict[str, Any]) -> None:
    fp8_meta.setdefault(REGISTERED_SCALE_KEY, _first_scale(fp8_meta))


@after_fit.add
def _notice_lost_registration(owner: Owner, _: FP8State) -> None:
    meta = owner.metas()[0]
    if not is_updated(meta):
        owner.await_pass(_REASON, FP8GlobalStateManager.get_buffer_info() in meta)


@after_pass.add
def _register_anew(owner: Owner, trains: bool) -> None:
    manager = FP8GlobalStateManager
    # An evaluation on one rank must not change what that rank reduces.
    if will_register_anew(owner) and trains and manager.is_fp8_enabled():
        owner.await_pass(_REASON, False)
        for meta in owner.metas():
            meta.pop(manager.get_buffer_info(), None)
            meta.pop(REGISTERED_SCALE_KEY, None)
            if not manager.fp8_graph_capturing():
                manager.add_fp8_tensors_to_global_buffer(meta)


@after_discard.add
def _forget(owner: Owner) -> None:
    owner.await_pass(_REASON, False)


@after_apply.add
def _drop_stashed_scales(owner: Owner, _: FP8State) -> None:
    """A step that was abandoned after its forward pass leaves scales stashed for recompute."""
    for meta in owner.metas():
        if _STASH_KEY in meta and is_updated(meta):
            stashes = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
            stashes[meta[_STASH_KEY]].clear()
        else:
            # It is the original's.
            meta.pop(_STASH_KEY, None)
