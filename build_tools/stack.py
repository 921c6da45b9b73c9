"""The installed PyTorch and its CUDA packages."""

import ctypes
import importlib.metadata
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

# torch 2.15 has no build for Python 3.10.
KNOWN_GOOD_TORCH = f"pip install torch=={'2.15.0' if sys.version_info >= (3, 11) else '2.8.0'}"
# The oldest that the tests run on.
MIN_TORCH = "2.7"
MIN_CUDNN = 91200


@dataclass(frozen=True)
class Stack:
    """Where the installed PyTorch and its CUDA packages are."""

    torch_version: str
    cuda_version: str | None
    torch_folder: Path
    torch_requirements: tuple[str, ...] = ()

    @classmethod
    def installed(cls) -> "Stack":
        try:
            import torch
        except ImportError as error:
            raise BuildError(
                f"PyTorch does not import ({error}). If it is installed, pass --no-build-isolation"
                f" to pip. Otherwise run: {KNOWN_GOOD_TORCH}"
            ) from None
        requirements = tuple(importlib.metadata.requires("torch") or ())
        return cls(torch.__version__, torch.version.cuda, Path(torch.__file__).parent, requirements)

    @property
    def cuda_major(self) -> str:
        return str(self.cuda_version).partition(".")[0]

    @property
    def nvidia_folder(self) -> Path:
        return self.torch_folder.parent / "nvidia"

    @property
    def core_package(self) -> str:
        return f"transformer_engine_cu{self.cuda_major}"

    @property
    def pins_old_cudnn(self) -> bool:
        return self.pins_below("nvidia-cudnn", (9, 12))

    @property
    def cudnn_requirement(self) -> str:
        return f"{self.requirement('cudnn')}>=9.12"

    def pins_below(self, package: str, minimum: tuple[int, int]) -> bool:
        """Whether pip will put an older version back, whatever is installed now."""
        pins = (re.match(rf"{package}\S*==(\d+)\.(\d+)", line) for line in self.torch_requirements)
        return any(pin and (int(pin[1]), int(pin[2])) < minimum for pin in pins)

    def requirement(self, part: str) -> str:
        """What to ask pip for, to get cudnn, nccl or an extra of cuda-toolkit for this CUDA."""
        if part in ("cudnn", "nccl"):
            return f"nvidia-{part}-cu{self.cuda_major}"
        if part == "crt" and self.cuda_major == "12":
            part = "nvcc"
        # Only the metapackage knows a part's version: CUDA 13.4 has nvidia-cuda-cccl 13.3.4.
        return f"cuda-toolkit[{part}]=={self.cuda_version}.*"


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def load_library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
