"""Each thing that would break an install is reported with the command that fixes it."""

import dataclasses
import os
import subprocess
import sys
import tempfile

import pytest

from build_tools import pin, preflight

TORCH_HEADER = "torch/include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
# A compiler that sees only the folders that it is given, whatever this machine has installed.
COMPILER = "c++ -nostdinc"


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """A stack that has all that the extension needs to compile."""
    for name in [TORCH_HEADER, *(f"nvidia/cu13/include/{h}" for h in preflight.HEADER_PACKAGES)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    variables = {"NVTE_WITH_NCCL_EP": "0", "NVTE_BUILD_USE_NVIDIA_WHEELS": "1", "CXX": COMPILER}
    for name, value in {**variables, "CPATH": "", "NVTE_NO_LOCAL_VERSION": "1"}.items():
        monkeypatch.setenv(name, value)
    return preflight.Stack("2.15.0", "13.2", tmp_path / "torch")


def test_a_complete_stack_passes(stack):
    assert [*preflight.torch_problems(stack), *preflight.compile_problems(stack)] == []


@pytest.mark.parametrize("cuda", [None, "11.8"])
def test_no_cuda_torch(stack, cuda):
    (problem,) = preflight.torch_problems(dataclasses.replace(stack, cuda_version=cuda))
    assert "Run: pip install torch==" in problem


@pytest.mark.parametrize(
    "missing, advice",
    [
        (TORCH_HEADER, "too new"),
        ("nvidia/cu13/include/nccl.h", "pip install --upgrade nvidia-nccl-cu13"),
        ("nvidia/cu13/include/crt/host_config.h", "'nvidia-cuda-crt==13.2.*'"),
    ],
)
def test_a_missing_header(stack, missing, advice, tmp_path):
    (tmp_path / missing).unlink()
    (problem,) = preflight.compile_problems(stack)
    assert advice in problem


def test_the_advised_cpath_fixes_a_toolkit_that_lacks_headers(stack, tmp_path, monkeypatch):
    (tmp_path / "toolkit/bin").mkdir(parents=True)
    (tmp_path / "toolkit/bin/nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.delenv("NVTE_BUILD_USE_NVIDIA_WHEELS")
    (problem,) = preflight.compile_problems(stack)
    script = f"{problem.partition('Run: ')[2]}; printenv CPATH"
    monkeypatch.setenv("CPATH", subprocess.check_output(["sh", "-c", script], text=True).strip())
    assert list(preflight.compile_problems(stack)) == []


@pytest.mark.parametrize("variable", ["NVTE_WITH_NCCL_EP", "NVTE_NO_LOCAL_VERSION"])
def test_a_missing_variable(stack, variable, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv(variable)
    (problem,) = preflight.compile_problems(stack)
    assert f"Run: export {variable}=" in problem


def test_no_compiler(stack, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (problem,) = preflight.compile_problems(stack)
    assert "apt-get install g++" in problem


@pytest.mark.parametrize(
    "requirement, advice",
    [
        ("nvidia-cudnn-cu13==9.5.1.17; sys_platform == 'linux'", "pip restores the older one"),
        ("cuda-toolkit[cublas,cudart]==13.0.2", "cuBLAS 13.2 or newer"),
    ],
)
def test_a_library_that_torch_pins_too_old(stack, requirement, advice):
    old = dataclasses.replace(stack, torch_requirements=(requirement,))
    assert any(advice in problem for problem in preflight.library_problems(old))


@pytest.mark.parametrize("skip", ["0", "1"])
def test_setup_stops_before_pip_compiles_anything(skip, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('absent')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "NVTE_SKIP_PREFLIGHT": skip}
    command = [sys.executable, "setup.py", "dist_info", "--output-dir", tmp_path]
    result = subprocess.run(command, cwd=pin.ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, "--no-build-isolation" in result.stderr) == (
        (0, False) if skip == "1" else (1, True)
    )
