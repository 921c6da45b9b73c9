"""Save a run in every form, or resume from each: python exchange_states.py save|resume FOLDER

It uses only the names that the fork and the pull request for upstream have in common.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

SIZE = 64
RECIPE = DelayedScaling(amax_history_len=5, margin=1)


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        FP8GlobalStateManager.reset()
        torch.manual_seed(seed)
        self.layer = te.TransformerLayer(SIZE, SIZE, 4, hidden_dropout=0, attention_dropout=0)
        self.experts = te.GroupedLinear(2, SIZE, SIZE)
        self.operations = te.ops.Sequential(te.ops.BasicLinear(SIZE, SIZE), te.ops.GELU())

    def forward(self, x):
        return self.operations(self.experts(self.layer(x).view(-1, SIZE), [32, 32]))


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    outputs = []
    for step in steps:
        torch.manual_seed(step)
        with te.autocast(recipe=RECIPE):
            output = model(torch.randn(32, 2, SIZE, device="cuda"))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach().cpu())
    return outputs


def save(folder):
    model = Model(seed=0)
    train(model, range(3))
    state = model.state_dict()
    dcp.save(state, checkpoint_id=folder / "dcp")
    torch.save(state, folder / "tensors.pt")
    for key in state:
        if key.endswith("._extra_state"):
            state[key] = model.get_submodule(key.rpartition(".")[0]).get_extra_state()
    torch.save(state, folder / "dicts.pt")
    torch.save(train(model, range(3, 6)), folder / "outputs.pt")


def read(model, folder, way):
    if way.endswith(".pt"):
        return torch.load(folder / way, weights_only=True)
    if way == "initialized":
        te.initialize_fp8_state(model, RECIPE)
    state = model.state_dict()
    planner = te.TELoadPlanner() if way == "planner" else None
    dcp.load(state, checkpoint_id=folder / "dcp", planner=planner)
    return state


def resume(folder):
    warnings.simplefilter("error", te.InexactResumeWarning)
    expected = torch.load(folder / "outputs.pt")
    for way in ("tensors.pt", "dicts.pt", "initialized", "planner"):
        print(way, flush=True)
        model = Model(seed=1)
        model.load_state_dict(read(model, folder, way))
        torch.testing.assert_close(train(model, range(3, 6)), expected, rtol=0, atol=0)


if __name__ == "__main__":
    {"save": save, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
