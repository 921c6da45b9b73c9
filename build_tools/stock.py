"""Lay out stock Transformer Engine beside the installed fork, to compare the two.

python -m build_tools.stock DIR && PYTHONPATH=DIR python script.py
"""

import importlib.util
import sys
import zipfile
from pathlib import Path

from . import pin


def lay_out(folder: Path) -> Path:
    """The pinned wheel's files, with the compiled libraries that are installed already."""
    spec = importlib.util.find_spec("transformer_engine")
    if spec is None or spec.origin is None:
        sys.exit("Install the fork first: pip install --no-build-isolation .")
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        wheel.extractall(folder)
    libraries = folder / "transformer_engine/wheel_lib"
    libraries.unlink(missing_ok=True)
    libraries.symlink_to(Path(spec.origin).parent / "wheel_lib")
    return folder


if __name__ == "__main__":
    lay_out(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
