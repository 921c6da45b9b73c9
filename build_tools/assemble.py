"""Assemble the package from upstream's wheel, the fork's files and the fork's edits."""

import shutil
import zipfile
from pathlib import Path

from .editing import apply_all
from .edits import PACKAGE_EDITS
from .errors import BuildError
from .pin import ROOT

PACKAGE = "transformer_engine"
# The fork's files. Those outside the package must work without importing it.
FORK_FILES = (f"{PACKAGE}/**/*.py", "te_*.py", "te_doctor/*.py")
# The Apache licence asks for a notice in each changed file.
CHANGE_NOTICE = "\n# Changed from NVIDIA's original by the DCP fork: see its build_tools/edits/.\n"


def package_files(wheel: Path) -> dict[str, bytes]:
    """Return the content of each file that is not compiled, by its path in site-packages."""
    files = _upstream_files(wheel)
    edited = apply_all(PACKAGE_EDITS, lambda name: files[name].decode())
    for name, text in edited.items():
        files[name] = (text + CHANGE_NOTICE).encode()
    # The import checks that each of these files still has its notice.
    files[f"{PACKAGE}/CHANGED.txt"] = "".join(f"{name}\n" for name in sorted(edited)).encode()

    for pattern in FORK_FILES:
        for path in ROOT.glob(pattern):
            name = path.relative_to(ROOT).as_posix()
            if name in files:
                raise BuildError(f"Upstream now has a {name} too. Rename ours, or make it an edit.")
            files[name] = path.read_bytes()
    return files


def write_package(wheel: Path, destination: Path) -> None:
    """Write the files under `destination`, in place of any package that is there."""
    files = package_files(wheel)
    shutil.rmtree(destination / PACKAGE, ignore_errors=True)
    for name, content in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_bytes(content)


def _upstream_files(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        files = {name: archive.read(name) for name in names if name.startswith(f"{PACKAGE}/")}
        licence = next(name for name in names if name.endswith("/LICENSE"))
        files[f"{PACKAGE}/LICENSE.upstream"] = archive.read(licence)
    return files
