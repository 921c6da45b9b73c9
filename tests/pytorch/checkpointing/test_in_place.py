"""FP8 state follows the weights of a state dict: DCP loads it in place, and saves it up to date."""

import copy
import enum
import gc
import io
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    DATA,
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
    recorded_model,
    train,
)
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformer_engine.common.recipe import DelayedScaling

FORMS = ["dict", "tensor", "pickle"]
every_form = pytest.mark.parametrize("form", FORMS)


def newer_dcp(module, name):
    if not hasattr(module, name):
        pytest.skip(f"torch {torch.__version__} has no {name}")
    return getattr(module, name)


def on_its_own_thread(state, folder):
    options = newer_dcp(staging, "StagingOptions")(False, False, True, False)
    stager = staging.DefaultStager(options)
    dcp.async_save(state, checkpoint_id=folder, async_stager=stager).upload_completion.result()


SAVES = {
    "sync": lambda state, folder: dcp.save(state, checkpoint_id=folder),
    "async": lambda state, folder: dcp.async_save(state, checkpoint_id=folder).result(),
    "staged by the writer": (
        lambda state, folder: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(folder)
        ).result()
    ),
}


def state_of(model, form):
    with te.extra_state_format(form):
        return model.state_dict()


def optimize(model, seeds):
    """Train, and change the weights as well."""
    train(model, seeds=seeds)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    return model


def resumed_values(folder):
    new_process()
    with fp8_warnings() as warned:
        first_forward(model := dcp_load(build(), folder))
    assert warned == []
    return live_values(model)


class TestTheDefaultPlanner:
    def test_loads_a_real_checkpoint_from_stock(self):
        folder, model = DATA / "stock-2.21/delayed", recorded_model()
        with fp8_warnings() as warned:
            dcp_load(model, folder / "dcp")
            first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
        assert_same(live_values(model), torch.load(folder / "live.pt"))
        assert warned == []

    @every_form
    @pytest.mark.parametrize("save", [*SAVES.values(), on_its_own_thread], ids=[*SAVES, "thread"])
    def test_loads_each_form_after_each_kind_of_save(self, save, form, tmp_path):
        model = train(build())
        save({"model": state_of(model, form)}, tmp_path)
        assert_same(resumed_values(tmp_path), live_values(model))
        assert all(b"checkpointing" not in file.read_bytes() for file in tmp_path.glob("*.distcp"))

    @pytest.mark.parametrize("saved", FORMS)
    @pytest.mark.parametrize("offered", ["tensor", "pickle"])
    def test_loads_into_a_tensor_of_another_size(self, offered, saved, tmp_path):
        source, target = train(build()), train(build(), seeds=[8])
        dcp.save(state_of(source, saved), checkpoint_id=tmp_path)
        state = copy.deepcopy(state_of(target, offered))
        dcp.load(state, checkpoint_id=tmp_path)
        target.load_state_dict(state)
        assert_same(live_values(target), live_values(source))

    def test_is_the_only_caller_that_sees_another_size(self):
        value = state_of(train(build("Linear")), "tensor")["0._extra_state"]
        assert value.size() == value.shape == torch.Size([value.numel()])
        assert type(value.size()) is torch.Size and value.size(0) == len(value)

    def test_a_file_holds_a_plain_tensor(self):
        torch.save(state_of(train(build("Linear")), "tensor"), file := io.BytesIO())
        file.seek(0)
        assert type(torch.load(file, weights_only=True)["0._extra_state"]) is torch.Tensor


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

    @pytest.mark.parametrize("stripped", [False, True])
    def test_under_fsdp2(self, stripped, tmp_path):
        def sharded():
            return fully_shard(build("Linear", "LayerNormMLP"), mesh=init_device_mesh("cpu", (2,)))

        def run(rank):
            source = train(sharded())
            dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path)
            new_process()
            state = get_model_state_dict(model := sharded())
            state = {k: v for k, v in state.items() if not (stripped and "_extra" in k)}
            with fp8_warnings() as warned:
                dcp.load(state, checkpoint_id=tmp_path)
                first_forward(model)
            assert len(warned) == stripped
            if not stripped:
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

    def test_into_copies_under_a_number_warns(self, tmp_path):
        dcp.save({0: train(build()).state_dict()}, checkpoint_id=tmp_path)
        state = train(build()).state_dict()
        state = {k: v if "_extra" in k else v.clone() for k, v in state.items()}
        with pytest.warns(te.InexactResumeWarning, match="no string"):
            dcp.load({0: state}, checkpoint_id=tmp_path)

    def test_decodes_and_warns_once(self, tmp_path):
        state = train(build()).state_dict()
        for key in filter(lambda key: "_extra" in key, state):
            state[key][1].update(may_differ=True, world_size=2)
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        with fp8_warnings() as warned:
            first_forward(dcp_load(build(), tmp_path))
        assert len(warned) == 1

    def test_a_refused_state_is_refused_at_every_pass(self, tmp_path):
        state = train(build("Linear")).state_dict()
        state["0._extra_state"][1]["scale_fwd"][0] = -1
        dcp.save(state, checkpoint_id=tmp_path)
        model = build("Linear")
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        for _ in range(2):
            with pytest.raises(te.ExtraStateError, match="Linear '0'.*negative"):
                first_forward(model)

    def test_keeps_nothing_alive(self, tmp_path):
        dcp.save({"model": train(build()).state_dict()}, checkpoint_id=tmp_path)
        model = build()
        dcp.load(state := {"model": model.state_dict()}, checkpoint_id=tmp_path)
        references = [weakref.ref(model[0]), weakref.ref(state["model"]["0.weight"])]
        del model, state
        gc.collect()
        gc.collect()
        assert [reference() for reference in references] == [None, None]


