"""What the import does to fit this installation to the PyTorch and CUDA beside it."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

# setup.py writes this, except into a wheel that is for any machine.
BUILT_FOR = Path(__file__).with_name("BUILT_FOR.json")
CORE_PACKAGES = ("transformer_engine_cu12", "transformer_engine_cu13")


def check_torch(minimum: str) -> None:
    """Refuse a PyTorch that is too old, or is not the one that the package was built for."""
    # This is a TorchVersion, which compares as a version. NVIDIA's containers have pre-releases.
    if torch.__version__ < f"{minimum}.dev0":
        raise RuntimeError(
            f"This transformer_engine needs torch {minimum} or newer, and torch"
            f" {torch.__version__} is installed. Upgrade torch, and then run:\n"
            f"    {reinstall_command()}"
        )
    if not BUILT_FOR.exists():
        return
    built = json.loads(BUILT_FOR.read_text(encoding="utf-8"))
    if built != {"torch": str(torch.__version__), "cuda": torch.version.cuda}:
        raise RuntimeError(
            f"transformer_engine was built for torch {built['torch']} (CUDA {built['cuda']}), but"
            f" torch {torch.__version__} (CUDA {torch.version.cuda}) is installed. Either torch has"
            " changed since, or the wheel came from a cache or another machine. To build it for"
            f" this torch, run:\n    {reinstall_command()}"
        )


def load_extension(spec: ModuleSpec) -> ModuleType:
    """Load a compiled extension. Upstream's package of it does not record its PyTorch."""
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        if spec.name != "transformer_engine_torch" or "undefined symbol" not in str(error):
            raise
        raise ImportError(
            f"{error}\nThe extension does not fit torch {torch.__version__}. To build it for this"
            f" torch, run:\n    {reinstall_command()}"
        ) from None


def reinstall_command() -> str:
    """A shell command that builds the package anew, from where it was installed."""
    package = importlib.metadata.distribution("transformer_engine")
    if (package.read_text("INSTALLER") or "").strip() == "uv":
        uninstall = ["uv", "pip", "uninstall", "--python", sys.executable]
        install = ["uv", "pip", "install", "--python", sys.executable]
    else:
        uninstall = [sys.executable, "-m", "pip", "uninstall", "--yes"]
        install = [sys.executable, "-m", "pip", "install"]

    # --force-reinstall would replace torch too, or with --no-deps keep a core for another CUDA.
    uninstall.append("transformer_engine")
    cores = [name for name in CORE_PACKAGES if any(importlib.metadata.distributions(name=name))]
    if cores != [f"transformer_engine_cu{str(torch.version.cuda).partition('.')[0]}"]:
        uninstall += cores  # They share their files, so none can stay.

    source = _source(json.loads(package.read_text("direct_url.json") or "{}"))
    install += ["--no-build-isolation", "--no-cache-dir", source or "."]
    command = f"{shlex.join(uninstall)} && {shlex.join(install)}"
    return command if source else f"{command}  # in a clone of the fork"


def _source(origin: dict) -> str | None:
    """What the installer was given (PEP 610), unless that was a ready wheel."""
    url = origin.get("url")
    if url is None or url.endswith(".whl"):
        return None
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url
