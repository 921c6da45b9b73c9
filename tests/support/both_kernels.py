"""Small computations whose results the real and the emulated kernels must share, for `case_jobs`.

All values are drawn on the CPU, so that both sides begin with the same.
"""

import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Float8BlockScaling, Float8CurrentScaling
from transformer_engine.pytorch.checkpointing.layers import weight_formats
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.quantized_weights import QUANTIZERS, values_of
from support.resume_cases import HIDDEN, LAYERS, delayed
from support.resume_training import scales_of, weights_of

RECIPES = {
    "delayed": delayed(amax_history_len=4),
    "most_recent": delayed(amax_history_len=3, amax_compute_algo="most_recent", margin=1),
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
}
# Hopper has no kernels for MXFP8 and NVFP4.
CASTS = [f"cast:{kind}" for kind in ("delayed", "current", "block", "block_1d")]
UPDATES = ["update:delayed", "update:most_recent"]
TRAININGS = [f"train:{layer}:delayed:bf16" for layer in LAYERS]
TRAININGS += [f"train:LayerNormMLP:{recipe}:fp8" for recipe in ("delayed", "current", "block")]


def cast(kind):
    quantizer = QUANTIZERS[kind]()
    weight = quantizer(values_of(384, 256))
    result = dict(enumerate(weight_formats.defining_tensors(weight)))
    if kind in ("delayed", "current"):
        result["transpose"] = weight._transpose
    if kind == "delayed":
        result["amax"] = quantizer.amax
    return {str(key): value.cpu() for key, value in result.items()}


def update(recipe):
    """Some slots get no amax in some steps, and keep their history then."""
    layer = te.Linear(16, 16)
    generator = torch.Generator().manual_seed(0)
    result = {}
    with te.autocast(recipe=RECIPES[recipe]):
        layer.init_fp8_metadata()
        FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)
    for step in range(8):
        for way in ("fwd", "bwd"):
            latest = layer.fp8_meta[f"scaling_{way}"].amax_history[0]
            amaxes = torch.rand(len(latest), generator=generator)
            latest.copy_(amaxes * (amaxes > 0.3))
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=way == "fwd")
        result.update({f"{step}{key}": value.clone() for key, value in scales_of(layer).items()})
    assert (layer.fp8_meta["scaling_fwd"].scale != 1).all()
    return result


def train(layer, recipe, weights):
    generator = torch.Generator().manual_seed(0)
    with te.quantized_model_init(enabled=weights == "fp8", recipe=RECIPES[recipe]):
        model = LAYERS[layer](device="cuda", params_dtype=torch.bfloat16)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 2:
                values = torch.randn(weight.shape, generator=generator) / 16
                weight.copy_(values.to("cuda", torch.bfloat16))
    # The first cast of FP8 weights, of values drawn on the device, has left an amax.
    if weights == "fp8" and recipe == "delayed":
        model.fp8_meta["scaling_fwd"].amax_history.zero_()
    optimizer = te.optimizers.FusedAdam(model.parameters(), lr=1e-4, master_weights=True)
    result = {}
    for step in range(3):
        inputs = torch.randn(128, 2, HIDDEN, generator=generator) * (1 + step)
        inputs = inputs.to("cuda", torch.bfloat16).requires_grad_()
        with te.autocast(recipe=RECIPES[recipe]):
            outputs = model(inputs)
        outputs.backward(torch.randn(outputs.shape, generator=generator).to(outputs))
        optimizer.step()
        optimizer.zero_grad()
        result[f"outputs {step}"] = outputs.detach().float().cpu()
        result[f"gradients {step}"] = inputs.grad.float().cpu()
    matrices = {key: value.float() for key, value in weights_of(model).items() if value.dim() == 2}
    return result | matrices | scales_of(model)


def run_case(name, folder):
    function, *arguments, _side = name.split(":")
    return {"cast": cast, "update": update, "train": train}[function](*arguments)
