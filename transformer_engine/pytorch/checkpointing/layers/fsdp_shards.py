"""Keep the state dict of a model from the meta device tied to its shards.

`reset_parameters` gives a layer new shards, of which FSDP2 learns only at the first forward pass.
It then moves those that are uneven into padded memory, and pins those that it offloads. A state
dict from before would keep the old memory, and every later save of it the initial weights.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.distributed import _composable_state

# The parameter group of FSDP2 that holds a module's own parameters, or None if there is none.
_groups: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Any] | None]
_groups = weakref.WeakKeyDictionary()


def settle_shards(module: torch.nn.Module) -> None:
    """Called before a layer saves its parameters. FSDP2 then moves now what it would move later."""
    if "_is_fsdp_managed_module" not in vars(module) or not module._parameters:
        return
    group = _group_of(module)
    if group is None or group._reset_sharded_params or not group.is_sharded:
        return
    for parameter in group.fsdp_params:
        if parameter._module_info.module is module and _will_move(parameter):
            parameter.reset_sharded_param()


def _will_move(parameter: Any) -> bool:
    weight = getattr(parameter._module_info.module, parameter._module_info.param_name)
    if weight is parameter.sharded_param or not hasattr(weight, "_local_tensor"):
        return False
    is_uneven = weight._local_tensor.shape != parameter.padded_sharded_param_size
    return is_uneven or parameter.pin_memory


def _group_of(module: torch.nn.Module) -> Any:
    if module not in _groups:
        # A module does not know the unit that holds it, so all units are indexed at once.
        _groups[module] = None
        for group in _parameter_groups():
            for parameter in group.fsdp_params:
                _groups[parameter._module_info.module] = weakref.ref(group)
    reference = _groups[module]
    return None if reference is None else reference()


def _parameter_groups() -> list[Any]:
    groups = []
    for reference in list(_composable_state._module_state_mapping.values()):
        state = reference()
        # Newer releases of PyTorch may have several groups in a unit.
        if hasattr(state, "_fsdp_param_groups"):
            groups += state._fsdp_param_groups  # type: ignore[union-attr]
        elif getattr(state, "_fsdp_param_group", None) is not None:
            groups.append(state._fsdp_param_group)  # type: ignore[union-attr]
    return groups
