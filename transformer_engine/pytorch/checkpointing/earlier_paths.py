"""Keep the names of release dcp.2 working, which programs import and whole-model pickles hold."""

import sys
import types
from typing import Any

from .forms import switch
from .modules import missed_updates
from .modules.lifecycle import Origin, Phase
from .modules.session import LoadSession
from .planners import load, save
from .state import FP8State


class Progress:
    """What dcp.2 kept on a module, in place of a `Lifecycle`."""


class Load:
    """What dcp.2 had in place of a `LoadSession`."""


def upgrade(module: Any) -> None:
    """Called for each module that is unpickled."""
    if "_fp8_progress" not in vars(module):
        return
    old, owner = vars(vars(module).pop("_fp8_progress")), module._fp8_owner()
    vars(module).pop("_fp8_awaits_forward", None)
    origin = None
    if old["load"] is not None:
        session = vars(old["load"]).setdefault("session", LoadSession())
        origin = Origin(session, old["name"])
        vars(module).update(_fp8_clock=old["load"].clock, _fp8_backlog=old["backlog"])
    if old["loaded"] is not None:
        owner.enter(Phase.WAITING, held=FP8State.from_dict(old["loaded"]), origin=origin)
    elif old["discarded"] is not None:
        owner.enter(Phase.DISCARDED, held=FP8State.from_dict(old["discarded"]))
    else:
        owner.enter(Phase.RUNNING if old["running"] else Phase.FRESH, origin=origin)


def _keep(name: str, module: types.ModuleType) -> None:
    sys.modules[f"{__package__}.{name}"] = module
    setattr(sys.modules[__package__], name, module)


_keep("formats", switch)
_keep("lifecycle", sys.modules[__name__])
_keep("load", sys.modules[__name__])
_keep("load_planner", load)
_keep("missed_updates", missed_updates)
_keep("save_planner", save)
