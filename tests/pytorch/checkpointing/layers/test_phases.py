"""A loaded state waits for the first FP8 pass, which knows the live recipe."""

import copy

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Format

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    assert_same,
    bf16_pass,
    first_forward,
    live_values,
    new_process,
    picklable_linear,
    quantizers,
    through_a_file,
    train,
)


@pytest.mark.parametrize("phase", ["new", "waiting", "running"])
def test_saving_changes_nothing_in_a_module(phase):
    module = MODULES["GroupedLinear"]()
    if phase == "waiting":
        module.load_state_dict(train(MODULES["GroupedLinear"]()).state_dict())
    elif phase == "running":
        bf16_pass(train(module))
    before = [dict(vars(module)), dict(module.fp8_meta)]
    module.state_dict()
    for old, new in zip(before, [vars(module), module.fp8_meta]):
        assert old.keys() == new.keys() and all(new[key] is old[key] for key in old)


def test_on_the_meta_device():
    with te.autocast(recipe=RECIPE):
        module = te.LayerNormMLP(16, 16, device="meta")
    assert_same(live_values(module)["scale_fwd"], torch.ones(6))


@pytest.mark.parametrize("before_load", [True, False])
def test_init_fp8_metadata_by_hand_still_works(before_load):
    source, target = train(MODULES["LayerNormMLP"]()), MODULES["LayerNormMLP"]()
    state = source.state_dict()
    expected = live_values(train(source, seeds=[3]))
    new_process()
    if not before_load:
        target.load_state_dict(state)
    with torch.no_grad(), te.autocast(recipe=RECIPE):
        target.init_fp8_metadata(2)
    if before_load:
        target.load_state_dict(state)
    assert_same(live_values(train(target, seeds=[3])), expected)


@pytest.mark.parametrize("built_length", [2, 4, 8])
def test_fp8_weights_keep_their_buffers_and_lose_no_history(built_length):
    source = train(MODULES["Linear"](), seeds=range(5))
    with te.quantized_model_init(recipe=DelayedScaling(amax_history_len=built_length)):
        module = te.Linear(16, 16, device="meta")
    assert isinstance(module.get_extra_state(), dict)
    weight_scale = quantizers(module, "fwd")[1].scale
    module.set_extra_state(source.get_extra_state())
    assert weight_scale == live_values(source)["scale_fwd"][1]
    first_forward(module)
    assert_same(live_values(module), live_values(source))


def test_the_live_format_wins():
    module = MODULES["Linear"]()
    module.set_extra_state(train(MODULES["Linear"]()).get_extra_state())
    with pytest.warns(UserWarning, match="fp8_format was HYBRID, and is E4M3"):
        first_forward(module, DelayedScaling(amax_history_len=4, fp8_format=Format.E4M3))
    assert quantizers(module, "bwd")[0].dtype.name == "kFloat8E4M3"


def test_a_copied_or_pickled_model_keeps_its_waiting_state():
    model = train(te.Linear(16, 16, device="cpu", bias=False), CUSTOM_RECIPE)
    waiting = picklable_linear()
    waiting.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(waiting), through_a_file(waiting)):
        first_forward(twin, CUSTOM_RECIPE)
        assert_same(live_values(twin), live_values(model))


def test_pending_state_is_refused_at_every_forward_and_is_not_lost():
    state = train(te.GroupedLinear(3, 16, 16, device="cpu"), CUSTOM_RECIPE).get_extra_state()
    module = MODULES["GroupedLinear"]()
    module.set_extra_state(state)
    for _ in range(2):
        with pytest.raises(te.ExtraStateError, match="GroupedLinear: the state has the slots"):
            first_forward(module, CUSTOM_RECIPE)
    assert_same(module.get_extra_state()["scale_fwd"], state["scale_fwd"])
