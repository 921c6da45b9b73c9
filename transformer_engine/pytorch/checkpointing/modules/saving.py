"""Save a module's state in the form that is wanted."""

from typing import Any

import torch

from ..forms.codec import no_state
from ..forms.pickle_form import to_pickle
from ..forms.switch import chosen_format
from ..forms.tensor_form import to_tensor
from .lifecycle import Phase
from .module_owner import ModuleOwner
from .owner import Owner


def get_extra_state(owner: Owner) -> dict[str, Any] | torch.Tensor:
    """A finished snapshot."""
    state = owner.snapshot()
    if state is None:
        return no_state()
    form = chosen_format() or "dict"
    if form != "pickle":
        return state.to_dict() if form == "dict" else to_tensor(state)
    is_live_custom = state.recipe["name"] == "CustomRecipe" and owner.phase is not Phase.WAITING
    num_gemms = (
        owner.module.fp8_meta.get("num_gemms", 1) if isinstance(owner, ModuleOwner) else None
    )
    return to_pickle(state, owner.metas()[0]["recipe"] if is_live_custom else None, num_gemms)
