"""The checkpoints in data/, which real releases wrote."""

from pathlib import Path

import torch
import transformer_engine.pytorch as te

DATA = Path(__file__).parent / "data"


def recorded_model():
    """The model that the checkpoints in data/ were saved from."""
    return torch.nn.Sequential(
        te.Linear(32, 32, device="cpu"),
        te.LayerNormMLP(32, 32, device="cpu"),
        te.ops.Sequential(te.ops.BasicLinear(32, 32, device="cpu")),
    )
