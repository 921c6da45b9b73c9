"""A save warns if FP8 weights will not come back as training has them."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    MODULES,
    fp8_warnings,
    train,
)


def fp8_weight(values, scale_inv):
    quantizer = te.Float8Quantizer(torch.ones(1) / scale_inv, torch.zeros(1), te.DType.kFloat8E4M3)
    data = (values / scale_inv).to(torch.float8_e4m3fn).view(torch.uint8)
    return quantizer.create_tensor_from_data(data)


def module_with_an_fp8_weight():
    module = train(MODULES["Linear"]())
    module.weight = torch.nn.Parameter(fp8_weight(torch.randn(16, 16), 0.5))
    module.primary_weights_in_fp8 = True
    return module


@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("as_fsdp2_leaves_it", [False, True])
def test_a_stale_transpose_warns(as_fsdp2_leaves_it, is_stale):
    weight = (module := module_with_an_fp8_weight()).weight
    weight._transpose, weight._transpose_invalid = weight._data.t().contiguous() + is_stale, False
    if as_fsdp2_leaves_it:
        weight._transpose = torch.as_strided(weight, weight.shape, weight.stride())._transpose
    with fp8_warnings() as warned:
        module.get_extra_state()
    assert ["never renewed" in text for text in warned] == [True] * is_stale


@pytest.mark.parametrize("scale_has_moved", [False, True])
def test_a_stager_that_dequantizes_warns_if_the_scale_is_lost(scale_has_moved, tmp_path):
    module = module_with_an_fp8_weight()
    module.weight._quantizer.scale.mul_(1 + scale_has_moved)
    with fp8_warnings() as warned:
        dcp.async_save(module.state_dict(), storage_writer=dcp.FileSystemWriter(tmp_path)).result()
    assert ["rounded anew" in text for text in warned] == [True] * scale_has_moved
