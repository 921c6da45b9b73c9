"""Compile the stand-in libraries that CMakeLists.txt in this folder describes."""

import tempfile
from pathlib import Path

from .. import cmake

FOLDER_NAME = "stand_ins"


def build(package: Path) -> None:
    """Compile the libraries, which takes a few seconds, into a subfolder of `package`."""
    output = {"CMAKE_LIBRARY_OUTPUT_DIRECTORY": package.absolute() / FOLDER_NAME}
    with tempfile.TemporaryDirectory() as scratch:
        cmake.build("The stand-in libraries", Path(__file__).parent, Path(scratch), output)
