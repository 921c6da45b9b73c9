"""FP8 state follows the weights that `dcp.load` writes in place."""

import copy
import enum
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.format_utils import (
    BroadcastingTorchSaveReader,
    DynamicMetaLoadPlanner,
)
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support.cpu_training import (
    RECIPE,
    assert_same,
    bf16_pass,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    train,
)
from support.ways_to_save import (
    every_form,
    resumed_values,
    state_of,
)


class Stage(enum.Enum):
    FIRST = 1


NESTINGS = {
    "flat": lambda state: state,
    "nested": lambda state: {"model": state, "step": 3},
    "copied": lambda state: {"model": {**state}},
    "merged": lambda state: {**state, "step": 3},
    "in a list": lambda state: {"parts": [state]},
    "under a number": lambda state: {"stages": {0: state}},
    "under an enum": lambda state: {"stages": {Stage.FIRST: {"model": state}}},
}


class TestLoading:
    @every_form
    @pytest.mark.parametrize("applies", [False, True])
    @pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
    def test_with_or_without_load_state_dict(self, nest, applies, form, tmp_path):
        source = train(build())
        dcp.save(nest(state_of(source, form)), checkpoint_id=tmp_path)
        expected = live_values(train(source, seeds=[3]))
        new_process()
        model = build()
        with fp8_warnings() as warned:
            dcp.load(nest(state := model.state_dict()), checkpoint_id=tmp_path)
            if applies:
                model.load_state_dict(state)
            del state
            train(model, seeds=[3])
        assert_same((live_values(model), model[0].weight), (expected, source[0].weight))
        assert warned == []

    @pytest.mark.parametrize("applies", [False, True])
    @pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
    def test_a_rollback(self, nest, applies, tmp_path):
        model = train(build())
        dcp.save(nest(model.state_dict()), checkpoint_id=tmp_path)
        expected = live_values(train(model, seeds=[3]))
        dcp.load(nest(state := model.state_dict()), checkpoint_id=tmp_path)
        if applies:
            model.load_state_dict(state)
        assert_same(live_values(train(model, seeds=[3])), expected)

    @pytest.mark.parametrize("forward", [True, False])
    def test_before_an_update_with_no_fp8_pass(self, forward, tmp_path):
        """The backward pass of a te.ops operation updates the scales in a BF16 step too."""

        def go_on(model):
            FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=forward)
            return live_values(train(model, seeds=[3]))

        source = train(build())
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        expected = go_on(source)
        new_process()
        dcp.load((model := build()).state_dict(), checkpoint_id=tmp_path)
        assert_same(go_on(model), expected)

    def test_inside_an_autocast(self, tmp_path):
        source, model = train(build()), build()
        dcp.save(source.state_dict(), checkpoint_id=tmp_path)
        with torch.no_grad(), te.autocast(recipe=RECIPE):
            dcp.load(model.state_dict(), checkpoint_id=tmp_path)
            bf16_pass(model)
        assert_same(live_values(model), live_values(source))

    def test_and_saving_again_at_once(self, tmp_path):
        source, model = train(build()), build()
        dcp.save(source.state_dict(), checkpoint_id=tmp_path / "first")
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "first")
        dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "second")
        assert_same(resumed_values(tmp_path / "second"), live_values(source))

    @pytest.mark.parametrize("is_stripped", [False, True])
    def test_under_fsdp2(self, is_stripped, tmp_path):
        def sharded():
            return fully_shard(build("Linear", "LayerNormMLP"), mesh=init_device_mesh("cpu", (2,)))

        def run(rank):
            source = train(sharded())
            dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path)
            new_process()
            state = get_model_state_dict(model := sharded())
            state = {k: v for k, v in state.items() if not (is_stripped and "_extra" in k)}
            with fp8_warnings() as warned:
                dcp.load(state, checkpoint_id=tmp_path)
                first_forward(model)
            assert len(warned) == is_stripped
            if not is_stripped:
                assert_same(live_values(model), live_values(source))

        on_ranks(2, run)

    @every_form
    def test_into_copies_of_the_weights_leaves_the_model_alone(self, form, tmp_path):
        dcp.save(state_of(train(build()), form), checkpoint_id=tmp_path)
        model = train(build(), seeds=[8])
        before, state = live_values(model), state_of(model, form)
        state = {k: v if "_extra" in k else v.clone() for k, v in state.items()}
        with fp8_warnings() as warned:
            dcp.load(state, checkpoint_id=tmp_path)
            first_forward(model)
        assert_same(live_values(model), before)
        assert warned == []

    @every_form
    def test_into_copies_under_a_number(self, form, tmp_path):
        dcp.save({0: state_of(source := train(build()), form)}, checkpoint_id=tmp_path)
        state = copy.deepcopy(state_of(model := train(build(), seeds=[8]), form))
        dcp.load({0: state}, checkpoint_id=tmp_path)
        model.load_state_dict(state)
        assert_same(live_values(model), live_values(source))

    def test_decodes_and_warns_once(self, tmp_path):
        state = state_of(train(build()), "dict")
        for key in filter(lambda key: "_extra" in key, state):
            state[key][1].update(may_differ=True, world_size=2)
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        with fp8_warnings() as warned:
            first_forward(dcp_load(build(), tmp_path))
        assert len(warned) == 1

    def test_after_a_refused_checkpoint(self, tmp_path):
        state = state_of(source := train(build("Linear")), "dict")
        dcp.save(state, checkpoint_id=tmp_path / "older")
        state["0._extra_state"][1]["scale_fwd"][0] = -1
        dcp.save(copy.deepcopy(state), checkpoint_id=tmp_path / "newest")
        state = (model := build("Linear")).state_dict()
        with pytest.raises(dcp.CheckpointException, match="Linear '0'.*negative"):
            dcp.load(state, checkpoint_id=tmp_path / "newest")
        dcp.load(state, checkpoint_id=tmp_path / "older")
        assert_same(live_values(model), live_values(source))

    def test_keeps_nothing_alive(self, tmp_path):
        dcp.save({"model": train(build()).state_dict()}, checkpoint_id=tmp_path)
        model = build()
        dcp.load(state := {"model": model.state_dict()}, checkpoint_id=tmp_path)
        references = [weakref.ref(model[0]), weakref.ref(state["model"]["0.weight"])]
        del model, state
        gc.collect()
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_a_broadcasting_reader_cannot_fill_an_empty_entry_and_that_warns(tmp_path):
    torch.save(train(build()).state_dict(), path := tmp_path / "model.pt")

    def run(rank):
        state = (model := build()).state_dict()
        reader, planner = BroadcastingTorchSaveReader(), DynamicMetaLoadPlanner()
        dcp.load(state, storage_reader=reader, planner=planner, checkpoint_id=path)
        model.load_state_dict(state)
        with pytest.warns(UserWarning, match="without FP8 state"):
            train(model)

    on_ranks(2, run)
