"""Find the build's tools and CUDA's headers, and fetch into build/ those that are missing."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from .download import download
from .errors import BuildError
from .pin import ROOT
from .stack import MIN_CUDNN, Stack

FETCHED = ROOT / "build/tools"
PROGRAMS = ("cmake", "ninja")
# Each header that the extension includes, with the part of CUDA that has it. PyTorch brings these.
HEADERS_WITH_TORCH = {
    "cuda_runtime.h": "cudart",
    "cublasLt.h": "cublas",
    "cusparse.h": "cusparse",
    "cusolverDn.h": "cusolver",
    "nvrtc.h": "nvrtc",
    "nvtx3/nvToolsExt.h": "nvtx",
    "cudnn.h": "cudnn",
    "nccl.h": "nccl",
}
# Only a CUDA toolkit has these, so the build fetches them where there is none.
HEADERS_TO_FETCH = {"crt/host_config.h": "crt", "nv/target": "cccl"}
NVIDIA_LIBRARY = re.compile(r"nvidia/\w+/lib/")


def compiler() -> list[str]:
    """Return the words of the command that runs the C++ compiler."""
    return shlex.split(os.getenv("CXX") or "c++")


def program(name: str) -> Path:
    """Return the path of a program, which is fetched as a wheel if it is not installed."""
    # The environment need not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if installed := shutil.which(name, path=path):
        return Path(installed)
    namesakes = _fetch(name).rglob(name)
    fetched = next(file for file in namesakes if file.parent.name in ("bin", "scripts"))
    fetched.chmod(0o755)
    return fetched


def provide_modules() -> None:
    """Make `packaging` and `wheel` importable, as a new venv of Python 3.10 or 3.11 lacks them."""
    for name in ("packaging", "wheel"):
        if importlib.util.find_spec(name) is None:
            folder = str(_fetch(name))
            sys.path.append(folder)
            # Upstream's setup.py needs them too, and pip runs that when it downloads the sdist.
            paths = filter(None, [os.getenv("PYTHONPATH"), folder])
            os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def cuda_includes(stack: Stack) -> list[Path]:
    """Return folders that hold every CUDA header of the extension, and fetch what is missing."""
    folders = installed_includes(stack)
    for part in missing_headers(HEADERS_TO_FETCH, folders).values():
        folders += _fetch(stack.requirement(part)).glob("nvidia/*/include")
    # The compile comes before pip replaces an old cuDNN, and the sources refuse its headers.
    probe = f"#include <cudnn_version.h>\n#if CUDNN_VERSION < {MIN_CUDNN}\nold\n#endif\n"
    if "old" in _preprocess(probe, folders):
        folders.insert(0, _fetch(stack.cudnn_requirement) / "nvidia/cudnn/include")
    return folders


def installed_includes(stack: Stack) -> list[Path]:
    """Return the toolkit's folder of headers first, as upstream's build does, and then pip's."""
    other_cuda = re.compile(rf"cu(?!{stack.cuda_major})\d+")
    from_pip = sorted(stack.nvidia_folder.glob("*/include"))
    from_pip = [folder for folder in from_pip if not other_cuda.fullmatch(folder.parent.name)]
    return [*_toolkit_includes(stack), *from_pip]


def missing_headers(parts: dict[str, str], folders: list[Path]) -> dict[str, str]:
    """Return the items of `parts` whose header is neither in `folders` nor on the system."""
    # The compiler is asked, as it also knows the system's folders and CPATH.
    probe = "".join(f"#if !__has_include(<{name}>)\n{name}\n#endif\n" for name in parts)
    missing = _preprocess(probe, folders)
    return {name: part for name, part in parts.items() if name in missing}


def _preprocess(code: str, folders: list[Path]) -> list[str]:
    command = [*compiler(), "-E", "-P", "-x", "c++", *(f"-I{folder}" for folder in folders), "-"]
    result = subprocess.run(command, input=code, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(
            f"The C++ compiler {shlex.join(compiler())} does not work:\n{result.stderr}\n"
            "Set CXX to one that does, or run: apt-get install g++"
        )
    return result.stdout.split()


def _toolkit_includes(stack: Stack) -> list[Path]:
    if os.getenv("NVTE_BUILD_USE_NVIDIA_WHEELS") == "1":
        return []
    nvcc = shutil.which("nvcc")
    homes = [os.getenv("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    # A toolkit for another CUDA than PyTorch's would give the extension the wrong ABI.
    same_cuda = re.compile(rf"#define CUDART_VERSION\s+{stack.cuda_major}\d\d\d\b")
    for home in filter(None, homes):
        header = Path(home, "include/cuda_runtime_api.h").absolute()
        if header.exists() and same_cuda.search(header.read_text(encoding="utf-8")):
            return [header.parent]
    return []


def _fetch(requirement: str) -> Path:
    """Return a folder that holds the requirement's unpacked wheels."""
    folder = FETCHED / re.sub(r"\W+", "-", requirement).strip("-")
    if folder.exists():
        return folder
    FETCHED.mkdir(parents=True, exist_ok=True)
    arguments = ["--only-binary=:all:", requirement]
    # An extra of cuda-toolkit is nothing but its dependencies.
    has_extra = "[" in requirement
    if not has_extra:
        arguments.append("--no-deps")
    advice = f"Or install it first: pip install {shlex.quote(requirement)}"
    # The folder gets its name last, so that an interrupted build leaves no half of it.
    with tempfile.TemporaryDirectory(dir=FETCHED) as scratch:
        download(requirement, Path(scratch), *arguments, offline_advice=advice)
        unpacked = Path(scratch, "unpacked")
        for file in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(file) as wheel:
                # Only NVIDIA's headers are needed, and cuDNN's libraries take a gigabyte.
                names = [name for name in wheel.namelist() if not NVIDIA_LIBRARY.match(name)]
                wheel.extractall(unpacked, names)
        unpacked.rename(folder)
    return folder
