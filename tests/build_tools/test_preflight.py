"""Each thing that would break an install is reported with the command that fixes it."""

import dataclasses
import importlib.metadata
import os
import subprocess
import sys
import venv

import pytest

from build_tools import pin, preflight, toolchain
from build_tools.errors import BuildError
from build_tools.stack import KNOWN_GOOD_TORCH, MIN_TORCH
from support import local_index

# A compiler that sees only the folders that it is given, whatever this machine has installed.
COMPILER = "c++ -nostdinc"
VERSION = "2.21.0+dcp.3"


def touch(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """A stack with the headers that come with torch."""
    for header in toolchain.HEADERS_WITH_TORCH:
        touch(tmp_path / "nvidia/cu13/include" / header)
    variables = {"NVTE_BUILD_USE_NVIDIA_WHEELS": "1", "CXX": COMPILER, "CPATH": "", "UV": ""}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(preflight.reuse, "upstreams_extension_fits", lambda stack: False)
    return preflight.Stack("2.15.0", "13.2", tmp_path / "torch")


def test_a_complete_stack_passes(stack):
    assert [*preflight.torch_problems(stack), *preflight.compile_problems(stack)] == []


@pytest.mark.parametrize("cuda", [None, "11.8"])
def test_no_cuda_torch(stack, cuda):
    (problem,) = preflight.torch_problems(dataclasses.replace(stack, cuda_version=cuda))
    assert "Run: pip install torch==" in problem


@pytest.mark.parametrize("version", ["2.4.1+cu121", "2.6.0", "2.6.0a0+ecf3bae40a.nv25.01"])
def test_an_old_torch_is_refused(version, stack, monkeypatch):
    old = dataclasses.replace(stack, torch_version=version)
    monkeypatch.setattr(preflight.Stack, "installed", lambda: old)
    with pytest.raises(BuildError, match=f"too old: {MIN_TORCH} or newer.* Run: pip install torch"):
        preflight.check(VERSION)


@pytest.mark.parametrize(
    "version",
    [
        f"{MIN_TORCH}.0+cu128",
        f"{MIN_TORCH}.0a0+7c8ec84dab.nv25.03",
        "2.8.0a0+5228986c39.nv25.06",
        KNOWN_GOOD_TORCH.partition("==")[2],
    ],
)
def test_a_torch_that_passes(version, stack):
    assert list(preflight.torch_problems(dataclasses.replace(stack, torch_version=version))) == []


def test_a_missing_header(stack, tmp_path):
    (tmp_path / "nvidia/cu13/include/nccl.h").unlink()
    (problem,) = preflight.compile_problems(stack)
    assert "pip install nvidia-nccl-cu13" in problem


@pytest.mark.parametrize("cuda, used", [("13.2", True), ("12.6", False)])
def test_only_a_toolkit_for_torchs_cuda_is_used(cuda, used, stack, tmp_path, monkeypatch):
    toolkit = tmp_path / "toolkit/include"
    from_pip = tmp_path / "nvidia/cudnn/include"
    toolkit.mkdir(parents=True)
    from_pip.mkdir(parents=True)
    (toolkit / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  13000\n")
    monkeypatch.setenv("CUDA_HOME", str(toolkit.parent))
    monkeypatch.delenv("NVTE_BUILD_USE_NVIDIA_WHEELS")
    folders = toolchain.installed_includes(dataclasses.replace(stack, cuda_version=cuda))
    ours = [folder for folder in folders if folder.is_relative_to(tmp_path)]
    assert ours == ([toolkit, tmp_path / "nvidia/cu13/include", from_pip] if used else [from_pip])


@pytest.fixture
def index(tmp_path, monkeypatch):
    local_index.isolate(tmp_path, monkeypatch)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "index").as_uri())
    monkeypatch.setattr(toolchain, "FETCHED", tmp_path / "tools")
    return tmp_path / "index"


