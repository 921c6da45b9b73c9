"""On a GPU, `te-checkpoint doctor` passes, also where cuBLAS has no grouped GEMMs."""

import os
import re
import subprocess
import sys

import pytest
import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.pytorch.cpp_extensions.gemm import general_grouped_gemm_for_grouped_tensor
from transformer_engine.pytorch.tensor.grouped_tensor import GroupedTensor

if not (torch.cuda.is_available() and te.is_fp8_available()):
    pytest.skip("training in FP8 needs a GPU that supports it", allow_module_level=True)


def test_every_check_passes(tmp_path):
    environment = {name: text for name, text in os.environ.items() if name != "NVTE_FUSED_ATTN"}
    command = [sys.executable, "-m", "te_checkpoint", "doctor"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for subject in ("FP8", "Fused attention", "Resume"):
        assert re.search(rf"^ok +{subject} ", result.stdout, re.MULTILINE), result.stdout


def test_grouped_linear_works_with_any_cublas():
    layer = te.GroupedLinear(2, 64, 64, bias=False, params_dtype=torch.bfloat16)
    batch = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16)
    expected = torch.cat([batch[:16] @ layer.weight0.T, batch[16:] @ layer.weight1.T])
    torch.testing.assert_close(layer(batch, [16, 48]), expected, rtol=0.02, atol=0.02)


@pytest.mark.skipif(tex.get_cublasLt_version() >= 130300, reason="this cuBLAS has grouped GEMMs")
def test_a_grouped_gemm_names_the_cublas_that_it_needs():
    operands = [
        GroupedTensor.make_grouped_tensor_with_shapes(
            2, [(64, 64), (64, 64)], device=torch.device("cuda"), dtype=torch.bfloat16
        )
        for _ in ("weight", "input", "output")
    ]
    with pytest.raises(RuntimeError, match=r"requires cuBLAS 13\.\d\+"):
        general_grouped_gemm_for_grouped_tensor(*operands)
