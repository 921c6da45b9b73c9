"""Lay out stock Transformer Engine beside the installed fork, to compare the two.

    python -m build_tools.stock DIR && PYTHONPATH=DIR python script.py

One file differs from NVIDIA's: common/__init__.py loads the CUDA libraries as the fork does.
Otherwise stock would not import beside most releases of PyTorch.
"""

import importlib.util
import shutil
import sys
import zipfile
from pathlib import Path

from . import assemble, pin, stand_ins
from .editing import apply_all
from .edits.packaging_only import LIBRARY_EDITS


def lay_out(folder: Path) -> Path:
    """Fill `folder` with the pinned wheel and links to the fork's binaries, and return it."""
    spec = importlib.util.find_spec(assemble.PACKAGE)
    if spec is None or spec.origin is None:
        sys.exit("Install the fork first: pip install --no-build-isolation .")
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        wheel.extractall(folder)
        edited = apply_all(LIBRARY_EDITS, lambda name: wheel.read(name).decode())
    for name, text in edited.items():
        (folder / name).write_text(text, encoding="utf-8")

    package = folder / assemble.PACKAGE
    shutil.copy(pin.ROOT / assemble.PACKAGE / "_cuda_libraries.py", package)
    for earlier_link in _binaries(package):
        earlier_link.unlink(missing_ok=True)
    for binary in _binaries(Path(spec.origin).parent):
        (package / binary.name).symlink_to(binary)
    return folder


def _binaries(package: Path) -> list[Path]:
    return [package / "wheel_lib", package / stand_ins.FOLDER_NAME, *package.glob("*.so")]


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    lay_out(Path(sys.argv[1]))
