"""Undo the forward passes that a resumed job makes, and the uninterrupted job did not."""

from __future__ import annotations

import contextlib
from typing import Any

from ..layers.layer_state import layers
from .trainers import without_trace


def finding_shapes(schedule: Any) -> contextlib.AbstractContextManager[None]:
    """Around the passes on made-up values, with which a pipeline schedule finds its shapes."""
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    return without_trace([stage.submod for stage in stages] if layers else [])
