"""Every place where Transformer Engine wraps PyTorch.

Frameworks take no planner, so exact resumes have to sit under the defaults. Values that are not
ours pass through untouched.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    _async_process_executor,
    staging,
    state_dict_loader,
    state_dict_saver,
)
from torch.distributed.checkpoint import state_dict as model_state
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.pipelining import schedules
from torch.utils import _pytree

from ..distributed import load_planner, quantized_weights, save_planner
from ..distributed.coordinator import Storage
from ..distributed.extension import Extension
from ..distributed.full_state_dicts import with_every_ranks_amaxes
from ..distributed.roles import Roles, note_optimizer
from ..distributed.save_planner import Circumstances, brought_up_to_date
from ..format.forms import is_wrapped
from ..format.layout import EXTRA_STATE
from ..format.state import ranks_in_job
from ..layers.layer_state import is_layer
from ..state_dict import pytrees
from ..state_dict.entry import FileInProgress
from ..state_dict.saving import has_custom_extra_state
from ..state_dict.walker import edited, walk
from . import extra_passes, optimizers, torch_checkpointing

PLANNERS_ENV = "NVTE_USE_DCP_PLANNERS"

Arguments = dict[str, Any]
Original = Callable[..., Any]

# A stager hands a string on as it is.
_HELD_BACK = "staged by Transformer Engine: "


@functools.cache
def use_dcp_planners() -> None:
    """Make every save and load of ``torch.distributed.checkpoint`` keep FP8 state exactly.

    From now on, ``DefaultSavePlanner``, ``DefaultLoadPlanner`` and the planners that extend them
    also do what :class:`TESavePlanner` and :class:`TELoadPlanner` do. Importing Transformer Engine
    calls this, unless ``NVTE_USE_DCP_PLANNERS=0`` is set. It takes no arguments.

    .. code-block:: python

        te.use_dcp_planners()
        trainer.train(resume_from_checkpoint=True)
    """
    _wrap(DefaultSavePlanner, "set_up_planner", _set_up_save)
    _wrap_method(DefaultSavePlanner, "create_global_plan", save_planner.create_global_plan)
    _wrap(DefaultLoadPlanner, "set_up_planner", _set_up_load)
    _wrap_method(DefaultLoadPlanner, "create_local_plan", load_planner.create_local_plan)
    _wrap_method(DefaultLoadPlanner, "load_bytes", load_planner.load_bytes)
    _wrap_method(DefaultLoadPlanner, "resolve_tensor", load_planner.resolve_tensor)
    _wrap(state_dict_saver, "_stateful_to_state_dict", _take_state_dict)
    _wrap(state_dict_saver, "_save_state_dict", _save)
    _wrap(_async_process_executor._AsyncCheckpointProcess, "save", _save_in_process)
    _wrap(staging.BlockingAsyncStager, "stage", _stage)
    _wrap(state_dict_loader, "_load_state_dict", _load)
    _wrap(model_state, "_maybe_full_or_cpu_state_dict", _gather)
    _wrap(model_state, "_load_model_state_dict", _set_model_state)
    _wrap(model_state, "_init_optim_state", _initialise_optimizer)
    _wrap_method(torch.optim.Optimizer, "state_dict", _take_optimizer_state)
    _wrap(torch.serialization, "_save", _torch_save)
    _wrap(schedules.PipelineScheduleSingle, "_initialize_stage", _find_shapes)
    _wrap(schedules.PipelineScheduleMulti, "_initialize_stages", _find_shapes)
    _pair_entries_with_tensors()
    optimizers.watch_optimizer_steps()


def wrap_imported_libraries() -> None:
    """Extend the other checkpointing libraries that the job has imported, if PyTorch is wrapped."""
    if use_dcp_planners.cache_info().currsize:
        torch_checkpointing.extend_if_imported()


def _wrap(owner: object, name: str, around: Callable[[Original, Arguments], object]) -> None:
    """Have `around` called in a function's place, with that function and its arguments by name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, signature.bind(*args, **kwargs).arguments)

    setattr(owner, name, wrapper)


