"""Compile upstream's PyTorch extension from its pinned sources, with CMakeLists.txt."""

import hashlib
import inspect
import os
import re
import shutil
import sysconfig
import tarfile
from pathlib import Path

from . import cmake, pin, switches, toolchain
from .editing import apply_all
from .edits.packaging_only import EXTENSION_EDITS
from .progress import say
from .stack import Stack

BUILDS = pin.ROOT / "build/extension"


def file_name(stack: Stack) -> str:
    """Return the binary's name. It has a hash of all inputs, so a namesake can be reused."""
    import torch

    inputs = [
        pin.read(pin.EXTENSION_PIN_FILE).sha256,
        EXTENSION_EDITS,
        (pin.ROOT / "CMakeLists.txt").read_bytes(),
        (str(stack.torch_version), stack.cuda_version, torch.version.git_version),
        switches.read(),
        [os.getenv(name) or "" for name in ("CXX", "CXXFLAGS", "LDFLAGS")],
    ]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    return f"transformer_engine_torch.{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"


def fetch_inputs(stack: Stack) -> None:
    """Download all that `build` needs."""
    pin.fetch_extension_sdist()
    toolchain.cuda_includes(stack)
    for name in toolchain.PROGRAMS:
        toolchain.program(name)


def build(stack: Stack) -> Path:
    """Compile the extension, and return the binary, which stays in build/ for the next time."""
    binary = BUILDS / file_name(stack)
    jobs = switches.max_jobs()
    folder = binary.with_suffix("")
    shutil.rmtree(folder, ignore_errors=True)
    say(
        f"compiling the extension for torch {stack.torch_version} with MAX_JOBS={jobs},"
        " which takes about three minutes on two cores"
    )
    variables: dict[str, str | Path] = {
        "UPSTREAM_DIR": unpack_sources(folder),
        "CUDA_INCLUDE_DIRS": ";".join(map(str, toolchain.cuda_includes(stack))),
        **_python_variables(),
        **_torch_variables(),
        **switches.read(),
    }
    cmake.build("The extension", pin.ROOT, folder, variables, report=say)
    (folder / "transformer_engine_torch.so").replace(binary)
    shutil.rmtree(folder)
    return binary


def unpack_sources(folder: Path) -> Path:
    """Unpack the sdist into `folder`, apply our edits, and return its top folder."""
    sdist = pin.fetch_extension_sdist()
    with tarfile.open(sdist) as archive:
        archive.extractall(folder)
    top = folder / sdist.name.removesuffix(".tar.gz")
    edited = apply_all(EXTENSION_EDITS, lambda name: (top / name).read_text(encoding="utf-8"))
    for name, text in edited.items():
        (top / name).write_text(text, encoding="utf-8")
    return top


def _python_variables() -> dict[str, str]:
    """Return the flags and folders that setuptools gives every extension."""
    config = sysconfig.get_config_vars()
    return {
        "PYTHON_INCLUDE_DIR": sysconfig.get_path("include"),
        "PYTHON_COMPILE_FLAGS": config["CFLAGS"],
        "PYTHON_LINK_FLAGS": config["LDCXXSHARED"].removeprefix(config["CXX"]),
    }


def _torch_variables() -> dict[str, str]:
    """Return what PyTorch gives every extension. Its CMake package would need a CUDA toolkit."""
    import torch
    from torch.utils import cpp_extension

    # PyTorch has no function that tells its C++ standard, but its module names that one first.
    flags = re.findall(r"-std=c\+\+\d\d", inspect.getsource(cpp_extension))[:1]
    # Up to release 2.8, PyTorch also spells out pybind11's ABI.
    for name in ("PYBIND11_COMPILER_TYPE", "PYBIND11_STDLIB", "PYBIND11_BUILD_ABI"):
        if value := getattr(torch._C, f"_{name}", None):
            flags.append(f'-D{name}="{value}"')
    return {
        "TORCH_INCLUDE_DIRS": ";".join(cpp_extension.include_paths()),
        "TORCH_LIBRARY_DIRS": ";".join(cpp_extension.library_paths()),
        "TORCH_COMPILE_FLAGS": ";".join(flags),
    }
