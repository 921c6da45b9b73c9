"""The lines of docs/installing.md make the real uv lock the fork, and install it last.

Small wheels stand in for the fork and its dependencies. test_real_installs.py uses the real ones.
"""

import re
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from build_tools import dependencies, pin
from support import local_index

(LINES,) = re.findall(r"```toml\n(.*?)```", (pin.ROOT / "docs/installing.md").read_text(), re.S)
REQUIREMENTS = [Requirement(text) for text in re.findall('"(.*?)"', LINES.split("-dist")[1])]
RELEASE = re.search(r"FORK_RELEASE = (\d+)", (pin.ROOT / "setup.py").read_text())[1]
VERSION = f"{pin.read().version}+dcp.{RELEASE}"
SHARED_FILES = [f"transformer_engine/file_{number}.py" for number in range(100)]
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
# Like the fork's, this build fails until its dependencies are installed.
BACKEND = """
import importlib.metadata, pathlib, shutil

def build_wheel(folder, *ignored, **also_ignored):
    importlib.metadata.version("transformer_engine_cu13")
    return pathlib.Path(shutil.copy({wheel!r}, folder)).name
"""


def test_the_lines_name_this_release_and_its_dependencies():
    assert f'version = "{VERSION}"' in LINES
    assert f"transformer-engine-cu13=={pin.read().version}" in map(str, REQUIREMENTS)
    needed = {*dependencies.OF_UPSTREAM, *dependencies.OF_THE_FORK}
    brought_by_the_core_package = {"packaging", "pydantic"}
    assert needed - brought_by_the_core_package <= set(map(str, REQUIREMENTS))


def publish_dependencies(index):
    for requirement in REQUIREMENTS:
        name = canonicalize_name(requirement.name).replace("-", "_")
        version = next((clause.version for clause in requirement.specifier), "1")
        files = dict.fromkeys(SHARED_FILES, "stock") if name.endswith("_cu13") else {}
        extras = [f"Provides-Extra: {extra}" for extra in requirement.extras]
        local_index.publish(index, name, version, files, extras)


def commit_fork(folder):
    """Return the URL of a repository that builds a wheel with the fork's name."""
    files = dict.fromkeys(SHARED_FILES, "fork")
    wheel = local_index.publish(folder.with_name("built"), "transformer_engine", VERSION, files)
    folder.mkdir()
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(BACKEND.format(wheel=str(wheel)))
    script = (
        "git init -q && git add . &&"
        " git -c user.name=Test -c user.email=tests@example.com commit -qm Fork &&"
        " git rev-parse HEAD"
    )
    commit = subprocess.check_output(script, shell=True, cwd=folder, text=True).strip()
    return f"git+{folder.as_uri()}@{commit}"


def test_lock_and_sync(tmp_path, monkeypatch):
    program = pytest.importorskip("uv").find_uv_bin()
    local_index.isolate(tmp_path, monkeypatch)
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "index").as_uri())
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.delenv("PYTHONPATH")
    publish_dependencies(tmp_path / "index")
    project = tmp_path / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text(
        '[project]\nname = "project"\nversion = "1"\nrequires-python = ">=3.10"\n'
        f'dependencies = ["transformer-engine @ {commit_fork(tmp_path / "fork")}"]\n{LINES}'
    )

    def uv(*arguments):
        result = subprocess.run([program, *arguments], cwd=project, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    uv("lock")
    # From the second environment on, uv has the fork's wheel in its cache.
    for options in ([], ["--locked"], ["--frozen"]):
        shutil.rmtree(project / ".venv", ignore_errors=True)
        assert "without build isolation" in uv("sync", *options)
        files = project.glob(".venv/lib/*/site-packages/transformer_engine/*.py")
        assert [file.read_text() for file in files] == ["fork"] * len(SHARED_FILES)
    assert "Installed" not in uv("sync")
