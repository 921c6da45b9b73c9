"""Find, fetch and verify the pinned upstream wheel."""

import hashlib
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .errors import BuildError

ROOT = Path(__file__).resolve().parent.parent
PIN_FILE = ROOT / "3rdparty/transformer_engine.txt"


class Pin(NamedTuple):
    version: str
    sha256: str


def read(pin_file: Path = PIN_FILE) -> Pin:
    match = re.search(r"==(\S+)\s+--hash=sha256:(\w+)", pin_file.read_text(encoding="utf-8"))
    if match is None:
        raise BuildError(f"{pin_file} must say: transformer_engine==VERSION --hash=sha256:HASH")
    return Pin(*match.groups())


def fetch_wheel(pin_file: Path = PIN_FILE) -> Path:
    """Return the wheel beside the pin, which pip downloads if it is not there."""
    pin, folder = read(pin_file), pin_file.parent
    wheel = folder / f"transformer_engine-{pin.version}-py3-none-any.whl"
    if not wheel.exists():
        download = subprocess.run(
            [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            + ["--retries=1", "--dest", str(folder), f"transformer_engine=={pin.version}"],
            capture_output=True,
            text=True,
        )
        if not wheel.exists():
            raise BuildError(
                f"pip could not fetch {wheel.name}:\n{download.stderr}\nOn a machine with a"
                f" network, run `pip download --no-deps transformer_engine=={pin.version}`, and"
                " copy the wheel into this project's 3rdparty/ folder."
            )
    found = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if found != pin.sha256:
        raise BuildError(
            f"{wheel.name} has sha256 {found}, but {pin_file.name} pins {pin.sha256}."
            f" To fetch it again, run: rm {wheel}"
        )
    return wheel
