"""FP8 weights through DCP, as far as that needs no kernel."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    assert_same,
    fp8_warnings,
    on_ranks,
)
from test_weight_warnings import fp8_weight
from torch.distributed.tensor import DTensor, Shard, init_device_mesh


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, te.TELoadPlanner])
@pytest.mark.parametrize("scales", [(2.0, 2.0), (1.0, 4.0), (4.0, 1.0)])
def test_shards_of_an_fp8_weight_keep_their_values(scales, planner, tmp_path):
    values = torch.arange(16.0).reshape(4, 4)

    def run(rank):
        shard = fp8_weight(values.chunk(2)[rank], scales[rank])
        sharded = DTensor.from_local(shard, init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save({"weight": sharded}, checkpoint_id=tmp_path)

    on_ranks(2, run)
    loaded = fp8_weight(torch.zeros(4, 4), 1.0)
    with fp8_warnings() as warned:
        dcp.load({"weight": loaded}, checkpoint_id=tmp_path, planner=planner())
    assert_same(loaded._data.view(torch.float8_e4m3fn).float() * loaded._scale_inv, values)
    assert len(warned) == (scales[0] != scales[1])
