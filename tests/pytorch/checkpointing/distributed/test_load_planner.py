"""DCP loads any form, or none, into a model in any condition."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te

from support.cpu_training import (
    assert_same,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    train,
)
from support.ways_to_save import load_and_warn, save


@pytest.mark.parametrize("planner", [lambda: None, te.TELoadPlanner], ids=["default", "ours"])
@pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
@pytest.mark.parametrize("offered", ["dict", "tensor", "pickle", "fresh"])
def test_any_form_under_any_nesting(form, offered, planner, tmp_path):
    class Wrapper:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"parts": [{"a": self.model.state_dict()}], "step": 3}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["parts"][0]["a"])

    source = train(build())
    expected = live_values(source)
    with te.extra_state_format(form):
        dcp.save({"app": Wrapper(source)}, checkpoint_id=tmp_path)
    target = build() if offered == "fresh" else train(build(), seeds=[8])
    with te.extra_state_format("dict" if offered == "fresh" else offered):
        dcp.load({"app": Wrapper(target)}, checkpoint_id=tmp_path, planner=planner())
    assert_same(live_values(target), expected)


def test_weights_of_plain_linears_warn_once_if_they_need_state(tmp_path):
    source = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    save(source, tmp_path)
    target = build("Linear", "Linear")
    assert load_and_warn(target, tmp_path) == ({}, [])
    assert torch.equal(target[1].weight, source[1].weight)
    with fp8_warnings() as warned:
        train(target)
    assert len(warned) == 1 and "Linear '0' were loaded without FP8 state" in warned[0]


def test_a_model_keeps_its_state_if_the_checkpoint_has_no_keys(tmp_path):
    state = {key: value for key, value in build().state_dict().items() if "_extra" not in key}
    dcp.save({"model": state}, checkpoint_id=tmp_path)
    model = train(build())
    before = live_values(model)
    with fp8_warnings() as warned:
        first_forward(dcp_load(model, tmp_path))
    assert_same(live_values(model), before)
    assert len(warned) == 1 and "not an exact resume" in warned[0]


@pytest.mark.parametrize("form", ["dict", "tensor"])
def test_a_read_that_fails_leaves_the_states_as_they_were(form, tmp_path):
    save(train(build()), tmp_path)
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-2000])
    model = train(build(), seeds=[7])
    expected = live_values(model)
    with te.extra_state_format(form):
        state = {"model": model.state_dict()}
    with pytest.raises(dcp.CheckpointException):
        dcp.load(state, checkpoint_id=tmp_path)
    twin = build()
    twin.load_state_dict(state["model"])
    assert_same(live_values(twin), expected)


def test_a_missing_weight_is_still_an_error_unless_allowed(tmp_path):
    save(train(build("Linear")), tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key.*1.weight"):
        dcp_load(build("Linear", "Linear"), tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    values, _ = load_and_warn(build("Linear", "Linear"), tmp_path, planner)
    assert "0.scale_fwd" in values


def test_a_tensor_that_is_no_state_is_refused(tmp_path):
    state = {**build("Linear").state_dict(), "0._extra_state": torch.ones(3).long()}
    dcp.save({"model": state}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="'model.0._extra_state'.*torch.uint8"):
        dcp_load(build("Linear"), tmp_path)


def test_another_librarys_bytes_must_be_in_the_checkpoint(tmp_path):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    state = {"a._extra_state": torch.zeros(3, dtype=torch.uint8)}
    with pytest.raises(dcp.CheckpointException, match="Missing key.*a._extra_state"):
        dcp.load(state, checkpoint_id=tmp_path)


def test_another_librarys_state_passes_untouched(tmp_path):
    saved = {"a._extra_state": torch.tensor([1, 2, 3], dtype=torch.uint8), "b._extra_state": (1, 2)}
    dcp.save({"model": train(build()).state_dict(), **saved}, checkpoint_id=tmp_path)
    loaded = {"a._extra_state": torch.zeros(3, dtype=torch.uint8), "b._extra_state": None}
    dcp.load(state := {"model": build().state_dict(), **loaded}, checkpoint_id=tmp_path)
    assert state["a._extra_state"].tolist() == [1, 2, 3] and state["b._extra_state"] == (1, 2)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"a._extra_state": torch.zeros(2, dtype=torch.uint8)}, checkpoint_id=tmp_path)
