"""Report in seconds what would otherwise fail after a long compile, or at import."""

import ctypes
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

KNOWN_GOOD_TORCH = "pip install torch==2.15.0 nvidia-curand"
MIN_CUDNN = 91200
# First in cuBLAS 13.2. The CUDA 13 core library cannot be loaded without it.
CUBLAS_SYMBOL = "cublasLtGroupedMatrixLayoutInit_internal"
# What the extension's sources include, and the pip package that has it.
HEADER_PACKAGES = {
    "cuda_runtime.h": "nvidia-cuda-runtime",
    "crt/host_config.h": "nvidia-cuda-crt",
    "nv/target": "nvidia-cuda-cccl",
    "cublasLt.h": "nvidia-cublas",
    "cusparse.h": "nvidia-cusparse",
    "cusolverDn.h": "nvidia-cusolver",
    "nvrtc.h": "nvidia-cuda-nvrtc",
    "nvtx3/nvToolsExt.h": "nvidia-nvtx",
    "cudnn.h": "nvidia-cudnn",
    "nccl.h": "nvidia-nccl",
}


@dataclass(frozen=True)
class Stack:
    """Where the installed PyTorch and its CUDA packages are."""

    torch_version: str
    cuda_version: str | None
    torch_folder: Path
    torch_requirements: tuple[str, ...] = ()

    @property
    def cuda_major(self) -> str:
        return str(self.cuda_version).partition(".")[0]

    @property
    def nvidia_folder(self) -> Path:
        return self.torch_folder.parent / "nvidia"

    def pins_below(self, package: str, minimum: tuple[int, int]) -> bool:
        """Whether pip will put an older version back, whatever is installed now."""
        pins = (re.match(rf"{package}\S*==(\d+)\.(\d+)", line) for line in self.torch_requirements)
        return any(pin and (int(pin[1]), int(pin[2])) < minimum for pin in pins)

    def install_command(self, package: str) -> str:
        if self.cuda_major == "12":
            package = package.replace("cuda-crt", "cuda-nvcc") + "-cu12"
        elif package in ("nvidia-cudnn", "nvidia-nccl"):
            package += "-cu13"
        if "-cuda-" in package:
            package = f"'{package}=={self.cuda_version}.*'"
        return f"pip install --upgrade {package}"


def check(upstream_version: str) -> None:
    try:
        import torch
    except ImportError as error:
        raise BuildError(
            f"PyTorch does not import ({error}). If it is installed, pass --no-build-isolation to"
            f" pip. Otherwise run: {KNOWN_GOOD_TORCH}"
        ) from None
    requirements = tuple(importlib.metadata.requires("torch") or ())
    stack = Stack(torch.__version__, torch.version.cuda, Path(torch.__file__).parent, requirements)
    problems = list(torch_problems(stack))
    if not problems:
        problems += library_problems(stack)
        if _installed_version("transformer_engine_torch") != upstream_version:
            problems += compile_problems(stack)
    if problems:
        raise BuildError(
            "this environment cannot install or run it.\n\n"
            + "".join(f"- {problem}\n" for problem in problems)
            + "\nTo build a wheel that runs elsewhere, set NVTE_SKIP_PREFLIGHT=1."
        )


def torch_problems(stack: Stack) -> Iterator[str]:
    if stack.cuda_major not in ("12", "13"):
        yield f"torch {stack.torch_version} is not a CUDA 12 or 13 build. Run: {KNOWN_GOOD_TORCH}"


