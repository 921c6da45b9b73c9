"""Bring a state dict's FP8 state up to date when it is saved, and warn of what the save loses."""

from __future__ import annotations

import threading
from typing import Any

import torch

from ..activity import warn_once_per_save
from ..callers import Transfer
from ..forms.codec import decode, is_tensor_form
from ..forms.switch import chosen_format, extra_state_format
from ..fp8_weights import warn_if_dequantizing_loses_scales
from ..state import PER_RANK_ADVICE, ExtraStateError, may_be_another_ranks, world_size
from .saved_state import SavedState
from .search import Found, search
from .state_tensor import StateTensor

# The helper threads of a save cannot see its planner.
planners_that_keep_every_rank: set[type] = set()


def before_save(link: Any, entry: StateTensor | SavedState, transfer: Transfer) -> None:
    """The first entry that a save looks at prepares all of them."""
    if transfer.writes_safetensors and isinstance(entry, SavedState):
        raise ExtraStateError(
            f"Cannot save the FP8 state of {link.name!r} as safetensors, which hold only tensors."
            ' Take the state dict inside `with te.extra_state_format("tensor"):`, or set'
            " NVTE_EXTRA_STATE_FORMAT=tensor."
        )
    identity = id(transfer.state_dicts[0]) if transfer.state_dicts else 0
    if link.last_save != (link.module_age(), identity):
        found = search(transfer.state_dicts)
        if not any(item.entry is entry for item in found):
            if transfer.is_dcp_save:
                # A Stateful is looking at the state dict that it keeps.
                return
            found = [Found(entry, link, None, ())]
        for item in found:
            _catch_up(item)
            item.link.last_save = item.link.module_age(), identity
    if transfer.dequantizes:
        warn_if_dequantizing_loses_scales(link.module(), link.name)
    if transfer.stores and world_size() > 1 and not _keeps_every_rank(transfer):
        _warn_if_ranks_differ(link, entry)


def _catch_up(item: Found) -> None:
    link, module = item.link, item.link.module()
    view = module._fp8_state()
    # A stager's thread runs beside the next step, whose state does not belong to these weights.
    if item.is_live and link.thread == threading.get_ident():
        # An optimizer step leaves an amax with FP8 weights.
        if link.taken_at != link.module_age() or view.has_fp8_weights():
            _renew(item, module)
    elif link.taken_at != link.module_age() and view.buffers():
        was_saved_before = link.last_save is not None and link.last_save[0] != link.module_age()
        may_follow = item.is_live or item.root is None
        if may_follow and link.weights_have_trained(item.weight):
            _warn_of_old_state(link)
        elif was_saved_before and not item.is_live:
            _warn_of_old_state(link)


def _renew(item: Found, module: Any) -> None:
    entry, link = item.entry, item.link
    if isinstance(entry, SavedState):
        form = "dict"
    else:
        is_pickle = entry.numel() and not is_tensor_form(entry)
        form = "pickle" if is_pickle or chosen_format() == "pickle" else "tensor"
    with extra_state_format(form):
        value = module.get_extra_state()
    if isinstance(entry, StateTensor) and isinstance(value, torch.Tensor):
        entry.replace(value)
    elif isinstance(entry, SavedState) and isinstance(value, dict):
        entry.clear()
        entry.update(value)
    else:
        _warn_of_old_state(link)
    link.taken_at = link.module_age()


def _warn_of_old_state(link: Any) -> None:
    warn_once_per_save(
        "old state",
        "This state dict was taken before the last training step, and its FP8 state (such as that"
        f" of {link.name!r}) cannot be brought up to date here, so the checkpoint will not resume"
        " exactly. Take a new state dict for each save, or stage it on the training thread: in"
        ' torchtitan 0.2, choose async_mode "async" in place of "async_with_pinned_mem".',
    )


def _keeps_every_rank(transfer: Transfer) -> bool:
    if transfer.is_on_a_helper_thread and transfer.planner is None:
        return bool(planners_that_keep_every_rank)
    if transfer.planner is None and transfer.is_dcp_save:
        transfer.planner = torch.distributed.checkpoint.DefaultSavePlanner()
    return type(transfer.planner) in planners_that_keep_every_rank


def _warn_if_ranks_differ(link: Any, entry: StateTensor | SavedState) -> None:
    if link.checked_ranks_at != link.taken_at:
        try:
            state = entry if isinstance(entry, SavedState) else decode(entry.plain())
        except ExtraStateError:
            # A subclass saves bytes of its own.
            state = None
        link.ranks_may_differ = state is not None and may_be_another_ranks(state)
        link.checked_ranks_at = link.taken_at
    if link.ranks_may_differ:
        warn_once_per_save(
            "ranks",
            f"FP8 state such as that of {link.name!r} may differ between ranks (amaxes are not"
            " reduced over all ranks, or wait for the next reduction). This save keeps one rank's"
            " copy, so it may not resume exactly. "
            + PER_RANK_ADVICE,
        )
