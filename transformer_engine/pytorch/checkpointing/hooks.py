"""Every call that upstream's edited files make into this package."""

from __future__ import annotations

from ...common.recipe import Recipe
from .layers import layer_state
from .layers.copies import add_status, as_plain_data, restore_status, status_on_first_use
from .layers.fp8_weights import renew_transpose
from .layers.module_state import ModuleState, begin_delayed_pass, set_aside_waiting_states, set_up
from .layers.moments import load_moment
from .layers.op_state import OperationState
from .layers.tensor_parallel import declare_fused_projections, declare_gates, declare_row_parallel
from .scale_updates import catch_up, evaluation
from .scale_updates.buffers import offer_packed_buffers
from .scale_updates.catch_up import after_registration
from .state_dict.loading import set_extra_state, state_first
from .state_dict.saving import add_entry, get_extra_state

__all__ = [
    "ModuleState",
    "OperationState",
    "add_entry",
    "add_status",
    "after_registration",
    "as_plain_data",
    "before_autocast",
    "before_autocast_exit",
    "before_update",
    "begin_delayed_pass",
    "declare_fused_projections",
    "declare_gates",
    "declare_row_parallel",
    "get_extra_state",
    "load_moment",
    "offer_packed_buffers",
    "renew_transpose",
    "restore_status",
    "set_aside_waiting_states",
    "set_extra_state",
    "set_up",
    "state_first",
    "status_on_first_use",
]


def before_autocast(
    enabled: bool, calibrating: bool, recipe: Recipe, group: catch_up.Group
) -> None:
    """Called when any autocast is entered."""
    if enabled:
        layer_state.before_fp8_autocast(recipe)
    evaluation.before_autocast(enabled)
    if enabled or calibrating:
        catch_up.before_autocast(recipe, group)


def before_autocast_exit() -> None:
    """Called when any autocast is about to end."""
    evaluation.after_autocast()


def before_update(forward: bool) -> None:
    """Called when the scales of every registered layer are about to be updated."""
    evaluation.before_update()
    catch_up.before_update(forward)
