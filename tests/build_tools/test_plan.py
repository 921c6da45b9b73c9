"""An install compiles only what it must, and asks pip for what this machine lacks."""

import dataclasses
import importlib.metadata
import subprocess
import sys
import sysconfig

import pytest
from packaging.requirements import Requirement

from build_tools import dependencies, pin, plan, reuse, switches
from build_tools.stack import Stack
from support.shared_libraries import compile_library

VERSION = pin.read().version
UPSTREAMS_PACKAGE = f"transformer_engine_torch=={VERSION}"


@pytest.fixture
def stack(monkeypatch):
    for name in switches.DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(reuse, "fork_extension", lambda stack: None)
    return Stack.installed()


@pytest.fixture
def install_upstreams(stack, tmp_path, monkeypatch):
    """Stand in for transformer_engine_torch, with a binary that calls one function of torch."""

    def install(function="get_num_threads", version=VERSION, core=stack.core_package):
        info = tmp_path / f"transformer_engine_torch-{version}.dist-info"
        info.mkdir()
        metadata = f"Name: transformer_engine_torch\nVersion: {version}\nRequires-Dist: {core}\n"
        (info / "METADATA").write_text(metadata)
        folder = tmp_path / "transformer_engine/wheel_lib"
        folder.mkdir(parents=True)
        binary = folder / f"transformer_engine_torch{sysconfig.get_config_var('EXT_SUFFIX')}"
        code = f"namespace at {{ int {function}(); }} int call() {{ return at::{function}(); }}"
        command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", binary]
        command += [f"-L{stack.torch_folder}/lib", "-ltorch_cpu"]
        subprocess.run(command, input=code, text=True, check=True)
        monkeypatch.syspath_prepend(tmp_path)
        assert importlib.metadata.version("transformer_engine_torch") == version

    return install


def test_upstreams_extension_stays_if_it_fits(install_upstreams):
    install_upstreams()
    wheel = plan.for_this_machine()
    assert wheel.binary is None and UPSTREAMS_PACKAGE in wheel.requirements
    assert wheel.stack == Stack.installed()


@pytest.mark.parametrize(
    "difference",
    [{"function": "of_another_torch"}, {"version": "2.0.0"}, {"core": "transformer_engine_cu11"}],
)
def test_upstreams_extension_is_replaced_if_not(difference, install_upstreams):
    install_upstreams(**difference)
    wheel = plan.for_this_machine()
    assert wheel.binary and UPSTREAMS_PACKAGE not in wheel.requirements


@pytest.mark.parametrize(
    "name, value, fits",
    [
        ("NVTE_WITH_NCCL_EP", "0", True),
        ("NVTE_WITH_NCCL_EP", "1", False),
        ("NVTE_BUILD_DEBUG", "1", False),
    ],
)
def test_a_switch_that_was_set_counts(name, value, fits, stack, install_upstreams, monkeypatch):
    install_upstreams()
    monkeypatch.setenv(name, value)
    assert reuse.upstreams_extension_fits(stack) == fits


def test_an_old_cudnn_pin_is_overridden(tmp_path):
    pins = ("nvidia-cudnn-cu12==9.10.2.21; platform_system == 'Linux'",)
    old = Stack("2.8.0", "12.8", tmp_path / "torch", pins)
    requirements = dependencies.for_stack(old, VERSION, with_upstreams_extension=True)
    assert {f"transformer_engine_cu12=={VERSION}", "nvidia-cudnn-cu12>=9.12"} <= set(requirements)
    assert [line for line in requirements if "torch" in line or "nvdlfw" in line] == []
    new = dataclasses.replace(old, torch_requirements=("nvidia-cudnn-cu12==9.19.0.56",))
    requirements = dependencies.for_stack(new, VERSION, with_upstreams_extension=False)
    assert dependencies.TORCH in requirements
    assert "nvidia-cudnn-cu12>=9.12" not in requirements


def test_a_containers_torch_meets_the_requirement():
    assert "2.7.0a0+7c8ec84dab.nv25.3" in Requirement(dependencies.TORCH).specifier


@pytest.mark.parametrize(
    "version, is_from_pip, is_replaced",
    [(91002, False, True), (91900, True, True), (91200, False, False)],
    ids=["too old", "replaced by an earlier install", "new enough"],
)
def test_a_systems_cudnn_gives_way_only_if_too_old(version, is_from_pip, is_replaced, tmp_path):
    stack = Stack("2.8.0a0", "12.9", tmp_path / "torch", ("numpy",), version, is_from_pip)
    requirements = dependencies.for_stack(stack, VERSION, with_upstreams_extension=False)
    assert ("nvidia-cudnn-cu12>=9.12" in requirements) == is_replaced

    for folder, answer in [("nvidia/cudnn/lib", 1), ("system", 0)]:
        code = f'extern "C" int is_from_pip() {{ return {answer}; }}'
        compile_library(tmp_path / folder / "libcudnn.so.9", code)
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "te_newer_cudnn.pth").write_text("import left_by_an_earlier_build")
    plan.Plan(requirements, stack).add_files(tmp_path / "transformer_engine")
    script = (
        "import ctypes, site; site.addsitedir('.');"
        " print(ctypes.CDLL('libcudnn.so.9').is_from_pip())"
    )
    result = subprocess.run(
        [sys.executable, "-S", "-c", script],
        cwd=tmp_path,
        env={"LD_LIBRARY_PATH": str(tmp_path / "system")},
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == (f"{int(is_replaced)}\n", "")


def test_curand_is_asked_for_only_where_it_is_missing(tmp_path, monkeypatch):
    stack = Stack("2.16.0", "13.2", tmp_path / "torch")
    monkeypatch.setattr(dependencies, "CURAND", "libabsent.so")
    assert "cuda-toolkit[curand]==13.*" in dependencies.for_stack(stack, VERSION, False)
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libabsent.so.10").touch()
    assert "cuda-toolkit[curand]==13.*" not in dependencies.for_stack(stack, VERSION, False)
