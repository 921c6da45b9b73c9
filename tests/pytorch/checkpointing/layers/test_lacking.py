"""Weights that were loaded without FP8 state warn once, and only if the run needs it."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
)
from transformer_engine.common.recipe import Float8CurrentScaling

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    bf16_pass,
    build,
    first_forward,
    fp8_warnings,
    new_process,
    train,
)
from support.ways_to_save import stripped

CURRENT = Float8CurrentScaling()


def without_keys(model, saved, folder):
    model.load_state_dict(stripped(saved))


def one_parameter_at_a_time(model, saved, folder):
    for key, value in stripped(saved).items():
        owner, _, name = key.rpartition(".")
        options = StateDictOptions(full_state_dict=True, strict=False)
        set_model_state_dict(model.get_submodule(owner), {name: value}, options=options)


def in_place_without_keys(model, saved, folder):
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(stripped(model.state_dict()), checkpoint_id=folder)


def partially(model, saved, folder):
    dcp.save(stripped(saved), checkpoint_id=folder)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state := model.state_dict(), checkpoint_id=folder, planner=planner)
    model.load_state_dict(state)


LOSSY_LOADS = [without_keys, one_parameter_at_a_time, in_place_without_keys, partially]


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
@pytest.mark.parametrize("rollback", [False, True])
@pytest.mark.parametrize("load", LOSSY_LOADS)
def test_warn_once_for_the_whole_model(load, rollback, recipe, tmp_path):
    saved = train(build(), recipe).state_dict()
    new_process()
    model = train(build(), recipe) if rollback else build()
    with fp8_warnings() as warned:
        load(model, saved, tmp_path)
        assert warned == []
        train(model, recipe)
    assert len(warned) == 1 and "Linear" in warned[0] and "without FP8 state" in warned[0]


@pytest.mark.parametrize("load", LOSSY_LOADS)
def test_are_fine_if_the_run_needs_none(load, tmp_path):
    saved, model = train(build()).state_dict(), build()
    with fp8_warnings() as warned:
        load(model, saved, tmp_path)
        bf16_pass(model)
        train(model, CURRENT)
    assert warned == []


@pytest.mark.parametrize("kind", [kind for kind in MODULES if kind.endswith(("Linear", "MLP"))])
def test_warn_for_one_key_among_many(kind):
    saved, model = train(build("Linear", kind)).state_dict(), build("Linear", kind)
    del saved["1._extra_state"]
    model.load_state_dict(saved, strict=False)
    with pytest.warns(UserWarning, match="'1' were loaded without"):
        train(model)


def test_warn_if_only_attention_needs_state():
    recipe, kinds = Float8CurrentScaling(fp8_dpa=True), ("DotProductAttention", "Linear")
    model = build(*kinds)
    model.load_state_dict(stripped(model.state_dict()), strict=False)
    with pytest.warns(UserWarning, match="DotProductAttention '0'"):
        train(model, recipe)


def test_a_rollback_can_be_made_fatal_and_stays_so():
    model = train(build())
    without_keys(model, model.state_dict(), None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", te.InexactResumeWarning)
        for _ in range(2):
            with pytest.raises(te.InexactResumeWarning):
                first_forward(model)


@pytest.mark.parametrize("state_first", [False, True])
def test_are_fine_if_the_state_is_loaded_apart(state_first):
    saved, model = train(build()).state_dict(), build()
    parts = [stripped(saved), {k: v for k, v in saved.items() if "_extra_state" in k}]
    with fp8_warnings() as warned:
        for part in reversed(parts) if state_first else parts:
            model.load_state_dict(part, strict=False)
        train(model)
    assert warned == []


def test_warn_for_other_weights_on_top_of_a_whole_checkpoint():
    saved, model = train(build()).state_dict(), build()
    new_process()
    model.load_state_dict(saved)
    without_keys(model, build().state_dict(), None)
    with pytest.warns(te.InexactResumeWarning, match="without FP8 state"):
        train(model)


def test_are_fine_for_a_module_that_had_not_run():
    saved, model = train(build(), skip=["1"]).state_dict(), build()
    with fp8_warnings() as warned:
        model.load_state_dict(saved)
        train(model)
    assert warned == []


def test_are_fine_if_calibration_finds_the_scales():
    model = build("Linear")
    with fp8_warnings() as warned:
        without_keys(model, model.state_dict(), None)
        with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=RECIPE):
            bf16_pass(model)
        train(model)
    assert warned == []


def test_warn_once_for_a_teacher_that_is_given_weights_at_every_step():
    student, teacher = build(), build()
    with fp8_warnings() as warned:
        for seed in range(3):
            teacher.load_state_dict(stripped(train(student, seeds=[seed]).state_dict()))
            first_forward(teacher)
    assert len(warned) == 1


def test_are_fine_for_a_layer_without_weights_that_a_partial_load_passes_by():
    model = train(build("Linear", "ops.Quantize", "LayerNormMLP"))
    part = {key: value for key, value in model.state_dict().items() if key.startswith("2.")}
    with fp8_warnings() as warned:
        model.load_state_dict(part, strict=False)
        train(model)
    assert warned == []


def test_a_missing_weight_is_still_an_error():
    with pytest.raises(RuntimeError, match=r'Missing key.s. in state_dict: "0.bias"\. $'):
        build("Linear").load_state_dict({"0.weight": torch.ones(16, 16)})
