"""Have FP8 weights cast with the loaded scales, and leave no trace of that cast in the state."""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..in_place.loads import receive
from ..modules.lifecycle import Origin
from ..modules.loading import ModuleLoad, after_state, after_weights, before_state
from ..modules.owner import Owner, before_pass, before_snapshot
from ..modules.visits import on_visit, visit_at_next_autocast
from .pieces import written_weights
from .tensors import address, fp8_parameters, has_current_scale, has_delayed_scale, local, sample
from .transposes import gathered_copy, has_transpose, renew_transpose

_REASON = "loaded weights"
# For each module whose FP8 weights were loaded and have not been used yet: the load, and each
# weight with a sample of its values and its amax.
_unused: weakref.WeakKeyDictionary[Any, tuple[Origin, list[Any]]] = weakref.WeakKeyDictionary()


@before_state.add
def _note_early_casts(load: ModuleLoad) -> None:
    """PyTorch's broadcast from rank 0 writes into the parameters, and then passes those."""
    if not load.owner.has_fp8_weights():
        return
    scales = load.notes["early scales"] = []
    for name, parameter in fp8_parameters(load.owner.module).items():
        weight = local(parameter)
        if load.weights.get(name) is not parameter:
            continue
        if has_delayed_scale(weight):
            scales.append((weight, weight._quantizer.scale.clone()))
        elif has_current_scale(weight) and isinstance(parameter, DTensor):
            agreed = weight.amax_reduction_group or weight._quantizer.with_amax_reduction
            if not agreed and parameter.device_mesh.size() > 1:
                scales.append((weight, None))


@after_state.add
def _cast_again(load: ModuleLoad) -> None:
    """DCP has written the weights before their scales were here."""
    if not load.owner.has_fp8_weights():
        return
    module = load.owner.module
    for parameter in fp8_parameters(module).values():
        _share_current_scale(parameter)
    for name, written in written_weights.pop(module, {}).items():
        weight = local(module._parameters[name])
        if address(weight) != written.address:
            # FSDP2 has put gathered weights into the module, which it will free.
            load.notes["is gathered"] = True
            if written.values is not None:
                _warn_of_early_cast(load.origin)
        elif not sample(weight).equal(written.sample):
            _warn_of_changed_weights(load.owner, load.origin)
        elif written.values is not None:
            with torch.no_grad():
                weight.quantize_(written.values.to(weight.device))
    for weight, used in load.notes["early scales"]:
        if used is None or not used.equal(weight._quantizer.scale):
            _warn_of_early_cast(load.origin)


def _share_current_scale(parameter: torch.Tensor) -> None:
    """FSDP2 gathers shards under one scale, but has them agree on it only from the first pass."""
    weight = local(parameter)
    if isinstance(parameter, DTensor) and has_current_scale(weight):
        mesh = parameter.device_mesh
        for dimension, placement in enumerate(parameter.placements):
            if placement.is_shard() and weight.amax_reduction_group is None:
                weight.amax_reduction_group = mesh.get_group(dimension)


@after_weights.add
def _finish_load(load: ModuleLoad) -> None:
    owner = load.owner
    if not owner.has_fp8_weights():
        return
    # The cast has written an amax.
    if load.state is not None:
        owner.apply(load.state, load.origin)
    if "is gathered" in load.notes:
        return
    weights = []
    for parameter in fp8_parameters(owner.module).values():
        renew_transpose(weight := local(parameter))
        whole = None if weight is parameter else gathered_copy(owner.module, parameter)[0]
        if whole is not None and has_transpose(whole):
            whole.remove_caches()
        amax = weight._quantizer.amax.clone() if has_delayed_scale(weight) else None
        weights.append((weight, sample(weight), amax))
    _unused[owner.module] = load.origin, weights
    owner.await_pass(_REASON, True)
    visit_at_next_autocast(owner.module)


@before_snapshot.add
def _check_unused_weights(owner: Owner) -> None:
    """Undo or report the step with which PyTorch initialises an optimizer after the load."""
    if not owner.has_fp8_weights():
        return
    receive(owner)
    if owner.module in _unused:
        origin, weights = _unused[owner.module]
        for weight, values, amax in weights:
            if not sample(weight).equal(values):
                _warn_of_changed_weights(owner, origin)
            elif amax is not None:
                weight._quantizer.amax.copy_(amax)


@before_pass.add
@on_visit.add
def _check_a_last_time(owner: Owner, *_: Any) -> None:
    _check_unused_weights(owner)
    _unused.pop(owner.module, None)
    owner.await_pass(_REASON, False)


def _warn_of_early_cast(origin: Origin) -> None:
    origin.session.warn_once(
        "early cast",
        "This load casts FP8 weights before their scales are known, as broadcast_from_rank0"
        " does, which rounds them. Now that the scales are loaded, repeat the call with a fresh"
        " copy of the state dict, or use a sharded checkpoint and call load_state_dict.",
    )


def _warn_of_changed_weights(owner: Owner, origin: Origin) -> None:
    origin.session.warn_once(
        "changed weights",
        f"The FP8 weights of {owner.title(origin.name)} have changed since they were loaded, so the"
        " resume is not exact. PyTorch initialises an optimizer with a step, which casts them"
        " again: take the optimizer's state dict before you load the model's.",
    )
