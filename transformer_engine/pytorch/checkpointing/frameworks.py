"""What the checkpoint code of well-known trainers needs, as their users cannot change it."""

import functools
import sys
from typing import Any

from .callers import DCP, frames
from .entries.making import Entry, after_entry
from .forms.switch import callers_needs
from .in_place.transfers import writes_safetensors
from .modules.lacking import note_load
from .modules.lifecycle import Phase
from .modules.loading import ModuleLoad
from .modules.owner import Owner, after_snapshot
from .state import FP8State

_SAVER = f"{DCP}.state_dict_saver"
_FORMS = {
    # It unpickles the state of a GroupedLinear, to split it by expert.
    "megatron": "pickle",
    # These take every value for a tensor.
    "accelerate": "tensor",
    "nemo_automodel": "tensor",
    "torchtitan": "tensor",
    "transformers": "tensor",
}


@functools.cache
def _form_for(module: str) -> str | None:
    return _FORMS.get(module.partition(".")[0])


def _form_that_the_caller_needs() -> str | None:
    """The form for the innermost caller that cannot take the dict."""
    for module, frame in frames():
        if form := _form_for(module):
            return form
        if module == _SAVER and writes_safetensors(frame.f_locals):
            return "tensor"
    return None


def _pipeline_stages() -> int:
    """The number of Megatron-Core's stages, whose ranks hold different modules."""
    layout = sys.modules.get("megatron.core.parallel_state")
    if layout is None or not layout.model_parallel_is_initialized():
        return 1
    return layout.get_pipeline_model_parallel_world_size()


@after_snapshot.add
def _let_megatron_split_experts(owner: Owner, state: FP8State | None) -> FP8State | None:
    """It splits a GroupedLinear's pickle only while this is set, which a pass outside FP8 ends."""
    if state and owner.kind == "GroupedLinear" and _form_that_the_caller_needs() == "pickle":
        owner.module.fp8_meta["fp8_checkpoint"] = True
    return state


@after_entry.add
def _notice_from_pretrained(owner: Owner, _: Entry, __: dict[str, Any], prefix: str) -> None:
    """Transformers takes a state dict, and loads its weights with no call to their module."""
    if owner.phase is Phase.FRESH and any(
        module == "transformers.modeling_utils" and frame.f_code.co_name == "from_pretrained"
        for module, frame in frames()
    ):
        note_load(ModuleLoad(owner, prefix[:-1], is_decoded=True))


callers_needs.append(_form_that_the_caller_needs)
Owner.pipeline_stages = staticmethod(_pipeline_stages)
