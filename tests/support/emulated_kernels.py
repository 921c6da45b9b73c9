"""Train real modules on the CPU: PyTorch stands in for the extension's kernels.

The numbers differ from a GPU's, but each function reads and writes the buffers that its kernel does
on Hopper, and no others. So a wrong scale or a stale transpose changes the losses here too.
"""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch.distributed.tensor import DTensor
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.ops.fused import backward_activation_bias

from support import emulated_blocks
from support.without_gpu import CPU, replaced, without_gpu

DTYPES = {int(te_dtype): dtype for te_dtype, dtype in TE_DType_To_Torch.items()}
KERNELS = {}
UNFUSED_ATTENTION = {
    f"NVTE_{x}": "0" for x in ("FUSED_ATTN", "FLASH_ATTN", "MASKED_SOFTMAX_FUSION")
}


def kernel(function, name=None):
    @functools.wraps(function)
    def launch(*args, **kwargs):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    KERNELS[name or function.__name__] = launch
    return function


def _memory(buffer):
    """A kernel ignores strides, and leaves the version counter alone."""
    return buffer.data.as_strided((buffer.numel(),), (1,)).view(buffer.shape)


def _write(buffer, values):
    _memory(buffer).copy_(values.reshape(buffer.shape))
    return buffer


def _read(tensor, columnwise=False):
    """The values in FP32. Hopper takes an FP8 operand's columns from its transpose."""
    assert not isinstance(tensor, DTensor), "A kernel cannot read a DTensor."
    if isinstance(tensor, emulated_blocks.STORAGES):
        return emulated_blocks.dequantize(tensor, columnwise)
    if not isinstance(tensor, te.Float8TensorStorage):
        return tensor.detach().float()
    data = tensor._data
    if columnwise:
        assert not tensor._transpose_invalid, "The operand is missing column-wise usage."
        data = _memory(tensor._transpose).movedim(0, -1).contiguous()
    return data.view(DTYPES[int(tensor._fp8_dtype)]).float() * tensor._scale_inv.reshape(())


def _rows(values):
    return values.reshape(values.shape[:-1].numel(), values.shape[-1])


def _amax(values):
    return values.abs().nan_to_num(0, torch.inf).max().reshape(1)


def _scale(amax, limit, otherwise):
    scale = (torch.full_like(amax, limit) / amax).clamp(max=torch.finfo(torch.float32).max)
    return torch.where(amax.isfinite() & (amax > 0), scale, otherwise)


def _limit(te_dtype):
    return torch.finfo(DTYPES[int(te_dtype)]).max


def _cast(values, te_dtype, scale, amax, scale_inv):
    if amax is not None:
        _write(amax, amax.fmax(_amax(values)))
    _write(scale_inv, scale.reciprocal())
    scaled = (values * scale.reshape(())).clamp(-_limit(te_dtype), _limit(te_dtype))
    return scaled.to(DTYPES[int(te_dtype)]).view(torch.uint8)


def _current_scale(values, quantizer):
    amax = _amax(values)
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    scale = _scale(amax.clamp(min=quantizer.amax_epsilon), _limit(quantizer.dtype), 1.0)
    return scale / scale.frexp().mantissa / 2 if quantizer.force_pow_2_scales else scale


def _buffers(quantizer, shape, device, data=None, transpose=None):
    """The data and the transpose that the quantizer's usage calls for, reusing those given."""
    new = functools.partial(torch.zeros, dtype=torch.uint8, device=device)
    data = new(shape) if data is None else data
    transpose = new((*shape[-1:], *shape[:-1])) if transpose is None else transpose
    assert transpose.shape == (*data.shape[-1:], *data.shape[:-1]), "The transpose does not match."
    return (
        data if quantizer.rowwise_usage else None,
        transpose if quantizer.columnwise_usage else None,
    )


@kernel
def create_empty_quantized_tensor(quantizer, shape, dtype, device=CPU, pin_memory=False):
    if isinstance(quantizer, emulated_blocks.QUANTIZERS):
        return emulated_blocks.empty(quantizer, shape, dtype, device)
    if not isinstance(quantizer, (te.Float8Quantizer, te.Float8CurrentScalingQuantizer)):
        raise NotImplementedError(f"{type(quantizer).__name__} is not emulated.")
    # The real one is uninitialised, so nothing may depend on it.
    scale_inv = torch.full((1,), torch.nan, dtype=torch.float32, device=device)
    data, transpose = _buffers(quantizer, shape, device)
    parts = dict(data=data, data_transpose=transpose, fp8_scale_inv=scale_inv)
    parts.update(fp8_dtype=quantizer.dtype, quantizer=quantizer)
    if quantizer.internal:
        return te.Float8TensorStorage(fake_dtype=dtype, **parts)
    return te.Float8Tensor(shape=tuple(shape), dtype=dtype, device=scale_inv.device, **parts)


