"""The wheel, the sdist and the installed package are the assembled fork."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from build_tools import assemble, pin, stock
from build_tools.edits import PACKAGE_EDITS
from build_tools.errors import BuildError


def run(*command, **options):
    environment = {**os.environ, "NVTE_SKIP_PREFLIGHT": "1", **options.pop("env", {})}
    command = [sys.executable, *command]
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def files():
    return assemble.package_files(pin.fetch_wheel())


def test_the_installed_package_is_this_checkouts(files):
    site = Path(importlib.util.find_spec("transformer_engine").origin).parents[1]
    assert [name for name, content in files.items() if (site / name).read_bytes() != content] == []


def test_every_edit_to_the_package_records_a_hash():
    assert [str(edit) for edit in PACKAGE_EDITS if not edit.hashes] == []


def test_the_sdist_builds_the_same_wheel(files, tmp_path):
    assert run("setup.py", "sdist", "--dist-dir", tmp_path, cwd=pin.ROOT).returncode == 0
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    assert list(source.glob("3rdparty/*.whl")) == []
    shutil.copy(pin.fetch_wheel(), source / "3rdparty")
    build = run("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, source)
    assert build.returncode == 0, build.stderr
    (path,) = tmp_path.glob("transformer_engine-*+dcp.*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {n: wheel.read(n) for n in wheel.namelist() if ".dist-info" not in n} == files
    # Python started in a checkout would take such metadata for the installed package's.
    assert list(source.glob("*.egg-info")) == []


def test_a_wheel_with_another_hash_is_refused(tmp_path):
    pin_file = Path(shutil.copy(pin.PIN_FILE, tmp_path))
    (tmp_path / pin.fetch_wheel().name).write_bytes(b"something else")
    with pytest.raises(BuildError, match="has sha256 .* run: rm "):
        pin.fetch_wheel(pin_file)


def test_stocks_files_over_ours_fail_at_import(tmp_path):
    shutil.rmtree(*stock.lay_out(tmp_path).glob("*.dist-info"))
    script = "import torch, transformer_engine"
    result = run("-c", script, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert "version mismatch" in result.stderr and "+dcp." in result.stderr


def test_the_gpu_suite_fails_without_a_gpu():
    script = pin.ROOT / "qa/L1_pytorch_distributed_unittest/test.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PATH": path}
    result = subprocess.run(["bash", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "need an H100" in result.stderr


def test_the_demo_without_a_gpu():
    result = run(pin.ROOT / "examples/demo.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    assert "Training needs a GPU" in result.stdout and "identical, bit for bit" in result.stdout
