"""A module's buffers share one storage, which a save copies in one go."""

import random

import pytest
import torch
from cpu_training import MODULES, TENSOR_KEYS, assert_same, live_values, train
from transformer_engine.pytorch.checkpointing.packing import copy_to_gpu, copy_to_host, flatten


def test_a_running_modules_buffers_share_one_storage():
    meta = train(MODULES["LayerNormMLP"]()).fp8_meta
    first, last = meta["scaling_fwd"].scale, meta["scaling_bwd"].amax_history
    assert first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()


def test_buffers_that_were_pointed_elsewhere_are_saved_by_their_values():
    module = train(MODULES["Linear"]())
    module.fp8_meta["scaling_bwd"].scale.data = torch.tensor([2.0, 3.0])
    state = module.get_extra_state()
    assert_same({key: state[key] for key in TENSOR_KEYS}, live_values(module))


@pytest.mark.parametrize("seed", range(20))
def test_any_parts_of_a_packed_state_are_copied_by_their_values(seed):
    rng = random.Random(seed)
    packed = copy_to_gpu(dict(zip(TENSOR_KEYS, map(torch.rand, [(3,), (3, 3), (2,), (2, 2)]))))
    assert flatten(packed.values()) is packed["scale_fwd"]._base
    keys = rng.choice([TENSOR_KEYS, rng.sample(TENSOR_KEYS, rng.randint(1, 4))])
    parts = {key: packed[key].t() if rng.random() < 0.2 else packed[key] for key in keys}
    expected, copies = {key: part.clone() for key, part in parts.items()}, copy_to_host(parts)
    packed["scale_fwd"]._base.zero_()
    assert_same(copies, expected)
