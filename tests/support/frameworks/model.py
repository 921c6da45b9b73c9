"""The model and the data that the frameworks train, and what is compared afterwards."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from transformer_engine.common.recipe import DelayedScaling

from support.frameworks.cases import LAST_STEP, SAVE_EVERY

TOKENS = 64
HIDDEN = 64
LEARNING_RATE = 1e-2
RECIPE = DelayedScaling(amax_history_len=16)
# With this, each rank has a state of its own.
UNREDUCED = DelayedScaling(amax_history_len=16, reduce_amax=False)


@dataclasses.dataclass
class Run:
    """A run from step 0 saves into the folder. Any other resumes from it, and saves nothing."""

    device: str
    folder: Path
    scratch: Path
    first_step: int
    control: bool

    @property
    def steps(self):
        return range(self.first_step, LAST_STEP)

    @property
    def checkpoint(self):
        """The one to resume from."""
        return self.folder / f"step-{self.first_step}"

    def checkpoint_after(self, step):
        """Where to save after a step, or None."""
        if self.first_step or (step + 1) % SAVE_EVERY:
            return None
        return self.folder / f"step-{step + 1}"


class Block(torch.nn.Module):
    def __init__(self, device, plain=False):
        super().__init__()
        linear = functools.partial(te.Linear, params_dtype=torch.bfloat16)
        linear = torch.nn.Linear if plain else linear
        # A norm's kernel would be compiled in each process anew.
        self.shift = torch.nn.Identity()
        if not plain:
            self.shift = te.ops.Bias(HIDDEN, device=device, dtype=torch.bfloat16)
        self.up = linear(HIDDEN, 2 * HIDDEN, device=device).bfloat16()
        self.down = linear(2 * HIDDEN, HIDDEN, device=device).bfloat16()

    def forward(self, x):
        # The input joins the normalised one, so that the batch's size shows in every amax.
        normalised = torch.nn.functional.layer_norm(x, (HIDDEN,)).to(x.dtype)
        return x + self.down(self.up(x + self.shift(normalised)).relu())


class Model(torch.nn.Module):
    """As in a real model, some modules have no FP8 state: the biases, and the head in BF16.

    A plain model knows nothing of Transformer Engine, and leaves FP8 to the trainer's switch.
    """

    def __init__(self, device, control, plain=False, fp8_weights=False, recipe=RECIPE):
        super().__init__()
        storage = te.quantized_model_init(recipe=RECIPE) if fp8_weights else None
        with storage or contextlib.nullcontext():
            self.blocks = torch.nn.Sequential(Block(device, plain), Block(device, plain))
        self.head = torch.nn.Identity()
        if not plain:
            self.head = te.Linear(HIDDEN, HIDDEN, device=device, params_dtype=torch.bfloat16)
        self.plain = plain
        self.recipe = recipe
        self.losses = []
        if control:
            hide_fp8_state(self)

    def forward(self, x):
        with contextlib.nullcontext() if self.plain else te.autocast(recipe=self.recipe):
            hidden = self.blocks(x)
        loss = loss_of(self.head(hidden), x)
        if torch.is_grad_enabled():
            self.losses.append(loss.detach())
        return loss


def loss_of(output, x):
    return (output.float() - x.roll(1, -1).float()).square().mean()


def hide_fp8_state(model):
    """Make the model neither offer nor take `_extra_state`, as projects that strip it do."""

    def strip(module, state_dict, *_):
        for key in [key for key in state_dict if key.endswith("_extra_state")]:
            del state_dict[key]

    model.register_state_dict_post_hook(strip)
    model.register_load_state_dict_pre_hook(strip)


def shard(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)


class OptimizerState:
    """An optimizer as a `Stateful`."""

    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.optimizer, state)


def batch(step, rank, device="cpu"):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    values = torch.randn(TOKENS, HIDDEN, generator=generator) * (3 - step % 3)
    return values.to(device, torch.bfloat16)


def results_of(model):
    """This rank's losses and shards, and the scales and histories straight off the modules."""
    weights = {}
    scales = {}
    for name, weight in model.named_parameters():
        weight = (weight.to_local() if isinstance(weight, DTensor) else weight).detach()
        weights[name] = (weight.dequantize() if hasattr(weight, "_scale_inv") else weight).cpu()
    for name, module in model.named_modules():
        # Wrappers pass attributes on.
        if vars(module).get("fp8"):
            for way in ("scaling_fwd", "scaling_bwd"):
                for field in ("scale", "amax_history"):
                    scales[f"{name}.{way}.{field}"] = getattr(module.fp8_meta[way], field).cpu()
    return {"losses": torch.stack(model.losses).cpu(), "weights": weights, "scales": scales}
