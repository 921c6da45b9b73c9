"""The checkpoints in data/, which real releases wrote."""

from pathlib import Path

import torch
import transformer_engine.pytorch as te

DATA = Path(__file__).parents[1] / "pytorch/checkpointing/data"


def recorded_model():
    """The model that the checkpoints in data/ were saved from."""
    return torch.nn.Sequential(
        te.Linear(32, 32, device="cpu"),
        te.LayerNormMLP(32, 32, device="cpu"),
        te.ops.Sequential(te.ops.BasicLinear(32, 32, device="cpu")),
    )


def picklable_model():
    """The model of the whole-model pickles. The default initialisers cannot be pickled."""
    linear = te.Linear(16, 16, device="cpu", bias=False, init_method=torch.nn.init.normal_)
    return torch.nn.Sequential(linear, te.ops.BasicLinear(16, 16, device="cpu"))


class LinearWithOwnPickle(te.Linear):
    """A subclass that pickles all its attributes. A sample names it, so it has to stay here."""

    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


def tensor_parallel_model():
    """The model of the checkpoint with tensor-parallel shards."""
    group = torch.distributed.group.WORLD
    return te.Linear(16, 32, parallel_mode="column", tp_group=group, device="cpu")


def model_with_every_suffix():
    """It has a foreign shard, a gated weight, and a bias that is a sum."""
    group = torch.distributed.group.WORLD
    split = {"device": "cpu", "tensor_parallel_mode": "row", "tensor_parallel_group": group}
    model = torch.nn.Sequential(
        torch.nn.Embedding(4, 16),
        te.LayerNormMLP(
            16, 32, activation="swiglu", set_parallel_mode=True, tp_group=group, device="cpu"
        ),
        te.ops.Linear(32, 16, **split),
    )
    torch.nn.init.normal_(model[2].bias)
    return model
