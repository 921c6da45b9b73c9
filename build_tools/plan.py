"""Decide where the wheel's extension comes from, and what the wheel depends on."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import dependencies, extension, pin, reuse
from .stack import Stack


@dataclass(frozen=True)
class Plan:
    """A wheel for `stack`, or for any. `binary` compiles or finds its extension, if it has one."""

    requirements: list[str]
    stack: Stack | None = None
    binary: Callable[[], Path] | None = None

    def add_files(self, package: Path) -> None:
        if self.binary:
            shutil.copy(self.binary(), package)
        if self.stack:
            # Installers cache a wheel whatever its torch, so the import compares it with this.
            built_for = {"torch": self.stack.torch_version, "cuda": self.stack.cuda_version}
            (package / "BUILT_FOR.json").write_text(json.dumps(built_for), encoding="utf-8")


def portable() -> Plan:
    """A wheel for any machine, where pip then builds upstream's package of the extension."""
    return Plan([f"transformer_engine_torch=={pin.read().version}", dependencies.TORCH])


def for_this_machine() -> Plan:
    stack, version = Stack.installed(), pin.read().version
    requirements = dependencies.for_stack(stack, version, with_upstreams_extension=False)
    if compiled := reuse.our_extension(stack):
        return Plan(requirements, stack, lambda: compiled)
    if reuse.upstreams_extension_fits(stack):
        return Plan(dependencies.for_stack(stack, version, with_upstreams_extension=True), stack)
    extension.fetch_inputs(stack)
    return Plan(requirements, stack, lambda: extension.build(stack))
