"""An install compiles only what it must, and asks pip for what this machine lacks."""

import dataclasses
import importlib.metadata
import subprocess
import sysconfig

import pytest

from build_tools import dependencies, pin, plan, reuse, switches
from build_tools.stack import MIN_TORCH, Stack

VERSION = pin.read().version
UPSTREAMS_PACKAGE = f"transformer_engine_torch=={VERSION}"


@pytest.fixture
def stack(monkeypatch):
    for name in switches.DEFAULTS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(reuse, "our_extension", lambda stack: None)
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
    assert f"torch>={MIN_TORCH}" in requirements
    assert "nvidia-cudnn-cu12>=9.12" not in requirements


def test_curand_is_asked_for_only_where_it_is_missing(tmp_path, monkeypatch):
    stack = Stack("2.16.0", "13.2", tmp_path / "torch")
    monkeypatch.setattr(dependencies, "CURAND", "libabsent.so")
    assert "cuda-toolkit[curand]==13.*" in dependencies.for_stack(stack, VERSION, False)
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libabsent.so.10").touch()
    assert "cuda-toolkit[curand]==13.*" not in dependencies.for_stack(stack, VERSION, False)
