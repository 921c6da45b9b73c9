"""What an old pickle did not record is filled in."""

import pytest
import torch
import transformer_engine.pytorch as te

from support.cpu_training import MODULES, assert_same
from support.stock_pickles import old_recipe, pickled, recorded, resume


@pytest.mark.parametrize("experts", [1, 2, 3, 8])
@pytest.mark.parametrize("before_2_3", [True, False])
def test_grouped_linear_slots_end_up_expert_by_expert(experts, before_2_3):
    inputs, weights, grads = (torch.rand(experts) + 2 for _ in range(3))
    unused = torch.ones(experts)

    def layout(by_kind):
        state = {}
        for way, kinds in {"fwd": [inputs, weights, unused], "bwd": [grads, unused]}.items():
            scale = torch.stack(kinds, dim=0 if by_kind else 1).flatten()
            state[f"scale_{way}"], state[f"amax_history_{way}"] = scale, (scale - 1).repeat(16, 1)
        return state

    state = pickled({"recipe": old_recipe(), **layout(before_2_3), "extra_fp8_variables": {}})
    assert_same(resume(te.GroupedLinear(experts, 16, 16, device="cpu"), state), layout(False))


@pytest.mark.parametrize("slot, differs", [(0, True), (1, False)])
def test_an_amax_that_was_waiting_may_have_differed_unless_it_is_a_weights(slot, differs):
    values, module = recorded("mlp"), MODULES["LayerNormMLP"]()
    values["amax_history_fwd"][0, slot] = 1
    module.set_extra_state(pickled({"recipe": old_recipe(), **values, "extra_fp8_variables": {}}))
    assert module.get_extra_state()["may_differ"] == differs
