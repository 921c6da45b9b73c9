"""Load a module's state: decode, check, apply. Its weights come after that.

PyTorch loads extra state last. But a cast to FP8 weights needs the scales, and a refused state must
change nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..forms.codec import decode, is_absent
from ..hooks import After, Before
from ..state import ExtraStateError, FP8State
from .fitting import check_module, check_ranks
from .lifecycle import Origin
from .old_states import bring_up_to_date
from .owner import Owner
from .session import LoadSession

# Each gets the ModuleLoad.
before_state = Before()  # It may change the value.
after_state = After()
after_weights = After()
when_passed_over = After()  # In place of the others, if the state dict has nothing for the module.


@dataclasses.dataclass
class ModuleLoad:
    """One module's part of a load."""

    owner: Owner
    name: str = ""
    # The saved `_extra_state`, unless the checkpoint lacks the key.
    value: Any = None
    has_value: bool = True
    # The state dict's weights, by their names in the module.
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    # An object that is the same for all modules of one `load_state_dict`.
    call: object = None
    is_decoded: bool = False
    state: FP8State | None = None
    # What a hook before the state keeps for its hook after it.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def origin(self) -> Origin:
        """What the module remembers of this load."""
        return Origin(LoadSession.join(self.owner.module), self.name)


def is_being_loaded(owner: Owner) -> bool:
    """Whether the caller is a part of this module's load."""
    return "_fp8_load" in vars(owner.module)


def load_state_first(owner: Owner, load_weights: Callable[[], None]) -> None:
    """`load_weights` runs `torch.nn.Module._load_from_state_dict`."""
    module = owner.module

    def hook(_: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = f"{prefix}_extra_state"
        if is_absent(state_dict.get(key)):
            del state_dict[key]
        weights = {
            n: state_dict[prefix + n] for n in module._parameters if prefix + n in state_dict
        }
        load = ModuleLoad(
            owner, prefix[:-1], state_dict.get(key), key in state_dict, weights, rest[-1]
        )
        if load.has_value or weights:
            _load_state(load)
        else:
            when_passed_over.run(load)

    # As the last hook, it sees what the user's hooks have made of the state dict.
    with module.register_load_state_dict_pre_hook(hook):
        _run(owner, load_weights)


def load_without_weights(load: ModuleLoad) -> None:
    """Load a state from outside `load_state_dict`, through any override of `set_extra_state`."""
    _run(load.owner, lambda: _load_state(load))


def set_extra_state(owner: Owner, value: Any) -> None:
    """Check a saved state in any form, and apply it."""
    load = vars(owner.module).get("_fp8_load")
    if load is None:
        _run(owner, lambda: _load_state(ModuleLoad(owner, value=value), asks_module=False))
    # PyTorch calls this again after the weights.
    elif not load.is_decoded:
        _decode_check_apply(load, value)


def _run(owner: Owner, load: Callable[[], None]) -> None:
    try:
        load()
        if is_being_loaded(owner):
            after_weights.run(owner.module._fp8_load)
    finally:
        vars(owner.module).pop("_fp8_load", None)


def _load_state(load: ModuleLoad, asks_module: bool = True) -> None:
    vars(load.owner.module)["_fp8_load"] = load
    before_state.run(load)
    if asks_module and load.has_value:
        # A subclass may have wrapped the state in one of its own.
        load.owner.module.set_extra_state(load.value)
    else:
        _decode_check_apply(load, load.value if load.has_value else None)
    after_state.run(load)


def _decode_check_apply(load: ModuleLoad, value: Any) -> None:
    owner, origin = load.owner, load.origin
    try:
        state = decode(value)
        if state is not None:
            check_module(state, owner.kind, owner.delayed_slot_counts(), owner.buffers())
            state = bring_up_to_date(state, owner)
            check_ranks(state, origin.session)
            owner.apply(state, origin)
    except ExtraStateError as error:
        raise owner.refusal(load.name, error) from error
    load.is_decoded, load.state = True, state
