"""Configure and build a CMake project with Ninja."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from . import switches, toolchain
from .errors import BuildError


def build(
    what: str,
    source: Path,
    folder: Path,
    variables: Mapping[str, str | Path],
    report: Callable[[str], None] = lambda message: None,
) -> None:
    """Build the project in `source`, or raise a BuildError.

    Args:
        what: The name of the result, with which the error begins.
        source: The folder that holds CMakeLists.txt.
        folder: The folder to build in.
        variables: The CMake variables to define.
        report: Is given a message whenever a step has finished.
    """
    cmake = toolchain.program("cmake")
    variables = {
        "CMAKE_MAKE_PROGRAM": toolchain.program("ninja"),
        # A build type from the environment would add flags.
        "CMAKE_BUILD_TYPE": "",
        **variables,
    }
    definitions = [f"-D{name}={value}" for name, value in variables.items()]
    _run(what, [cmake, "-G", "Ninja", "-S", source, "-B", folder, *definitions], report)
    _run(what, [cmake, "--build", folder, "--parallel", str(switches.max_jobs())], report)


def _run(what: str, command: list[str | Path], report: Callable[[str], None]) -> None:
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t] "}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        for line in process.stdout:
            if step := re.match(r"\[(\d+)/(\d+)\] ", line):
                report(f"finished step {step[1]} of {step[2]}")
            else:
                sys.stderr.write(line)
    if process.returncode != 0:
        raise BuildError(
            f"{what} did not compile, for the reason above. If the compiler was killed, it"
            " ran out of memory: each job takes up to 4 GB, so set MAX_JOBS lower. If CMake is too"
            " old, run: pip install --upgrade cmake"
        )
