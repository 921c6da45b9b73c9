"""A caller that cannot take the dict gets the form that it needs."""

import pytest
import torch.distributed.checkpoint as dcp
from cpu_training import (
    assert_same,
    build,
    first_forward,
    live_values,
    train,
)
from safetensors.torch import load_file
from ways_to_save import (
    newer_dcp,
    state_of,
)


@pytest.mark.parametrize("stateful", [False, True])
def test_safetensors_through_dcp_load_in_place(stateful, tmp_path):
    source, target = train(build()), build()
    writer = newer_dcp(dcp, "HuggingFaceStorageWriter")(str(tmp_path))
    dcp.save({"m": source if stateful else state_of(source, "tensor")}, storage_writer=writer)
    assert_same(load_file(*tmp_path.glob("*.safetensors"))["m.0.weight"], source[0].weight)
    reader = dcp.HuggingFaceStorageReader(str(tmp_path))
    dcp.load({"m": target.state_dict()}, storage_reader=reader)
    first_forward(target)
    assert_same(live_values(target), live_values(source))
