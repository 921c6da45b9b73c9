"""Train a small FSDP2 model in FP8, save it, resume in new processes, and compare the losses.

Without a GPU that has FP8, the same code runs on the CPU, on the kernels that the tests emulate.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling

SAVE_STEP = 10
LAST_STEP = 20
HIDDEN = 256


def train(folder: Path, resume: bool) -> None:
    """Run one rank, from the start or from the checkpoint. Rank 0 writes down its losses."""
    ranks.join()
    torch.manual_seed(1 if resume else 0)
    model = torch.nn.Sequential(*(te.LayerNormMLP(HIDDEN, 4 * HIDDEN) for _ in range(2)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    recipe = DelayedScaling()

    if resume:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "checkpoint")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    losses = {}
    for step in range(SAVE_STEP if resume else 0, LAST_STEP):
        if step == SAVE_STEP and not resume:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "checkpoint")
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(128, HIDDEN, device="cuda")
        with te.autocast(recipe=recipe):
            output = model(batch)
        loss = (output - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    if dist.get_rank() == 0:
        (folder / ("resumed" if resume else "uninterrupted")).write_text(json.dumps(losses))
    dist.destroy_process_group()


def compare() -> None:
    """Start both runs, one after the other, and print their losses side by side."""
    if torch.cuda.is_available() and te.is_fp8_available():
        kernels = "real"
        count = max(torch.cuda.device_count(), 2)
    else:
        kernels = "emulated"
        count = 2
        os.environ.update(CUDA_VISIBLE_DEVICES="", NVTE_TORCH_COMPILE="0")
        print("There is no GPU with FP8 here, so this runs on the CPU, on emulated FP8 kernels.")
        print("The layers, FSDP2 and the checkpoint are real. The losses differ from a GPU's.")
    print(f"Training on {count} ranks, and resuming from step {SAVE_STEP} in new processes.")
    sys.stdout.flush()

    losses = []
    with tempfile.TemporaryDirectory() as folder:
        for run in ("uninterrupted", "resumed"):
            ranks.wait(ranks.launch(count, __file__, folder, run, kernels))
            losses.append(json.loads(Path(folder, run).read_text()))
    expected, resumed = losses
    print(f"\n{'step':>4}  {'uninterrupted':>20}  {'resumed':>20}")
    for step, loss in resumed.items():
        print(f"{step:>4}  {expected[step]:>20.17f}  {loss:>20.17f}")
    if any(loss != expected[step] for step, loss in resumed.items()):
        sys.exit("\nThe resumed run differs.")
    print(f"\nThe resumed run is identical, bit for bit, on the {kernels} kernels.")


def emulation() -> contextlib.AbstractContextManager:
    """Return a context in which PyTorch code stands in for the GPU and its FP8 kernels."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.emulated_kernels import emulated_kernels

    return emulated_kernels()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        compare()
    else:
        folder, run, kernels = sys.argv[1:]
        with emulation() if kernels == "emulated" else contextlib.nullcontext():
            train(Path(folder), resume=run == "resumed")
