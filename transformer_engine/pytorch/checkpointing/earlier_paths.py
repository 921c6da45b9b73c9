"""Keep the module paths of the fork's release dcp.2, which whole-model pickles name.

It is the fork's own, and does not go upstream.
"""

import importlib
import sys

_MOVED = {
    "formats": "forms.switch",
    "lifecycle": "modules.lifecycle",
    "load": "modules.load",
    "load_planner": "planners.load",
    "missed_updates": "modules.missed_updates",
    "save_planner": "planners.save",
}

for _old, _new in _MOVED.items():
    _module = importlib.import_module(f"{__package__}.{_new}")
    sys.modules[f"{__package__}.{_old}"] = _module
    setattr(sys.modules[__package__], _old, _module)