@kernel
def quantize(tensor, quantizer, output=None, noop=None):
    values = _read(tensor)
    if output is None:
        output = create_empty_quantized_tensor(quantizer, values.shape, tensor.dtype)
    if isinstance(quantizer, emulated_blocks.QUANTIZERS):
        is_skipped = noop is not None and noop.item() == 1
        return output if is_skipped else emulated_blocks.quantize(values, quantizer, output)
    buffers = _buffers(quantizer, values.shape, CPU, output._data, output._transpose)
    output._data, output._transpose = buffers
    output._transpose_invalid = not quantizer.columnwise_usage
    output._fp8_dtype = quantizer.dtype
    if not values.numel() or (noop is not None and noop.item() == 1):
        return output
    if isinstance(quantizer, te.Float8Quantizer):
        scale = quantizer.scale
        amax = quantizer.amax
    else:
        scale = _current_scale(values, quantizer)
        amax = None
    data = _cast(values, quantizer.dtype, scale, amax, output._scale_inv)
    if output._data is not None:
        _write(output._data, data)
    if output._transpose is not None:
        fp8_transpose(data, quantizer.dtype, out=output._transpose)
    return output


def _result(values, dtype, quantizer=None, out=None):
    values = values.to(dtype).contiguous()
    if quantizer is not None:
        return quantize(values, quantizer, out)
    return values if out is None else _write(out, values)


@kernel
def dequantize(tensor, otype):
    return _read(tensor).to(DTYPES[int(otype)])


@kernel
def fp8_transpose(data, dtype, *, out):
    transpose = data.movedim(-1, 0).clone(memory_format=torch.contiguous_format)
    return transpose if out is None else _write(out, transpose)


kernel(emulated_blocks.nvfp4_data_transpose)
kernel(emulated_blocks.nvfp4_2d_scale_transpose)


@kernel
def split_quantize(tensor, split_sections, quantizer_list, disable_bulk_allocation=False):
    parts = zip(tensor.split(list(split_sections)), quantizer_list, strict=True)
    return [_result(part, tensor.dtype, quantizer) for part, quantizer in parts]


@kernel
def bgrad_quantize(grad, quantizer):
    return _rows(_read(grad)).sum(0).to(grad.dtype), _result(grad, grad.dtype, quantizer)


@kernel
def generic_gemm(a, trans_a, b, trans_b, out, quantizer, dtype, bias, _, gelu, *rest, **options):
    gelu_input, grad, _, _, accumulate, _ = rest
    dtype = a.dtype if dtype is None else DTYPES[int(dtype)]
    a = _rows(_read(a, not trans_a))
    b = _read(b, trans_b)
    values = (_rows(b).T if trans_b else b) @ (a.T if trans_a else a) * options.get("alpha", 1)
    bias_grad = _rows(b).sum(0).to(dtype) if grad and bias is not None else None
    if bias is not None and not grad:
        values += _read(bias)
    if gelu and grad:
        values = _dgelu(values, _read(gelu_input).view_as(values))
    elif gelu:
        gelu_input = values.to(dtype)
        values = _gelu(values)
    if accumulate:
        values += options.get("beta", 1) * _read(out).view_as(values)
    return _result(values, dtype, quantizer, out), bias_grad, gelu_input, None


@kernel
def te_general_grouped_gemm(a, trans_a, b, trans_b, outs, dtype, splits, biases, _, single, *rest):
    _, grad, _, _, accumulate, _, _ = rest
    outs = _rows(outs[0]).split(list(splits)) if single else outs
    for a_i, b_i, out, bias in zip(a, b, outs, biases, strict=True):
        bias = bias if bias.numel() else None
        operands = a_i, trans_a, b_i, trans_b, out, None, dtype, bias, None
        bias_grad = generic_gemm(*operands, False, None, grad, None, 0, accumulate, False)[1]
        if bias_grad is not None:
            _write(bias, bias_grad)
    return biases


def _norm(x, mean, weight, bias, eps, out, quantizer, dtype, _, zero_centered):
    x = _read(x) - mean
    rsigma = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    values = x * rsigma * (_read(weight) + zero_centered) + bias
    return _result(values, DTYPES[int(dtype)], quantizer, out), rsigma.flatten()


@kernel
def layernorm_fwd(x, weight, bias, *rest):
    mean = _read(x).mean(-1, keepdim=True)
    output, rsigma = _norm(x, mean, weight, _read(bias), *rest)
    return output, mean.flatten(), rsigma


