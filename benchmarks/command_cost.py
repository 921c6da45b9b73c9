"""The time and peak memory of te-checkpoint: python benchmarks/command_cost.py FOLDER GIGABYTES

It converts a DCP checkpoint of that size to each format in FOLDER, and removes the results. All
layers of the source refer to the same bytes, so that it takes no room itself.
"""

import dataclasses
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "tests/pytorch/checkpointing/data/stock-2.21/delayed/full.pt"
# 100 MB in BF16.
SHAPE = 5000, 10_000


def save(folder: Path, layers: int) -> None:
    import torch
    import torch.distributed.checkpoint as dcp

    layer = {"weight": torch.randn(SHAPE).bfloat16()}
    layer["_extra_state"] = torch.load(SAMPLE)["0._extra_state"]
    dcp.save(layer, checkpoint_id=folder)
    one, many = dcp.FileSystemReader(folder).read_metadata(), dcp.Metadata({}, {}, {})
    for number in range(layers):
        for index, place in one.storage_data.items():
            key = f"{number}.{index.fqn}"
            many.state_dict_metadata[key] = one.state_dict_metadata[index.fqn]
            many.storage_data[dataclasses.replace(index, fqn=key)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(many))


def measure(title: str, *arguments: str | Path) -> None:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} has failed.")
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - start
    print(
        f"{title:32} {cpu:6.1f} s CPU {wall:6.1f} s {usage.ru_maxrss / 1024:6.0f} MiB", flush=True
    )


def main(parent: str, gigabytes: str) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        source = Path(folder, "source")
        # A child starts out with the peak memory of its parent, so this one never imports PyTorch.
        saver = multiprocessing.Process(target=save, args=(source, round(10 * float(gigabytes))))
        saver.start()
        saver.join()
        for name in ("model.safetensors", "model.pt", "dcp"):
            with tempfile.TemporaryDirectory(dir=folder) as results:
                arguments = "convert", "--quiet", source, Path(results, name)
                measure(f"convert to {name}", "-m", "te_checkpoint", *arguments)
        measure("inspect", "-m", "te_checkpoint", "inspect", source)
        measure("import torch", "-c", "import torch")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
