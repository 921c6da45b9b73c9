"""Decide where the wheel's extension comes from, and what the wheel depends on."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import dependencies, extension, pin, reuse
from .stack import Stack

# Python runs a .pth file's import when it starts, which is before PyTorch can load its cuDNN.
CUDNN_MODULE = "te_newer_cudnn"


@dataclass(frozen=True)
class Plan:
    """What goes into a wheel, besides the Python files.

    Attributes:
        requirements: What pip installs with the wheel.
        stack: The PyTorch that the wheel is for, or None if it is for any.
        binary: Compiles or finds the extension. It is None if NVIDIA's package provides that.
    """

    requirements: list[str]
    stack: Stack | None = None
    binary: Callable[[], Path] | None = None

    def add_files(self, package: Path) -> None:
        """Write the files that depend on this machine into `package`, and beside it."""
        if self.binary:
            shutil.copy(self.binary(), package)
        if self.stack:
            # Installers cache a wheel whatever its torch, so the import compares it with this.
            built_for = {"torch": self.stack.torch_version, "cuda": self.stack.cuda_version}
            (package / "BUILT_FOR.json").write_text(json.dumps(built_for), encoding="utf-8")

        module = package.with_name(f"{CUDNN_MODULE}.py")
        startup_file = package.with_name(f"{CUDNN_MODULE}.pth")
        if self.stack and self.stack.has_old_system_cudnn:
            shutil.copy(Path(__file__).with_name(module.name), module)
            startup_file.write_text(f"import {CUDNN_MODULE}\n", encoding="utf-8")
        else:
            # An earlier build in the same folder may have been for another environment.
            module.unlink(missing_ok=True)
            startup_file.unlink(missing_ok=True)


def portable() -> Plan:
    """Plan a wheel for any PyTorch, beside which pip builds NVIDIA's package of the extension."""
    return Plan([f"transformer_engine_torch=={pin.read().version}", dependencies.TORCH])


def for_this_machine() -> Plan:
    """Plan a wheel for the installed PyTorch, and download what compiling it will need."""
    stack = Stack.installed()
    version = pin.read().version
    requirements = dependencies.for_stack(stack, version, with_upstreams_extension=False)
    if compiled := reuse.fork_extension(stack):
        return Plan(requirements, stack, lambda: compiled)
    if reuse.upstreams_extension_fits(stack):
        return Plan(dependencies.for_stack(stack, version, with_upstreams_extension=True), stack)
    extension.fetch_inputs(stack)
    return Plan(requirements, stack, lambda: extension.build(stack))
