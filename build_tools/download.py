"""Download what the build needs, from where the user's installer takes its packages."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from .errors import BuildError
from .installer import Installer, pip_install_environment
from .progress import say

OVERRIDES = {
    # These settings govern what is installed in the environment, and a download installs nothing.
    "PIP_CONSTRAINT": os.devnull,
    "PIP_REQUIREMENT": os.devnull,
    "PIP_NO_DEPS": "0",
    "PIP_REQUIRE_VIRTUALENV": "0",
    # Inside a git tree, upstream's sdist would add the commit to its version.
    "NVTE_NO_LOCAL_VERSION": "1",
}
PIP_ADVICE = (
    "If your index is named elsewhere, as in a requirements file, set PIP_INDEX_URL to it. For a"
    " folder of packages, set PIP_FIND_LINKS and PIP_NO_INDEX=1."
)
UV_ADVICE = (
    "If your index is named elsewhere or needs a login, set UV_DEFAULT_INDEX to its URL, with"
    " USER:PASSWORD@ before the host. For a folder of packages, set UV_FIND_LINKS to its full path."
    " For your own certificates, set PIP_CERT."
)


def download(what: str, folder: Path, *arguments: str, offline_advice: str) -> None:
    """Run `pip download`, which unlike `pip install` ignores PIP_USER, PIP_PREFIX and the like.

    Args:
        what: The name of the download, for messages.
        folder: Where the files go.
        arguments: The requirement, and further options for pip.
        offline_advice: How to do without a network. It ends the BuildError of a failure.
    """
    # Before Python 3.12, asking the import system for pip breaks a later import of setuptools.
    if not any(importlib.metadata.distributions(name="pip")):
        raise BuildError(
            f"Fetching {what} needs pip in this environment. Run `uv pip install pip` or"
            " `python -m ensurepip`."
        )
    say(f"fetching {what}")
    installer = Installer.running()
    if installer.uv:
        # A URL may hold a password, which other users could read on a command line.
        options = ["--requirement=/dev/stdin"]
        sources = installer.uv_sources()
        environment = dict(os.environ)
        advice = UV_ADVICE
    else:
        options = installer.options
        sources = ""
        environment = pip_install_environment()
        advice = PIP_ADVICE
    result = subprocess.run(
        [sys.executable, "-m", "pip", "download", f"--dest={folder}", *options, *arguments],
        input=sources,
        cwd=installer.folder,
        env=environment | OVERRIDES,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        raise BuildError(
            f"pip could not fetch {what}:\n{result.stdout}\n{advice}\n{offline_advice}"
        )