@kernel
def rmsnorm_fwd(x, weight, *rest):
    output, rsigma = _norm(x, 0, weight, 0, *rest)
    return output, None, rsigma


@kernel
def layernorm_bwd(grad, x, mean, rsigma, weight, _, zero_centered):
    grad = _rows(_read(grad))
    rsigma = rsigma.view(-1, 1)
    normed = (_rows(_read(x)) - (0 if mean is None else mean.view(-1, 1))) * rsigma
    scaled = grad * (_read(weight) + zero_centered)
    x_grad = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    if mean is not None:
        x_grad -= scaled.mean(-1, keepdim=True)
    sums = (grad * normed).sum(0), grad.sum(0)
    return (x_grad * rsigma).to(x.dtype).view(x.shape), *(s.to(weight.dtype) for s in sums)


@kernel
def rmsnorm_bwd(grad, x, *rest):
    return layernorm_bwd(grad, x, None, *rest)[:2]


def _activation(name, gated_name, function, derivative):
    def forward(x, quantizer):
        return _result(function(_read(x)), x.dtype, quantizer)

    def backward(grad, x, quantizer):
        return _result(derivative(_read(grad).view(x.shape), _read(x)), x.dtype, quantizer)

    def gated_forward(x, quantizer):
        gate, linear = _read(x).chunk(2, -1)
        return _result(function(gate) * linear, x.dtype, quantizer)

    def gated_backward(grad, x, quantizer):
        gate, linear = _read(x).chunk(2, -1)
        grad = _read(grad).view(gate.shape)
        halves = derivative(grad * linear, gate), grad * function(gate)
        return _result(torch.cat(halves, -1), x.dtype, quantizer)

    kernel(forward, name)
    kernel(backward, f"d{name}")
    kernel(lambda grad, x, q: bgrad_quantize(backward(grad, x, None), q), f"dbias_d{name}")
    kernel(gated_forward, gated_name)
    kernel(gated_backward, f"d{gated_name}")


_gelu = functools.partial(F.gelu, approximate="tanh")
_dgelu = functools.partial(torch.ops.aten.gelu_backward, approximate="tanh")
_activation("gelu", "geglu", _gelu, _dgelu)
_activation("silu", "swiglu", F.silu, torch.ops.aten.silu_backward)
_activation("relu", "reglu", F.relu, lambda grad, x: grad * (x > 0))


@kernel
def fused_amax_and_scale_update_after_reduction(reduced, histories, scales, algo, dtype, margin):
    amaxes = reduced.split([scale.numel() for scale in scales])
    for latest, history, scale in zip(amaxes, histories, scales, strict=True):
        latest = torch.where(latest != 0, latest, history[0])
        rolled = torch.cat([history[1:], latest[None]])
        used = latest != 0
        amax = latest if algo == "most_recent" else rolled.nan_to_num(0, torch.inf).amax(0)
        rolled[0] = 0
        _write(history, torch.where(used, rolled, history))
        _write(scale, _scale(amax * used, _limit(dtype) / 2**margin, scale))


@kernel
def multi_tensor_adam(_, __, lists, lr, beta1, beta2, eps, step, adam_w, correct, decay, fp8=None):
    for grad, weight, m, v, *rest in zip(*lists, strict=True):
        values = _read(rest[0] if rest else weight)
        grad = _read(grad) if adam_w else _read(grad) + decay * values
        mean = beta1 * _read(m) + (1 - beta1) * grad
        square = beta2 * _read(v)
        square += (1 - beta2) * grad * grad
        _write(m, mean)
        _write(v, square)
        if correct:
            mean = mean / (1 - beta1**step)
            square = square / (1 - beta2**step)
        values = values - lr * (mean / (square.sqrt() + eps) + adam_w * decay * values)
        if rest:
            _write(rest[0], values)
        _write(weight, values if fp8 is None else _cast(values, fp8, *rest[1:]))


kernel(multi_tensor_adam, "multi_tensor_adam_fp8")
kernel(lambda: 1, "get_num_cublas_streams")


@contextlib.contextmanager
def emulated_kernels():
    # This table took its kernels at import.
    fused = {te.ops.GELU: KERNELS["dbias_dgelu"], te.ops.ReLU: KERNELS["dbias_drelu"]}
    with (
        without_gpu(),
        replaced(tex, **KERNELS),
        mock.patch.dict(backward_activation_bias._fused_activations, fused),
        mock.patch.dict("os.environ", UNFUSED_ATTENTION),
    ):
        yield
