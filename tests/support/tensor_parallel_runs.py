"""Train under tensor parallelism, and load at any size of it, for `case_jobs`.

A name is RUN:LAYER:SIZE, where SIZE is the tensor-parallel size of the run that saved.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformer_engine.common.recipe import DelayedScaling

from support.resume_training import scales_of, weights_of

HIDDEN = 256
BF16 = torch.bfloat16
RECIPE = DelayedScaling(amax_history_len=4)


def split_options():
    return {"tp_group": dist.group.WORLD, "tp_size": dist.get_world_size(), "params_dtype": BF16}


def linears():
    return torch.nn.Sequential(
        te.LayerNormLinear(HIDDEN, 2 * HIDDEN, parallel_mode="column", **split_options()),
        torch.nn.ReLU(),
        te.Linear(2 * HIDDEN, HIDDEN, parallel_mode="row", **split_options()),
    )


def gated_mlp():
    return te.LayerNormMLP(
        HIDDEN, 2 * HIDDEN, activation="swiglu", set_parallel_mode=True, **split_options()
    )


def transformer_layer(**options):
    options.update(hidden_dropout=0, attention_dropout=0, set_parallel_mode=True)
    return te.TransformerLayer(HIDDEN, 2 * HIDDEN, 8, **options, **split_options())


def operations():
    options = {"tensor_parallel_group": dist.group.WORLD, "dtype": BF16}
    return te.ops.Sequential(
        te.ops.Linear(HIDDEN, 2 * HIDDEN, tensor_parallel_mode="column", **options),
        te.ops.GELU(),
        te.ops.BasicLinear(2 * HIDDEN, HIDDEN, tensor_parallel_mode="row", **options),
    )


class Experts(torch.nn.Module):
    """GroupedLinear leaves the reduction of its outputs to its caller."""

    def __init__(self):
        super().__init__()
        options = {"bias": False, **split_options()}
        self.up = te.GroupedLinear(2, HIDDEN, 2 * HIDDEN, parallel_mode="column", **options)
        self.down = te.GroupedLinear(2, 2 * HIDDEN, HIDDEN, parallel_mode="row", **options)

    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        splits = [len(rows) // 2] * 2
        partial = self.down(self.up(rows, splits).relu(), splits).view_as(x)
        total = partial.detach().float()
        dist.all_reduce(total)
        return total.to(BF16) + (partial - partial.detach())


def by_rows(shards):
    return torch.cat(shards)


def by_columns(shards):
    return torch.cat(shards, dim=1)


def by_sections(*shares):
    """Each rank has its rows of every section, whose sizes are in this ratio."""

    def join(shards):
        unit = len(shards[0]) // sum(shares)
        sections = zip(*(shard.split([share * unit for share in shares]) for shard in shards))
        return torch.cat([torch.cat(section) for section in sections])

    return join


@dataclasses.dataclass
class Layer:
    build: Callable
    # By the end of a parameter's name: how the ranks' shards make the whole. Others are copies.
    joins: dict

    def whole(self, name, shards):
        join = next((join for end, join in self.joins.items() if name.endswith(end)), None)
        return shards[0] if join is None else join(shards)


def transformer_joins(qkv, fc1):
    joins = {"proj.weight": by_columns, "fc2_weight": by_columns}
    joins.update(fc1_weight=fc1, fc1_bias=fc1)
    for kind in ("weight", "bias"):
        joins[f"layernorm_qkv.{kind}"] = qkv
        joins.update({f"{part}_{kind}": by_rows for part in ("query", "key", "value")})
    return joins


HALVES = by_sections(1, 1)
LAYERS = {
    "linears": Layer(linears, {"0.weight": by_rows, "0.bias": by_rows, "2.weight": by_columns}),
    "gated_mlp": Layer(
        gated_mlp, {"fc1_weight": HALVES, "fc1_bias": HALVES, "fc2_weight": by_columns}
    ),
    "separate_qkv": Layer(
        functools.partial(transformer_layer, num_gqa_groups=4, activation="swiglu"),
        transformer_joins(None, HALVES),
    ),
    "interleaved_qkv": Layer(
        functools.partial(transformer_layer, num_gqa_groups=4, fuse_qkv_params=True),
        transformer_joins(by_rows, by_rows),
    ),
    "concatenated_qkv": Layer(
        functools.partial(
            transformer_layer, num_gqa_groups=4, fuse_qkv_params=True, qkv_weight_interleaved=False
        ),
        transformer_joins(by_sections(2, 1, 1), by_rows),
    ),
    "experts": Layer(
        Experts,
        {f"up.weight{n}": by_rows for n in (0, 1)}
        | {f"down.weight{n}": by_columns for n in (0, 1)},
    ),
    "ops": Layer(operations, {"0.weight": by_rows, "0.bias": by_rows, "2.weight": by_columns}),
}


def batch(number):
    generator = torch.Generator().manual_seed(number)
    values = torch.randn(128, 2, HIDDEN, generator=generator) * (3 - number % 3)
    return values.to("cuda", BF16).requires_grad_()


class Run:
    def __init__(self, layer, seed):
        torch.manual_seed(seed + dist.get_rank())
        self.model = LAYERS[layer].build()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)

    def train(self, steps):
        losses = []
        for step in steps:
            inputs = batch(step)
            with te.autocast(recipe=RECIPE):
                outputs = self.model(inputs)
            losses.append((outputs.float() - inputs.detach().roll(1, 0)).square().mean())
            losses[-1].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack(losses).detach().cpu()

    def state_dict(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": moments}

    def load_state_dict(self, state):
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **states)

    def shards(self):
        """This rank's weights and moments, by their kind and the parameter's name."""
        shards = {}
        for name, weight in self.model.named_parameters():
            # A layer without a bias has an empty one, which is never trained.
            if weight.numel():
                shards[f"weight of {name}"] = weight
                for moment in ("exp_avg", "exp_avg_sq"):
                    shards[f"{moment} of {name}"] = self.optimizer.state[weight][moment]
        return {key: shard.detach().to("cpu", copy=True) for key, shard in shards.items()}

    @torch.no_grad()
    def bf16_outputs(self):
        outputs = self.model.eval()(batch(99))
        self.model.train()
        return outputs.float().cpu()


def run_case(name, folder):
    run_name, layer, saved_size = name.split(":")
    checkpoint = folder / f"{layer}-{saved_size}"
    run = Run(layer, seed=0 if run_name == "uninterrupted" else 50)
    if run_name == "uninterrupted":
        run.train(range(3))
        dcp.save({"run": run}, checkpoint_id=checkpoint)
    else:
        dcp.load({"run": run}, checkpoint_id=checkpoint)
    result = {"shards": run.shards()}
    result["outputs"] = run.bf16_outputs()
    result["losses"] = run.train(range(3, 6))
    result["final"] = weights_of(run.model) | scales_of(run.model)
    return result
