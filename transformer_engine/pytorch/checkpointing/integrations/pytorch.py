"""Every place where Transformer Engine wraps PyTorch.

Frameworks take no planner, so exact resumes have to sit under the defaults. Values that are not
ours pass through untouched.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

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
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor

from ..distributed import quantized_weights
from ..distributed.load_planner import TELoadPlanner
from ..distributed.save_planner import (
    Job,
    TESavePlanner,
    as_safetensor,
    before_staging,
    merge_waiting_amaxes,
    own_keys,
)
from ..format.forms import to_tensor
from ..format.layout import EXTRA_STATE
from ..format.state import ranks_in_job
from ..layers.layer_state import is_layer
from ..state_dict.entry import Entry, Saving, edited, entry_in, suffix_of
from ..state_dict.state_dicts import has_own_extra_state
from . import extra_passes, optimizers

PLANNERS_ENV = "NVTE_USE_DCP_PLANNERS"

Arguments = dict[str, Any]
Original = Callable[..., Any]
Planner = TypeVar("Planner")


@functools.cache
def use_dcp_planners() -> None:
    """Make every save and load of ``torch.distributed.checkpoint`` keep FP8 state exactly.

    From now on, each planner that extends ``DefaultSavePlanner`` or ``DefaultLoadPlanner`` also
    does what :class:`TESavePlanner` and :class:`TELoadPlanner` do. Importing Transformer Engine
    calls this, unless ``NVTE_USE_DCP_PLANNERS=0`` is set. It takes no arguments.

    .. code-block:: python

        te.use_dcp_planners()
        trainer.train(resume_from_checkpoint=True)
    """
    _wrap(state_dict_saver, "_stateful_to_state_dict", _take_state_dict)
    _wrap(state_dict_saver, "_save_state_dict", _save)
    _wrap(_async_process_executor._AsyncCheckpointProcess, "save", _save_in_process)
    _wrap(staging.BlockingAsyncStager, "stage", _stage)
    _wrap(state_dict_loader, "_load_state_dict", _load)
    _wrap(model_state, "_maybe_full_or_cpu_state_dict", _gather)
    _wrap(model_state, "_load_model_state_dict", _set_model_state)
    _wrap(model_state, "_init_optim_state", _initialise_optimizer)
    _wrap(torch.serialization, "_save", _torch_save)
    _wrap(schedules.PipelineScheduleSingle, "_initialize_stage", _find_shapes)
    _wrap(schedules.PipelineScheduleMulti, "_initialize_stages", _find_shapes)
    optimizers.watch_optimizer_steps()


def _wrap(owner: object, name: str, around: Callable[[Original, Arguments], object]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(original, signature.bind(*args, **kwargs).arguments)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _extended(planner: object, ours: type[Planner]) -> Iterator[Planner]:
    """For one call, a framework's planner is ours too, and keeps its own methods beneath ours."""
    own: Any = type(planner)
    planner.__class__ = own if isinstance(planner, ours) else _subclass(ours, own)  # type: ignore[arg-type]
    try:
        yield planner  # type: ignore[misc]
    finally:
        planner.__class__ = own


@functools.cache
def _subclass(ours: type, own: type) -> type:
    def reduce(self: object) -> tuple[object, ...]:
        return _new_planner, (ours, own), vars(self)

    members: dict[str, object] = {"__reduce__": reduce}
    if ours is TESavePlanner:
        # DCP passes the arguments that this method's signature has.
        @functools.wraps(own.set_up_planner)  # type: ignore[attr-defined]
        def set_up_planner(self: TESavePlanner, *args: object, **kwargs: object) -> None:
            own.set_up_planner(self, *args, **kwargs)  # type: ignore[attr-defined]
            self.add_own_keys()

        members["set_up_planner"] = set_up_planner
    return type(own.__name__, (ours, own), members)


def _new_planner(ours: type, own: type) -> Any:
    return object.__new__(own if issubclass(own, ours) else _subclass(ours, own))  # type: ignore[arg-type]


def _writes_safetensors(arguments: Arguments) -> bool:
    chosen = getattr(arguments.get("storage_writer"), "serialization_format", None)
    return getattr(chosen, "name", None) == "SAFETENSORS"


def _with_own_keys(state_dict: Any, writes_safetensors: bool) -> Any:
    """For a save whose planner we cannot extend."""
    changes = own_keys(flatten_state_dict(state_dict)[0], writes_safetensors)
    return edited(state_dict, as_safetensor if writes_safetensors else lambda v: changes.get(id(v)))


def _take_state_dict(original: Original, arguments: Arguments) -> object:
    """This runs on the caller's thread, before a stager that may run beside the next step."""
    return before_staging(original(**arguments))


def _save(original: Original, arguments: Arguments) -> object:
    planner = arguments.get("planner") or DefaultSavePlanner()
    # The deprecated save_state_dict comes here directly.
    state_dict = before_staging(arguments["state_dict"])
    safetensors = _writes_safetensors(arguments)
    if not isinstance(planner, DefaultSavePlanner):
        return original(**arguments | {"state_dict": _with_own_keys(state_dict, safetensors)})
    with _extended(planner, TESavePlanner) as ours:
        ours.writes_safetensors = safetensors
        return original(**arguments | {"state_dict": state_dict, "planner": planner})


