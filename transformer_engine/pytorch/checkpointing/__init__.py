"""Save and restore FP8 state, so that a checkpointed run resumes bit for bit.

The names that are imported here are public.
"""

from .distributed.load_planner import TELoadPlanner
from .distributed.save_planner import TESavePlanner
from .format.forms import extra_state_format
from .format.state import ExtraStateError
from .integrations.pytorch import use_dcp_planners
from .integrations.state_apart import load_fp8_state, save_fp8_state
from .integrations.transformers import trainer_callback
from .layers.initializing import initialize_fp8_state
from .warnings import InexactResumeWarning

__all__ = [
    "ExtraStateError",
    "InexactResumeWarning",
    "TELoadPlanner",
    "TESavePlanner",
    "extra_state_format",
    "initialize_fp8_state",
    "load_fp8_state",
    "save_fp8_state",
    "trainer_callback",
    "use_dcp_planners",
]
