"""States that no release could have written, each with the cause that its error names."""

import torch

from support.cpu_training import (
    MODULES,
    train,
)

NAN = float("nan")


INF = float("inf")


def good_state():
    return train(MODULES["Linear"](), seeds=[9]).get_extra_state()


def changed(**fields):
    return lambda state: (1, {**state, **fields})


def without(*keys):
    return lambda state: (1, {key: value for key, value in state.items() if key not in keys})


def with_recipe(**fields):
    return lambda state: (1, {**state, "recipe": {**state["recipe"], **fields}})


BAD_STATES = {
    "newer version in a dict": (lambda state: {**state, "version": 3}, "newer format version"),
    "half scale": (changed(scale_fwd=torch.ones(3).half()), "dtype torch.float16"),
    "list scale": (changed(scale_fwd=[1.0, 1.0, 1.0]), "not a dense tensor"),
    "meta scale": (changed(scale_fwd=torch.ones(3, device="meta")), "not a dense tensor"),
    "long scale": (changed(scale_fwd=torch.ones(4)), r"shape \[4, 3\], and scale_fwd \[4\]"),
    "flat history": (changed(amax_history_bwd=torch.ones(2)), "amax_history_bwd has shape"),
    "empty history": (changed(amax_history_bwd=torch.ones(0, 2)), "amax_history_bwd has shape"),
    "negative scale": (changed(scale_bwd=torch.tensor([1.0, -1.0])), "scale_bwd holds a negative"),
    "NaN scale": (changed(scale_bwd=torch.tensor([NAN, 1.0])), "scale_bwd holds a .* NaN"),
    "zero scale": (changed(scale_bwd=torch.zeros(2)), "scale_bwd holds .* zero"),
    "negative amax": (changed(amax_history_bwd=-torch.ones(4, 2)), "amax_history_bwd holds"),
    "huge view": (changed(amax_history_fwd=torch.ones(1, 3).expand(2**40, 3)), "limit of 256 MiB"),
    "no history": (without("amax_history_fwd"), "only one of scale_fwd"),
    "no direction": (without("scale_bwd", "amax_history_bwd"), "has the slots"),
    "no recipe": (without("recipe"), "recipe is missing"),
    "mistyped margin": (with_recipe(margin="big"), "mistyped 'margin'"),
    "bad ties": (changed(tied_weights=(-1,)), "tied_weights"),
    "negative weight scale": (changed(weight_scale_inv=[-1.0]), "weight_scale_inv"),
    "bad counts": (changed(missed_updates=(0, -1)), "missed_updates"),
}
