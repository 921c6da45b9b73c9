"""A state dict that was taken earlier is saved up to date, or warns."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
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
from safetensors.torch import load_file, save_file
from test_lacking import stripped
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from ways_to_save import (
    FORMS,
    SAVES,
    every_form,
    newer_dcp,
    on_its_own_thread,
    resumed_values,
    state_of,
)


def optimize(model, seeds):
    """Train, and change the weights as well."""
    train(model, seeds=seeds)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    return model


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
        with pytest.warns(te.InexactResumeWarning, match="without FP8 state"):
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


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save])
def test_the_dict_form_is_refused_as_safetensors_with_the_fix(save, tmp_path):
    writer = newer_dcp(dcp, "HuggingFaceStorageWriter")(str(tmp_path))
    errors = (te.ExtraStateError, dcp.CheckpointException)
    with pytest.raises(errors, match=r"'\d' as safetensors.*extra_state_format"):
        save(train(build()).state_dict(), storage_writer=writer)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_that_raises_no_version_counter_is_noticed_on_another_thread(kind, tmp_path):
    def run(rank):
        model = fully_shard(build("Linear"), mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        state = {"model": model.state_dict()}
        for parameter in train(model).parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        with pytest.warns(te.InexactResumeWarning, match="before the last training step"):
            on_its_own_thread(state, tmp_path)

    newer_dcp(staging, "StagingOptions")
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