class TestOneStateDict:
    @pytest.mark.parametrize("seed", range(24))
    def test_for_every_save_and_load(self, seed, tmp_path):
        rng, model, expected = random.Random(seed), build(), {}
        if seed % 2:
            train(model)
        form = rng.choice(FORMS)
        cached = {"model": state_of(model, form)}
        with fp8_warnings() as warned:
            for number in range(6):
                optimize(model, seeds=[number])
                if expected and rng.random() < 0.4:
                    folder = rng.choice([*expected])
                    dcp.load(cached, checkpoint_id=folder)
                    if rng.random() < 0.5:
                        model.load_state_dict(cached["model"])
                    first_forward(model)
                    assert_same(live_values(model), expected[folder])
                else:
                    rng.choice([*SAVES.values()])(cached, folder := tmp_path / str(number))
                    expected[folder] = live_values(model)
        assert warned == []
        for folder, values in expected.items():
            assert_same(resumed_values(folder), values)

    @pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
    def test_after_it_has_received_the_dict_form(self, save, tmp_path):
        dcp.save({"model": train(build()).state_dict()}, checkpoint_id=tmp_path / "first")
        new_process()
        cached = {"model": (model := build()).state_dict()}
        dcp.load(cached, checkpoint_id=tmp_path / "first")
        optimize(model, seeds=[3])
        save(cached, tmp_path / "second")
        assert_same(resumed_values(tmp_path / "second"), live_values(model))

    @every_form
    def test_with_torch_save_and_safetensors(self, form, tmp_path):
        model = train(build())
        for save, load in [(torch.save, torch.load), (save_file, load_file)][
            : 1 + (form != "dict")
        ]:
            cached = state_of(model, form)
            optimize(model, seeds=[4])
            save(cached, tmp_path / "file")
            (twin := build()).load_state_dict(load(tmp_path / "file"))
            assert_same(live_values(twin), live_values(model))

    @every_form
    def test_still_rolls_back_to_the_moment_it_was_taken(self, form):
        model = train(build())
        saved, expected = state_of(model, form), live_values(model)
        optimize(model, seeds=[4])
        assert all(
            value.size() == value.shape for value in saved.values() if torch.is_tensor(value)
        )
        model.load_state_dict(saved)
        assert_same(live_values(model), expected)

    @every_form
    def test_with_copies_of_the_weights_stays_as_it_was(self, form, tmp_path):
        model = train(build())
        state, expected = state_of(model, form), live_values(model)
        best = {key: value if "_extra" in key else value.clone() for key, value in state.items()}
        optimize(model, seeds=[4])
        with fp8_warnings() as warned:
            dcp.save({"model": best}, checkpoint_id=tmp_path)
        assert warned == []
        assert_same(resumed_values(tmp_path), expected)

    def test_with_offloaded_weights_stays_as_it_was(self, tmp_path):
        model = train(build())
        state = copy.deepcopy(
            get_model_state_dict(model, options=StateDictOptions(cpu_offload=True))
        )
        expected = live_values(model)
        optimize(model, seeds=[4])
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        assert_same(resumed_values(tmp_path), expected)

    @every_form
    @pytest.mark.parametrize("has_stepped", [False, True])
    @pytest.mark.parametrize("by_dcp", [False, True])
    def test_is_never_renewed_on_another_thread(self, by_dcp, has_stepped, form, tmp_path):
        model = train(build())
        state, expected = {"model": state_of(model, form)}, live_values(model)
        # A stager may begin after the next step has, but not after its optimizer.
        (optimize if has_stepped else train)(model, seeds=[4])
        with fp8_warnings() as warned, ThreadPoolExecutor() as pool:
            if by_dcp:
                on_its_own_thread(state, tmp_path)
            else:
                pool.submit(dcp.save, state, checkpoint_id=tmp_path).result()
        assert len(warned) == has_stepped
        assert_same(resumed_values(tmp_path), expected)

    def test_a_copy_from_a_newer_entry_is_no_load(self, tmp_path):
        model = train(build())
        cached = state_of(model, "tensor")
        optimize(model, seeds=[4])
        for key, value in state_of(model, "tensor").items():
            if "_extra" in key:
                cached[key].copy_(value)
        expected = live_values(model)
        with fp8_warnings() as warned:
            train(model, seeds=[5])
            on_its_own_thread({"model": cached}, tmp_path)
        assert warned == []
        assert_same(resumed_values(tmp_path), expected)


class TestSafetensorsThroughDcp:
    @pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
    def test_the_dict_form_is_refused_with_the_fix(self, save, tmp_path):
        writer = newer_dcp(dcp, "HuggingFaceStorageWriter")(str(tmp_path))
        errors = (te.ExtraStateError, dcp.CheckpointException)
        with pytest.raises(errors, match=r"'\d' as safetensors.*extra_state_format"):
            save(train(build()).state_dict(), storage_writer=writer)

    @pytest.mark.parametrize("stateful", [False, True])
    def test_the_tensor_form_loads_in_place(self, stateful, tmp_path):
        source, target = train(build()), build()
        writer = newer_dcp(dcp, "HuggingFaceStorageWriter")(str(tmp_path))
        dcp.save({"m": source if stateful else state_of(source, "tensor")}, storage_writer=writer)
        assert_same(load_file(*tmp_path.glob("*.safetensors"))["m.0.weight"], source[0].weight)
        reader = dcp.HuggingFaceStorageReader(str(tmp_path))
        dcp.load({"m": target.state_dict()}, storage_reader=reader)
        first_forward(target)
        assert_same(live_values(target), live_values(source))
