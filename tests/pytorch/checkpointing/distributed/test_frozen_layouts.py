"""The checkpoint that has each kind of key in layout 3 still opens, whole."""

import torch

from support.cpu_training import assert_same, dcp_load, live_values, on_ranks
from support.frozen_samples import DATA, model_with_every_suffix


def test_each_rank_gets_its_own_values():
    def run(_):
        model = dcp_load(model_with_every_suffix(), DATA / "layout-3/every-suffix")
        return {**dict(model.named_parameters()), **live_values(model)}

    assert_same(on_ranks(2, run), torch.load(DATA / "layout-3/every-suffix-live.pt"))
