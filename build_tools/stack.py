"""Describe the installed PyTorch, and the CUDA packages that go with it."""

import ctypes
import importlib.metadata
import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

CUDA_LIBRARIES = Path(__file__).resolve().parents[1] / "transformer_engine/_cuda_libraries.py"
# The oldest PyTorch that the tests run on.
MIN_TORCH = "2.7"
# Upstream refuses an older cuDNN. The number is in the form that cudnnGetVersion() returns.
MIN_CUDNN = 91200
# torch 2.15 has no build for Python 3.10.
KNOWN_GOOD_TORCH = f"pip install torch=={'2.15.0' if sys.version_info >= (3, 11) else '2.8.0'}"


@dataclass(frozen=True)
class Stack:
    """A PyTorch installation.

    Attributes:
        torch_version: Its `torch.__version__`.
        cuda_version: The CUDA that it was built for, or None for a CPU build.
        torch_folder: The folder of the `torch` package.
        torch_requirements: The dependencies that it declares to pip.
        cudnn_version: The version of the cuDNN that it loads, or 0 if it loads none.
        cudnn_is_from_pip: Whether that cuDNN is a pip package, and not the system's.
    """

    torch_version: str
    cuda_version: str | None
    torch_folder: Path
    torch_requirements: tuple[str, ...] = ()
    cudnn_version: int = MIN_CUDNN
    cudnn_is_from_pip: bool = False

    @classmethod
    def installed(cls) -> "Stack":
        """Describe the PyTorch that this Python imports, or raise a BuildError."""
        try:
            import torch
        except ImportError as error:
            raise BuildError(
                f"PyTorch does not import ({error}). If it is installed, pass --no-build-isolation"
                f" to pip. Otherwise run: {KNOWN_GOOD_TORCH}\nFor a uv project, see"
                " docs/installing.md."
            ) from None
        # The file is run alone, as the package around it is not assembled yet.
        cudnn_folder = runpy.run_path(str(CUDA_LIBRARIES))["torch_cudnn_folder"]()
        cudnn = cudnn_folder and load_library(str(cudnn_folder / "libcudnn_graph.so.9"))
        return cls(
            torch_version=torch.__version__,
            cuda_version=torch.version.cuda,
            torch_folder=Path(torch.__file__).parent,
            torch_requirements=tuple(importlib.metadata.requires("torch") or ()),
            cudnn_version=cudnn.cudnnGetVersion() if cudnn else 0,
            cudnn_is_from_pip=bool(cudnn_folder and cudnn_folder.match("nvidia/cudnn/lib")),
        )

    @property
    def cuda_major(self) -> str:
        """The major version of PyTorch's CUDA, such as "13"."""
        return str(self.cuda_version).partition(".")[0]

    @property
    def nvidia_folder(self) -> Path:
        """The folder in which pip puts the CUDA packages of this PyTorch."""
        return self.torch_folder.parent / "nvidia"

    @property
    def core_package(self) -> str:
        """The name of NVIDIA's package that has the core library for this CUDA."""
        return f"transformer_engine_cu{self.cuda_major}"

    @property
    def cudnn_requirement(self) -> str:
        """What to ask pip for, to get a cuDNN that is new enough."""
        return f"{self.requirement('cudnn')}>=9.12"

    @property
    def pins_old_cudnn(self) -> bool:
        """Whether PyTorch makes pip put too old a cuDNN back, whatever is installed now."""
        for line in self.torch_requirements:
            pin = re.match(r"nvidia-cudnn\S*==(\d+)\.(\d+)", line)
            if pin and int(pin[1]) * 10000 + int(pin[2]) * 100 < MIN_CUDNN:
                return True
        return False

    @property
    def has_old_system_cudnn(self) -> bool:
        """Whether PyTorch would load too old a cuDNN from the system, as in older containers."""
        if any(line.startswith("nvidia-cudnn") for line in self.torch_requirements):
            return False
        # If this PyTorch has pip's cuDNN now, an earlier install of the fork has seen to that.
        return self.cudnn_version < MIN_CUDNN or self.cudnn_is_from_pip

    def requirement(self, part: str) -> str:
        """What to ask pip for, to get cudnn, nccl or an extra of cuda-toolkit for this CUDA."""
        if part in ("cudnn", "nccl"):
            return f"nvidia-{part}-cu{self.cuda_major}"
        if part == "crt" and self.cuda_major == "12":
            part = "nvcc"
        # Only the metapackage knows a part's version: CUDA 13.4 has nvidia-cuda-cccl 13.3.4.
        return f"cuda-toolkit[{part}]=={self.cuda_version}.*"


def installed_version(package: str) -> str | None:
    """Return the version of a pip package, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def load_library(name: str) -> ctypes.CDLL | None:
    """Load a shared library, or return None if that fails."""
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
