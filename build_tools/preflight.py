"""Report in seconds what only the user can fix, and what would otherwise fail much later.

Each `*_problems` function yields sentences that end with the command that fixes the problem.
"""

import re
import shlex
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from . import constraints, dependencies, reuse, toolchain
from .errors import BuildError
from .installer import Installer
from .stack import KNOWN_GOOD_TORCH, MIN_CUDNN, MIN_TORCH, Stack, installed_version


def check(version: str) -> None:
    """Raise a BuildError that lists all that stops the install of this version of the fork."""
    stack = Stack.installed()
    problems = list(torch_problems(stack))
    if not problems:
        problems += constraint_problems(stack, version)
        problems += uv_problems(stack, version)
        problems += cudnn_problems(stack)
        problems += compile_problems(stack)
    if problems:
        raise BuildError(
            "this environment cannot install or run it.\n\n"
            + "".join(f"- {problem}\n" for problem in problems)
            + "\nTo build a wheel that runs elsewhere, set NVTE_SKIP_PREFLIGHT=1."
        )


def torch_problems(stack: Stack) -> Iterator[str]:
    """Check PyTorch's version, and that it is built for a CUDA that NVIDIA has a library for."""
    from packaging.version import Version

    # NVIDIA's containers have pre-releases, such as 2.8.0a0, which sort below their release.
    if Version(stack.torch_version).release < Version(MIN_TORCH).release:
        yield (
            f"torch {stack.torch_version} is too old: {MIN_TORCH} or newer is needed."
            f" Run: {KNOWN_GOOD_TORCH}"
        )
    elif stack.cuda_major not in ("12", "13"):
        yield f"torch {stack.torch_version} is not a CUDA 12 or 13 build. Run: {KNOWN_GOOD_TORCH}"


def constraint_problems(stack: Stack, version: str) -> Iterator[str]:
    """Check that pip's constraints allow the fork and its dependencies."""
    release = version.partition("+")[0]
    requirements = dependencies.for_stack(stack, release, with_upstreams_extension=False)
    for file in constraints.files():
        pins = constraints.conflicts(file, [f"transformer_engine=={version}", *requirements])
        if not pins:
            continue
        # A name may be spelled with any of three separators.
        names = "|".join(re.sub(r"[-_.]", ".", pin.name) for pin in pins)
        yield (
            f"pip's constraint file {file} pins {' and '.join(map(str, pins))}, so pip would end in"
            " ResolutionImpossible. The other pins can stay. Run:"
            f" sed -i -E '/^ *({names})([^a-z0-9_.-]|$)/Id' {shlex.quote(str(file))}"
        )


def uv_problems(stack: Stack, version: str) -> Iterator[str]:
    """Check that uv will not install NVIDIA's core package together with the fork."""
    release = version.partition("+")[0]
    if Installer.running().uv and installed_version(stack.core_package) != release:
        core = f"{stack.core_package}=={release}"
        yield (
            "uv installs in parallel, so the stock files in NVIDIA's core wheel could land on top"
            f" of the fork's. Install it first. In a uv project, name {core} as docs/installing.md"
            f" shows. Run: uv pip install pip {core} && uv pip install --no-build-isolation ."
        )


def cudnn_problems(stack: Stack) -> Iterator[str]:
    """Check the cuDNN that PyTorch has loaded, as Transformer Engine shares it."""
    is_replaced_by_install = stack.pins_old_cudnn or stack.has_old_system_cudnn
    if stack.cudnn_version < MIN_CUDNN and not is_replaced_by_install:
        yield f"cuDNN 9.12 or newer is needed. Run: pip install '{stack.cudnn_requirement}'"


def compile_problems(stack: Stack) -> Iterator[str]:
    """Check what the compiler needs, apart from what the build fetches."""
    compiler = toolchain.compiler()[0]
    if shutil.which(compiler) is None:
        yield f"The C++ compiler {compiler} is missing. Run: apt-get install g++"
        return
    if reuse.fork_extension(stack) or reuse.upstreams_extension_fits(stack):
        return  # Only the stand-in libraries are compiled, and they include no headers.
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python.h is missing. Run: apt-get install python3-dev"
    folders = toolchain.installed_includes(stack)
    for header, part in toolchain.missing_headers(toolchain.HEADERS_WITH_TORCH, folders).items():
        yield f"{header} is missing. Run: pip install {shlex.quote(stack.requirement(part))}"
