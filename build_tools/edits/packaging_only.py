"""Edits that make the fork installable. They never go upstream."""

from ..editing import Edit
from ..stack import MIN_TORCH

# These decide which CUDA libraries are loaded. build_tools/stock.py gives them to stock too.
LIBRARY_EDITS = [
    Edit(
        why="load PyTorch's CUDA libraries before the core library",
        file="transformer_engine/common/__init__.py",
        mentions="importlib.metadata",
        action="after",
        text="from transformer_engine import _cuda_libraries",
        hashes=("190b59299ead",),
    ),
    Edit(
        why="use PyTorch's cuDNN, as a second one switches fused attention off",
        file="transformer_engine/common/__init__.py",
        scope="_load_cuda_library",
        action="prepend",
        text="""

            if lib_name == "cudnn" and _cuda_libraries.load_torch_cudnn():
                return False, _cuda_libraries.load_torch_cudnn()
        """,
        hashes=("3e5cf874a7b5",),
    ),
    Edit(
        why="do not load pip's cuDNN beside another that PyTorch uses",
        file="transformer_engine/common/__init__.py",
        scope="_load_cuda_library_from_python",
        action="prepend",
        text="""

            if lib_name == "cudnn" and _cuda_libraries.load_torch_cudnn():
                return True, _cuda_libraries.load_torch_cudnn()
        """,
        hashes=("23513ce13001",),
    ),
    Edit(
        why="find pip's CUDA 12 runtime, so that no toolkit is needed",
        file="transformer_engine/common/__init__.py",
        scope="_load_cuda_library_from_python",
        action="prepend",
        text="""

            # For CUDA 12, pip puts cudart into a folder named cuda_runtime.
            if lib_name == "cudart" and _load_cuda_library_from_python("runtime")[0]:
                lib_name = "runtime"
        """,
        hashes=("23513ce13001",),
    ),
    Edit(
        why="find pip's CUDA libraries after an install with --user or --prefix",
        file="transformer_engine/common/__init__.py",
        scope="_load_cuda_library_from_python",
        mentions="sysconfig",
        action="replace",
        text="nvidia_dir = _cuda_libraries.nvidia_folder(lib_name)",
        hashes=("564a437d0ac7",),
    ),
    Edit(
        why="load the core library beside a cuBLAS that has no grouped GEMMs",
        file="transformer_engine/common/__init__.py",
        scope="_load_core_library",
        action="prepend",
        text="_cuda_libraries.stand_in_for_grouped_gemm()",
        hashes=("7bd9861aa342",),
    ),
    Edit(
        why="import beside torch 2.7 on a machine that has no GPU",
        file="transformer_engine/common/__init__.py",
        scope="_load_core_library",
        action="prepend",
        text="_cuda_libraries.let_triton_load_without_gpu()",
        hashes=("7bd9861aa342",),
    ),
]

EDITS = [
    *LIBRARY_EDITS,
    Edit(
        why="compare versions without the fork's local part",
        file="transformer_engine/common/__init__.py",
        mentions="importlib.metadata",
        action="replace",
        text="""
            from importlib.metadata import PackageNotFoundError, distribution
            from transformer_engine import _installation
        """,
        hashes=("190b59299ead",),
    ),
    Edit(
        why="define the version that is compared",
        file="transformer_engine/common/__init__.py",
        scope="_is_package_installed",
        action="before",
        text='''
            def version(package: str) -> str:
                """Release of an installed package: 2.21.0+dcp.1 goes with the 2.21.0 core."""
                return distribution(package).version.partition("+")[0]


        ''',
        hashes=("e58e6e1db310",),
    ),
    Edit(
        why="find the extension that the fork compiled",
        file="transformer_engine/common/__init__.py",
        scope="_is_package_installed",
        action="before",
        text="""
            # It wins over a transformer_engine_torch package that an earlier install left behind.
            _FORK_EXTENSION = next(Path(__file__).parents[1].glob("*_torch.*.so"), None)


        """,
        hashes=("e58e6e1db310",),
    ),
    Edit(
        why="do not check the version of an extension package that is not used",
        file="transformer_engine/common/__init__.py",
        scope="_is_package_installed",
        action="prepend",
        text="""

            if package == "transformer_engine_torch" and _FORK_EXTENSION:
                return False
        """,
        hashes=("e58e6e1db310",),
    ),
    Edit(
        why="load the extension that the fork compiled",
        file="transformer_engine/common/__init__.py",
        scope="_get_shared_object_file",
        action="prepend",
        text="""

            if library == "torch" and _FORK_EXTENSION:
                return _FORK_EXTENSION
        """,
        hashes=("37e794a9c583",),
    ),
    Edit(
        why="refuse a mix of stock's files and ours, which a parallel installer can leave",
        file="transformer_engine/common/__init__.py",
        scope="sanity_checks_for_pypi_installation",
        action="prepend",
        text="""

            package = Path(__file__).parents[1]
            for name in (package / "CHANGED.txt").read_text(encoding="utf-8").split():
                if b"by the DCP fork" not in (package.parent / name).read_bytes():
                    raise RuntimeError(
                        f"NVIDIA's core wheel has overwritten the DCP fork's {name}. In the fork's"
                        " folder, run `pip install --no-build-isolation --no-deps"
                        " --force-reinstall .`, with `uv` in front if you use it."
                    )
        """,
        hashes=("1722ec56bd0f",),
    ),
    Edit(
        why="say how to replace an extension that was compiled for another PyTorch",
        file="transformer_engine/common/__init__.py",
        scope="load_framework_extension",
        mentions="module_from_spec",
        action="replace",
        text="solib = _installation.load_extension(spec)",
        hashes=("fedd89877384",),
    ),
    Edit(
        why="check PyTorch before any library is loaded",
        file="transformer_engine/__init__.py",
        mentions="transformer_engine.common",
        action="before",
        text=f"""
            from transformer_engine import _installation

            _installation.check_torch(minimum="{MIN_TORCH}")
        """,
        hashes=("3a60137cfac7",),
    ),
]

# These edit the extension's sources. torch 2.16 has only the newer of two NCCL backends.
CLASSIC_HEADER = "<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>"
EXTENSION_EDITS = [
    Edit(
        why="end the guard around the classic NCCL backend's header",
        file="csrc/extensions/comm.cpp",
        mentions=CLASSIC_HEADER,
        action="after",
        text="#endif",
        hashes=("92cbd7d1d5c0",),
    ),
    Edit(
        why="include the classic NCCL backend only where PyTorch has it",
        file="csrc/extensions/comm.cpp",
        mentions=CLASSIC_HEADER,
        action="before",
        text=f"#if __has_include({CLASSIC_HEADER})",
        hashes=("92cbd7d1d5c0",),
    ),
    Edit(
        why="cast to the classic NCCL backend only where PyTorch has it",
        file="csrc/extensions/comm.cpp",
        mentions="<c10d::ProcessGroupNCCL*>",
        action="before",
        text=f"#if __has_include({CLASSIC_HEADER})",
        hashes=("95b7b8e664ae",),
    ),
    Edit(
        why="end the guard around that cast",
        file="csrc/extensions/comm.cpp",
        mentions="#ifdef NVTE_HAS_NCCL2_PG",
        action="before",
        text="#endif",
        hashes=("2d6c113f5d5b",),
    ),
]
