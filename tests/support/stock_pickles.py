"""States in the layouts of stock's earlier releases."""

import pickle

import torch
from transformer_engine.common.recipe import DelayedScaling

from support.cpu_training import (
    TENSOR_KEYS,
    first_forward,
    fp8_warnings,
    live_values,
)

RECORDED_RECIPE = DelayedScaling(amax_history_len=16, margin=1)


def recorded(module, keys=TENSOR_KEYS):
    generator, values = torch.Generator().manual_seed(0), {}
    for direction, slots in zip(("fwd", "bwd"), {"mlp": (6, 4), "op": (2, 1)}[module]):
        history = torch.rand(16, slots, generator=generator)
        history[0] = 0
        values[f"scale_{direction}"] = 224 / history.amax(dim=0)
        values[f"amax_history_{direction}"] = history
    return {key: values[key] for key in keys}


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def pickled(content):
    return as_tensor(pickle.dumps(content))


def old_recipe(**gone):
    recipe = DelayedScaling(amax_history_len=16, margin=1)
    del vars(recipe)["backward_override"]
    vars(recipe).pop("_cached_repr", None)
    vars(recipe).update(gone)
    return recipe


def resume(module, state):
    with fp8_warnings() as warned:
        module.set_extra_state(state)
        first_forward(module, RECORDED_RECIPE)
    assert warned == []
    return live_values(module)
