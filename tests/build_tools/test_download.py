"""The build fetches from where the user's pip or uv does, and says what to set if it cannot."""

import http.server
import subprocess
import sys
import threading
import venv

import pytest

from build_tools import pin, toolchain
from build_tools.errors import BuildError
from build_tools.installer import Installer
from support import local_index

TOOL = "build-tool"
# A project whose build fetches a program, as ours does.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib, shutil, subprocess, sys
sys.path.insert(0, {root!r})
from build_tools import toolchain

def build_wheel(folder, *ignored, **also_ignored):
    toolchain.FETCHED = pathlib.Path("tools").absolute()
    subprocess.run([toolchain.program({tool!r})], check=True)
    return pathlib.Path(shutil.copy({wheel!r}, folder)).name
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An index with the program, which no setting names yet."""
    local_index.isolate(tmp_path, monkeypatch)
    monkeypatch.setattr(toolchain, "FETCHED", tmp_path / "tools")
    files = {"build_tool-1.data/scripts/build-tool": "#!/bin/sh\ntouch fetched\n"}
    local_index.publish(tmp_path / "my index", "build_tool", "1", files)
    return tmp_path / "my index"


@pytest.fixture
def install(index, tmp_path):
    """Let an installer build the project from another folder. Return its errors, if it fails."""
    project = tmp_path / "project"
    project.mkdir()
    wheel = local_index.publish(tmp_path / "built", "project", "1", {})
    (project / "pyproject.toml").write_text(PYPROJECT)
    backend = BACKEND.format(root=str(pin.ROOT), tool=TOOL, wheel=str(wheel))
    (project / "backend.py").write_text(backend)

    def install(installer, *options):
        command = [sys.executable, "-m", "pip", "install"]
        if installer == "uv":
            uv = pytest.importorskip("uv").find_uv_bin()
            command = [uv, "pip", "install", f"--python={sys.executable}"]
        command += ["--dry-run", "--no-build-isolation", *options, project]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (project / "fetched").exists() == (result.returncode == 0), result.stderr
        return result.stderr if result.returncode else None

    return install


def test_an_index_on_pips_command_line(install, index):
    assert install("pip", "-i", index.as_uri()) is None


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_relative_folder_on_the_command_line(installer, install):
    assert install(installer, "--no-index", "-f", "my index/build-tool") is None


def test_an_index_in_uvs_settings(install, index, tmp_path):
    settings = f'[pip]\noutput-file = "mine.txt"\n[[index]]\nurl = "{index.as_uri()}"\n'
    (tmp_path / "uv.toml").write_text(settings)
    assert install("uv") is None
    assert not (tmp_path / "mine.txt").exists()


def test_an_index_that_uv_does_not_show(install, index, tmp_path, monkeypatch):
    (tmp_path / "requirements.txt").write_text(f"--extra-index-url {index.as_uri()}\n")
    assert "set UV_DEFAULT_INDEX" in install("uv", "-r", "requirements.txt")
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.as_uri())
    assert install("uv", "-r", "requirements.txt") is None


@pytest.mark.parametrize("option, last", [("-i a", '--index-url "a"'), ("--offline", "--no-index")])
def test_uvs_options(option, last, index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV", pytest.importorskip("uv").find_uv_bin())
    installer = Installer.from_command(f"uv pip install {option} .".split(), tmp_path)
    assert installer.uv_sources().strip().splitlines()[-1] == last


def test_pips_install_settings_give_the_index_and_not_the_place(index, tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {tmp_path}/empty\n"
        f"[install]\nindex-url = {index.as_uri()}\nprefix = {tmp_path}/elsewhere\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    for name in ("PIP_USER", "PIP_DRY_RUN", "PIP_QUIET", "PIP_REQUIRE_VIRTUALENV"):
        monkeypatch.setenv(name, "1")
    for name in ("PIP_PREFIX", "PIP_ROOT", "PIP_TARGET"):
        monkeypatch.setenv(name, str(tmp_path / "elsewhere"))
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    assert toolchain.program(TOOL).is_relative_to(toolchain.FETCHED)
    assert not (tmp_path / "elsewhere").exists()


def test_a_failure_keeps_to_pip_retries_and_names_the_variable(index, monkeypatch):
    requests = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PIP_RETRIES", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(BuildError, match=f"(?s)set PIP_INDEX_URL.*pip install {TOOL}") as error:
            toolchain.program(TOOL)
        server.shutdown()
    assert requests == [f"/{TOOL}/"] and "secret" not in str(error.value)
    assert list(toolchain.FETCHED.iterdir()) == []


@pytest.mark.parametrize(
    "command, is_uv, options",
    [
        ("python -i -m pip install -Ui A --pre --user .", False, "--index-url=A"),
        ("python bin/pip3.12 wheel --index=A --no-deps -w dist .", False, "--index-url=A"),
        ("python -mpip install -fA -f B --force .", False, "--find-links=A --find-links=B"),
        ("__pip-runner__.py install --retries 9 --no-index", False, "--retries=9 --no-index"),
        ("bin/uv pip install --index A --index-strategy first-index .", True, "--index=A"),
        ("uv run pytest -vx -f", True, ""),
        ("bash -i script.sh", True, ""),
    ],
)
def test_a_command_line(command, is_uv, options, tmp_path, monkeypatch):
    monkeypatch.setenv("UV", "uv")  # As under `uv run`.
    installer = Installer.from_command(command.split(), tmp_path)
    assert (bool(installer.uv), installer.options) == (is_uv, options.split())


def test_an_environment_without_pip_is_told_how_to_get_it(index, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    script = "from build_tools.download import *; download('it', Path(), offline_advice='')"
    command = [tmp_path / "venv/bin/python", "-c", script]
    result = subprocess.run(command, cwd=pin.ROOT, capture_output=True, text=True)
    assert "BuildError: Fetching it needs pip" in result.stderr
