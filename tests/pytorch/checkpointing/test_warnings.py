"""A resume that cannot be exact says so once, and any other run says nothing."""

import io
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    bf16_pass,
    build,
    first_forward,
    fp8_warnings,
    new_process,
    on_ranks,
    step,
    train,
)
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import (
    BroadcastingTorchSaveReader,
    DynamicMetaLoadPlanner,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from transformer_engine.common.recipe import Float8CurrentScaling

CURRENT = Float8CurrentScaling()


def stripped(state):
    return {key: value for key, value in state.items() if "_extra_state" not in key}


def without_keys(model, saved, folder):
    model.load_state_dict(stripped(saved), strict=False)


def with_empty_states(model, saved, folder):
    empty = torch.empty(0, dtype=torch.uint8)
    model.load_state_dict({**dict.fromkeys(saved, empty), **stripped(saved)})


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


def without_flattening(model, saved, folder):
    dcp.save(saved, checkpoint_id=folder)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
    dcp.load(state := model.state_dict(), checkpoint_id=folder, planner=planner)
    model.load_state_dict(state)


LOSSY_LOADS = [
    without_keys,
    with_empty_states,
    one_parameter_at_a_time,
    in_place_without_keys,
    partially,
    without_flattening,
]


class TestWeightsWithoutState:
    @pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
    @pytest.mark.parametrize("rollback", [False, True])
    @pytest.mark.parametrize("load", LOSSY_LOADS)
    def test_warn_once_for_the_whole_model(self, load, rollback, recipe, tmp_path):
        saved = train(build(), recipe).state_dict()
        new_process()
        model = train(build(), recipe) if rollback else build()
        with fp8_warnings() as warned:
            load(model, saved, tmp_path)
            assert warned == []
            train(model, recipe)
        assert len(warned) == 1 and "Linear" in warned[0] and "without FP8 state" in warned[0]

    @pytest.mark.parametrize("load", LOSSY_LOADS)
    def test_are_fine_if_the_run_needs_none(self, load, tmp_path):
        saved, model = train(build()).state_dict(), build()
        with fp8_warnings() as warned:
            load(model, saved, tmp_path)
            bf16_pass(model)
            train(model, CURRENT)
        assert warned == []

    @pytest.mark.parametrize("kind", [kind for kind in MODULES if kind.endswith(("Linear", "MLP"))])
    def test_warn_for_one_key_among_many(self, kind):
        saved, model = train(build("Linear", kind)).state_dict(), build("Linear", kind)
        del saved["1._extra_state"]
        model.load_state_dict(saved, strict=False)
        with pytest.warns(te.InexactResumeWarning, match="'1' were loaded without"):
            train(model)

    def test_warn_if_only_attention_needs_state(self):
        recipe, kinds = Float8CurrentScaling(fp8_dpa=True), ("DotProductAttention", "Linear")
        model = build(*kinds)
        model.load_state_dict(stripped(model.state_dict()), strict=False)
        with pytest.warns(te.InexactResumeWarning, match="DotProductAttention '0'"):
            train(model, recipe)

    def test_warn_after_a_broadcasting_reader(self, tmp_path):
        with te.extra_state_format("tensor"):
            torch.save(train(build()).state_dict(), tmp_path / "model.pt")

        def run(rank):
            state = (model := build()).state_dict()
            reader, planner = BroadcastingTorchSaveReader(), DynamicMetaLoadPlanner()
            with fp8_warnings() as warned:
                path = tmp_path / "model.pt"
                dcp.load(state, storage_reader=reader, planner=planner, checkpoint_id=path)
                model.load_state_dict(state)
                train(model)
            return len(warned)

        assert on_ranks(2, run) == [1, 1]

    def test_can_be_made_fatal_and_stay_so(self):
        model = build()
        without_keys(model, model.state_dict(), None)
        with warnings.catch_warnings():
            warnings.simplefilter("error", te.InexactResumeWarning)
            for _ in range(2):
                with pytest.raises(te.InexactResumeWarning):
                    first_forward(model)

    @pytest.mark.parametrize("state_first", [False, True])
    def test_are_fine_if_the_state_is_loaded_apart(self, state_first):
        saved, model = train(build()).state_dict(), build()
        parts = [stripped(saved), {k: v for k, v in saved.items() if "_extra_state" in k}]
        with fp8_warnings() as warned:
            for part in reversed(parts) if state_first else parts:
                model.load_state_dict(part, strict=False)
            train(model)
        assert warned == []

    def test_are_fine_for_a_module_that_had_not_run(self):
        saved, model = train(build(), skip=["1"]).state_dict(), build()
        with fp8_warnings() as warned:
            model.load_state_dict(saved)
            train(model)
        assert warned == []

    def test_are_fine_if_calibration_finds_the_scales(self):
        model = build("Linear")
        with fp8_warnings() as warned:
            without_keys(model, model.state_dict(), None)
            with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=RECIPE):
                bf16_pass(model)
            train(model)
        assert warned == []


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


SAVES = {
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "async": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "staged by the writer": (
        lambda state, path: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(path)
        ).result()
    ),
    "torch.save": lambda state, path: torch.save(state, io.BytesIO()),
    "safetensors": lambda state, path: save_file(state, f"{path}{torch.distributed.get_rank()}"),
}


@pytest.mark.parametrize(
    "save, form",
    [(s, f) for s in SAVES for f in ("dict", "tensor") if (s, f) != ("safetensors", "dict")],
)
def test_a_save_that_keeps_one_ranks_state_warns_if_they_differ(save, form, tmp_path):
    def run(rank):
        model, counts = train(build()), []
        for evaluates in (False, True):
            with torch.set_grad_enabled(not evaluates):
                step(model, seed=rank)
            with fp8_warnings() as warned, te.extra_state_format(form):
                SAVES[save](model.state_dict(), tmp_path / str(evaluates))
            assert all("te.use_dcp_planners()" in text for text in warned)
            counts.append(len(warned))
        return counts

    quiet, after_evaluation = zip(*on_ranks(2, run))
    # DCP shows the dict form only to the rank that writes it.
    assert quiet == (0, 0) and max(after_evaluation) == 1


class TestScalesThatStopUpdating:
    @pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP", "GroupedLinear"])
    def test_warn_at_the_save(self, kind):
        model = build(kind, kind)
        for recipe in (RECIPE, CURRENT, RECIPE):
            train(model, recipe)
        with fp8_warnings() as warned:
            model.state_dict()
        assert len(warned) == 1 and "stop being updated" in warned[0]

    def test_warn_before_the_return_if_the_resume_could_not_tell(self):
        model = train(train(build("Linear", "Linear")), CURRENT, skip=["1"])
        with pytest.warns(te.InexactResumeWarning, match="stop being updated"):
            model.state_dict()

    @pytest.mark.parametrize("recipes", [(RECIPE, CURRENT), (CURRENT, RECIPE)])
    def test_are_not_a_single_change_of_recipe(self, recipes):
        model = train(train(build(), recipes[0]), recipes[1])
        with fp8_warnings() as warned:
            model.state_dict()
        assert warned == []
