"""Edits that make the fork installable. They never go upstream."""

from ..editing import Edit

EDITS = [
    Edit(
        why="compare versions without the fork's local part",
        file="transformer_engine/common/__init__.py",
        mentions="importlib.metadata",
        action="replace",
        text="""
            from importlib.metadata import PackageNotFoundError, distribution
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
        why="load pip's CUDA libraries before the core library needs them",
        file="transformer_engine/__init__.py",
        mentions="transformer_engine.common",
        action="before",
        text="import torch  # Loads libnccl.so.2, which the core library links to.",
        hashes=("3a60137cfac7",),
    ),
]
