"""A short run that stock and the fork both make. As a script, it is stock's side of the test."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

RECIPE = DelayedScaling(amax_history_len=16, margin=1)


def start(seed, fp8_weights=False):
    FP8GlobalStateManager.reset()
    torch.manual_seed(seed)
    with te.quantized_model_init(enabled=fp8_weights, recipe=RECIPE):
        layers = te.Linear(64, 64), te.LayerNormLinear(64, 64), te.ops.BasicLinear(64, 64)
    model = torch.nn.Sequential(*layers[:2], te.ops.Sequential(layers[2]))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def losses(model, optimizer, steps):
    found = []
    for step in steps:
        batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(step)).cuda()
        with te.autocast(recipe=RECIPE):
            loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def uninterrupted(folder, fp8_weights=False):
    """Save in both formats on the way. Returns the losses after that."""
    model, optimizer = start(0, fp8_weights)
    losses(model, optimizer, range(3))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder / "dcp")
    torch.save(state, folder / "file.pt")
    return losses(model, optimizer, range(3, 7))


def resumed(file, fp8_weights=False):
    model, optimizer = start(1, fp8_weights)
    state = torch.load(file, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return losses(model, optimizer, range(3, 7))


if __name__ == "__main__":
    assert not hasattr(te, "extra_state_format"), "this is not stock"
    folder, *files = map(Path, sys.argv[1:])
    results = {"uninterrupted": uninterrupted(folder), "resumed": [*map(resumed, files)]}
    torch.save(results, folder / "losses.pt")
