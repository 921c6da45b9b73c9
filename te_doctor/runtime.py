"""Check what an imported Transformer Engine can do on this machine."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

from . import resume
from .findings import Finding, Status, describe

GROUPED_GEMM_CUBLAS = 130300
KERNEL_FIX = (
    "Check with nvidia-smi that the GPU is free, and that its driver supports PyTorch's CUDA."
    " If both hold, report this output to the fork's maintainers."
)


def examine() -> Iterator[Finding]:
    """Yield the findings in order."""
    yield _describe_cublas()
    yield _check_cudnn()
    gpu = _check_gpu()
    yield gpu
    if gpu.status is not Status.OK:
        for subject in ("FP8", "Fused attention", "Resume"):
            yield Finding(Status.SKIPPED, subject, "It needs a GPU.")
        return

    fp8 = _guarded("FP8", _check_fp8)
    yield fp8
    yield _guarded("Fused attention", _check_fused_attention)
    if fp8.status is Status.OK:
        yield _guarded("Resume", _check_resume)
    else:
        yield Finding(Status.SKIPPED, "Resume", "It needs FP8.")


def _guarded(subject: str, check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:
        return Finding(Status.PROBLEM, subject, describe(error), KERNEL_FIX)


def _describe_cublas() -> Finding:
    version = tex.get_cublasLt_version()
    detail = _dotted(version)
    if version < GROUPED_GEMM_CUBLAS:
        detail += ". It has no grouped GEMMs, so GroupedLinear runs one GEMM for each group."
    return Finding(Status.OK, "cuBLAS", detail)


def _check_cudnn() -> Finding:
    version = _dotted(tex.get_cudnn_version())
    mapped_files = os.fsdecode(Path("/proc/self/maps").read_bytes())
    parts = re.findall(r"(/.*/libcudnn_\w+\.so[.\d]*)$", mapped_files, re.MULTILINE)
    folders = sorted({os.path.dirname(part) for part in parts if "/stand_ins/" not in part})
    if len(folders) == 1:
        return Finding(Status.OK, "cuDNN", f"{version}, in {folders[0]}")
    detail = f"Its parts come from {' and '.join(folders)}, which can switch fused attention off."
    fix = "Take the one that PyTorch did not bring out of LD_PRELOAD and LD_LIBRARY_PATH."
    return Finding(Status.PROBLEM, "cuDNN", detail, fix)


def _dotted(version: int) -> str:
    """Return a version number of cuDNN or cuBLAS, such as 91200, in the form 9.12.0."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _check_gpu() -> Finding:
    if torch.cuda.device_count() == 0:
        fix = "For the other checks, run this where nvidia-smi shows a GPU."
        return Finding(Status.SKIPPED, "GPU", "PyTorch finds none.", fix)
    try:
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    except RuntimeError as error:
        fix = f"Use a driver that supports CUDA {torch.version.cuda}, or another PyTorch."
        return Finding(Status.PROBLEM, "GPU", describe(error), fix)
    return Finding(Status.OK, "GPU", f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}")


def _check_fp8() -> Finding:
    is_available, reason = te.is_fp8_available(return_reason=True)
    if is_available:
        return Finding(Status.OK, "FP8", "This GPU supports it.")
    fix = "Use a GPU of compute capability 8.9 or higher, such as an H100."
    return Finding(Status.PROBLEM, "FP8", reason, fix)


def _check_fused_attention() -> Finding:
    subject = "Fused attention"
    if os.getenv("NVTE_FUSED_ATTN") == "0":
        detail = "NVTE_FUSED_ATTN=0 switches it off."
        return Finding(Status.SKIPPED, subject, detail, "Run: unset NVTE_FUSED_ATTN")
    # Where FlashAttention is installed, it may be preferred, and hide what we want to see.
    os.environ["NVTE_FLASH_ATTN"] = "0"
    heads = 4
    channels = 64
    shape = (128, 2, heads, channels)
    inputs = [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in ("query", "key", "value")
    ]
    te.DotProductAttention(heads, channels)(*inputs).sum().backward()
    torch.cuda.synchronize()
    if _attention_backends["use_fused_attention"]:
        return Finding(Status.OK, subject, "A forward and a backward pass ran on cuDNN's kernels.")
    fix = "To see why, run: NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 te-checkpoint doctor"
    return Finding(Status.PROBLEM, subject, "Transformer Engine fell back on unfused code.", fix)


def _check_resume() -> Finding:
    uninterrupted, resumed = resume.train_save_and_resume()
    if resumed == uninterrupted:
        detail = f"After an FP8 checkpoint, {len(resumed)} steps gave the same losses, bit for bit."
        return Finding(Status.OK, "Resume", detail)
    detail = f"The losses are {resumed} after a resume, and {uninterrupted} without one."
    return Finding(
        Status.PROBLEM, "Resume", detail, "Report this output to the fork's maintainers."
    )
