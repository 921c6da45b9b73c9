"""What pip must install with the package."""

import os
from pathlib import Path

from .stack import MIN_TORCH, Stack, load_library

# What upstream's transformer_engine_torch asks for, besides the core library and torch.
UPSTREAMS = [
    "einops",
    "onnxscript",
    "onnx",
    "packaging",
    "pydantic",
    "nvdlfw-inspect",
    "nvidia-cudnn-frontend>=1.29.0",
]
# te-checkpoint reads and writes such files.
OURS = ["safetensors"]
# NVIDIA's containers have pre-releases, and pip must not replace those.
TORCH = f"torch>={MIN_TORCH}.0a0"
NEED_TORCH = ("torch", "nvdlfw-inspect", "transformer_engine_torch")
CURAND = "libcurand.so"


def for_stack(stack: Stack, version: str, with_upstreams_extension: bool) -> list[str]:
    requirements = [f"{stack.core_package}=={version}", TORCH, *UPSTREAMS, *OURS]
    if with_upstreams_extension:
        requirements.append(f"transformer_engine_torch=={version}")
    if not _has_curand(stack):
        requirements.append(f"cuda-toolkit[curand]=={stack.cuda_major}.*")
    if stack.pins_old_cudnn:
        # pip overrides torch's pin only if nothing that it installs depends on torch.
        requirements = [line for line in requirements if not line.startswith(NEED_TORCH)]
        requirements.append(stack.cudnn_requirement)
    return requirements


def _has_curand(stack: Stack) -> bool:
    """Look where Transformer Engine does at import. Recent PyTorch does not bring cuRAND."""
    roots = [os.getenv(name) for name in ("CURAND_HOME", "CURAND_PATH", "CUDA_HOME", "CUDA_PATH")]
    files = (
        file
        for root in filter(None, [*roots, "/usr/local/cuda", str(stack.nvidia_folder)])
        for file in Path(root).rglob(f"{CURAND}*")
        if "stub" not in str(file)
    )
    return any(files) or load_library(CURAND) is not None
