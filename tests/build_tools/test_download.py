"""Fetching with pip, from a new process each time, as it depends on what has been imported."""

import subprocess
import sys
import venv

from build_tools import pin

FETCH = """
from build_tools.download import run_pip

run_pip("the help", "download", "--help", offline_advice="")
"""


def run(python, script):
    return subprocess.run([python, "-c", script], cwd=pin.ROOT, capture_output=True, text=True)


def test_setuptools_can_be_imported_after_a_fetch():
    result = run(sys.executable, f"{FETCH}import setuptools")
    assert result.returncode == 0, result.stderr


def test_an_environment_without_pip_is_told_how_to_get_it(tmp_path):
    venv.create(tmp_path, symlinks=True)
    result = run(tmp_path / "bin/python", FETCH)
    assert "DownloadError: Fetching the help needs pip" in result.stderr