def _wrap_method(cls: type, name: str, around: Callable[..., object]) -> None:
    """Have `around` called in a method's place, with the object, that method and its arguments."""
    original = getattr(cls, name)

    @functools.wraps(original)
    def wrapper(self: object, *args: object, **kwargs: object) -> object:
        return around(self, functools.partial(original, self), *args, **kwargs)

    setattr(cls, name, wrapper)


# Saving


def _set_up_save(original: Original, arguments: Arguments) -> None:
    original(**arguments | {"state_dict": brought_up_to_date(arguments["state_dict"])})
    save_planner.set_up(arguments["self"])


def _take_state_dict(original: Original, arguments: Arguments) -> object:
    """This runs on the caller's thread, before a stager that may run beside the next step."""
    return brought_up_to_date(original(**arguments))


def _take_optimizer_state(optimizer: torch.optim.Optimizer, original: Original) -> object:
    if not torch.compiler.is_compiling() and ranks_in_job() > 1:
        note_optimizer(optimizer)
    return original()


def _storage_of(writer: object) -> Storage:
    chosen = getattr(writer, "serialization_format", None)
    if getattr(chosen, "name", None) != "SAFETENSORS":
        return Storage.DCP
    is_sharded = getattr(writer, "save_distributed", False)
    return Storage.SHARDED_SAFETENSORS if is_sharded else Storage.SAFETENSORS


def _save(original: Original, arguments: Arguments) -> object:
    """A planner is not told which writer it plans for."""
    planner = arguments.get("planner") or DefaultSavePlanner()
    if not isinstance(planner, DefaultSavePlanner):
        return original(**arguments | {"state_dict": brought_up_to_date(arguments["state_dict"])})
    storage = _storage_of(arguments["storage_writer"])
    vars(planner).setdefault(Circumstances.ATTRIBUTE, Circumstances(storage))
    try:
        return original(**arguments | {"planner": planner})
    finally:
        Extension.remove_from(planner)
        vars(planner).pop(Circumstances.ATTRIBUTE, None)


class _ForProcess(Circumstances):
    """Unpickling this imports Transformer Engine in the process, and wraps PyTorch there."""

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)
        use_dcp_planners()


def _save_in_process(original: Original, arguments: Arguments) -> object:
    """That process has no layers and other ranks, so it is told what this one knows."""
    planner = arguments.get("planner") or DefaultSavePlanner()
    if not isinstance(planner, DefaultSavePlanner):
        return original(**arguments)
    flat = arguments["staged_state_dict"]
    if planner.flatten_state_dict:
        flat = flatten_state_dict(flat)[0]
    storage = _storage_of(arguments.get("storage_writer"))
    roles = Roles.of(flat)
    has_dict_forms = storage is not Storage.DCP and any(map(is_wrapped, flat.values()))
    # The import takes seconds, which a save that needs nothing of ours is spared.
    if has_dict_forms or save_planner.may_differ_between_ranks(flat, roles):
        planner = copy.copy(planner)
        vars(planner)[Circumstances.ATTRIBUTE] = _ForProcess(storage, roles, flat)
    return original(**arguments | {"planner": planner})


def _stage(original: Original, arguments: Arguments) -> object:
    """This stager dequantizes FP8 weights, and its cache cannot hold a state of another size."""
    copies: dict[str, object] = {}

    def hold_back(value: Any) -> str | None:
        staged = _staged(value)
        if staged is None:
            return None
        placeholder = f"{_HELD_BACK}{len(copies)}"
        copies[placeholder] = staged
        return placeholder

    nodes = list(walk(arguments["state_dict"]))
    state_dict = edited(nodes, hold_back)
    result = original(**arguments | {"state_dict": state_dict})
    if not copies:
        return result
    nodes = list(walk(result, leaf_types=(str,)))
    return edited(nodes, lambda value: copies.get(value) if isinstance(value, str) else None)


