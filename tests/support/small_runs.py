"""Small training runs with real forward and backward passes, for the emulated kernels."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.random_training import LAYERS

RECIPE = DelayedScaling(amax_history_len=4)
PER_RANK = DelayedScaling(amax_history_len=4, reduce_amax=False)
WIDTH = 32
# The steps on either side of a save.
BEFORE = range(3)
AFTER = range(3, 7)

# A test module that has this as its `pytestmark` fails at any warning about an inexact resume.
exact_resumes = pytest.mark.filterwarnings("error::transformer_engine.pytorch.InexactResumeWarning")
every_kind = pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear", "ops"])


class Stack(torch.nn.ModuleList):
    def forward(self, x, idle=()):
        for number, layer in enumerate(self):
            if number not in idle:
                x = x + layer(x)
        return x


def stack(*kinds, device="cuda"):
    return Stack(LAYERS[kind](WIDTH, device=device, params_dtype=torch.bfloat16) for kind in kinds)


def new_job(*kinds, seed=1):
    """The model as a new process builds it."""
    FP8GlobalStateManager.reset()
    torch.manual_seed(seed)
    return stack(*kinds)


def batch(step):
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(step + 100 * rank)
    values = torch.randn(16, 2, WIDTH, generator=generator) * (1 + step % 5)
    return values.bfloat16().requires_grad_()


def precision(recipe):
    return te.autocast(enabled=recipe is not None, recipe=recipe)


def train(model, steps, recipe=RECIPE, idle=(), optimizer=None):
    """Return each step's output and input gradient. Without a recipe, it trains in BF16.

    Without an optimizer, the weights are updated by hand, which no hook of PyTorch's reports.
    """
    seen = []
    for inputs in map(batch, steps):
        with precision(recipe):
            outputs = model(inputs, idle)
        outputs.float().square().mean().backward()
        if optimizer is not None:
            optimizer.step()
        else:
            with torch.no_grad():
                for weight in model.parameters():
                    if weight.grad is not None:
                        weight.sub_(0.03 * weight.grad)
        model.zero_grad()
        seen += [outputs.detach(), inputs.grad]
    return seen


def trained(*kinds, recipe=RECIPE):
    model = new_job(*kinds, seed=0)
    train(model, BEFORE, recipe)
    return model


def validate(model, recipe=RECIPE, mode=torch.no_grad):
    """Its inputs are larger than any in training, and the model is left in the mode that it had."""
    was_training = model.training
    with mode(), precision(recipe):
        outputs = model.eval()(batch(9) * 3)
    model.train(was_training)
    return outputs


def saved(model):
    """A state dict as a file holds it."""
    return copy.deepcopy(model.state_dict())


def loaded(model, state_dict):
    model.load_state_dict(state_dict)
    return model


def differ(one, other):
    return not all(map(torch.equal, one, other))
