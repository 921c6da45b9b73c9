"""Upstream's wheel + our files + our edits = the transformer_engine package."""

import shutil
import zipfile
from pathlib import Path

from .editing import apply_all
from .edits import PACKAGE_EDITS
from .errors import BuildError
from .pin import ROOT

PACKAGE = "transformer_engine"
# It stands beside the package, whose import needs a GPU driver.
LAUNCHER = "te_checkpoint.py"
# The Apache licence asks for a notice in each changed file.
CHANGE_NOTICE = "\n# Changed from NVIDIA's original by the DCP fork: see its build_tools/edits/.\n"


def package_files(wheel: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        files = {name: archive.read(name) for name in names if name.startswith(f"{PACKAGE}/")}
        licence = next(name for name in names if name.endswith("/LICENSE"))
        files[f"{PACKAGE}/LICENSE.upstream"] = archive.read(licence)
    edited = apply_all(PACKAGE_EDITS, lambda name: files[name].decode())
    for name, text in edited.items():
        files[name] = (text + CHANGE_NOTICE).encode()
    # At import, an edit of ours checks that each of these still has its notice.
    files[f"{PACKAGE}/CHANGED.txt"] = "".join(f"{name}\n" for name in sorted(edited)).encode()
    for path in [*(ROOT / PACKAGE).rglob("*.py"), ROOT / "te_lightning_callbacks.py"]:
        name = path.relative_to(ROOT).as_posix()
        if name in files:
            raise BuildError(f"Upstream now has its own {name}. Rename ours, or make it an edit.")
        files[name] = path.read_bytes()
    files[LAUNCHER] = (ROOT / LAUNCHER).read_bytes()
    return files


def write_package(wheel: Path, destination: Path) -> None:
    files = package_files(wheel)
    shutil.rmtree(destination / PACKAGE, ignore_errors=True)
    for name, content in files.items():
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_bytes(content)