def _staged(value: Any) -> object | None:
    """A copy on the CPU of a value that we stage ourselves, or None for any other."""
    if quantized_weights.needs_own_staging(value):
        return quantized_weights.staged(value)
    if is_wrapped(value):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor) and "te_origin" in vars(value):
        staged = value.to("cpu", copy=True)
        staged.te_origin = value.te_origin  # type: ignore[attr-defined]
        return staged
    return None


def _gather(original: Original, arguments: Arguments) -> object:
    """A full state dict holds one rank's FP8 state, and FP8 weights in high precision."""
    state_dict = arguments["state_dict"]
    if arguments["info"].full_state_dict:
        state_dict = quantized_weights.before_gather(with_every_ranks_amaxes(state_dict))
    return original(**arguments | {"state_dict": state_dict})


def _torch_save(original: Original, arguments: Arguments) -> object:
    """An entry that is pickled has to know whether its layer's weights are in the same file."""
    token = FileInProgress.current.set(FileInProgress(arguments["obj"]))
    try:
        return original(**arguments)
    finally:
        FileInProgress.current.reset(token)


# Loading


def _set_up_load(original: Original, arguments: Arguments) -> None:
    original(**arguments)
    load_planner.set_up(arguments["self"])


def _load(original: Original, arguments: Arguments) -> object:
    """Only when this function returns is it certain that every rank has read its part."""
    planner = arguments.get("planner") or DefaultLoadPlanner()
    if not isinstance(planner, DefaultLoadPlanner):
        return original(**arguments)
    vars(planner)[load_planner.FINISHED_BY_CALLER] = True
    try:
        result = original(**arguments | {"planner": planner})
        if load := load_planner.Load.of(planner):
            load.finish()
        return result
    finally:
        Extension.remove_from(planner)
        vars(planner).pop(load_planner.FINISHED_BY_CALLER, None)


def _set_model_state(original: Original, arguments: Arguments) -> object:
    """PyTorch demands absent keys itself, and its broadcast casts weights before any state."""
    model = arguments["model"]
    state_dict = arguments["state_dict"]
    info = arguments["info"]
    layers = {name: module for name, module in model.named_modules() if is_layer(module)}
    if state_dict and info.strict:
        for name, layer in layers.items():
            if not has_custom_extra_state(layer):
                for key in model_state._get_fqns(model, f"{name}.{EXTRA_STATE}".lstrip(".")):
                    state_dict.setdefault(key, model_state._EXTRA_STATE())
    if not (info.broadcast_from_rank0 and quantized_weights.needs_state_first(layers.values())):
        return original(**arguments)
    states = {key: value for key, value in state_dict.items() if EXTRA_STATE in key}
    original(model, states, dataclasses.replace(info, strict=False))
    with quantized_weights.receiving_broadcast(layers.values()):
        return original(**arguments)


def _initialise_optimizer(original: Original, arguments: Arguments) -> object:
    """PyTorch does that with a step, which would cast loaded FP8 weights again."""
    with quantized_weights.unchanged_by(arguments["optim"]):
        return original(**arguments)


def _find_shapes(original: Original, arguments: Arguments) -> object:
    """A pipeline runs its stages on made-up values, in a resumed job as in a new one."""
    with extra_passes.finding_shapes(arguments["self"]):
        return original(**arguments)


def _pair_entries_with_tensors() -> None:
    """Let `tree_map` take a model's state dict with one from a file, which has no entries."""
    original = _pytree.TreeSpec.flatten_up_to

    @functools.wraps(original)
    def flatten_up_to(self: _pytree.TreeSpec, tree: Any) -> list[Any]:
        try:
            return original(self, tree)
        except ValueError:
            if not pytrees.has_entries(self):
                raise
        return original(pytrees.with_entries_as_leaves(self), tree)

    _pytree.TreeSpec.flatten_up_to = flatten_up_to  # type: ignore[method-assign]


def _is_switched_on() -> bool:
    choice = os.environ.get(PLANNERS_ENV) or "1"
    if choice not in ("0", "1"):
        raise ValueError(f"{PLANNERS_ENV} must be 0 or 1, but is {choice!r}.")
    return choice == "1"


pytrees.register_entries()
if _is_switched_on():
    use_dcp_planners()
