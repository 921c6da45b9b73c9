"""Prepare the CUDA libraries that NVIDIA's core library links to, before that is loaded.

The core library must share cuDNN and cuBLAS with PyTorch, so it gets the copies that PyTorch has
loaded. Where those lack something that the core library links to but never calls, a stand-in
library takes its place. The build compiles the stand-ins from build_tools/stand_ins/.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import sys
from pathlib import Path

# Importing PyTorch loads its cuDNN, cuBLAS and NCCL.
import torch

STAND_INS = Path(__file__).with_name("stand_ins")
CUBLASLT = "libcublasLt.so.13"
# cuBLAS has this function from release 13.2 on.
GROUPED_GEMM_FUNCTION = "cublasLtGroupedMatrixLayoutInit_internal"
# cuDNN is a small front library, which loads its other parts by name when they are first used.
CUDNN = "libcudnn.so.9"
CUDNN_GRAPH = "libcudnn_graph.so.9"
# The parts of cuDNN that the core library links to. Each comes after the parts that it needs.
LINKED_CUDNN_PARTS = (
    CUDNN_GRAPH,
    "libcudnn_ops.so.9",
    "libcudnn_cnn.so.9",
    "libcudnn_adv.so.9",
    "libcudnn_heuristic.so.9",
    "libcudnn_engines_precompiled.so.9",
    "libcudnn_engines_runtime_compiled.so.9",
)


class _SymbolInfo(ctypes.Structure):
    """The Dl_info that dladdr fills in."""

    _fields_ = [
        ("file_name", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("symbol_name", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    ]


def loaded_library(soname: str) -> ctypes.CDLL | None:
    """Return the library of this name that the process has loaded already, if there is one."""
    try:
        return ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def torch_cudnn_folder() -> Path | None:
    """Return the folder from which PyTorch's cuDNN takes its parts, or None if it has no cuDNN."""
    front = loaded_library(CUDNN)
    if front is None:
        return None
    # A part that is loaded cannot be replaced, so the others have to match it.
    graph = loaded_library(CUDNN_GRAPH) or _load_same_release(_folder_of(front))
    return _folder_of(graph or front)


def _load_same_release(folder: Path) -> ctypes.CDLL | None:
    """Load the system's graph part, if that is of the very release that pip has put in `folder`.

    The front library asks for a name with the full version first, which only a system's copy has.
    It would load that copy even if pip's was loaded already.
    """
    # Asking the front library for its version would make it load a part from LD_LIBRARY_PATH.
    try:
        header = (folder / "../include/cudnn_version.h").read_text(encoding="utf-8")
        numbers = re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) +(\d+)", header)
        return ctypes.CDLL(f"libcudnn_graph.so.{'.'.join(numbers)}")
    except OSError:
        return None


def _folder_of(cudnn_library: ctypes.CDLL) -> Path:
    info = _SymbolInfo()
    ctypes.CDLL("libdl.so.2").dladdr(cudnn_library.cudnnGetVersion, ctypes.byref(info))
    return Path(os.fsdecode(info.file_name)).parent.resolve()


@functools.cache
def load_torch_cudnn() -> list[ctypes.CDLL]:
    """Load every part of PyTorch's cuDNN, or return an empty list if PyTorch has loaded none.

    Upstream prefers the system's cuDNN, and loads it beside PyTorch's. The parts, which are found
    by name, may then be of two releases. cuDNN refuses that, and upstream takes the refusal for a
    lack of fused attention. Once one folder's parts are loaded, each name leads to those.
    """
    folder = torch_cudnn_folder()
    if folder is None:
        return []
    libraries = [_load_linked_part(folder / name) for name in (CUDNN, *LINKED_CUDNN_PARTS)]
    for part in sorted(folder.glob("libcudnn_*.so.9")):
        if part.name not in LINKED_CUDNN_PARTS:
            # The import does not need this part, and cuDNN reports it if a kernel does.
            with contextlib.suppress(OSError):
                libraries.append(ctypes.CDLL(str(part)))
    return libraries


def _load_linked_part(part: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(part), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        # In cuDNN 9.28, an engine links to the GPU driver. An empty driver would let it load,
        # but would make other packages believe in a GPU. So an empty engine is loaded instead.
        lacks_driver = str(error).startswith("libcuda.so.1: ")
        stand_in = STAND_INS / part.name
        if lacks_driver and stand_in.exists():
            return ctypes.CDLL(str(stand_in))
        raise


def stand_in_for_grouped_gemm() -> None:
    """Let the CUDA 13 core library load beside a cuBLAS that has no grouped GEMMs.

    The core library checks cuBLAS's version before any grouped GEMM, and raises an error that names
    the release it needs. It is only the dynamic linker that insists on the function. This is
    decided at each import, so that the real function is used as soon as cuBLAS is upgraded.
    """
    cublas = loaded_library(CUBLASLT)
    if cublas is not None and not hasattr(cublas, GROUPED_GEMM_FUNCTION):
        ctypes.CDLL(str(STAND_INS / "libgrouped_gemm_stand_in.so"), mode=ctypes.RTLD_GLOBAL)


def let_triton_load_without_gpu() -> None:
    """Keep the Triton of torch 2.7 from asking for a GPU driver when a kernel is only defined."""
    if torch.__version__ >= "2.8" or torch.cuda.is_available():
        return
    if importlib.util.find_spec("triton") is None:
        return
    import triton.testing

    # Triton only wants the driver's function for timing kernels, and this is that function.
    triton.autotune = functools.partial(triton.autotune, do_bench=triton.testing.do_bench)


def nvidia_folder(library: str) -> Path:
    """Return the folder of pip's CUDA packages that has this library. PyTorch's comes first."""
    sites = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    folders = [site / "nvidia" for site in sites]
    for folder in folders:
        if any(folder.glob(f"*/lib/lib{library}*.so.*")) or (folder / f"cuda_{library}").exists():
            return folder
    return folders[0]
