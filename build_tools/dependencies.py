"""List what pip must install with the package."""

import os
from pathlib import Path

from .stack import MIN_TORCH, Stack, load_library

# What upstream's transformer_engine_torch asks for, besides the core library and torch.
OF_UPSTREAM = [
    "einops",
    "onnxscript",
    "onnx",
    "packaging",
    "pydantic",
    "nvdlfw-inspect",
    "nvidia-cudnn-frontend>=1.29.0",
]
# te-checkpoint reads and writes such files.
OF_THE_FORK = ["safetensors"]
# NVIDIA's containers have pre-releases, and pip must not replace those.
TORCH = f"torch>={MIN_TORCH}.0a0"
DEPEND_ON_TORCH = ("torch", "nvdlfw-inspect", "transformer_engine_torch")
CURAND = "libcurand.so"


def for_stack(stack: Stack, version: str, with_upstreams_extension: bool) -> list[str]:
    """Return the requirements of a wheel for this PyTorch.

    Args:
        stack: The PyTorch that the wheel is for.
        version: The release of upstream that the fork is assembled from.
        with_upstreams_extension: Whether the wheel uses NVIDIA's package of the extension.
    """
    requirements = [f"{stack.core_package}=={version}", TORCH, *OF_UPSTREAM, *OF_THE_FORK]
    if with_upstreams_extension:
        requirements.append(f"transformer_engine_torch=={version}")
    if not _has_curand(stack):
        requirements.append(f"cuda-toolkit[curand]=={stack.cuda_major}.*")
    if stack.pins_old_cudnn:
        # pip overrides torch's pin only if nothing that it installs depends on torch.
        requirements = [line for line in requirements if not line.startswith(DEPEND_ON_TORCH)]
    if stack.pins_old_cudnn or stack.has_old_system_cudnn:
        requirements.append(stack.cudnn_requirement)
    return requirements


def _has_curand(stack: Stack) -> bool:
    """Look where Transformer Engine does at import. Recent PyTorch does not bring cuRAND."""
    homes = [os.getenv(name) for name in ("CURAND_HOME", "CURAND_PATH", "CUDA_HOME", "CUDA_PATH")]
    for home in filter(None, [*homes, "/usr/local/cuda", str(stack.nvidia_folder)]):
        if any("stub" not in str(file) for file in Path(home).rglob(f"{CURAND}*")):
            return True
    return load_library(CURAND) is not None
