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


def plan_wheel(commands: set[str]) -> plan.Plan:
    """Check this machine, and decide what goes into the wheel."""
    if commands & {"develop", "editable_wheel"}:
        raise BuildError(
            "An editable install is impossible, as the package is assembled when it is built."
            " Run: pip install --no-build-isolation ."
        )
    # pip asks for dist_info before it fetches or compiles anything, so that is the time to fail.
    if not commands & {"dist_info", "bdist_wheel", "install"}:
        return plan.portable()
    toolchain.provide_modules()
    if os.getenv("NVTE_SKIP_PREFLIGHT") == "1":
        wheel = plan.portable()
    else:
        preflight.check(VERSION)
        wheel = plan.for_this_machine()
    # This fails if an edit no longer applies.
    assemble.package_files(pin.fetch_wheel())
    return wheel


def build(wheel: plan.Plan) -> None:
    """Run the setuptools command that is on the command line."""

    class Assemble(build_py):
        """Build the whole package, of which this repository holds only a part."""

        def run(self) -> None:
            assemble.write_package(pin.fetch_wheel(), Path(self.build_lib))
            package = Path(self.build_lib, assemble.PACKAGE)
            stand_ins.build(package)
            wheel.add_files(package)

    # Only the tags tell that the wheel has binaries, as upstream demands Root-Is-Purelib at import.
    tags = {"plat_name": sysconfig.get_platform()}
    if wheel.binary:
        tags["python_tag"] = f"cp{sysconfig.get_config_var('py_version_nodot')}"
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
        # The core wheel ships stock's Python files too. As a dependency, and not an extra, it is
        # installed first, which leaves the fork's files on top.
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


try:
    build(plan_wheel(set(sys.argv)))
except BuildError as error:
    sys.exit(f"transformer_engine: {error}")
