"""Train a tiny model in FP8, save it with PyTorch DCP, and resume it in a new model."""

import tempfile
import warnings

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformer_engine.common.recipe import DelayedScaling

HIDDEN = 64
STEPS_BEFORE_SAVE = range(3)
STEPS_AFTER_SAVE = range(3, 6)


class _Run:
    """A model with its optimizer."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(te.Linear(HIDDEN, HIDDEN), te.Linear(HIDDEN, HIDDEN))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.recipe = DelayedScaling()

    def train(self, steps: range) -> list[float]:
        losses = []
        for step in steps:
            torch.manual_seed(step)
            batch = torch.randn(32, HIDDEN, device="cuda")
            with te.autocast(recipe=self.recipe):
                output = self.model(batch)
            loss = (output - batch).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def save(self, folder: str) -> None:
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)

    def load(self, folder: str) -> None:
        weights, moments = get_state_dict(self.model, self.optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=weights, optim_state_dict=moments
        )


def train_save_and_resume() -> tuple[list[float], list[float]]:
    """Return the losses after the save: those of the run that went on, and of the resumed one."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # DCP remarks that it runs in a single process.
        warnings.filterwarnings("ignore", "torch.distributed is ")
        first = _Run(seed=0)
        first.train(STEPS_BEFORE_SAVE)
        first.save(folder)
        uninterrupted = first.train(STEPS_AFTER_SAVE)

        second = _Run(seed=1)
        second.load(folder)
        return uninterrupted, second.train(STEPS_AFTER_SAVE)
