"""The transposed copy that a Float8Tensor keeps for the backward pass.

Some ways of training never renew it. That is a fault of the uninterrupted run, which a resumed run
does not repeat, so the save warns.
"""

from typing import Any

from ...distributed import _get_module_fsdp_state
from ..modules.owner import Owner, after_snapshot
from ..save_warning import warn_once_per_save
from ..state import FP8State
from .tensors import fp8_parameters, local


def renew_transpose(weight: Any) -> None:
    """Make the transposed copy that a Float8Tensor keeps agree with its data."""
    if has_transpose(weight):
        weight._create_transpose()


def has_transpose(weight: Any) -> bool:
    """Whether a Float8Tensor keeps a transposed copy, which the next pass will use."""
    return getattr(weight, "_transpose", None) is not None and not weight._transpose_invalid


def gathered_copy(module: Any, parameter: Any) -> tuple[Any, int]:
    """The whole weight that FSDP2 keeps between passes, if any, and this shard's first row."""
    try:
        group = _get_module_fsdp_state(module)._fsdp_param_group
    except RuntimeError:
        return None, 0
    for shard in group.fsdp_params if group and not group._reshard_after_forward else ():
        if shard.sharded_param is parameter:
            first_row = shard.mesh_info.shard_mesh_rank * shard.padded_sharded_param_size[0]
            return getattr(shard, "_unsharded_param", None), first_row
    return None, 0


@after_snapshot.add
def _warn_of_stale_transposes(owner: Owner, state: FP8State | None) -> FP8State | None:
    if owner.has_fp8_weights():
        if any(
            _has_stale_transpose(owner.module, p) for p in fp8_parameters(owner.module).values()
        ):
            warn_once_per_save(
                "transpose",
                f"The backward pass of a {owner.title('')} uses a transposed copy of its FP8 weight"
                " that is never renewed. A resumed run starts from a new one, so this checkpoint"
                " will not resume exactly. Train FP8 weights under FSDP2 with"
                " reshard_after_forward=True.",
            )
    return state


def _has_stale_transpose(module: Any, parameter: Any) -> bool:
    weight = local(parameter)
    whole, first_row = (parameter, 0) if weight is parameter else gathered_copy(module, parameter)
    if not has_transpose(whole) or weight._data is None:
        return False
    # FSDP2's first gather leaves it with wrong strides, which the kernels do not read.
    memory = whole._transpose.as_strided((whole._transpose.numel(),), (1,))
    transposed = memory.view(whole._transpose.shape).movedim(0, -1)
    return not transposed[first_row : first_row + len(weight._data)].equal(weight._data)
