"""Find, fetch and verify the pinned upstream wheel and the pinned sources of its extension."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from .download import download
from .errors import BuildError

ROOT = Path(__file__).resolve().parent.parent
PIN_FILE = ROOT / "3rdparty/transformer_engine.txt"
EXTENSION_PIN_FILE = ROOT / "3rdparty/transformer_engine_torch.txt"


class Pin(NamedTuple):
    """The release of a file from upstream, and the hash that the file must have."""

    version: str
    sha256: str


def read(pin_file: Path = PIN_FILE) -> Pin:
    """Return what a pin file in 3rdparty/ says."""
    match = re.search(r"==(\S+)\s+--hash=sha256:(\w+)", pin_file.read_text(encoding="utf-8"))
    if match is None:
        raise BuildError(f"{pin_file} must say: {pin_file.stem}==VERSION --hash=sha256:HASH")
    return Pin(*match.groups())


def fetch_wheel(pin_file: Path = PIN_FILE) -> Path:
    """Return the wheel beside the pin, which pip downloads if it is not there."""
    name = f"transformer_engine-{read(pin_file).version}-py3-none-any.whl"
    return _fetch(pin_file, name, "--only-binary=:all:")


def fetch_extension_sdist(pin_file: Path = EXTENSION_PIN_FILE) -> Path:
    """Return the sdist beside the pin. To download it, pip runs its setup.py, which needs torch."""
    version = read(pin_file).version
    if version != read().version:
        raise BuildError(f"{pin_file.name} and {PIN_FILE.name} must pin the same version.")
    name = f"transformer_engine_torch-{version}.tar.gz"
    return _fetch(pin_file, name, "--no-binary=:all:", "--no-build-isolation")


def _fetch(pin_file: Path, name: str, *pip_options: str) -> Path:
    file = pin_file.with_name(name)
    pinned = read(pin_file).sha256
    if not file.exists():
        advice = (
            "Or run `pip download --no-deps --no-build-isolation -r"
            f" 3rdparty/{pin_file.name}` on a machine with a network and PyTorch, and copy the file"
            " into this project's 3rdparty/ folder."
        )
        # Given the pin as a file, pip checks the hash before it runs anything.
        arguments = [*pip_options, "--no-deps", f"--requirement={pin_file}"]
        download(name, file.parent, *arguments, offline_advice=advice)
    found = hashlib.sha256(file.read_bytes()).hexdigest()
    if found != pinned:
        raise BuildError(
            f"{name} has sha256 {found}, but {pin_file.name} pins {pinned}."
            f" To fetch it again, run: rm {file}"
        )
    return file
