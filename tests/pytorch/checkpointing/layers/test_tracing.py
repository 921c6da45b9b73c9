"""The tools that replay or trace a pass find the layers as they need them."""

import functools

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.pytorch.checkpointing import hooks
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import assert_same
from support.small_runs import (
    AFTER,
    RECIPE,
    Stack,
    batch,
    every_kind,
    exact_resumes,
    loaded,
    new_job,
    saved,
    train,
    trained,
)

pytestmark = exact_resumes


@every_kind
def test_a_steady_step_makes_no_call_for_a_layer(kind, monkeypatch):
    state = saved(trained(kind))
    model = loaded(new_job(kind), state)
    train(model, [3])
    for name in ("ModuleState", "OperationState"):
        monkeypatch.setattr(hooks, name, lambda layer: pytest.fail("a pass has made a call"))
    train(model, AFTER)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_resume_under_activation_recompute(kind, use_reentrant):
    def recomputed(model):
        forward = functools.partial(te.checkpoint, model[0].forward, use_reentrant=use_reentrant)
        wrapper = torch.nn.Module()
        wrapper.layer = model[0]
        wrapper.forward = forward
        return Stack([wrapper])

    model = trained(kind)
    state = saved(model)
    expected = train(recomputed(model), AFTER)
    assert_same(train(recomputed(loaded(new_job(kind), state)), AFTER), expected)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_torch_compile_traces_the_flags_without_a_break(is_loaded):
    state = saved(trained("Linear"))
    model = loaded(new_job("Linear"), state) if is_loaded else new_job("Linear")

    @torch.compile(backend="eager", fullgraph=True)
    def set_up_in_bf16(inputs):
        model[0].init_fp8_metadata()
        return inputs + 1

    assert_same(set_up_in_bf16(batch(0)), batch(0) + 1)


@every_kind
def test_the_warm_up_of_a_graph_capture_leaves_a_loaded_state_as_it_is(kind):
    """It makes the calls that `make_graphed_callables` does, which itself needs a GPU."""
    model = trained(kind)
    state = saved(model)
    expected = train(model, AFTER)
    model = loaded(new_job(kind), state)
    put_back = hooks.before_graph_capture([model])
    with te.autocast(recipe=RECIPE, _graph=True):
        model(batch(9) * 5)
    put_back()
    assert not FP8GlobalStateManager.quantization_state.global_amax_buffer
    assert_same(train(model, AFTER), expected)
