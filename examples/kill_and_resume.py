"""Kill train_llama.py three times, once during a save, and plot how far its loss drifts.

Three runs go side by side: uninterrupted, killed, and killed with _extra_state dropped.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import ranks
import torch

STEPS = 300
SAVE_EVERY = 50
Losses = list[tuple[int, float]]


def read_losses(folder: Path) -> Losses:
    """Every step that was run. Steps between a checkpoint and a kill are there twice."""
    log = folder / "losses.jsonl"
    lines = log.read_text(encoding="utf-8").split("\n")[:-1] if log.exists() else []
    return [(entry["step"], entry["loss"]) for entry in map(json.loads, lines)]


def is_saved(folder: Path, step: int) -> bool:
    return (folder / f"step-{step:08}/.metadata").exists()


def after_save(step: int) -> Callable[[Path], bool]:
    return lambda folder: is_saved(folder, step) and read_losses(folder)[-1][0] >= step + 5


def during_save(step: int) -> Callable[[Path], bool]:
    return lambda folder: any(f.stat().st_size for f in folder.glob(f"step-{step:08}/*.distcp"))


# When to kill, and the checkpoint that must be the newest one afterwards.
KILLS = [(after_save(50), 50), (during_save(150), 100), (after_save(200), 200)]


def run(folder: Path, count: int, kills: list, *flags: str) -> Losses:
    """Train on `count` ranks, kill them at each of `kills`, and start them again each time."""
    folder.mkdir(parents=True)
    script = Path(__file__).with_name("train_llama.py")
    arguments = [script, folder, "--steps", STEPS, "--save-every", SAVE_EVERY, *flags]
    with open(folder / "output.log", "w", encoding="utf-8") as log:
        for is_due, newest in kills:
            processes = ranks.launch(count, *arguments, stdout=log, stderr=subprocess.STDOUT)
            while not is_due(folder) and all(process.poll() is None for process in processes):
                time.sleep(0.02)
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
            if not is_saved(folder, newest) or is_saved(folder, newest + SAVE_EVERY):
                sys.exit(f"The kill missed its moment, or training failed: see {log.name}")
            step = read_losses(folder)[-1][0]
            print(f"{folder.name}: killed after step {step}, resumes from {newest}", flush=True)
        ranks.wait(ranks.launch(count, *arguments, stdout=log, stderr=subprocess.STDOUT))
    return read_losses(folder)


def plot(expected: dict[int, float], drifts: dict[str, Losses], path: Path) -> None:
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), height_ratios=(1, 2))
    top.plot(list(expected), list(expected.values()), color="gray")
    top.set(ylabel="loss", title="A 136M-parameter Llama in FP8 under FSDP2, killed three times")
    for (label, drift), color in zip(drifts.items(), ("tab:blue", "tab:red"), strict=True):
        bottom.plot(*zip(*dict(drift).items(), strict=True), label=label, color=color)
    for number, (_, step) in enumerate(KILLS):
        bottom.axvline(step, color="gray", linestyle=":", label=None if number else "resumed")
    bottom.set_yscale("symlog", linthresh=1e-5)
    bottom.set(xlabel="step", ylabel="|loss - uninterrupted loss|", ylim=(-2e-6, 1))
    bottom.legend(loc="lower right", bbox_to_anchor=(1, 0.06))
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for about 15 GB and drift.png")
    parser.add_argument(
        "--ranks", type=int, default=torch.cuda.device_count(), help="default: one for each GPU"
    )
    options = parser.parse_args()
    folder = options.folder
    count = options.ranks
    if folder.exists():
        parser.error(f"{folder} exists, and its runs would resume. Name a new folder.")
    with ThreadPoolExecutor() as pool:
        uninterrupted = pool.submit(run, folder / "uninterrupted", count, [])
        killed = {
            "this fork": pool.submit(run, folder / "fork", count, KILLS),
            "dropping _extra_state": pool.submit(
                run, folder / "dropped", count, KILLS, "--drop-extra-state"
            ),
        }
    expected = dict(uninterrupted.result())
    drifts = {
        label: [(step, abs(loss - expected[step])) for step, loss in losses.result()]
        for label, losses in killed.items()
    }
    print(f"uninterrupted: loss {expected[0]:.4f} at first, {expected[STEPS - 1]:.4f} at last")
    for label, drift in drifts.items():
        last = dict(drift)
        print(
            f"{label}: {sum(map(bool, last.values()))} of {STEPS} steps differ,"
            f" by at most {max(distance for _, distance in drift):.3g},"
            f" and by {last[STEPS - 1]:.3g} at the last"
        )
    plot(expected, drifts, folder / "drift.png")
    if any(distance for _, distance in drifts["this fork"]):
        sys.exit("The resumed run differs.")


if __name__ == "__main__":
    main()
