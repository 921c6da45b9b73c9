"""FP8 weights through DCP, as far as that needs no kernel."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    MODULES,
    assert_same,
    fp8_warnings,
    new_process,
    on_ranks,
    train,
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


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("has_missed_updates", [False, True])
def test_a_step_on_weights_whose_scales_are_behind_warns(has_missed_updates, has_gradient):
    """Its cast leaves no trace in the state if a larger amax is waiting already."""
    state = train(MODULES["Linear"]()).get_extra_state()
    new_process()
    module = MODULES["Linear"]()
    module.weight = torch.nn.Parameter(fp8_weight(torch.randn(16, 16), 0.5))
    module.primary_weights_in_fp8 = True
    module.set_extra_state(state)
    train(MODULES["Linear"](), seeds=[0] * has_missed_updates)
    module.weight.grad = torch.ones(16, 16) if has_gradient else None
    # No kernel could cast here, and the warning comes before the step.
    optimizer = torch.optim.SGD([module.weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: module.zero_grad())
    with fp8_warnings() as warned:
        optimizer.step()
    assert ["missed scale" in text for text in warned] == [True] * has_missed_updates * has_gradient
