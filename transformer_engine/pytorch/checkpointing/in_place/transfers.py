"""Find the load or the save that the caller is a part of."""

import dataclasses
from typing import Any

from ..callers import DCP, frames

_LOADER = f"{DCP}.state_dict_loader"
_SAVER = f"{DCP}.state_dict_saver"
_STAGERS = (f"{DCP}.staging", f"{DCP}._state_dict_stager")
_WRITER = f"{DCP}.filesystem"
# It gathers and offloads state dicts, for a load as well as for a save.
_COPIER = "torch.distributed._state_dict_utils"
# For each module that loads or saves a state dict: the argument that holds it.
_STATE_DICT_ARGUMENTS = {
    **dict.fromkeys((_LOADER, _SAVER, *_STAGERS, _WRITER, _COPIER), "state_dict"),
    "torch.serialization": "obj",
    "safetensors.torch": "tensors",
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


def transfer_under_way() -> Transfer | None:
    """The load or save that the caller is a part of, if there is one."""
    transfer = Transfer()
    for module, frame in frames():
        if module in _STATE_DICT_ARGUMENTS:
            arguments = frame.f_locals
            # Before and after this function, dcp.load only calls the user's Stateful objects.
            if module != _LOADER or frame.f_code.co_name == "_load_state_dict":
                transfer.modules.add(module)
            if (state_dict := arguments.get(_STATE_DICT_ARGUMENTS[module])) is not None:
                transfer.state_dicts.insert(0, state_dict)
            transfer.planner = transfer.planner or arguments.get("planner")
            transfer.writes_safetensors |= writes_safetensors(arguments)
            transfer.dequantizes |= frame.f_code.co_name == "_create_cpu_state_dict"
    return transfer if transfer.modules else None


def writes_safetensors(arguments: dict[str, Any]) -> bool:
    """Whether a call of DCP's that has these arguments writes safetensors."""
    writer = arguments.get("storage_writer")
    chosen = getattr(writer, "serialization_format", arguments.get("serialization_format"))
    return getattr(chosen, "name", None) == "SAFETENSORS"
