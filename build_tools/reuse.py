"""Find an extension that is compiled already, and fits the installed PyTorch."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from . import extension, pin, switches
from .stack import Stack, installed_version

# This matches the mangled names of the namespaces at, c10, c10d and torch.
MISSING_FROM_TORCH = re.compile(r"undefined symbol: _Z[A-Z]*(2at|3c10|4c10d|5torch)")


def fork_extension(stack: Stack) -> Path | None:
    """Return the binary for this PyTorch that an earlier build left in build/, or installed."""
    folders = [extension.BUILDS]
    for package in importlib.metadata.distributions(name="transformer_engine"):
        folders.append(Path(str(package.locate_file("transformer_engine"))))
    name = extension.file_name(stack)
    return next((folder / name for folder in folders if (folder / name).exists()), None)


def upstreams_extension_fits(stack: Stack) -> bool:
    """Whether the transformer_engine_torch package of stock, or of dcp.2, can stay in use."""
    if installed_version("transformer_engine_torch") != pin.read().version:
        return False
    package = importlib.metadata.distribution("transformer_engine_torch")
    name = f"transformer_engine_torch{sysconfig.get_config_var('EXT_SUFFIX')}"
    binary = Path(str(package.locate_file(f"transformer_engine/wheel_lib/{name}")))
    requirements = " ".join(package.requires or ()).replace("-", "_")
    if not binary.exists() or stack.core_package not in requirements:
        return False

    built_with = {**switches.DEFAULTS}
    # The binary is searched only if the user cares, and has set the switch.
    if os.getenv("NVTE_WITH_NCCL_EP"):
        built_with["NVTE_WITH_NCCL_EP"] = str(int(b"nvte_ep_" in binary.read_bytes()))
    return switches.read() == built_with and _links_with_torch(binary, stack)


def _links_with_torch(binary: Path, stack: Stack) -> bool:
    # The package does not record its PyTorch, and importing it could crash, so the linker is asked.
    path = filter(None, [str(stack.torch_folder / "lib"), os.getenv("LD_LIBRARY_PATH")])
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(path), "LC_ALL": "C"}
    result = subprocess.run(["ldd", "-r", binary], env=environment, capture_output=True, text=True)
    return result.returncode == 0 and not MISSING_FROM_TORCH.search(result.stdout + result.stderr)
