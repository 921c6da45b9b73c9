"""Assemble transformer_engine from the pinned upstream wheel, our files and our edits."""

import os
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

from build_tools import assemble, pin, preflight
from build_tools.errors import BuildError

FORK_RELEASE = 2
UPSTREAM = pin.read().version


class Assemble(build_py):
    """Build the whole package, of which this repository holds only a part."""

    def run(self) -> None:
        assemble.write_package(pin.fetch_wheel(), Path(self.build_lib))


try:
    if {"develop", "editable_wheel"} & set(sys.argv):
        raise BuildError(
            "An editable install is impossible, as the package is assembled when it is built."
            " Run: pip install --no-build-isolation ."
        )
    # pip asks for dist_info before it compiles any dependency, so this is the time to fail.
    if {"dist_info", "bdist_wheel", "install"} & set(sys.argv):
        assemble.package_files(pin.fetch_wheel())
        if os.getenv("NVTE_SKIP_PREFLIGHT") != "1":
            preflight.check(UPSTREAM)
    # Metadata in the checkout itself would hide the installed package's from Python started there.
    os.makedirs("build", exist_ok=True)
    setup(
        name="transformer_engine",
        version=f"{UPSTREAM}+dcp.{FORK_RELEASE}",
        description="Transformer Engine with exact FP8 resumes under FSDP2 and PyTorch DCP",
        license="Apache-2.0",
        license_files=["LICENSE", "NOTICE"],
        python_requires=">=3.10",
        packages=["transformer_engine"],
        # Not an extra: the core wheel behind it ships stock's .py files too, and pip installs a
        # dependency first, which leaves ours on top.
        install_requires=[f"transformer_engine_torch=={UPSTREAM}"],
        extras_require={
            "core": [f"transformer_engine_cu12=={UPSTREAM}"],
            "core_cu12": [f"transformer_engine_cu12=={UPSTREAM}"],
            "core_cu13": [f"transformer_engine_cu13=={UPSTREAM}"],
            "jax": [f"transformer_engine_jax=={UPSTREAM}"],
            "pytorch": [],
        },
        entry_points={
            "console_scripts": [
                "te-checkpoint = transformer_engine.pytorch.checkpointing.cli.__main__:main"
            ]
        },
        options={"egg_info": {"egg_base": "build"}},
        cmdclass={"build_py": Assemble},
    )
except BuildError as error:
    sys.exit(f"transformer_engine: {error}")
