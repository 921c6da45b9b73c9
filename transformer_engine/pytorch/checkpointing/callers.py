"""Find out from the call stack who wants a state, and what for.

PyTorch tells a module neither who calls `state_dict()` nor what becomes of the result, and most
trainers take no planner. Only the arguments of the calls are read, and nothing is changed.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_DCP = "torch.distributed.checkpoint"
_LOADER = f"{_DCP}.state_dict_loader"
_SAVER = f"{_DCP}.state_dict_saver"
_STAGERS = (f"{_DCP}.staging", f"{_DCP}._state_dict_stager")
_WRITER = f"{_DCP}.filesystem"
# It gathers and offloads state dicts, for a load as well as for a save.
_COPIER = "torch.distributed._state_dict_utils"
# For each module that loads or saves a state dict: the argument that holds it.
_STATE_DICT_ARGUMENTS = {
    **dict.fromkeys((_LOADER, _SAVER, *_STAGERS, _WRITER, _COPIER), "state_dict"),
    "torch.serialization": "obj",
    "safetensors.torch": "tensors",
}

_FORMS_OF_FRAMEWORKS = {
    # It unpickles the state of a GroupedLinear, to split it by expert.
    "megatron": "pickle",
    # These take every value for a tensor.
    "accelerate": "tensor",
    "nemo_automodel": "tensor",
    "torchtitan": "tensor",
    "transformers": "tensor",
}


@dataclasses.dataclass
class Transfer:
    """A load or a save that is under way on this thread."""

    # The state dict as each call got it, the user's first.
    state_dicts: list[Any] = dataclasses.field(default_factory=list)
    modules: set[str] = dataclasses.field(default_factory=set)
    planner: Any = None
    writes_safetensors: bool = False
    dequantizes: bool = False

    @property
    def loads(self) -> bool:
        """Whether this is `dcp.load`."""
        return _LOADER in self.modules

    @property
    def stores(self) -> bool:
        """Whether the state dict is on its way to storage."""
        return not self.loads and self.modules != {_COPIER}

    @property
    def is_dcp_save(self) -> bool:
        """Whether `planner` is the one that will write it."""
        return _SAVER in self.modules

    @property
    def is_on_a_helper_thread(self) -> bool:
        """Whether this thread stages or writes for a DCP save that another thread has begun."""
        return not self.is_dcp_save and not self.modules.isdisjoint((*_STAGERS, _WRITER))


def _frames() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back


def transfer_under_way() -> Transfer | None:
    """The load or save that the caller is a part of, if there is one."""
    transfer = Transfer()
    for module, frame in _frames():
        if module in _STATE_DICT_ARGUMENTS:
            arguments = frame.f_locals
            # Before and after this function, dcp.load only calls the user's Stateful objects.
            if module != _LOADER or frame.f_code.co_name == "_load_state_dict":
                transfer.modules.add(module)
            if (state_dict := arguments.get(_STATE_DICT_ARGUMENTS[module])) is not None:
                transfer.state_dicts.insert(0, state_dict)
            transfer.planner = transfer.planner or arguments.get("planner")
            transfer.writes_safetensors |= _writes_safetensors(arguments)
            transfer.dequantizes |= frame.f_code.co_name == "_create_cpu_state_dict"
    return transfer if transfer.modules else None


def _writes_safetensors(arguments: dict[str, Any]) -> bool:
    writer = arguments.get("storage_writer")
    chosen = getattr(writer, "serialization_format", arguments.get("serialization_format"))
    return getattr(chosen, "name", None) == "SAFETENSORS"


def form_that_the_caller_needs() -> str | None:
    """The form for the innermost caller that cannot take the dict."""
    for module, frame in _frames():
        if form := _FORMS_OF_FRAMEWORKS.get(module.partition(".")[0]):
            return form
        if module == _SAVER and _writes_safetensors(frame.f_locals):
            return "tensor"
    return None


def is_thread_of_async_save() -> bool:
    """Whether `dcp.async_save` has started this thread."""
    return any(module == f"{_DCP}._async_thread_executor" for module, _ in _frames())


def will_dequantize(is_sharded: bool) -> bool:
    """Whether the caller gathers shards or is Megatron-Core, which both dequantize FP8 weights."""
    for module, frame in _frames():
        if module == f"{_DCP}.state_dict":
            if is_sharded and getattr(frame.f_locals.get("options"), "full_state_dict", False):
                return True
        elif module.startswith("megatron.") and frame.f_code.co_name == "sharded_state_dict":
            return True
    return False


def is_loading_pretrained() -> bool:
    """Whether Transformers is loading weights, which it does with no call to their module."""
    return any(
        module == "transformers.modeling_utils" and frame.f_code.co_name == "from_pretrained"
        for module, frame in _frames()
    )


def planner_that_reads() -> Any:
    """The load planner that is asking for a tensor to read into, if one is."""
    for _, frame in _frames():
        if frame.f_code.co_name == "resolve_tensor" and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


def pipeline_stages() -> int:
    """The number of Megatron-Core's stages, whose ranks hold different modules."""
    layout = sys.modules.get("megatron.core.parallel_state")
    if layout is None or not layout.model_parallel_is_initialized():
        return 1
    return layout.get_pipeline_model_parallel_world_size()
