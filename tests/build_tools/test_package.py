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
from build_tools.edits.packaging_only import EXTENSION_EDITS
from build_tools.errors import BuildError
from support import recording_compiler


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


def test_the_first_import_succeeds(tmp_path):
    """Upstream hides an ImportError and a second attempt may pass, but PEFT asks only once."""
    result = run("-c", "import transformer_engine; transformer_engine.pytorch.Linear", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_every_edit_to_the_package_records_a_hash():
    assert [str(edit) for edit in [*PACKAGE_EDITS, *EXTENSION_EDITS] if not edit.hashes] == []


@pytest.fixture
def source(tmp_path):
    """The unpacked sdist, with the pinned wheel in place for an offline build."""
    assert run("setup.py", "sdist", "--dist-dir", tmp_path, cwd=pin.ROOT).returncode == 0
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    assert {file.suffix for file in source.glob("3rdparty/*")} == {".txt"}
    shutil.copy(pin.fetch_wheel(), source / "3rdparty")
    return source


def test_the_sdist_builds_the_same_wheel(files, source, tmp_path):
    build = run("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, source)
    assert build.returncode == 0, build.stderr
    (path,) = tmp_path.glob("transformer_engine-*+dcp.*-py3-none-linux_*.whl")
    with zipfile.ZipFile(path) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist() if ".dist-info" not in name}
    assert {name: packed.pop(name) for name in files} == files
    assert {os.path.dirname(name) for name in packed} == {"transformer_engine/stand_ins"}
    # Python started in a checkout would take such metadata for the installed package's.
    assert list(source.glob("*.egg-info")) == []


def test_the_extension_is_compiled_once(source, tmp_path):
    compiler = recording_compiler.install(tmp_path / "compiler")
    shutil.copy(pin.fetch_extension_sdist(), source / "3rdparty")
    site = tmp_path / "site"
    ours = "transformer_engine/pytorch/checkpointing/__init__.py"
    # No extension that is installed here is a debug build.
    variables = {"NVTE_SKIP_PREFLIGHT": "0", "NVTE_BUILD_DEBUG": "1", "CXX": str(compiler)}

    def install():
        env = {**variables, "PYTHONPATH": str(site)}
        result = run("setup.py", "bdist_wheel", cwd=source, env=env)
        assert result.returncode == 0, result.stderr
        (wheel,) = source.glob("dist/*-cp3*-none-linux_*.whl")
        shutil.rmtree(site, ignore_errors=True)
        shutil.unpack_archive(wheel, site, "zip")
        (binary,) = site.glob("transformer_engine/transformer_engine_torch.*.so")
        assert binary.read_text() == "not compiled"
        return recording_compiler.take_calls(compiler)

    assert install() != []
    (metadata,) = site.glob("*.dist-info/METADATA")
    assert "engine_torch" not in metadata.read_text().replace("-", "_")

    # As from a new clone: only the installed package has the binary.
    shutil.rmtree(source / "build")
    (source / ours).write_text("# Changed.")
    assert install() == [] and (site / ours).read_text() == "# Changed."


@pytest.mark.parametrize(
    "fetch, pinned",
    [(pin.fetch_wheel, pin.PIN_FILE), (pin.fetch_extension_sdist, pin.EXTENSION_PIN_FILE)],
)
def test_a_file_with_another_hash_is_refused(fetch, pinned, tmp_path):
    pin_file = Path(shutil.copy(pinned, tmp_path))
    (tmp_path / fetch().name).write_bytes(b"something else")
    with pytest.raises(BuildError, match="has sha256 .* run: rm "):
        fetch(pin_file)


def test_a_download_ignores_a_containers_constraints(tmp_path, monkeypatch):
    (tmp_path / "constraint.txt").write_text("transformer-engine==2.8.0\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraint.txt"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(pin.fetch_wheel().parent))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert pin.fetch_wheel(Path(shutil.copy(pin.PIN_FILE, tmp_path))).parent == tmp_path


@pytest.fixture
def fork(tmp_path):
    """A copy of the fork to spoil, with the compiled libraries that are installed."""
    package = stock.lay_out(tmp_path / "stock") / "transformer_engine"
    assemble.write_package(pin.fetch_wheel(), tmp_path)
    for name in ("wheel_lib", "stand_ins"):
        (tmp_path / "transformer_engine" / name).symlink_to(package / name)
    return tmp_path


def test_the_forks_extension_wins_over_a_leftover_package(fork):
    package = fork / "stock/transformer_engine"
    binary = next(iter([*package.glob("*.so"), *package.glob("wheel_lib/*_torch*.so")]))
    ours = fork / "transformer_engine/transformer_engine_torch.0123.cpython.so"
    ours.symlink_to(binary)
    (fork / "transformer_engine_torch-2.0.0.dist-info").mkdir()
    (fork / "transformer_engine_torch-2.0.0.dist-info/METADATA").write_text("Version: 2.0.0\n")
    (fork / "transformer_engine/transformer_engine_torch_left_over.so").touch()
    script = "import transformer_engine.pytorch, transformer_engine_torch as t; print(t.__file__)"
    result = run("-c", script, env={"PYTHONPATH": str(fork), "NVTE_TORCH_COMPILE": "0"}, cwd=fork)
    assert result.stdout.strip() == str(ours), result.stderr


def test_one_of_stocks_files_among_ours_fails_at_import(fork):
    name = "transformer_engine/pytorch/module/base.py"
    shutil.copy(fork / "stock" / name, fork / name)
    result = run("-c", "import transformer_engine", env={"PYTHONPATH": str(fork)}, cwd=fork)
    assert f"has overwritten the DCP fork's {name}" in result.stderr
    assert "--force-reinstall" in result.stderr


def test_stocks_files_over_ours_fail_at_import(tmp_path):
    shutil.rmtree(*stock.lay_out(tmp_path).glob("*.dist-info"))
    script = "import torch, transformer_engine"
    result = run("-c", script, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert "version mismatch" in result.stderr and "+dcp." in result.stderr


def test_stock_differs_from_nvidias_only_in_how_it_loads_libraries(tmp_path):
    stock.lay_out(tmp_path)
    stock.lay_out(tmp_path)  # The folder may be used again.
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        names = [name for name in wheel.namelist() if not name.endswith("/")]
        changed = [name for name in names if (tmp_path / name).read_bytes() != wheel.read(name)]
    assert changed == ["transformer_engine/common/__init__.py"]
    script = "import transformer_engine.pytorch, transformer_engine as te; print(te.__version__)"
    result = run("-c", script, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    assert result.stdout.strip() == pin.read().version, result.stderr


def test_the_gpu_suite_fails_without_a_gpu():
    script = pin.ROOT / "qa/L1_pytorch_distributed_unittest/test.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PATH": path}
    result = subprocess.run(["bash", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "need an H100" in result.stderr


def test_the_demo_without_a_gpu():
    result = run(pin.ROOT / "examples/demo.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    assert "identical, bit for bit, on the emulated kernels" in result.stdout
    losses = [float(line.split()[1]) for line in result.stdout.splitlines() if line[:3] == "  1"]
    assert len(losses) == 10 and losses[-1] < losses[0]
