"""Check all that the import of Transformer Engine relies on, and then the import itself."""

import base64
import csv
import hashlib
import importlib
import importlib.metadata
import importlib.util
import platform
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from .findings import Finding, Status, describe

PACKAGE = "transformer_engine"
CORE_PACKAGES = ("transformer_engine_cu12", "transformer_engine_cu13")
INSTALL = "In a clone of the fork, run: pip install --no-build-isolation ."
# This is where the fork was installed, whatever else is on the path.
SITE = Path(__file__).parents[1]


def examine() -> Iterator[Finding]:
    """Yield the findings in order. The caller must stop at the first problem."""
    yield Finding(Status.OK, "Python", f"{platform.python_version()}, {sys.executable}")
    yield _check_torch()
    yield _check_fork()
    yield _check_files()
    yield _check_core()
    yield _check_import()


def _check_torch() -> Finding:
    fix = f"Install a CUDA build of PyTorch. {INSTALL}"
    try:
        import torch
    except Exception as error:
        return Finding(Status.PROBLEM, "PyTorch", describe(error), fix)
    if torch.version.cuda is None:
        return Finding(Status.PROBLEM, "PyTorch", f"{torch.__version__} has no CUDA.", fix)
    return Finding(Status.OK, "PyTorch", f"{torch.__version__}, for CUDA {torch.version.cuda}")


def _check_fork() -> Finding:
    spec = importlib.util.find_spec(PACKAGE)
    version = _installed_version(PACKAGE)
    if spec is None or spec.origin is None or version is None:
        return Finding(Status.PROBLEM, "Fork", f"{PACKAGE} is missing.", INSTALL)
    folder = Path(spec.origin).parent
    if folder != SITE / PACKAGE:
        detail = f"Python imports {folder}, which hides the fork in {SITE}."
        fix = f"Take {folder.parent} out of PYTHONPATH, or uninstall the copy that is there."
        return Finding(Status.PROBLEM, "Fork", detail, fix)
    if "+dcp." not in version:
        return Finding(Status.PROBLEM, "Fork", f"Stock {version} has replaced it.", INSTALL)
    return Finding(Status.OK, "Fork", f"{version}, in {folder}")


def _check_files() -> Finding:
    recorded = _recorded_hashes()
    if not recorded:
        return Finding(Status.SKIPPED, "Files", "The installer has left no record of them.")
    damaged = [name for name, digest in recorded.items() if not _has_hash(SITE / name, digest)]
    if not damaged:
        return Finding(Status.OK, "Files", f"All {len(recorded)} are as they were installed.")
    detail = (
        f"{len(damaged)} of {len(recorded)} are changed or missing, such as {damaged[0]}."
        " NVIDIA's core package does that when it is installed after the fork."
    )
    return Finding(Status.PROBLEM, "Files", detail, _fix_by("repair_command"))


def _recorded_hashes() -> dict[str, str]:
    """Return the installer's hash of each file, as ALGORITHM=DIGEST, by its path in the site."""
    # importlib.metadata.files() would leave out the files that are missing.
    record = importlib.metadata.distribution(PACKAGE).read_text("RECORD") or ""
    hashes = {}
    for name, digest, _ in csv.reader(record.splitlines()):
        # Tools that move an environment rewrite its scripts and its compiled Python files.
        may_change = name.startswith("../") or name.endswith(".pyc")
        if digest and not may_change:
            hashes[name] = digest
    return hashes


def _has_hash(file: Path, recorded: str) -> bool:
    algorithm, _, expected = recorded.partition("=")
    try:
        digest = hashlib.new(algorithm, file.read_bytes()).digest()
    except OSError:
        return False
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == expected


def _check_core() -> Finding:
    release = importlib.metadata.version(PACKAGE).partition("+")[0]
    needed = f"transformer_engine_cu{_cuda_major()} {release}"
    names = [name for name in CORE_PACKAGES if _installed_version(name)]
    found = " and ".join(f"{name} {_installed_version(name)}" for name in names)
    if found == needed:
        return Finding(Status.OK, "Core library", found)
    detail = f"{needed} is needed, and no other. Found: {found or 'none'}."
    return Finding(Status.PROBLEM, "Core library", detail, _fix_by("reinstall_command"))


def _check_import() -> Finding:
    module = f"{PACKAGE}.pytorch"
    try:
        importlib.import_module(module)
    except Exception as error:
        return Finding(Status.PROBLEM, "Import", describe(error), _fix_for_import(str(error)))
    return Finding(Status.OK, "Import", module)


def _fix_for_import(message: str) -> str:
    if "requires cuDNN" in message:
        return f"Run: {sys.executable} -m pip install 'nvidia-cudnn-cu{_cuda_major()}>=9.12'"
    fix = _fix_by("reinstall_command")
    # The fork's own errors end with the same command.
    return "Run that command." if fix.removeprefix("Run: ") in message else fix


def _fix_by(function: str) -> str:
    """Return the command that this function of the package's _installation.py gives."""
    try:
        # The file is run alone, as importing it would import the broken package.
        command = runpy.run_path(str(SITE / PACKAGE / "_installation.py"))[function]()
    except Exception:
        return INSTALL  # That file is damaged too.
    return f"Run: {command}"


def _cuda_major() -> str:
    import torch

    return str(torch.version.cuda).partition(".")[0]


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
