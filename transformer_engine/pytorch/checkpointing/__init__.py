"""Save and restore FP8 state, so that a checkpointed run resumes bit for bit.

The names that are imported here are public.
"""

from .callbacks import trainer_callback
from .dcp import use_dcp_planners
from .formats import extra_state_format
from .load_planner import TELoadPlanner
from .save_planner import TESavePlanner
from .state import ExtraStateError
from .trainers import load_fp8_state, save_fp8_state
from .warnings import InexactResumeWarning

__all__ = [
    "ExtraStateError",
    "InexactResumeWarning",
    "TELoadPlanner",
    "TESavePlanner",
    "extra_state_format",
    "load_fp8_state",
    "save_fp8_state",
    "trainer_callback",
    "use_dcp_planners",
]
