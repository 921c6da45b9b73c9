"""Bring the entries of a cached state dict up to date when it is saved, or warn."""

import threading
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..entries.dict_entry import DictEntry
from ..entries.making import Entry
from ..entries.tensor_entry import TensorEntry
from ..forms.codec import decode
from ..forms.switch import chosen_format, extra_state_format
from ..forms.tensor_form import is_tensor_form
from ..hooks import After
from ..modules.fitting import REMEDIES_FOR_RANKS
from ..modules.owner import Owner
from ..planners.save import planners_that_keep_every_rank
from ..save_warning import warn_once_per_save
from ..state import ExtraStateError, FP8State, ranks_in_job
from .link import Link, after_link, on_transfer
from .loads import expecting, receive
from .search import Found, search
from .transfers import Transfer

# Fused and foreach optimizers may write weights without raising their version counters.
_steps = {"count": 0}
on_optimizer_step = After()  # (), before the step, once loads in place are received


def _before_optimizer_step(*_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _steps["count"] += 1
    for module in list(expecting) if expecting else ():
        # The step casts these weights with their module's scales.
        if (owner := module._fp8_owner()).has_fp8_weights():
            receive(owner)
    on_optimizer_step.run()


register_optimizer_step_pre_hook(_before_optimizer_step)


@after_link.add
def _note_steps(_: Owner, link: Link, *__: Any) -> None:
    link.notes["steps"] = _steps["count"]


def _weights_have_trained(item: Found) -> bool:
    """Whether an optimizer has stepped since the snapshot."""
    link, counter = item.link, item.weight
    if not isinstance(counter, DTensor):
        counter = link.module()._parameters.get(link.weight_name)
    if counter is not None and counter._version != link.weight_version:
        return True
    return link.notes["steps"] != _steps["count"]


@on_transfer.add
def _prepare_save(link: Link, entry: Entry, transfer: Transfer) -> None:
    """The first entry that a save looks at prepares all of them."""
    if transfer.loads:
        return
    if transfer.writes_safetensors and isinstance(entry, DictEntry):
        raise ExtraStateError(
            f"Cannot save the FP8 state of {link.name!r} as safetensors, which hold only tensors."
            ' Take the state dict inside `with te.extra_state_format("tensor"):`, or set'
            " NVTE_EXTRA_STATE_FORMAT=tensor."
        )
    identity = id(transfer.state_dicts[0]) if transfer.state_dicts else 0
    if link.notes.get("last save") != (link.module_age(), identity):
        found = search(transfer.state_dicts)
        if not any(item.entry is entry for item in found):
            if transfer.is_dcp_save:
                # A Stateful is looking at the state dict that it keeps.
                return
            found = [Found(entry, link, None, ())]
        for item in found:
            _catch_up(item)
            item.link.notes["last save"] = item.link.module_age(), identity
    if transfer.stores and ranks_in_job() > 1 and not _keeps_every_rank(transfer):
        _warn_if_ranks_differ(link, entry)


def _catch_up(item: Found) -> None:
    link, module = item.link, item.link.module()
    owner = module._fp8_owner()
    # A stager's thread runs beside the next step, whose state does not belong to these weights.
    if item.is_live and link.thread == threading.get_ident():
        # An optimizer step leaves an amax with FP8 weights.
        if link.taken_at != link.module_age() or owner.has_fp8_weights():
            _renew(item, module)
    elif link.taken_at != link.module_age() and owner.buffers():
        last_save = link.notes.get("last save")
        was_saved_before = last_save is not None and last_save[0] != link.module_age()
        may_follow = item.is_live or item.root is None
        if may_follow and _weights_have_trained(item):
            _warn_of_old_state(link)
        elif was_saved_before and not item.is_live:
            _warn_of_old_state(link)


def _renew(item: Found, module: Any) -> None:
    entry, link = item.entry, item.link
    if isinstance(entry, DictEntry):
        form = "dict"
    else:
        is_pickle = entry.numel() and not is_tensor_form(entry)
        form = "pickle" if is_pickle or chosen_format() == "pickle" else "tensor"
    with extra_state_format(form):
        value = module.get_extra_state()
    if isinstance(entry, TensorEntry) and isinstance(value, torch.Tensor):
        entry.replace(value)
    elif isinstance(entry, DictEntry) and isinstance(value, dict):
        entry.clear()
        entry.update(value)
    else:
        _warn_of_old_state(link)
    link.taken_at = link.module_age()


def _warn_of_old_state(link: Link) -> None:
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


def _warn_if_ranks_differ(link: Link, entry: Entry) -> None:
    if link.notes.get("ranks checked at") != link.taken_at:
        try:
            state = FP8State.from_dict(entry) if isinstance(entry, DictEntry) else decode(entry)
        except ExtraStateError:
            # A subclass saves bytes of its own.
            state = None
        link.notes["ranks may differ"] = state is not None and state.may_be_another_ranks()
        link.notes["ranks checked at"] = link.taken_at
    if link.notes["ranks may differ"]:
        warn_once_per_save(
            "ranks",
            f"FP8 state such as that of {link.name!r} may differ between ranks (amaxes are not"
            " reduced over all ranks, or wait for the next reduction). This save keeps one rank's"
            " copy, so it may not resume exactly."
            f" {' '.join(REMEDIES_FOR_RANKS)}",
        )
