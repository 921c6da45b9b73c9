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
    installed, package = Path(spec.origin).parent, folder / "transformer_engine"
    for link in [package / "wheel_lib", *package.glob("*.so")]:
        link.unlink(missing_ok=True)
    for compiled in [installed / "wheel_lib", *installed.glob("*.so")]:
        (package / compiled.name).symlink_to(compiled)
    return folder


if __name__ == "__main__":
    lay_out(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
