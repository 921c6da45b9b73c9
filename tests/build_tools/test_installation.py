"""The import refuses a build for another PyTorch, and gives the command that mends it."""

import importlib.metadata
import importlib.util
import json
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from torch.torch_version import TorchVersion

from build_tools import editing, pin, plan
from build_tools.edits.packaging_only import EDITS
from build_tools.stack import MIN_TORCH, Stack
from support.shared_libraries import compile_library


@pytest.fixture
def installation(tmp_path, monkeypatch):
    """This checkout's module, in a package that pip installed from a folder for torch 2.15."""
    file = pin.ROOT / "transformer_engine/_installation.py"
    spec = importlib.util.spec_from_file_location("installation", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.BUILT_FOR = tmp_path / module.BUILT_FOR.name
    use_torch(monkeypatch, "2.15.0+cu132", "13.2")
    record(tmp_path, "transformer_engine", {"url": "file:///my%20fork", "dir_info": {}})
    record(tmp_path, "transformer_engine_cu13")
    finder = importlib.metadata.Distribution.discover
    only_ours = lambda **options: finder(**options, path=[str(tmp_path)])  # noqa: E731
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", only_ours)
    return module


@pytest.fixture(scope="module")
def edited():
    """The files of upstream's that load its libraries, with our edits."""
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        return editing.apply_all(EDITS, lambda name: wheel.read(name).decode())


def use_torch(monkeypatch, version, cuda):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.version, "cuda", cuda)


def record(site, package, origin=None, installer="pip"):
    info = site / f"{package}-2.21.0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 2.21.0\n")
    (info / "INSTALLER").write_text(f"{installer}\n")
    (info / "direct_url.json").write_text(json.dumps(origin) if origin else "")


@pytest.mark.parametrize(
    "version, cuda, removed",
    [
        ("2.16.0+cu132", "13.2", "transformer_engine"),
        ("2.15.0+cu132", "13.4", "transformer_engine"),
        ("2.15.0+cu129", "12.9", "transformer_engine transformer_engine_cu13"),
    ],
)
def test_a_wheel_for_another_torch(version, cuda, removed, installation, tmp_path, monkeypatch):
    plan.Plan([], Stack("2.15.0+cu132", "13.2", tmp_path)).add_files(tmp_path)
    installation.check_torch(MIN_TORCH)
    use_torch(monkeypatch, version, cuda)
    with pytest.raises(RuntimeError, match=r"built for torch 2\.15\.0") as error:
        installation.check_torch(MIN_TORCH)
    pip = shlex.join([sys.executable, "-m", "pip"])
    assert str(error.value).endswith(
        f"{pip} uninstall --yes {removed} &&"
        f" {pip} install --no-build-isolation --no-cache-dir file:///my%20fork"
    )


def test_a_portable_wheel_takes_any_torch_that_is_new_enough(installation, tmp_path, monkeypatch):
    plan.portable().add_files(tmp_path)
    for version in ("2.7.0a0+7c8ec84dab.nv25.03", "2.7.1+cu126", "2.10.0"):
        use_torch(monkeypatch, version, "12.8")
        installation.check_torch("2.7")
    use_torch(monkeypatch, "2.6.0+cu124", "12.4")
    with pytest.raises(RuntimeError, match="needs torch 2.7 or newer"):
        installation.check_torch("2.7")


@pytest.mark.parametrize(
    "origin, source",
    [
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a@1f"),
        ({"url": "file:///a.tar.gz", "subdirectory": "b"}, "'file:///a.tar.gz#subdirectory=b'"),
        ({"url": "file:///a.whl"}, ".  # in a clone of the fork"),
        (None, ".  # in a clone of the fork"),
    ],
)
def test_the_command_names_the_installer_and_source(origin, source, installation, tmp_path):
    record(tmp_path, "transformer_engine", origin, installer="uv")
    command = installation.reinstall_command()
    assert command.startswith("uv pip uninstall") and command.endswith(f"--no-cache-dir {source}")
    repair = installation.repair_command()
    assert repair.startswith("uv pip install") and repair.endswith(f"--no-cache-dir {source}")
    assert "--no-deps --force-reinstall" in repair


def test_an_extension_that_lacks_a_symbol_of_torch(installation, tmp_path):
    code = "namespace at { int gone(); } auto needed = at::gone;"
    binary = compile_library(tmp_path / "extension.so", code)
    spec = importlib.util.spec_from_file_location("transformer_engine_torch", binary)
    with pytest.raises(ImportError, match="(?s)undefined symbol.*pip install --no-build-isolation"):
        installation.load_extension(spec)


def test_the_package_checks_torch_before_it_loads_a_library(edited, tmp_path):
    package = tmp_path / "transformer_engine"
    package.mkdir()
    (package / "__init__.py").write_text(edited["transformer_engine/__init__.py"])
    shutil.copy(pin.ROOT / "transformer_engine/_installation.py", package)
    record(tmp_path, "transformer_engine")
    plan.Plan([], Stack("2.15.0", "13.2", tmp_path)).add_files(package)
    (tmp_path / "torch.py").write_text("__version__ = '9.0'\nclass version:\n    cuda = '13.2'\n")
    command = [sys.executable, "-c", "import transformer_engine.pytorch"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "RuntimeError: transformer_engine was built for torch 2.15.0" in result.stderr
