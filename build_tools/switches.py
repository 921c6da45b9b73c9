"""Upstream's environment variables for building its extension."""

import os

from .errors import BuildError

DEFAULTS = {
    "NVTE_WITH_NCCL_EP": "1",
    "NVTE_BUILD_DEBUG": "0",
    "NVTE_WITH_CUBLASMP": "0",
    "NVTE_UB_WITH_MPI": "0",
    "NVTE_ENABLE_NVSHMEM": "0",
}
# When one of these switches is on, the other variable must name the library's folder.
HOMES = {"NVTE_UB_WITH_MPI": "MPI_HOME", "NVTE_ENABLE_NVSHMEM": "NVSHMEM_HOME"}


def read() -> dict[str, str]:
    """Return the variables that change the binary, as CMakeLists.txt takes them."""
    values = {name: os.getenv(name) or default for name, default in DEFAULTS.items()}
    for name, value in values.items():
        if value not in ("0", "1"):
            raise BuildError(f"{name} is {value!r}. Set it to 0 or 1.")
    for name, home in HOMES.items():
        if values[name] == "0":
            continue
        if not os.getenv(home):
            raise BuildError(f"{name}=1 needs {home}. Set it to the folder above include/.")
        values[home] = os.path.abspath(os.environ[home])
    return values


def max_jobs() -> int:
    """Return how many compilers may run at once. The default is one for each core."""
    name = "NVTE_BUILD_MAX_JOBS" if os.getenv("NVTE_BUILD_MAX_JOBS") else "MAX_JOBS"
    value = os.getenv(name) or "0"
    if not value.isdecimal():
        raise BuildError(f"{name} is {value!r}. Set it to the number of compilers to run at once.")
    return int(value) or len(os.sched_getaffinity(0))