def test_headers_that_torch_lacks_or_has_too_old_are_fetched(stack, index, tmp_path, monkeypatch):
    stack = dataclasses.replace(stack, cuda_version="13.4")
    installed = tmp_path / "nvidia/cu13"
    touch(installed / "include/crt/host_config.h")
    # NVIDIA's own numbers: a part need not have the version of its toolkit.
    for toolkit, cccl in [("13.4.3", "13.3.4.3.1"), ("13.5.1", "13.3.5.0.6")]:
        extra = ["Provides-Extra: cccl", f"Requires-Dist: nvidia-cuda-cccl=={cccl}; extra=='cccl'"]
        local_index.publish(index, "cuda_toolkit", toolkit, {}, extra)
        files = {"nvidia/cu13/include/nv/target": cccl}
        local_index.publish(index, "nvidia_cuda_cccl", cccl, files)
    files = {"nvidia/cudnn/include/cudnn_version.h": "9.13.0", "nvidia/cudnn/lib/libcudnn.so": ""}
    local_index.publish(index, "nvidia_cudnn_cu13", "9.13.0", files, ["Requires-Dist: unneeded"])
    monkeypatch.setenv("PIP_NO_DEPS", "1")

    (installed / "include/cudnn_version.h").write_text("#define CUDNN_VERSION 91200\n")
    first, cccl = toolchain.cuda_includes(stack)
    assert first == installed / "include" and (cccl / "nv/target").read_text() == "13.3.4.3.1"

    (installed / "include/cudnn_version.h").write_text("#define CUDNN_VERSION 90501\n")
    cudnn, *others = toolchain.cuda_includes(stack)
    assert (cudnn / "cudnn_version.h").read_text() == "9.13.0" and others == [first, cccl]
    assert not (cudnn.parent / "lib").exists()


def test_cuda_12_has_the_compilers_headers_in_nvcc(stack):
    cuda_12 = dataclasses.replace(stack, cuda_version="12.8")
    assert cuda_12.requirement("crt") == "cuda-toolkit[nvcc]==12.8.*"


def test_the_modules_that_an_old_setuptools_lacks_are_fetched(index, tmp_path):
    for name in ("packaging", "wheel"):
        local_index.publish(index, name, "99", {f"{name}/__init__.py": ""})
    # Quicker than ensurepip.
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for name in ("pip", "setuptools"):
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    script = f"""if True:
        import pathlib, subprocess, sys
        from build_tools import toolchain
        toolchain.FETCHED = pathlib.Path({str(toolchain.FETCHED)!r})
        toolchain.provide_modules()
        subprocess.run([sys.executable, "-c", "import packaging, wheel"], check=True)
        import packaging, wheel
        # Looking for pip in the wrong way breaks setuptools, which cannot use these empty modules.
        sys.path.pop(), sys.path.pop(), sys.modules.pop("packaging"), sys.modules.pop("wheel")
        import setuptools
    """
    subprocess.run([tmp_path / "venv/bin/python", "-c", script], cwd=pin.ROOT, check=True)
    assert {folder.name for folder in toolchain.FETCHED.iterdir()} == {"packaging", "wheel"}


