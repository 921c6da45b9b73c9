"""Fetch what the build needs with pip, so that the user's index and proxy apply."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from .errors import DownloadError
from .progress import say


def run_pip(what: str, *arguments: str | Path, offline_advice: str) -> None:
    # Before Python 3.12, asking the import system for pip breaks a later import of setuptools.
    if not any(importlib.metadata.distributions(name="pip")):
        raise DownloadError(
            f"Fetching {what} needs pip in this environment. Run `uv pip install pip` or"
            " `python -m ensurepip`."
        )
    say(f"fetching {what}")
    environment = {
        **os.environ,
        # Constraints are about what is installed in the environment, and this is not.
        "PIP_CONSTRAINT": os.devnull,
        # Inside a git tree, upstream's sdist would add the commit to its version.
        "NVTE_NO_LOCAL_VERSION": "1",
    }
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--retries=1"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise DownloadError(f"pip could not fetch {what}:\n{result.stderr}\n{offline_advice}")
