"""Modules and operations survive a save and a load, and go on as if they had not stopped."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    RECIPES,
    assert_same,
    bf16_pass,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    quantizers,
    step,
    train,
)

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


every_module = pytest.mark.parametrize("kind", MODULES)


def global_buffer_sizes():
    buffers = FP8GlobalStateManager.quantization_state.global_amax_buffer
    return {key: len(tensors) for key, tensors in buffers.items()}


@every_recipe
def test_resumes_through_the_default_planners(recipe, tmp_path):
    model = train(build(), recipe)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    expected = live_values(train(model, recipe, seeds=[3, 4]))

    new_process()
    with fp8_warnings() as warned:
        resumed = dcp_load(build(), tmp_path)
        assert global_buffer_sizes() == {}
        train(resumed, recipe, seeds=[3, 4])
    assert_same(live_values(resumed), expected)
    assert warned == []


@every_module
def test_state_is_a_native_dict_that_really_applies(kind):
    source = train(MODULES[kind]())
    state = source.get_extra_state()
    assert type(state) is dict
    assert state["recipe"]["name"] == "DelayedScaling"
    target = MODULES[kind]()
    target.set_extra_state(state)
    assert_same(live_values(target), live_values(source))


def test_state_opens_without_transformer_engine(tmp_path):
    torch.save(train(build(), RECIPES["lambda"]).state_dict(), tmp_path / "model.pt")
    script = (
        "import sys, torch; state = torch.load(sys.argv[1], weights_only=True);"
        "assert 'transformer_engine' not in sys.modules; print(state['0._extra_state'].dtype)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.pt"])
    assert output.split() == [b"torch.uint8"]


@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling()])
def test_a_module_without_data_saves_an_empty_tensor(recipe):
    model = train(build(), recipe) if recipe else build()
    states = [value for key, value in model.state_dict().items() if key.endswith("_extra_state")]
    assert {(value.dtype, value.numel()) for value in states} == {(torch.uint8, 0)}


def test_a_state_dict_is_a_snapshot_in_both_directions():
    model = train(build())
    state, expected = model.state_dict(), live_values(model)
    train(model, seeds=[7])
    for recipe in (RECIPE, CUSTOM_RECIPE):
        resumed, loaded = build(), copy.deepcopy(state)
        resumed.load_state_dict(loaded)
        loaded["0._extra_state"].zero_()
        with fp8_warnings():
            first_forward(resumed, recipe)
        assert_same(live_values(resumed), expected)


@every_recipe
def test_a_bf16_pass_before_the_save(recipe):
    model = train(build(), recipe)
    bf16_pass(model)
    state = model.state_dict()
    expected = live_values(train(model, recipe, seeds=[3]))
    new_process()
    resumed = build()
    resumed.load_state_dict(state)
    assert_same(live_values(train(resumed, recipe, seeds=[3])), expected)


@pytest.mark.parametrize("validate_before_save", [False, True])
def test_rollback_across_bf16_passes(validate_before_save, tmp_path):
    model = train(build())
    if validate_before_save:
        bf16_pass(model)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    if not validate_before_save:
        bf16_pass(model)
    expected = live_values(train(model, seeds=[3]))
    if not validate_before_save:
        bf16_pass(model)
    dcp_load(model, tmp_path)
    if not validate_before_save:
        bf16_pass(model)
    assert_same(live_values(train(model, seeds=[3])), expected)


@every_recipe
def test_load_then_save_changes_nothing(recipe):
    state = train(build(), recipe).state_dict()
    new_process()
    (model := build()).load_state_dict(state)
    assert_same(dict(model.state_dict()), dict(state))


@every_recipe
def test_rollback_keeps_the_buffers_and_registers_nothing(recipe):
    model = train(build(), recipe)
    state, sizes = model.state_dict(), global_buffer_sizes()
    expected = live_values(train(model, recipe, seeds=[3]))
    for _ in range(3):
        model.load_state_dict(state)
        assert_same(live_values(train(model, recipe, seeds=[3])), expected)
    assert global_buffer_sizes() == sizes


def test_a_full_state_dict_is_broadcast_from_rank_0():
    model = train(build())
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    def resume(rank):
        resumed = build()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(resumed, {} if rank else full, options=options)
        return live_values(resumed)

    assert_same(on_ranks(2, resume), [live_values(model)] * 2)


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
@pytest.mark.parametrize("loads_in_that_mode", [False, True])
def test_a_first_pass_in_inference_mode_breaks_no_later_step_or_load(loads_in_that_mode, recipe):
    def go_on(model):
        with torch.inference_mode():
            step(model, recipe, seed=9)
        return live_values(train(model, recipe, seeds=[3]))

    model = train(build(), recipe)
    state, expected = copy.deepcopy(model.state_dict()), go_on(model)
    new_process()
    model = build()
    for _ in range(2):
        with torch.inference_mode(loads_in_that_mode):
            model.load_state_dict(state)
        assert_same(go_on(model), expected)


@pytest.mark.parametrize("kind", ["Linear", "ops.BasicLinear"])
def test_none_leaves_a_module_as_it_is(kind):
    module = train(MODULES[kind]())
    before = live_values(module)
    module.set_extra_state(None)
    assert_same(live_values(module), before)


@every_recipe
@pytest.mark.parametrize("has_trained", [False, True])
def test_an_empty_state_gives_fresh_scales_and_no_warning(has_trained, recipe, tmp_path):
    dcp.save({"model": (model := build()).state_dict()}, checkpoint_id=tmp_path)
    expected = live_values(train(model, recipe))
    if not has_trained:
        state, model = copy.deepcopy(model.state_dict()), build()
        model.load_state_dict(state)
    with fp8_warnings() as warned:
        assert_same(live_values(train(dcp_load(model, tmp_path), recipe)), expected)
    assert warned == []


class TestConstruction:
    @every_module
    def test_bf16_allocates_no_buffers(self, kind):
        assert live_values(MODULES[kind]()) == {}

    @every_module
    def test_a_known_recipe_allocates_but_commits_to_nothing(self, kind):
        with te.autocast(recipe=RECIPE):
            module = MODULES[kind]()
        assert len(live_values(module)["amax_history_fwd"]) == RECIPE.amax_history_len
        assert not getattr(module, "fp8_initialized", False)
        assert global_buffer_sizes() == {}
        assert module.get_extra_state().numel() == 0

    @every_recipe
    def test_the_first_forwards_recipe_wins(self, recipe):
        expected = train(build(), recipe)
        new_process()
        with te.autocast(recipe=DelayedScaling(amax_history_len=2, margin=5)):
            model = build()
        with fp8_warnings() as warned:
            train(model, recipe)
        assert warned == []
        assert_same(live_values(model), live_values(expected))
        assert quantizers(model[0], "bwd")[0].dtype == quantizers(expected[0], "bwd")[0].dtype


class TestChangedRecipe:
    def resume(self, saved, live, rollback=False):
        source = train(build(), saved, seeds=range(6))
        state, values = source.state_dict(), live_values(source)
        new_process()
        model = train(build(), live) if rollback else build()
        with fp8_warnings() as warned:
            model.load_state_dict(state)
            first_forward(model, live)
        (warning,) = warned
        return values, live_values(model), warning

    @pytest.mark.parametrize("rollback", [False, True])
    @pytest.mark.parametrize("length", [2, 7])
    def test_the_history_is_resized(self, length, rollback):
        live = DelayedScaling(amax_history_len=length, margin=1)
        saved, resumed, warning = self.resume(RECIPE, live, rollback)
        assert f"margin was 0, and is 1; amax_history_len was 4, and is {length}" in warning
        for key in saved:
            if "history" in key:
                saved[key] = torch.nn.functional.pad(saved[key], (0, 0, 0, length - 4))
        assert_same(resumed, saved)

    @pytest.mark.parametrize("rollback", [False, True])
    def test_a_stateless_recipe_drops_the_state(self, rollback):
        _, resumed, warning = self.resume(RECIPE, Float8CurrentScaling(), rollback)
        assert "name was DelayedScaling, and is Float8CurrentScaling" in warning
        assert resumed == {}

    def test_attention_keeps_the_slots_that_both_recipes_have(self):
        current = RECIPES["current with attention"]
        saved, resumed, _ = self.resume(RECIPE, current)
        assert_same(resumed["4.scale_fwd"], saved["4.scale_fwd"][6:])
        saved, resumed, _ = self.resume(current, RECIPE)
        assert_same(resumed["4.scale_bwd"], torch.cat([torch.ones(4), saved["4.scale_bwd"]]))

    def test_a_function_that_is_gone(self):
        *_, warning = self.resume(RECIPES["lambda"], RECIPE)
        assert "amax_compute_algo was <callable>, and is max" in warning