def test_no_compiler(stack, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (problem,) = preflight.compile_problems(stack)
    assert "apt-get install g++" in problem


@pytest.mark.parametrize(
    "requirements, is_reported",
    [
        (("nvidia-cudnn-cu13==9.19.0.56",), True),
        (("nvidia-cudnn-cu12==9.10.2.21",), False),
        ((), False),
    ],
    ids=["hidden or downgraded", "pinned by torch", "the system's"],
)
def test_an_old_cudnn_is_reported_unless_the_install_replaces_it(requirements, is_reported, stack):
    old = dataclasses.replace(stack, cudnn_version=91002, torch_requirements=requirements)
    assert len(list(preflight.cudnn_problems(old))) == is_reported


@pytest.mark.parametrize(
    "line, conflicts",
    [
        ("transformer-engine==2.8.0+40c69e7", True),
        ("transformer_engine==2.21.0+40c69e7  # Same release, another build.", True),
        ("transformer_engine @ file:///opt/transformerengine", True),
        ("transformer-engine-cu13<2.21", True),
        ("transformer-engine==2.21.0", False),
        ("transformer-engine-cu13==2.21.0", False),
        ("transformer-engine==2.8.0; python_version < '3'", False),
        ("# transformer-engine==2.8.0", False),
        ("transformer-engine>2.20,<3", False),
        ("nvidia-cudnn-frontend==1.12.0", True),
        ("nvidia_cudnn_frontend<1.29", True),
        ("nvidia-cudnn-frontend>1.30,<2", False),
        ("nvidia-cudnn-frontend==1.*", False),
        ("torch==2.7.0a0+7c8ec84dab.nv25.3", False),
        ("torch @ file:///opt/pytorch/torch.whl", False),
        ("onnx==1.17.0", False),
    ],
)
def test_a_constraint_file(line, conflicts, stack, tmp_path, monkeypatch):
    file = tmp_path / "constraint.txt"
    file.write_text(f"numpy<3\n{line}\ntransformers==5.0\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(file))
    problems = list(preflight.constraint_problems(stack, VERSION))
    assert len(problems) == conflicts
    for problem in problems:
        assert str(file) in problem and "ResolutionImpossible" in problem
        subprocess.run(problem.partition("Run: ")[2], shell=True, check=True)
        assert file.read_text() == "numpy<3\ntransformers==5.0\n"


def test_the_dockerfile_removes_the_conflicting_pins_only(stack, tmp_path, monkeypatch):
    kept = "torch==2.8.0a0+5228986c39.nv25.6\ntransformers==4.52.4\n"
    file = tmp_path / "constraint.txt"
    file.write_text(f"nvidia-cudnn-frontend==1.12.0\n{kept}transformer_engine==2.4.0+3cd6870\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(file))
    assert list(preflight.constraint_problems(stack, VERSION)) != []
    first_command = (pin.ROOT / "Dockerfile").read_text().split("\nRUN ")[1].splitlines()[0]
    subprocess.run(first_command, shell=True, check=True)
    assert file.read_text() == kept
    assert list(preflight.constraint_problems(stack, VERSION)) == []


@pytest.mark.parametrize("variable, release", [("", "2.8.0"), ("other.txt", "2.9.0")])
def test_where_pip_is_given_a_constraint_file(variable, release, stack, tmp_path, monkeypatch):
    (tmp_path / "constraint.txt").write_text("transformer-engine==2.8.0\n")
    (tmp_path / "other.txt").write_text("transformer-engine==2.9.0\n")
    (tmp_path / "pip.conf").write_text(f"[install]\nconstraint = {tmp_path}/constraint.txt\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_CONSTRAINT", variable and str(tmp_path / variable))
    (problem,) = preflight.constraint_problems(stack, VERSION)
    assert f"pins transformer-engine=={release}" in problem


def test_uv_must_find_the_core_wheel_installed(monkeypatch):
    stack = preflight.Stack.installed()
    installed = f"{pin.read().version}+dcp.3"
    monkeypatch.delenv("UV", raising=False)
    assert list(preflight.uv_problems(stack, "9.0.0+dcp.3")) == []
    monkeypatch.setenv("UV", "uv")
    assert list(preflight.uv_problems(stack, installed)) == []
    (problem,) = preflight.uv_problems(stack, "9.0.0+dcp.3")
    assert f"Run: uv pip install pip {stack.core_package}==9.0.0 && uv pip install" in problem


@pytest.mark.parametrize("skip", ["0", "1"])
def test_setup_stops_before_pip_compiles_anything(skip, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('absent')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "NVTE_SKIP_PREFLIGHT": skip}
    # Trying the edits takes seconds, and has its own tests.
    script = "from build_tools import assemble; assemble.package_files = id; import setup"
    command = [sys.executable, "-c", script, "dist_info", "--output-dir", tmp_path]
    result = subprocess.run(command, cwd=pin.ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, "--no-build-isolation" in result.stderr) == (
        (0, False) if skip == "1" else (1, True)
    )
