"""Decide where the wheel's extension comes from, and what the wheel depends on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import dependencies, extension, pin, reuse
from .errors import DownloadError
from .progress import say
from .stack import Stack


@dataclass(frozen=True)
class Plan:
    """`binary` compiles or finds the extension for the wheel. Without it, the wheel has none."""

    requirements: list[str]
    binary: Callable[[], Path] | None = None


def portable() -> Plan:
    """A wheel for any machine, where pip then builds upstream's package of the extension."""
    return Plan([f"transformer_engine_torch=={pin.read().version}"])


def for_this_machine() -> Plan:
    stack, version = Stack.installed(), pin.read().version
    requirements = dependencies.for_stack(stack, version, with_upstreams_extension=False)
    if compiled := reuse.our_extension(stack):
        return Plan(requirements, lambda: compiled)
    if reuse.upstreams_extension_fits(stack):
        return Plan(dependencies.for_stack(stack, version, with_upstreams_extension=True))
    try:
        extension.fetch_inputs(stack)
    except DownloadError:
        # The offline install of dcp.2 sets this, and gives the sdist to pip alone.
        if os.getenv("NVTE_PYTORCH_FORCE_BUILD") != "TRUE":
            raise
        say("the extension's build cannot fetch its inputs, so upstream's slower one is used")
        return portable()
    return Plan(requirements, lambda: extension.build(stack))
