"""Let real Transformer Engine modules be built, saved and loaded on the CPU. No kernel can run.

Whatever asks for CUDA gets the CPU, and NCCL is Gloo. So a move between the two makes no copy, and
they share one random generator.
"""

import contextlib
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors
from transformer_engine.pytorch import distributed, utils

CPU = torch.device("cpu")
HOPPER = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
FACTORIES = "empty zeros ones full rand randn randint".split()
FACTORIES += [f"{name}_like" for name in FACTORIES]
FACTORIES += "tensor as_tensor asarray arange linspace eye randperm empty_strided".split()
METHODS = "to new_empty new_zeros new_ones new_full new_tensor".split()


def _on_cpu(value):
    if isinstance(value, (str, torch.device)) and str(value).startswith("cuda"):
        return "cpu" if isinstance(value, str) else CPU
    return "gloo" if isinstance(value, str) and value in ("nccl", "cpu:gloo,cuda:nccl") else value


def _redirected(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in kwargs.items()})

    return call


def _caller_sees_gpu():
    # Other libraries must not, or DCP would stage its writes on a CUDA stream.
    frame = sys._getframe(2)
    while frame.f_code.co_name == "is_cuda":
        frame = frame.f_back
    is_te = frame.f_globals.get("__name__", "").startswith("transformer_engine")
    return is_te or "-packages" not in frame.f_code.co_filename


def _get_rng_state(*args, **kwargs):
    return torch.get_rng_state()


def _set_rng_state(state, *args, **kwargs):
    torch.set_rng_state(state)


def _canonical(device):
    return CPU if device is None or isinstance(device, int) else torch.device(_on_cpu(device))


@contextlib.contextmanager
def replaced(owner, **functions):
    """Replace a module's functions, also where Transformer Engine has imported them by name."""
    modules = [vars(m) for n, m in list(sys.modules.items()) if n.startswith("transformer_engine")]
    real = {name: getattr(owner, name) for name in functions}
    uses = [(m, name) for m in modules for name in real if m.get(name) is real[name]]
    try:
        for module, name in uses:
            module[name] = functions[name]
        yield
    finally:
        for module, name in uses:
            module[name] = real[name]


def _redirect(owner, *names):
    return mock.patch.multiple(owner, **{name: _redirected(getattr(owner, name)) for name in names})


@contextlib.contextmanager
def without_gpu():
    # A TorchFunctionMode would be shorter, but would miss other threads and backward passes.
    _device_constructors()  # `with torch.device(...)` must remember the real factories.
    autocast_enabled = torch.is_autocast_enabled
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: _caller_sees_gpu(),
            device_count=lambda: int(_caller_sees_gpu()),
            current_device=lambda: 0,
            get_device_properties=lambda device=None: HOPPER,
            is_current_stream_capturing=lambda: False,
            current_stream=torch.cpu.current_stream,
            memory_allocated=lambda device=None: 0,
            get_rng_state=_get_rng_state,
            set_rng_state=_set_rng_state,
            # Dynamo refuses one function under two names.
            **{name: lambda device=None: None for name in ("init", "set_device", "synchronize")},
        ),
        mock.patch.multiple(
            torch.Tensor,
            cuda=lambda self, *args, **kwargs: self.to(CPU),
            pin_memory=lambda self: self.clone(),
            is_cuda=property(lambda self: self.device == CPU and _caller_sees_gpu()),
            _make_wrapper_subclass=staticmethod(_redirected(torch.Tensor._make_wrapper_subclass)),
        ),
        mock.patch.object(torch, "is_autocast_enabled", lambda *_: autocast_enabled("cpu")),
        _redirect(torch, *FACTORIES, "get_autocast_dtype"),
        _redirect(torch.Tensor, *METHODS),
        _redirect(torch.autocast, "__init__"),
        _redirect(dist, "init_process_group", "new_group"),
        _redirect(dist.DeviceMesh, "__init__"),
        replaced(utils, canonicalize_device=_canonical),
        replaced(
            distributed, _get_cuda_rng_state=_get_rng_state, _set_cuda_rng_state=_set_rng_state
        ),
    ):
        try:
            yield
        finally:
            # They remember the made-up device, and a real one may be used next.
            for function in vars(utils).values():
                if hasattr(function, "cache_clear"):
                    function.cache_clear()
