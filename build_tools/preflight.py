"""Report in seconds what only the user can fix, and what would otherwise fail much later."""

import re
import shlex
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from . import reuse, toolchain
from .errors import BuildError
from .installer import Installer, pip_install_environment
from .stack import KNOWN_GOOD_TORCH, MIN_CUDNN, MIN_TORCH, Stack, installed_version, load_library


def check(version: str) -> None:
    """Raise a BuildError that lists all that stops the install of this version."""
    stack = Stack.installed()
    problems = list(torch_problems(stack))
    if not problems:
        problems += constraint_problems(version)
        problems += uv_problems(stack, version)
        problems += library_problems(stack)
        if not (reuse.our_extension(stack) or reuse.upstreams_extension_fits(stack)):
            problems += compile_problems(stack)
    if problems:
        raise BuildError(
            "this environment cannot install or run it.\n\n"
            + "".join(f"- {problem}\n" for problem in problems)
            + "\nTo build a wheel that runs elsewhere, set NVTE_SKIP_PREFLIGHT=1."
        )


def torch_problems(stack: Stack) -> Iterator[str]:
    from packaging.version import Version

    # NVIDIA's containers have pre-releases, such as 2.8.0a0, which sort below their release.
    if Version(stack.torch_version).release < Version(MIN_TORCH).release:
        yield (
            f"torch {stack.torch_version} is too old: {MIN_TORCH} or newer is needed."
            f" Run: {KNOWN_GOOD_TORCH}"
        )
    elif stack.cuda_major not in ("12", "13"):
        yield f"torch {stack.torch_version} is not a CUDA 12 or 13 build. Run: {KNOWN_GOOD_TORCH}"


def constraint_problems(version: str) -> Iterator[str]:
    """NVIDIA's containers pin their own build in a constraint file."""
    from packaging.requirements import InvalidRequirement, Requirement

    for file in _constraint_files():
        for line in file.read_text(encoding="utf-8").splitlines():
            if not re.match(r"\s*transformer[-_.]engine", line, re.IGNORECASE):
                continue
            try:
                pinned = Requirement(re.split(r"\s(?:#|--|\\)", line)[0].strip())
            except InvalidRequirement:
                continue  # pip reports it.
            name = re.sub(r"[-_.]", "_", pinned.name.lower())
            if not re.fullmatch(r"transformer_engine(_cu\d+)?", name):
                continue
            ours = version if name == "transformer_engine" else version.partition("+")[0]
            applies = pinned.marker is None or pinned.marker.evaluate()
            if applies and (pinned.url or ours not in pinned.specifier):
                yield (
                    f"pip's constraint file {file} pins {pinned}, so pip would end in"
                    " ResolutionImpossible. Remove the pin. Run:"
                    f" sed -i '/^ *transformer.engine/Id' {shlex.quote(str(file))}"
                )


def _constraint_files() -> list[Path]:
    installer = Installer.running()
    # uv does not read pip's settings.
    names = "" if installer.uv else pip_install_environment().get("PIP_CONSTRAINT", "")
    files = [installer.folder / name for name in names.split()]
    return [file for file in files if file.is_file()]


def uv_problems(stack: Stack, version: str) -> Iterator[str]:
    release = version.partition("+")[0]
    if Installer.running().uv and installed_version(stack.core_package) != release:
        yield (
            "uv installs in parallel, so the stock files in NVIDIA's core wheel could land on top"
            f" of the fork's. Install it first. Run: uv pip install pip {stack.core_package}=="
            f"{release} && uv pip install --no-build-isolation ."
        )


def library_problems(stack: Stack) -> Iterator[str]:
    """Check the libraries that torch has loaded, as Transformer Engine gets the same copies."""
    cudnn = load_library("libcudnn.so.9")
    # Where torch pins an old one from pip, our dependencies replace it.
    if not stack.pins_old_cudnn and (cudnn is None or cudnn.cudnnGetVersion() < MIN_CUDNN):
        yield f"cuDNN 9.12 or newer is needed. Run: pip install '{stack.cudnn_requirement}'"


def compile_problems(stack: Stack) -> Iterator[str]:
    """Check what the compile needs, and the build does not fetch."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python.h is missing. Run: apt-get install python3-dev"
    compiler = toolchain.compiler()[0]
    if shutil.which(compiler) is None:
        yield f"The C++ compiler {compiler} is missing. Run: apt-get install g++"
        return
    folders = toolchain.installed_includes(stack)
    for header, part in toolchain.missing_headers(toolchain.HEADERS_WITH_TORCH, folders).items():
        yield f"{header} is missing. Run: pip install {shlex.quote(stack.requirement(part))}"
