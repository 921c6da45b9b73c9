"""The warm-up passes of CUDA graph capture leave no trace in a loaded state."""

import pytest
from cpu_training import (
    CUSTOM_RECIPE,
    RECIPE,
    assert_same,
    build,
    live_values,
    new_process,
    train,
)
from transformer_engine.pytorch.checkpointing.modules.graphs import set_aside_loaded_state


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
def test_a_waiting_state_is_put_back_after_the_warm_up(recipe):
    source, model = train(build("Linear", "LayerNormMLP"), recipe), build("Linear", "LayerNormMLP")
    state, expected = source.state_dict(), live_values(source)
    new_process()
    model.load_state_dict(state)
    put_back = set_aside_loaded_state([model])
    warmed_up = live_values(train(model, recipe, seeds=[7]))
    assert not warmed_up["0.amax_history_fwd"].equal(expected["0.amax_history_fwd"])
    put_back()
    assert_same(live_values(model), expected)
