"""A state dict that was taken earlier is saved up to date, or warns."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from support.cpu_training import (
    assert_same,
    build,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    picklable_linear,
    step,
    through_a_file,
    train,
)
from support.ways_to_save import (
    FORMS,
    SAVES,
    every_form,
    needs_safetensors_writer,
    on_its_own_thread,
    resumed_values,
    state_of,
    stripped,
)


def optimize(model, seeds):
    """Train, and change the weights as well."""
    train(model, seeds=seeds)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    return model


class TestOneStateDict:
    @pytest.mark.parametrize("seed", range(12))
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
    def test_with_torch_save(self, form, tmp_path):
        cached = state_of(model := train(build()), form)
        before = live_values(model)
        best = {key: value if "_extra" in key else value.clone() for key, value in cached.items()}
        optimize(model, seeds=[4])
        with fp8_warnings() as warned:
            torch.save({"models": [cached]}, tmp_path / "last")
            torch.save(best, tmp_path / "best")
        assert warned == []
        (twin := build()).load_state_dict(torch.load(tmp_path / "last")["models"][0])
        assert_same(live_values(twin), live_values(model))
        twin.load_state_dict(torch.load(tmp_path / "best"))
        assert_same(live_values(twin), before)

    @pytest.mark.parametrize("use", [save_file, copy.deepcopy, pickle.dumps])
    def test_warns_where_the_save_cannot_be_seen(self, use, tmp_path):
        cached, counts = (model := train(build())).state_dict(), []
        for seeds in ([], [4]):
            with fp8_warnings() as warned:
                optimize(model, seeds)
                use(cached, tmp_path / "file") if use is save_file else use(cached)
            counts.append(sum("before the last training step" in text for text in warned))
        assert counts == [0, 1]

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
    def test_is_renewed_before_a_stager_takes_it_to_its_thread(self, form, tmp_path):
        state = {"model": state_of(model := train(build()), form)}
        optimize(model, seeds=[4])
        on_its_own_thread(state, tmp_path)
        assert_same(resumed_values(tmp_path), live_values(model))

    @every_form
    @pytest.mark.parametrize("has_stepped", [False, True])
    def test_is_never_renewed_on_a_thread_of_the_users(self, has_stepped, form, tmp_path):
        model = train(build())
        state, expected = {"model": state_of(model, form)}, live_values(model)
        # That thread may begin after the next step has, but not after its optimizer.
        (optimize if has_stepped else train)(model, seeds=[4])
        with fp8_warnings() as warned, ThreadPoolExecutor() as pool:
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
        with fp8_warnings() as warned, ThreadPoolExecutor() as pool:
            train(model, seeds=[5])
            pool.submit(dcp.save, {"model": cached}, checkpoint_id=tmp_path).result()
        assert warned == []
        assert_same(resumed_values(tmp_path), expected)


def picklable():
    return torch.nn.Sequential(picklable_linear(), *build("ops.BasicLinear"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
class TestACopyOfAModelThatWasLoadedInPlace:
    @every_form
    def test_has_the_state(self, form, duplicate, tmp_path):
        dcp.save(state_of(source := train(picklable()), form), checkpoint_id=tmp_path)
        expected = live_values(train(source, seeds=[3]))
        new_process()
        with fp8_warnings() as warned:
            dcp.load((model := picklable()).state_dict(), checkpoint_id=tmp_path)
            twin = train(duplicate(model), seeds=[3])
        assert_same((live_values(twin), twin[0].weight), (expected, source[0].weight))
        assert warned == []

    def test_warns_if_only_the_weights_came(self, duplicate, tmp_path):
        dcp.save(train(picklable()).state_dict(), checkpoint_id=tmp_path)
        new_process()
        dcp.load(stripped((model := picklable()).state_dict()), checkpoint_id=tmp_path)
        with pytest.warns(UserWarning, match="without FP8 state"):
            train(duplicate(model))


def test_a_run_that_loads_nothing_is_quiet(tmp_path):
    model = torch.nn.Sequential(*build(), torch.nn.Linear(2, 2))
    with fp8_warnings() as warned:
        state = model.state_dict()
        for seed in range(3):
            for parameter in model.parameters():
                torch.nn.init.normal_(parameter)
            step(model, seed=seed)
            dcp.save(state, checkpoint_id=tmp_path / str(seed))
            model.load_state_dict({"7.bias": torch.ones(2)}, strict=False)
            stripped(model.state_dict())
    assert warned == []


@every_form
@pytest.mark.parametrize("save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
@needs_safetensors_writer
def test_dcp_writes_every_form_as_safetensors(save, form, tmp_path):
    source, target = train(build()), build()
    save(state_of(source, form), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    dcp.load(target.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert_same(live_values(target), live_values(source))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_that_raises_no_version_counter_is_noticed(kind):
    def run(rank):
        model = fully_shard(build("Linear"), mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        state = {"model": model.state_dict()}
        for parameter in train(model).parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        with pytest.warns(te.InexactResumeWarning, match="before the last training step"):
            copy.deepcopy(state)

    on_ranks(1, run)


def test_counting_steps_does_not_make_a_compiled_optimizer_compile_again():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, graphs = torch.ones(2), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(torch.optim.SGD([weight], lr=1).step, backend=backend)
    counts = [compiled() or len(graphs) for _ in range(6)]
    assert counts[1] == counts[-1] > 0 and weight.tolist() == [-5, -5]
