"""The time and peak memory of te-checkpoint: python benchmarks/command_cost.py FOLDER GIGABYTES

It saves DCP checkpoints of that size in FOLDER, which needs room for two, and removes them again.
Each command runs in a process of its own, and is timed after its imports. It runs once with its
files dropped from the page cache, and verify and diff once more if the files fit in there.
"""

import contextlib
import io
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SAMPLE = Path(__file__).parents[1] / "tests/pytorch/checkpointing/data/format-1/tensor.pt"
# A layer has 100 MB: a weight in BF16, and two moments in FP32.
SHAPE = (2500, 4000)
LAYERS_PER_GIGABYTE = 10
READ_BYTES = 2**20

# Seconds on the clock, seconds of CPU time, and the peak memory in MiB.
Cost = tuple[float, float, float]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """A child starts out with the peak memory of its parent, so that never imports PyTorch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def save(folder: Path, layers: int, seed: int) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(seed)
    layer = {"weight": torch.randn(SHAPE).bfloat16()}
    layer["_extra_state"] = torch.load(SAMPLE)["0._extra_state"]
    moments = {"exp_avg": torch.randn(SHAPE), "exp_avg_sq": torch.rand(SHAPE)}
    names = [str(number) for number in range(layers)]
    state = {"model": dict.fromkeys(names, layer), "optimizer": dict.fromkeys(names, moments)}
    # DCP warns that there is no process group.
    warnings.simplefilter("ignore")
    dcp.save(state, checkpoint_id=folder)


def timed(work: Callable[[], object]) -> Cost:
    start = time.monotonic()
    cpu_start = time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.monotonic() - start, time.process_time() - cpu_start, peak


def files_in(folders: list[Path]) -> list[Path]:
    return [file for folder in folders for file in sorted(folder.iterdir())]


def read_files(folders: list[Path]) -> None:
    buffer = bytearray(READ_BYTES)
    for file in files_in(folders):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def drop_from_cache(folders: list[Path]) -> None:
    for file in files_in(folders):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_command(arguments: list[str], status: int) -> Cost:
    import te_checkpoint

    # Asking for help does the imports, and nothing else.
    sys.argv = ["te-checkpoint", "--help"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        te_checkpoint.main()
    command = sys.modules["transformer_engine.pytorch.checkpointing.cli.__main__"].main

    def work() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            if command(arguments) != status:
                raise RuntimeError(f"{arguments[0]} has failed.")

    return timed(work)


def measure(title: str, sources: list[Path], arguments: list[object], status: int = 0) -> None:
    """Print the cost of a command, beside that of only reading its sources."""
    size = sum(file.stat().st_size for file in files_in(sources))
    fits_in_cache = size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    places = ["disk", "cache"] if fits_in_cache and arguments[0] in ("verify", "diff") else ["disk"]
    for place in places:
        prepare = drop_from_cache if place == "disk" else read_files
        prepare(sources)
        reading, _, _ = timed(lambda: read_files(sources))
        prepare(sources)
        wall, cpu, peak = in_new_process(run_command, [*map(str, arguments)], status)
        print(
            f"{title:28} from {place:5} {wall:6.2f} s, {wall / reading:4.1f} times reading"
            f" ({reading:5.2f} s), {cpu:6.2f} s CPU, {peak:4.0f} MiB",
            flush=True,
        )


def main(parent: str, gigabytes: str) -> None:
    layers = round(LAYERS_PER_GIGABYTE * float(gigabytes))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        source = Path(folder, "source")
        other = Path(folder, "other")
        in_new_process(save, source, layers, 0)
        measure("inspect", [source], ["inspect", source])
        measure("verify", [source], ["verify", "--quiet", source])
        for title, seed in (("diff, equal", 0), ("diff, all values differ", 1)):
            in_new_process(save, other, layers, seed)
            measure(title, [source, other], ["diff", "--quiet", source, other], status=seed)
            shutil.rmtree(other)
        for name in ("model.safetensors", "model.pt", "dcp"):
            other.mkdir()
            measure(f"convert to {name}", [source], ["convert", "--quiet", source, other / name])
            shutil.rmtree(other)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