def library_problems(stack: Stack) -> Iterator[str]:
    """Check the shared libraries that Transformer Engine loads at import."""
    for name, package in {"curand": "nvidia-curand", "nvrtc": "nvidia-cuda-nvrtc"}.items():
        roots = [os.getenv(f"{name.upper()}_{suffix}") for suffix in ("HOME", "PATH")]
        roots += [os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), "/usr/local/cuda"]
        files = (
            file
            for root in filter(None, [*roots, str(stack.nvidia_folder)])
            for file in Path(root).rglob(f"lib{name}.so*")
            if "stub" not in str(file)
        )
        if not any(files) and _load(f"lib{name}.so") is None:
            yield f"lib{name} is missing. Run: {stack.install_command(package)}"

    # torch has loaded these already, and Transformer Engine gets the same copies.
    if _load("libnccl.so.2") is None:
        yield f"libnccl is missing. Run: {stack.install_command('nvidia-nccl')}"
    cudnn, upgrade = _load("libcudnn.so.9"), stack.install_command("nvidia-cudnn")
    if stack.pins_below("nvidia-cudnn", (9, 12)):
        yield (
            "cuDNN 9.12 or newer is needed, but pip restores the older one that torch"
            f" {stack.torch_version} pins at every install. Fix anything else in this list, and"
            f" run: NVTE_SKIP_PREFLIGHT=1 pip install --no-build-isolation . && {upgrade}"
        )
    elif cudnn is None or cudnn.cudnnGetVersion() < MIN_CUDNN:
        yield f"cuDNN 9.12 or newer is needed. Run: {upgrade}"
    if stack.cuda_major == "13" and (
        stack.pins_below("cuda-toolkit", (13, 1))
        or not hasattr(_load("libcublasLt.so.13"), CUBLAS_SYMBOL)
    ):
        yield (
            f"cuBLAS 13.2 or newer is needed, and torch {stack.torch_version} brings an older one."
            f" Run: {KNOWN_GOOD_TORCH}"
        )


def compile_problems(stack: Stack) -> Iterator[str]:
    """Check what pip needs to compile upstream's transformer_engine_torch."""
    if not (
        stack.torch_folder / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    ).exists():
        yield (
            f"torch {stack.torch_version} is too new: it lacks ProcessGroupNCCL.hpp, which"
            f" upstream's extension includes. Run: {KNOWN_GOOD_TORCH}"
        )
    if _installed_version("wheel") is None:
        yield "The wheel package is missing. Run: pip install wheel ninja"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python.h is missing. Run: apt-get install python3-dev"
    if os.getenv("NVTE_WITH_NCCL_EP") is None:
        yield (
            "Upstream builds its NCCL expert parallelism by default, which the fork is not tested"
            " with. Set the variable to 1 if you need it. Run: export NVTE_WITH_NCCL_EP=0"
        )
    in_git_tree = any(
        (folder / ".git").exists() for folder in Path(tempfile.gettempdir(), "x").parents
    )
    if in_git_tree and os.getenv("NVTE_NO_LOCAL_VERSION") != "1":
        yield (
            "The temporary folder is inside a git tree, whose commit would get into the extension's"
            " version. Run: export NVTE_NO_LOCAL_VERSION=1"
        )
    compiler = shlex.split(os.getenv("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        yield f"The C++ compiler {compiler[0]} is missing. Run: apt-get install g++"
    else:
        yield from _header_problems(stack, compiler)


def _header_problems(stack: Stack, compiler: list[str]) -> Iterator[str]:
    pip_includes = sorted(stack.nvidia_folder.glob("*/include"))
    toolkit = _toolkit_include(stack)
    # Upstream's build takes the toolkit's headers where there is a toolkit, and otherwise pip's.
    includes = [f"-I{folder}" for folder in ([toolkit] if toolkit else pip_includes)]
    probe = "".join(f"#if __has_include(<{name}>)\n{name}\n#endif\n" for name in HEADER_PACKAGES)
    command = [*compiler, "-E", "-P", "-x", "c++", *includes, "-"]
    found = subprocess.run(command, input=probe, capture_output=True, text=True).stdout.split()

    export: dict[str, str] = {}
    for header, package in HEADER_PACKAGES.items():
        if header in found:
            continue
        folder = next((folder for folder in pip_includes if (folder / header).exists()), None)
        if folder:
            export[header] = str(folder)
        else:
            yield f"{header} is missing. Run: {stack.install_command(package)}"
    if export:
        folders = shlex.quote(":".join(dict.fromkeys(export.values())))
        yield (
            f"The compiler does not find {', '.join(export)}."
            f" Run: export CPATH={folders}${{CPATH:+:$CPATH}}"
        )


def _toolkit_include(stack: Stack) -> Path | None:
    if os.getenv("NVTE_BUILD_USE_NVIDIA_WHEELS") == "1":
        return None
    candidates = [
        Path(os.getenv("CUDA_HOME", os.devnull), "bin/nvcc"),
        *stack.nvidia_folder.glob("cu[0-9]*/bin/nvcc"),
        Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"),
    ]
    return next(
        (nvcc.resolve().parents[1] / "include" for nvcc in candidates if nvcc.is_file()), None
    )


def _load(library: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(library)
    except OSError:
        return None


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
