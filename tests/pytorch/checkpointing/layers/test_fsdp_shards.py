"""The state dict of a model from the meta device follows its shards, even uneven ones."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from support.cpu_training import assert_same, new_process, on_ranks
from support.small_runs import (
    AFTER,
    BEFORE,
    WIDTH,
    Stack,
    exact_resumes,
    stack,
    train,
)

pytestmark = exact_resumes


@pytest.mark.skipif(
    torch.__version__ < "2.10",
    reason="this PyTorch moves uneven shards at every load and first pass",
)
@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear", "LayerNorm"])
def test_a_state_dict_from_before_the_first_step_saves_the_trained_model(kind, tmp_path):
    def build(seed):
        new_process()
        torch.manual_seed(seed)
        if kind == "LayerNorm":
            # This module is an operation.
            model = Stack([te.LayerNorm(WIDTH, device="meta", dtype=torch.bfloat16)])
        else:
            model = stack(kind, device="meta")
        fully_shard(model[0], mesh=init_device_mesh("cpu", (3,)))
        model[0].reset_parameters()
        return model

    def run(rank):
        model = build(0)
        kept = model.state_dict()
        train(model, BEFORE)
        dcp.save(kept, checkpoint_id=tmp_path)
        expected = train(model, AFTER)
        model = build(1)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_same(train(model, AFTER), expected)

    on_ranks(3, run)
