"""Make our planners DCP's defaults, for trainers that take no planner."""

from __future__ import annotations

import functools
import os
from typing import Any

from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner

from ..modules.fitting import REMEDIES_FOR_RANKS
from .load import TELoadPlanner
from .save import TESavePlanner, planners_that_keep_every_rank

PLANNERS_ENV = "NVTE_USE_DCP_PLANNERS"

REMEDIES_FOR_RANKS.insert(
    0, f"Under DCP, call te.use_dcp_planners() or set {PLANNERS_ENV}=1, both to save and to load."
)


@functools.cache
def use_dcp_planners() -> None:
    """Make :class:`TESavePlanner` and :class:`TELoadPlanner` the default planners of DCP.

    From now on, ``DefaultSavePlanner()`` and ``DefaultLoadPlanner()`` give those, and so does a
    save or a load that names no planner. Subclasses stay as they are. Call it on every rank, both
    to save and to load. ``NVTE_USE_DCP_PLANNERS=1`` calls it when Transformer Engine is imported.

    .. code-block:: python

        te.use_dcp_planners()
        trainer.train(resume_from_checkpoint=True)
    """
    _substitute(DefaultSavePlanner, TESavePlanner)
    _substitute(DefaultLoadPlanner, TELoadPlanner)
    planners_that_keep_every_rank.add(TESavePlanner)
    _send_planner_to_saving_process()


def _substitute(default: Any, ours: type) -> None:
    # Frameworks have imported the class by name, so it must stay the same object.
    def new(cls: type, *_: Any, **__: Any) -> Any:
        return object.__new__(ours if cls is default else cls)

    default.__new__ = new


def _send_planner_to_saving_process() -> None:
    """That process would make its own default planner, and has not imported Transformer Engine."""
    # pylint: disable-next=import-outside-toplevel
    from torch.distributed.checkpoint import _async_process_executor

    executor = _async_process_executor._ProcessBasedAsyncCheckpointExecutor
    execute_save = executor.execute_save

    @functools.wraps(execute_save)
    def with_planner(*args: Any, planner: Any = None, **kwargs: Any) -> Any:
        return execute_save(*args, planner=planner or TESavePlanner(), **kwargs)

    executor.execute_save = with_planner


_choice = os.environ.get(PLANNERS_ENV) or "0"
if _choice not in ("0", "1"):
    raise ValueError(f"{PLANNERS_ENV} must be 0 or 1, but is {_choice!r}.")
if _choice == "1":
    use_dcp_planners()
