"""Let real Transformer Engine modules be built, saved and loaded on the CPU. No kernel can run."""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformer_engine.pytorch import quantization


def _on_cpu(value):
    is_cuda = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
    return torch.device("cpu") if is_cuda else value


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        return func(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in (kwargs or {}).items()})


def _is_available():
    # PyTorch must not believe it, or DCP would stage its writes on a CUDA stream.
    return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")


@contextlib.contextmanager
def without_gpu():
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=_is_available,
            synchronize=lambda device=None: None,
            is_current_stream_capturing=lambda: False,
        ),
        mock.patch.object(quantization, "get_device_compute_capability", lambda: (9, 0)),
        _CudaIsCpu(),
    ):
        yield
