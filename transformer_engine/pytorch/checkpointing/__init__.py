"""Save and restore FP8 state, so that a checkpointed run resumes bit for bit.

Each paragraph below is a layer, and uses only those above it. The classes and functions that are
imported here are public. A module is imported for what it adds to the layers above.
"""

from .state import ExtraStateError, InexactResumeWarning

from .forms.switch import extra_state_format

from .modules import registration, stopped_scales

from .modules import missed_updates

from .modules import roster

from .modules import lacking

from .entries import making

from .planners.load import TELoadPlanner

from .planners.save import TESavePlanner

from .in_place import loads

from .in_place import saves

from .planners.defaults import use_dcp_planners

from .weights import dequantizing, transposes

from .weights import early_steps, recasting

from . import frameworks

__all__ = [
    "ExtraStateError",
    "InexactResumeWarning",
    "TELoadPlanner",
    "TESavePlanner",
    "extra_state_format",
    "use_dcp_planners",
]
