"""What the programs that run on stock and on the fork have in common."""

import dataclasses
import io
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.gpu_job import IS_EMULATED

# On a GPU a weight has 2 MiB, so that one too many shows in the memory.
WIDTH = 64 if IS_EMULATED else 1024
BF16 = torch.bfloat16
BEFORE = range(2)
AFTER = range(2, 5)


def this_rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Experts(te.GroupedLinear):
    def forward(self, x):
        return super().forward(x, [16, 16])


LAYERS = {
    "Linear": lambda: te.Linear(WIDTH, WIDTH, params_dtype=BF16),
    "GroupedLinear": lambda: Experts(2, WIDTH, WIDTH, params_dtype=BF16),
    "ops": lambda: te.ops.Sequential(
        te.ops.BasicLinear(WIDTH, WIDTH, dtype=BF16), te.ops.Bias(WIDTH, dtype=BF16)
    ),
}
RECIPES = {
    "delayed": DelayedScaling(amax_history_len=4),
    "current": Float8CurrentScaling(),
    "bf16": None,
}
PROGRAMS = {}


@dataclasses.dataclass(frozen=True)
class Failure:
    """How a program fails on stock: a pattern for the error, and the runs that have it."""

    pattern: str
    recipes: tuple = ("delayed",)
    layers: tuple = tuple(LAYERS)


@dataclasses.dataclass(frozen=True)
class Program:
    function: Callable
    layer: str
    recipe: str
    ranks: int
    # The pattern of the error that stock gives, or None if it works on stock.
    error_on_stock: str | None


def program(*fails_on_stock, ranks=1, layers=tuple(LAYERS), recipes=tuple(RECIPES)):
    """Register a function for each layer and recipe. It works on stock, but for these failures."""

    def register(function):
        for layer, recipe in itertools.product(layers, recipes):
            errors = [
                f.pattern for f in fails_on_stock if layer in f.layers and recipe in f.recipes
            ]
            name = f"{function.__name__}-{layer}-{recipe}"
            PROGRAMS[name] = Program(function, layer, recipe, ranks, errors[0] if errors else None)
        return function

    return register


class Run:
    def __init__(self, layer, recipe, folder):
        self.layer = LAYERS[layer]
        self.recipe = RECIPES[recipe]
        self.folder = folder

    def fresh(self, seed=1):
        """The model as a new process builds it."""
        FP8GlobalStateManager.reset()
        torch.manual_seed(seed)
        return self.layer()

    def trained(self):
        self.train(model := self.fresh(seed=0), BEFORE)
        return model

    def forward(self, model, step):
        generator = torch.Generator().manual_seed(step + 100 * this_rank())
        values = torch.randn(32, WIDTH, generator=generator) * (1 + step)
        with te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
            return model(values.to("cuda", BF16).requires_grad_())

    def train(self, model, steps=AFTER):
        """The outputs, and some of the gradients and weights of each step."""
        seen = []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
        for step in steps:
            outputs = self.forward(model, step)
            outputs.float().square().mean().backward()
            optimizer.step()
            seen += [outputs, *(t for w in model.parameters() for t in (w[:4], w.grad[:4]))]
            seen = [tensor.detach().to("cpu", copy=True) for tensor in seen]
            optimizer.zero_grad()
        return seen

    def resumes(self, state, expected, model=None):
        model = self.fresh() if model is None else model
        model.load_state_dict(state)
        return same(self.train(model), expected)

    def resumes_through(self, way):
        state = way(model := self.trained())
        return self.resumes(state, self.train(model))

    def scales_of(self, model):
        """The forward scales of its first layer."""
        meta = model.fp8_meta if hasattr(model, "fp8_meta") else model[0]._fp8_metas["forward"]
        return meta["scaling_fwd"].scale.to("cpu", copy=True)

    def dcp_loaded(self, model, name=""):
        dcp.load(state := model.state_dict(), checkpoint_id=self.folder / name)
        return state


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return actual


def mapped(function):
    return lambda model: {key: function(value) for key, value in model.state_dict().items()}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))
