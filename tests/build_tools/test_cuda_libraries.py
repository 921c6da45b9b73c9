"""The core library loads beside any cuBLAS, shares PyTorch's cuDNN, and needs no driver.

Most tests run the edited loader of upstream's, in a new process, on small libraries that have the
names of NVIDIA's. They take the place of PyTorch, which only loads them.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import zipfile
from ctypes.util import find_library
from pathlib import Path

import pytest
import torch
from transformer_engine import _cuda_libraries, common

from build_tools import editing, pin, stand_ins
from build_tools.edits.packaging_only import LIBRARY_EDITS
from support.shared_libraries import compile_library

FUNCTION = _cuda_libraries.GROUPED_GEMM_FUNCTION
PARTS = _cuda_libraries.LINKED_CUDNN_PARTS
ENGINE = "libcudnn_engines_runtime_compiled.so.9"
NOT_SUPPORTED = 15


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    package = tmp_path_factory.mktemp("package") / "transformer_engine"
    package.mkdir()
    with zipfile.ZipFile(pin.fetch_wheel()) as wheel:
        (loader,) = editing.apply_all(LIBRARY_EDITS, lambda n: wheel.read(n).decode()).values()
    (package / "__init__.py").touch()
    (package / "common.py").write_text(loader)
    shutil.copy(pin.ROOT / "transformer_engine/_cuda_libraries.py", package)
    stand_ins.build(package)
    return package


@pytest.fixture
def run(package, tmp_path):
    """Return a function that runs a script beside a `torch` which has loaded the given files."""
    shutil.copytree(package, tmp_path / package.name)

    def run(script, loaded_by_torch, **variables):
        loads = "".join(f"ctypes.CDLL({str(file)!r})\n" for file in loaded_by_torch)
        (tmp_path / "torch.py").write_text(f"import ctypes\n__version__ = '2.9'\n{loads}")
        script = f"import ctypes\nfrom transformer_engine import common\n{script}"
        # With this variable, the import loads nothing by itself.
        environment = {"NVTE_PROJECT_BUILDING": "1", **variables}
        command = [sys.executable, "-S", "-B", "-c", script]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return result.stdout.strip() or result.stderr

    return run


def make_cublas(folder, has_grouped_gemm):
    """As in the real cuBLAS, the symbols have a version."""
    folder.mkdir()
    (folder / "versions").write_text("libcublasLt.so.13 { global: cublas*; };")
    code = 'extern "C" int cublasLtCreate() { return 0; }'
    if has_grouped_gemm:
        code += f'extern "C" int {FUNCTION}() {{ return 0; }}'
    versions = f"-Wl,--version-script={folder}/versions"
    return compile_library(folder / "libcublasLt.so.13", code, versions)


def test_one_install_works_before_and_after_cublas_is_upgraded(run, tmp_path):
    old = make_cublas(tmp_path / "old", has_grouped_gemm=False)
    new = make_cublas(tmp_path / "new", has_grouped_gemm=True)
    core = tmp_path / "transformer_engine/libtransformer_engine.so"
    code = f'extern "C" {{ int {FUNCTION}(); int call() {{ return {FUNCTION}(); }} }}'
    compile_library(core, code, "-Wl,-z,now", new)

    assert f"undefined symbol: {FUNCTION}" in run(f"ctypes.CDLL({str(core)!r})", [old])
    script = "print(common._load_core_library().call())"
    assert run(script, [old]) == str(NOT_SUPPORTED)
    assert run(script, [new]) == "0"


def make_cudnn(folder, optional_parts=("libcudnn_engines_tensor_ir.so.9",)):
    """As in the real cuDNN, LD_LIBRARY_PATH wins where one part looks for another."""
    code = 'extern "C" int cudnnGetVersion() { return 91900; }'
    graph = compile_library(folder / PARTS[0], code)
    for name in [*PARTS[1:], *optional_parts]:
        compile_library(folder / name, "", graph, "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
    return compile_library(folder / "libcudnn.so.9", code)


@pytest.fixture(scope="module")
def cudnn(tmp_path_factory):
    return make_cudnn(tmp_path_factory.mktemp("cudnn")).parent


def cudnn_folders(maps):
    return {Path(file).parent for file in re.findall(r"/.*/libcudnn_.*", maps)}


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDNN_HOME", "LD_LIBRARY_PATH"])
@pytest.mark.parametrize(
    "torchs, other", [("nvidia/cudnn/lib", "usr"), ("usr", "nvidia/cudnn/lib")]
)
def test_all_of_cudnn_comes_from_torchs_copy(torchs, other, variable, cudnn, run, tmp_path):
    for folder in (torchs, other):
        shutil.copytree(cudnn, tmp_path / folder)
        (tmp_path / folder / "libcudnn.so").symlink_to("libcudnn.so.9")
    script = f"""if True:
        common._load_cuda_library("cudnn")
        common._load_cuda_library_from_python("cudnn", strict=True)
        # The core library and cuDNN itself ask for the parts by name.
        for name in {os.listdir(cudnn)}:
            ctypes.CDLL(name)
        # cuDNN's frontend, in the core library, looks among the global symbols.
        ctypes.CDLL(None).cudnnGetVersion()
        print(open("/proc/self/maps").read())
    """
    maps = run(script, [tmp_path / torchs / "libcudnn.so.9"], **{variable: str(tmp_path / other)})
    assert cudnn_folders(maps) == {tmp_path / torchs}, maps
    assert f"{tmp_path / other}/libcudnn.so.9" not in maps


LOAD_AND_SHOW = "common._load_cuda_library('cudnn'); print(open('/proc/self/maps').read())"


def test_the_parts_match_one_that_torch_has_loaded_already(cudnn, run, tmp_path):
    front = shutil.copytree(cudnn, tmp_path / "nvidia/cudnn/lib") / "libcudnn.so.9"
    maps = run(LOAD_AND_SHOW, [front, cudnn / PARTS[0]])
    assert cudnn_folders(maps) == {cudnn}, maps


@pytest.mark.parametrize("release, used", [("9.19.0", "usr"), ("9.13.1", "nvidia/cudnn/lib")])
def test_a_system_cudnn_is_used_if_torchs_would_ask_for_it(release, used, cudnn, run, tmp_path):
    front = shutil.copytree(cudnn, tmp_path / "nvidia/cudnn/lib") / "libcudnn.so.9"
    (tmp_path / "nvidia/cudnn/include").mkdir()
    (tmp_path / "nvidia/cudnn/include/cudnn_version.h").write_text(
        "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 19\n#define CUDNN_PATCHLEVEL 0\n"
    )
    system = shutil.copytree(cudnn, tmp_path / "usr")
    (system / f"libcudnn_graph.so.{release}").symlink_to(PARTS[0])
    maps = run(LOAD_AND_SHOW, [front], LD_LIBRARY_PATH=str(system))
    assert cudnn_folders(maps) == {tmp_path / used}, maps


def link_to_absent(part, missing):
    absent = compile_library(part.parent / "absent" / missing)
    compile_library(part, "", absent)
    absent.unlink()


@pytest.mark.skipif(find_library("cuda") is not None, reason="this machine has a GPU driver")
def test_an_engine_that_needs_the_driver_is_stood_in_for(cudnn, run, tmp_path):
    folder = shutil.copytree(cudnn, tmp_path / "cudnn")
    link_to_absent(folder / ENGINE, "libcuda.so.1")
    link_to_absent(folder / "libcudnn_engines_tensor_ir.so.9", "libcuda.so.1")
    core = compile_library(tmp_path / "libcore.so", "", *(cudnn / name for name in PARTS))
    script = f"""if True:
        common._load_cuda_library("cudnn")
        ctypes.CDLL({str(core)!r})
        print("driver:", common._cuda_libraries.loaded_library("libcuda.so.1"))
    """
    assert run(script, [folder / "libcudnn.so.9"]) == "driver: None"


def test_a_part_that_lacks_anything_but_the_driver_is_an_error(cudnn, run, tmp_path):
    folder = shutil.copytree(cudnn, tmp_path / "cudnn")
    link_to_absent(folder / ENGINE, "libabsent.so.1")
    output = run("common._load_cuda_library('cudnn')", [folder / "libcudnn.so.9"])
    assert "OSError: libabsent.so.1" in output


def test_pips_libraries_are_found_outside_the_venv(run, tmp_path):
    library = tmp_path / "user-site/nvidia/example/lib/libexample.so.9"
    compile_library(library, 'extern "C" int answer() { return 42; }')
    script = "print(common._load_cuda_library_from_python('example')[1][0].answer())"
    assert run(script, [], PYTHONPATH=str(tmp_path / "user-site")) == "42"


def test_the_real_core_library_links_to_the_listed_parts_of_cudnn():
    command = ["readelf", "--dynamic", common._get_shared_object_file("core")]
    linked = re.findall(r"\[(libcudnn_.*)\]", subprocess.check_output(command, text=True))
    assert sorted(linked) == sorted(PARTS)


def test_the_real_stand_in_is_loaded_only_where_cublas_lacks_the_function():
    is_needed = False
    if torch.version.cuda.startswith("13."):
        is_needed = not hasattr(ctypes.CDLL("libcublasLt.so.13"), FUNCTION)
    assert ("libgrouped_gemm_stand_in" in Path("/proc/self/maps").read_text()) == is_needed
