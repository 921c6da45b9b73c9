"""Let the scripts that tests start import the support package too."""

import os
from pathlib import Path

_paths = [os.getenv("PYTHONPATH"), str(Path(__file__).parent)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
