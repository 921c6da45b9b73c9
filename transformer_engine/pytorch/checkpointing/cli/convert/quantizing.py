"""FP8 weights and scales in the compressed-tensors layout, which vLLM and Transformers load.

A linear layer has a `weight` in E4M3, a `weight_scale`, and for static inputs an `input_scale`. An
engine multiplies FP8 values by those scales to get real ones. Transformer Engine's scales go the
other way, so an engine's is the reciprocal of the trained one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ...format.state import FP8State
from ..content.checkpoint import Checkpoint
from ..content.fp8_chunks import common_cast
from ..content.slots import input_slot, product_count
from ..content.states import read_sound_state
from ..content.tensors import LazyTensor
from ..errors import CommandError

FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(FP8).max
_STATE = "_extra_state"
# The weight of a LayerNormMLP's product, counted from 1, or of a GroupedLinear's, counted from 0.
_NUMBERED_WEIGHT = re.compile(r"fc(?P<mlp>[12])_weight|weight(?P<group>\d+)")
# So many values are held in FP32 at a time.
_STEP = 2**20


@dataclasses.dataclass(eq=False)
class Product:
    """A matrix product of a Transformer Engine module.

    Its weights share one scale. An engine fuses q, k and v again, and would otherwise round them a
    second time.
    """

    weights: list[LazyTensor]
    # None if the engine is to compute it from each input.
    input_scale: float | None

    @functools.cached_property
    def weight_scale(self) -> float:
        """The factor that takes the FP8 weights to their real values."""
        amaxes = [_amax(weight) for weight in self.weights]
        casts = {common_cast(weight) for weight in self.weights}
        cast = casts.pop() if len(casts) == 1 else None
        if cast is not None and cast[0] == FP8:
            # With the scale that they were trained in, FP8 weights keep their bits.
            return cast[1]
        # The trained scale is a step behind the weights, and could clip them.
        return _rounded_up_to_bfloat16(max(amaxes) / _LARGEST) or 1.0

    def quantized(self, weight: LazyTensor) -> LazyTensor:
        """One of its weights in FP8."""
        read = functools.partial(self._cast, weight)
        return LazyTensor.whole(weight.name, FP8, weight.shape, read)

    def scales(self, layer: str) -> dict[str, LazyTensor]:
        """The tensors that stand beside the weight of an exported layer, by their names."""
        scales = {f"{layer}.weight_scale": lambda: torch.tensor([self.weight_scale])}
        if self.input_scale is not None:
            scales[f"{layer}.input_scale"] = lambda: torch.tensor([self.input_scale])
        return {name: LazyTensor.whole(name, torch.float32, (1,), scales[name]) for name in scales}

    def _cast(self, weight: LazyTensor) -> torch.Tensor:
        scale = self.weight_scale
        result = torch.empty(weight.shape, dtype=FP8)
        for values, place in zip(
            weight.load().flatten().split(_STEP), result.view(-1).split(_STEP)
        ):
            place.copy_((values.float() / scale).clamp(-_LARGEST, _LARGEST))
        return result


def _amax(weight: LazyTensor) -> float:
    least, most = torch.aminmax(weight.load())
    amax = max(most.item(), -least.item())
    if not math.isfinite(amax):
        raise CommandError(f"{weight.name} is not finite: export another checkpoint.")
    return amax


def _rounded_up_to_bfloat16(scale: float) -> float:
    """Transformers holds scales in the model's dtype, and rounding would shift a whole weight."""
    mantissa, exponent = math.frexp(scale)
    return math.ldexp(math.ceil(mantissa * 256) / 256, exponent)


def module_states(checkpoint: Checkpoint) -> dict[str, FP8State | None]:
    """The state of each Transformer Engine module, by the prefix of its parameters' names."""
    states = {}
    for key, value in checkpoint.values().items():
        if key.rpartition(".")[2] != _STATE:
            continue
        saved = read_sound_state(checkpoint, key, value)
        if saved.format != "foreign":
            states[key.removesuffix(_STATE)] = saved.state
    if not states:
        raise CommandError(
            f"{checkpoint.path} has no _extra_state keys, which tell --quantize the layers of"
            " Transformer Engine and their input scales. Export from the run's own checkpoint."
        )
    return states


def products_of(
    tensors: Mapping[str, LazyTensor], states: Mapping[str, FP8State | None]
) -> dict[str, Product]:
    """The product of each weight that is to be quantized, by the weight's name.

    Under delayed scaling those are the weights whose inputs have a trained scale. The other recipes
    leave no state, so then all weights of Transformer Engine's modules are, with dynamic inputs.
    """
    weights: dict[tuple[str, int], list[str]] = {}
    for key, tensor in tensors.items():
        parameter = key.rpartition(".")[2]
        prefix = key.removesuffix(parameter)
        is_weight = "weight" in parameter and len(tensor.shape) == 2 and 0 not in tensor.shape
        if is_weight and prefix in states:
            weights.setdefault((prefix, _product_number(parameter)), []).append(key)
    scales = {place: _input_scale(place[0], states[place[0]], place[1]) for place in weights}
    is_static = any(scale is not None for scale in scales.values())
    products: dict[str, Product] = {}
    for place, keys in weights.items():
        if scales[place] is not None or not is_static:
            product = Product([tensors[key] for key in keys], scales[place])
            products.update(dict.fromkeys(keys, product))
    return products


def _product_number(parameter: str) -> int:
    match = _NUMBERED_WEIGHT.fullmatch(parameter)
    if match is None:
        return 0
    return int(match["mlp"]) - 1 if match["mlp"] else int(match["group"])


def _input_scale(prefix: str, state: FP8State | None, number: int) -> float | None:
    if state is None or number >= product_count(state):
        return None
    slot = input_slot(state, number)
    if not math.isfinite(slot.scale):
        raise CommandError(f"{prefix}{_STATE} has an infinite scale: export another checkpoint.")
    if slot.is_used():
        return 1 / slot.scale
    # An expert that has had no token yet must stay in FP8 with the others of its layer.
    siblings = [input_slot(state, other) for other in range(product_count(state))]
    return max((1 / other.scale for other in siblings if other.is_used()), default=None)


def quantization_config(is_static: bool, ignored_layers: list[str]) -> dict[str, Any]:
    """The `quantization_config` of config.json. It covers every linear layer but those named."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    per_tensor = {**fp8, "strategy": "tensor", "dynamic": False}
    per_token = {**fp8, "strategy": "token", "dynamic": True}
    scheme = {
        "targets": ["Linear"],
        "weights": per_tensor,
        "input_activations": per_tensor if is_static else per_token,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignored_layers,
    }
