"""Train a small FSDP2 model in FP8, save it, resume in new processes, and compare the losses."""

import json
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

SAVE_STEP, LAST_STEP, HIDDEN = 10, 20, 256


def train(folder: Path, resume: bool) -> None:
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
    count = max(torch.cuda.device_count(), 2)
    print(f"Training on {count} ranks, and resuming from step {SAVE_STEP} in new processes.")
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        for run in ("uninterrupted", "resumed"):
            ranks.wait(ranks.launch(count, __file__, folder, run))
            losses.append(json.loads(Path(folder, run).read_text()))
    expected, resumed = losses
    print(f"\n{'step':>4}  {'uninterrupted':>20}  {'resumed':>20}")
    for step, loss in resumed.items():
        print(f"{step:>4}  {expected[step]:>20.17f}  {loss:>20.17f}")
    if any(loss != expected[step] for step, loss in resumed.items()):
        sys.exit("\nThe resumed run differs.")
    print("\nThe resumed run is identical, bit for bit.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(Path(sys.argv[1]), resume=sys.argv[2] == "resumed")
    elif torch.cuda.is_available() and te.is_fp8_available():
        compare()
    else:
        print("Training needs a GPU with FP8, such as an H100, and there is none here.", flush=True)
        ranks.wait(ranks.launch(2, Path(__file__).with_name("demo_without_gpu.py")))
