"""Quantized weights are cut and copied as bytes, in the layout of each format."""

import random

import pytest
import torch
from transformer_engine.pytorch.checkpointing.distributed import quantized_weights
from transformer_engine.pytorch.checkpointing.layers import fp8_weights, weight_formats
from transformer_engine.pytorch.custom_recipes import reference_nvfp4
from transformer_engine.pytorch.custom_recipes.reference_utils import Fp4Formats

from support.cpu_training import assert_same
from support.quantized_weights import QUANTIZERS, ROWS_ONLY, both_ways, values_of

every_kind = pytest.mark.parametrize("kind", QUANTIZERS)


def test_emulated_nvfp4_has_the_bytes_of_the_reference_quantizer():
    values = values_of(64, 96)
    weight = QUANTIZERS["nvfp4"]()(values)
    quantizer = reference_nvfp4.NVFP4QuantizerRef(Fp4Formats.E2M1, quant_tile_shape=(16, 16))
    reference = quantizer.quantize(values)
    assert_same(weight._rowwise_data, reference.data)
    assert_same(weight._columnwise_data, reference.data_t)
    assert_same(weight._rowwise_scale_inv[:64, :6], reference.scale.view(torch.uint8))
    assert_same(weight._columnwise_scale_inv[:96, :4], reference.scale_t.view(torch.uint8))
    assert_same(weight._amax_rowwise, reference.global_amax_row)


@every_kind
def test_the_emulated_formats_hold_their_values(kind):
    values = values_of().float()
    errors = (both_ways(QUANTIZERS[kind]()(values.bfloat16())) - values).flatten(1).norm(dim=1)
    assert errors.max() < (0.15 if kind == "nvfp4" else 0.04) * values.norm()


@every_kind
def test_any_part_has_the_values_of_the_whole(kind):
    weight = QUANTIZERS[kind]()(values_of(384, 384))
    whole = both_ways(weight)
    draw = random.Random(kind)
    for unit in (128, 128, 128, 32, 32, 16, 1):
        rows, columns = (sorted(draw.sample(range(0, 385, unit), 2)) for _ in range(2))
        sizes = [rows[1] - rows[0], columns[1] - columns[0]]
        part = quantized_weights.part(weight, [rows[0], columns[0]], sizes)
        expected = whole[:, slice(*rows), slice(*columns)]
        if type(part) is torch.Tensor:
            assert unit != 128
            assert_same(part, expected[0].bfloat16())
            continue
        assert_same(both_ways(part), expected)
        if weight_formats.has_blocks(part) and kind != "hybrid":
            for name, (shape, _) in weight._quantizer.inner_tensor_specs(sizes).items():
                assert getattr(part, name).shape == shape
                assert getattr(part, name).is_contiguous()


@every_kind
def test_a_staged_copy_has_memory_of_its_own(kind):
    weight = QUANTIZERS[kind]()(values_of())
    expected = both_ways(weight)
    copy = quantized_weights.staged(weight)
    weight.quantize_(values_of(seed=1))
    assert type(copy) is type(weight)
    assert_same(both_ways(copy), expected)


@every_kind
def test_the_defining_tensors_ignore_padding_and_nothing_else(kind):
    values = values_of(160, 160)
    first, second = (QUANTIZERS[kind]()(values) for _ in range(2))
    assert_same(weight_formats.defining_tensors(first), weight_formats.defining_tensors(second))
    doubled = weight_formats.defining_tensors(QUANTIZERS[kind]()(2 * values))
    assert not all(map(torch.equal, weight_formats.defining_tensors(first), doubled))


@pytest.mark.parametrize("kind", ["block", "block_1d", "mxfp8", "identity", *ROWS_ONLY])
def test_what_is_said_to_survive_a_full_state_dict_does(kind):
    quantizer = (QUANTIZERS | ROWS_ONLY)[kind]()
    values = values_of()
    # Blocks of one row and of one column round these differently.
    values[::2] *= 2**-14
    weight = quantizer(values)
    again = quantizer(weight.dequantize())
    read = (lambda tensor: tensor.float()) if kind in ROWS_ONLY else both_ways
    assert fp8_weights.survives_dequantizing(weight) == read(again).equal(read(weight))