def _save_in_process(original: Original, arguments: Arguments) -> object:
    """That process has other ranks, and imports Transformer Engine only if it has to."""
    state_dict, planner, job = arguments["staged_state_dict"], arguments.get("planner"), Job()
    if getattr(planner, "flatten_state_dict", True):
        state_dict = _with_own_keys(state_dict, _writes_safetensors(arguments))
    if isinstance(own := planner or DefaultSavePlanner(), DefaultSavePlanner):
        if job.possible_shards(flatten_state_dict(state_dict)[0]):
            planner = _new_planner(TESavePlanner, type(own))
            planner.__dict__.update(vars(own), job=job)
    return original(**arguments | {"staged_state_dict": state_dict, "planner": planner})


def _stage(original: Original, arguments: Arguments) -> object:
    """This stager dequantizes FP8 weights, and its cache cannot hold a state of another size."""
    ours: list[object] = []

    def take(value: object) -> dict[str, object] | None:
        if suffix_of(value) is None and not quantized_weights.needs_own_staging(value):
            return None
        ours.append(value)
        return {"": _HELD_BACK}

    def put_back(value: object) -> dict[str, object] | None:
        return {"": next(copies)} if value is _HELD_BACK else None

    staged = original(**arguments | {"state_dict": edited(arguments["state_dict"], take)})
    copies = map(_staged, ours)
    return edited(staged, put_back) if ours else staged


def _staged(value: Any) -> object:
    if quantized_weights.needs_own_staging(value):
        return quantized_weights.staged(value)
    return StateDictStager().stage([value])[0]  # type: ignore[arg-type,index]


# The stager hands a string on as it is.
_HELD_BACK = "staged by Transformer Engine"


def _load(original: Original, arguments: Arguments) -> object:
    planner = arguments.get("planner") or DefaultLoadPlanner()
    # An empty state dict is filled with every key that the checkpoint has.
    if not isinstance(planner, DefaultLoadPlanner) or not arguments["state_dict"]:
        return original(**arguments)
    with _extended(planner, TELoadPlanner) as ours:
        result = original(**arguments | {"planner": planner})
        ours.finish_load()
    return result


def _gather(original: Original, arguments: Arguments) -> object:
    """A full state dict holds one rank's FP8 state, and FP8 weights in high precision."""
    state_dict = arguments["state_dict"]
    shards = {key: value for key, value in state_dict.items() if isinstance(value, DTensor)}
    shards = {key: value for key, value in shards.items() if value.device_mesh.size() > 1}
    has_entries = any(entry_in(value) is not None for value in state_dict.values())
    if arguments["info"].full_state_dict and has_entries:
        if any(value.device_mesh.size() == ranks_in_job() for value in shards.values()):
            merged = merge_waiting_amaxes(state_dict)
            entries = {key: to_tensor(state).as_subclass(Entry) for key, state in merged.items()}
            state_dict = state_dict | entries
        state_dict = quantized_weights.before_gather(state_dict)
    return original(**arguments | {"state_dict": state_dict})


def _set_model_state(original: Original, arguments: Arguments) -> object:
    """PyTorch demands absent keys itself, and its broadcast casts weights before any state."""
    model, state_dict, info = arguments["model"], arguments["state_dict"], arguments["info"]
    ours = {name: module for name, module in model.named_modules() if is_layer(module)}
    for name, module in ours.items() if state_dict and info.strict else ():
        if not has_own_extra_state(module):
            for key in model_state._get_fqns(model, f"{name}.{EXTRA_STATE}".lstrip(".")):
                state_dict.setdefault(key, model_state._EXTRA_STATE())
    if not (info.broadcast_from_rank0 and quantized_weights.needs_state_first(ours.values())):
        return original(**arguments)
    states = {key: value for key, value in state_dict.items() if EXTRA_STATE in key}
    original(model, states, dataclasses.replace(info, strict=False))
    with quantized_weights.receiving_broadcast(ours.values()):
        return original(**arguments)


def _initialise_optimizer(original: Original, arguments: Arguments) -> object:
    """PyTorch does that with a step, which would cast loaded FP8 weights again."""
    with quantized_weights.unchanged_by(arguments["optim"]):
        return original(**arguments)


def _torch_save(original: Original, arguments: Arguments) -> object:
    """An entry that is pickled has to know whether its layer's weights are in the same file."""
    token = Saving.current.set(Saving(arguments["obj"]))
    try:
        return original(**arguments)
    finally:
        Saving.current.reset(token)


def _find_shapes(original: Original, arguments: Arguments) -> object:
    """A pipeline runs its stages on made-up values, in a resumed job as in a new one."""
    with extra_passes.finding_shapes(arguments["self"]):
        return original(**arguments)


if (_choice := os.environ.get(PLANNERS_ENV) or "1") not in ("0", "1"):
    raise ValueError(f"{PLANNERS_ENV} must be 0 or 1, but is {_choice!r}.")
if _choice == "1":
    use_dcp_planners()
