"""Train real modules on the CPU. PyTorch's FP8 cast stands in for the kernels, and nothing else.

The cast reads each quantizer's scale and records its amax, so a wrong state changes the losses.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.pytorch.module import grouped_linear, linear
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
from transformer_engine.pytorch.ops.basic import bias
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from without_gpu import without_gpu


def cast(tensor, quantizer, dtype):
    if quantizer is None:
        return tensor.float()
    quantizer.amax.copy_(torch.maximum(quantizer.amax, tensor.abs().max()))
    limit = torch.finfo(dtype).max
    return (tensor.float() * quantizer.scale).clamp(-limit, limit).to(
        dtype
    ).float() / quantizer.scale


class Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, quantizers, parallel_mode, group):
        ctx.updates_scales = bool(quantizers[0]) and FP8GlobalStateManager.is_first_fp8_module()
        ctx.quantizer, ctx.group = quantizers[2], group if parallel_mode == "column" else None
        ctx.x = cast(x, quantizers[0], torch.float8_e4m3fn)
        ctx.weight = cast(weight, quantizers[1], torch.float8_e4m3fn)
        output = ctx.x @ ctx.weight.T
        if parallel_mode == "row" and group:
            dist.all_reduce(output, group=group)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        gradient = cast(gradient, ctx.quantizer, torch.float8_e5m2)
        x_gradient = gradient @ ctx.weight
        if ctx.group:
            dist.all_reduce(x_gradient, group=ctx.group)
        if ctx.updates_scales:
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        return x_gradient, gradient.flatten(0, -2).T @ ctx.x.flatten(0, -2), None, None, None


def _linear(weight, x, bias, arguments, _):
    quantizers = [
        getattr(arguments, f"{of}_quantizer") for of in ("input", "weight", "grad_output")
    ]
    output = Gemm.apply(x, weight, quantizers, arguments.parallel_mode, arguments.tp_group)
    return output if bias is None else output + bias, None


def _grouped_linear(x, splits, arguments, *_):
    assert not arguments.use_bias
    quantizers = zip(
        arguments.input_quantizers, arguments.weight_quantizers, arguments.grad_output_quantizers
    )
    experts = zip(x.split(splits.tolist()), arguments.weights, quantizers, strict=True)
    return torch.cat([Gemm.apply(*expert, None, None) for expert in experts]), []


def _bias(self, x):
    return x + self.bias


def _prepare_forward(self, x, *args, real=TransformerEngineBaseModule.prepare_forward, **kwargs):
    on_gpu = SimpleNamespace(is_cuda=True, dtype=x.dtype, is_contiguous=lambda: True)
    real(self, on_gpu, *args, **kwargs)
    return x


@contextlib.contextmanager
def emulated_kernels():
    with (
        without_gpu(),
        mock.patch.dict("os.environ", NVTE_UNFUSED_FP8_UPDATE="1"),
        mock.patch.object(linear, "_linear_eager", _linear),
        mock.patch.object(grouped_linear, "_grouped_linear_eager", _grouped_linear),
        mock.patch.object(te.ops.Bias, "forward", _bias),
        # Built on the meta device, it asks for the current GPU.
        mock.patch.object(bias, "canonicalize_device", lambda name: torch.device(name or "cpu")),
        mock.patch.object(TransformerEngineBaseModule, "prepare_forward", _prepare_forward),
    ):
        yield
