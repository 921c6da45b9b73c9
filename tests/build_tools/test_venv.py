"""The README's commands set up what is missing, once, and say so."""

import os
import subprocess

import pytest

from build_tools import pin

# Stands in for the environment's Python. It records its calls, and fails those that hold $FAILS.
PYTHON = """#!/bin/sh
echo "$*" >>"$TE_VENV/calls"
case "$*" in *"$FAILS"*) exit 1 ;; *sysconfig*) echo "$TE_VENV/site" ;; esac
"""
SOURCE = ". build_tools/venv.sh"
TORCH, FORK, FRAMEWORKS = "build_tools/requirements.txt", "--no-build-isolation", "--target"


@pytest.fixture
def run(tmp_path):
    """Return a command's exit status, and the installs that it started."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/activate").write_text('PATH="$TE_VENV/bin:$PATH"')
    for name in ("pip", "python", "python3"):
        (tmp_path / "bin" / name).write_text(PYTHON)
        (tmp_path / "bin" / name).chmod(0o755)

    def run(command, fails="nothing"):
        (tmp_path / "calls").write_text("")
        environment = {**os.environ, "TE_VENV": str(tmp_path), "FAILS": fails}
        result = subprocess.run(
            ["bash", "-c", command], cwd=pin.ROOT, env=environment, capture_output=True, text=True
        )
        calls = (tmp_path / "calls").read_text()
        installs = [step for step in (TORCH, FORK, FRAMEWORKS) if step in calls]
        assert result.stderr.count("Installing ") >= len(installs)
        return result.returncode, installs

    return run


def test_only_the_tests_install_the_frameworks(run):
    assert run("examples/demo.sh") == (0, [TORCH, FORK])
    assert run("qa/test.sh") == (0, [FRAMEWORKS])
    assert run("qa/test.sh") == (0, [])


@pytest.mark.parametrize("command", [SOURCE, "examples/demo.sh", "qa/test.sh"])
def test_a_step_that_failed_runs_again(command, run):
    assert run(command, fails=TORCH) == (1, [TORCH])
    assert run(command, fails=FORK) == (1, [TORCH, FORK])
    assert run(SOURCE) == (0, [FORK])


def test_the_frameworks_are_installed_again_after_a_failure(run):
    assert run("qa/test.sh", fails=FRAMEWORKS) == (1, [TORCH, FORK, FRAMEWORKS])
    assert run("qa/test.sh") == (0, [FRAMEWORKS])
