"""Assemble transformer_engine from the pinned upstream wheel, our files and our edits."""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

from build_tools import assemble, pin, plan, preflight, stand_ins, toolchain
from build_tools.errors import BuildError

FORK_RELEASE = 5
UPSTREAM = pin.read().version
VERSION = f"{UPSTREAM}+dcp.{FORK_RELEASE}"


class Assemble(build_py):
    """Build the whole package, of which this repository holds only a part."""

    def run(self) -> None:
        assemble.write_package(pin.fetch_wheel(), Path(self.build_lib))
        package = Path(self.build_lib, assemble.PACKAGE)
        stand_ins.build(package)
        wheel.add_files(package)


try:
    if {"develop", "editable_wheel"} & set(sys.argv):
        raise BuildError(
            "An editable install is impossible, as the package is assembled when it is built."
            " Run: pip install --no-build-isolation ."
        )
    wheel = plan.portable()
    # pip asks for dist_info before it fetches or compiles anything, so this is the time to fail.
    if {"dist_info", "bdist_wheel", "install"} & set(sys.argv):
        toolchain.provide_modules()
        if os.getenv("NVTE_SKIP_PREFLIGHT") != "1":
            preflight.check(VERSION)
            wheel = plan.for_this_machine()
        assemble.package_files(pin.fetch_wheel())
    # The wheel keeps Root-Is-Purelib, which upstream demands at import.
    tags = {
        "python_tag": (
            f"cp{sysconfig.get_config_var('py_version_nodot')}" if wheel.binary else "py3"
        ),
        "plat_name": sysconfig.get_platform(),
    }
    # Metadata in the checkout itself would hide the installed package's from Python started there.
    os.makedirs("build", exist_ok=True)
    setup(
        name="transformer_engine",
        version=VERSION,
        description="Transformer Engine with exact FP8 resumes under FSDP2 and PyTorch DCP",
        license="Apache-2.0",
        license_files=["LICENSE", "NOTICE"],
        python_requires=">=3.10",
        packages=["transformer_engine"],
        # Not an extra: the core wheel ships stock's .py files too, and pip installs a dependency
        # first, which leaves ours on top.
        install_requires=wheel.requirements,
        extras_require={
            "core": [f"transformer_engine_cu12=={UPSTREAM}"],
            "core_cu12": [f"transformer_engine_cu12=={UPSTREAM}"],
            "core_cu13": [f"transformer_engine_cu13=={UPSTREAM}"],
            "jax": [f"transformer_engine_jax=={UPSTREAM}"],
            "pytorch": [],
        },
        entry_points={
            "console_scripts": ["te-checkpoint = te_checkpoint:main"],
            "lightning.pytorch.callbacks_factory": [
                "transformer_engine = te_lightning_callbacks:for_lightning"
            ],
            "pytorch_lightning.callbacks_factory": [
                "transformer_engine = te_lightning_callbacks:for_pytorch_lightning"
            ],
        },
        options={"egg_info": {"egg_base": "build"}, "bdist_wheel": tags},
        cmdclass={"build_py": Assemble},
    )
except BuildError as error:
    sys.exit(f"transformer_engine: {error}")
