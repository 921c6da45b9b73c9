"""Check at import that this installation fits the PyTorch beside it, and say how to mend it."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import torch

# setup.py writes this file, except into a wheel that is for any PyTorch.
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
    """Load a compiled extension, and explain a failure that comes from another PyTorch.

    `check_torch` cannot foresee it for NVIDIA's package of the extension, which does not record
    the PyTorch that it was compiled for.
    """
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
    """Return a shell command that builds the package anew, with its dependencies."""
    # --force-reinstall would replace torch too, or with --no-deps keep a core for another CUDA.
    packages = ["transformer_engine"]
    cores = [name for name in CORE_PACKAGES if any(importlib.metadata.distributions(name=name))]
    needed_core = f"transformer_engine_cu{str(torch.version.cuda).partition('.')[0]}"
    if cores != [needed_core]:
        packages += cores  # They share their files, so none can stay.
    uninstall = shlex.join([*_installer("uninstall"), *packages])
    return f"{uninstall} && {_install_command()}"


def repair_command() -> str:
    """Return a shell command that restores the fork's files, and reuses its compiled extension."""
    return _install_command("--no-deps", "--force-reinstall")


def _install_command(*options: str) -> str:
    source = _source()
    words = [*_installer("install"), *options, "--no-build-isolation", "--no-cache-dir"]
    if source is None:
        return f"{shlex.join(words)} .  # in a clone of the fork"
    return shlex.join([*words, source])


def _installer(action: str) -> list[str]:
    """Return the first words of a command for the pip or uv that installed the package."""
    installer = importlib.metadata.distribution("transformer_engine").read_text("INSTALLER")
    if (installer or "").strip() == "uv":
        return ["uv", "pip", action, "--python", sys.executable]
    confirmation = ["--yes"] if action == "uninstall" else []
    return [sys.executable, "-m", "pip", action, *confirmation]


def _source() -> str | None:
    """Return what the installer was given (PEP 610), unless that was a ready wheel."""
    record = importlib.metadata.distribution("transformer_engine").read_text("direct_url.json")
    origin = json.loads(record or "{}")
    url = origin.get("url")
    if url is None or url.endswith(".whl"):
        return None
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return url
