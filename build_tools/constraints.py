"""Find the lines of pip's constraint files that rule out the fork or one of its dependencies.

NVIDIA's containers pin every package that they ship, Transformer Engine among them. pip reads the
pins before it starts the build, so the build can only say which lines to remove.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .installer import Installer, pip_install_environment
from .stack import installed_version

# A new environment has no `packaging` until toolchain.provide_modules() has run.
if TYPE_CHECKING:
    from packaging.requirements import Requirement


def files() -> list[Path]:
    """Return the constraint files that the running pip has from its settings."""
    installer = Installer.running()
    if installer.uv:
        return []  # uv does not read pip's settings.
    names = pip_install_environment().get("PIP_CONSTRAINT", "").split()
    paths = [installer.folder / name for name in names]
    return [path for path in paths if path.is_file()]


def conflicts(file: Path, requirements: Iterable[str]) -> list["Requirement"]:
    """Return the pins in `file` that cannot be met together with `requirements`."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    needed = {canonicalize_name(each.name): each for each in map(Requirement, requirements)}
    conflicting = []
    for pin in _read_pins(file):
        requirement = needed.get(canonicalize_name(pin.name))
        if requirement is not None and not _can_both_hold(pin, requirement):
            conflicting.append(pin)
    return conflicting


def _read_pins(file: Path) -> list["Requirement"]:
    from packaging.requirements import InvalidRequirement, Requirement

    pins = []
    for line in file.read_text(encoding="utf-8").splitlines():
        without_comment_or_options = re.split(r"\s(?:#|--|\\)", line)[0].strip()
        try:
            pin = Requirement(without_comment_or_options)
        except InvalidRequirement:
            continue  # It is a comment, an option, or a mistake that pip reports.
        if pin.marker is None or pin.marker.evaluate():
            pins.append(pin)
    return pins


def _can_both_hold(pin: "Requirement", requirement: "Requirement") -> bool:
    if not requirement.specifier:
        return True
    if pin.url:
        # The URL stands for the version that is installed from it, which is never the fork.
        version = installed_version(pin.name)
        is_fork = "+dcp." in str(requirement.specifier)
        if is_fork or version is None:
            return not is_fork
        return requirement.specifier.contains(version, prereleases=True)
    # Two ranges overlap at one of their bounds, or just above one.
    both = pin.specifier & requirement.specifier
    bounds = [clause.version.removesuffix(".*") for clause in both]
    above = [f"{bound}.999" for bound in bounds if re.fullmatch(r"[\d.]+", bound)]
    return any(both.contains(version, prereleases=True) for version in bounds + above)
