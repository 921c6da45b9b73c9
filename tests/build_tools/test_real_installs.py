"""Each way to install works in a new environment, with the commands of docs/installing.md."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from build_tools.pin import ROOT

pytestmark = pytest.mark.skipif(
    not os.getenv("NVTE_TEST_INSTALLS"),
    reason="downloads PyTorch and compiles three times: set NVTE_TEST_INSTALLS=1",
)
DOCS = (ROOT / "docs/installing.md").read_text()
SNIPPETS = re.findall(r"```sh\n(.*?)```", DOCS, re.DOTALL)
TORCH = f"torch=={torch.__version__.partition('+')[0]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run(["git", "clone", ROOT, folder / "clone"], check=True)
    run(folder, f"pip install uv wheel numpy {TORCH}")
    yield folder
    shutil.rmtree(folder / "venv")


def run(folder, commands):
    script = f". venv/bin/activate; unset PYTHONPATH; {commands}"
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def assert_the_demo_runs(folder):
    assert "+dcp." in run(folder, "pip show transformer_engine")
    assert "identical" in run(folder, "python clone/examples/demo.py")


def test_the_commands_in_the_docs(folder):
    with_pip, with_uv, download = SNIPPETS
    for commands in (with_uv, with_pip):
        run(folder, f"cd clone; {commands}")
        assert_the_demo_runs(folder)
    run(folder, f"cd clone; rm -f 3rdparty/*.whl 3rdparty/*.tar.gz; {download}")
    assert sorted(f.suffix for f in folder.glob("clone/3rdparty/*-*")) == [".gz", ".whl"]


def test_a_wheel(folder):
    run(folder, "pip wheel --no-build-isolation --no-deps --wheel-dir wheels ./clone")
    run(folder, "pip uninstall --yes transformer_engine; pip install wheels/*.whl")
    assert_the_demo_runs(folder)


def test_a_git_url(folder):
    run(folder, "pip uninstall --yes transformer_engine")
    run(folder, f"pip install --no-build-isolation git+{(folder / 'clone').as_uri()}")
    assert_the_demo_runs(folder)


def test_a_uv_project(folder):
    (lines,) = re.findall(r"```toml\n(.*?)```", DOCS, re.DOTALL)
    commit = run(folder, "git -C clone rev-parse HEAD").strip()
    fork = f"transformer-engine @ git+{(folder / 'clone').as_uri()}@{commit}"
    (folder / "project").mkdir()
    (folder / "project/pyproject.toml").write_text(
        '[project]\nname = "project"\nversion = "1"\nrequires-python = ">=3.11"\n'
        f'dependencies = ["{fork}", "{TORCH}"]\n{lines}'
    )
    run(folder, "cd project; uv lock; uv sync; uv run te-checkpoint doctor; rm -r .venv")
