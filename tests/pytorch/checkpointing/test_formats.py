"""The three forms of a state, and the frozen sample of each format version."""

import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    CUSTOM_RECIPE,
    DATA,
    MODULES,
    RECIPE,
    assert_same,
    build,
    dcp_load,
    first_forward,
    live_values,
    recorded_model,
    train,
)
from transformer_engine.common.recipe import DelayedScaling

OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


@pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
def test_loading_recognises_each_form(form):
    source, target = train(build()), build()
    with te.extra_state_format(form):
        state = source.state_dict()
    assert all(map(torch.is_tensor, state.values())) == (form != "dict")
    target.load_state_dict(state)
    assert_same(live_values(target), live_values(source))


def test_the_context_overrides_the_environment(monkeypatch):
    module = train(MODULES["Linear"]())
    monkeypatch.setenv("NVTE_EXTRA_STATE_FORMAT", "tensor")
    with te.extra_state_format("dict"):
        assert isinstance(module.get_extra_state(), dict)
    assert module.get_extra_state().dtype == torch.uint8


def test_an_unknown_form_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="one of dict, tensor, pickle"), te.extra_state_format("x"):
        pass
    monkeypatch.setenv("NVTE_EXTRA_STATE_FORMAT", "json")
    with pytest.raises(ValueError, match="NVTE_EXTRA_STATE_FORMAT must be one of"):
        train(MODULES["Linear"]()).state_dict()


def test_onnx_export_gets_tensors():
    with te.onnx_export(enabled=True):
        assert torch.is_tensor(train(MODULES["Linear"]()).state_dict()["_extra_state"])


def test_the_tensor_form_has_a_fixed_length_and_no_pickle():
    module = train(MODULES["DotProductAttention"](), CUSTOM_RECIPE)
    with te.extra_state_format("tensor"):
        before = module.get_extra_state()
        with torch.no_grad():
            after = train(module, CUSTOM_RECIPE).get_extra_state()
    assert before.shape == after.shape
    with pytest.raises(pickle.UnpicklingError):
        pickle.loads(after.numpy().tobytes())


def test_the_pickle_form_is_laid_out_as_earlier_releases_read_it():
    model = train(build("GroupedLinear", "ops.BasicLinear"))
    with te.extra_state_format("pickle"):
        module, op = (pickle.loads(m.get_extra_state().numpy().tobytes()) for m in model)
    assert module["recipe"] == op["forward"]["recipe"] == op["backward"]["recipe"] == RECIPE
    assert module["extra_fp8_variables"]["num_gemms"] == 4
    values = live_values(model)
    assert_same(module["amax_history_fwd"], values["0.amax_history_fwd"])
    assert_same(op["backward"]["scale_bwd"], values["1.scale_bwd"])


@pytest.mark.parametrize("sample", ["dcp", "full.pt", "resaved.pt", "tensor.pt", "pickle.pt"])
def test_format_version_1_still_loads(sample):
    folder, model = DATA / "format-1", recorded_model()
    if sample == "dcp":
        dcp_load(model, folder / sample)
    else:
        model.load_state_dict(torch.load(folder / sample, weights_only=True))
    first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
    assert_same(live_values(model), torch.load(folder / "live.pt"))


@pytest.mark.parametrize("value", [None, torch.empty(0, dtype=torch.uint8), torch.Tensor()])
@pytest.mark.parametrize("kind", ["Linear", "ops.BasicLinear"])
def test_no_state_leaves_a_module_as_it_is(kind, value):
    module = train(MODULES[kind]())
    before = live_values(module)
    module.set_extra_state(value)
    assert_same(live_values(module), before)


@pytest.mark.parametrize("sample", ["waiting.pt", "running.pt"])
def test_a_whole_model_from_release_dcp_2_opens(sample):
    model, values = torch.load(DATA / "format-1" / sample, weights_only=False)
    twin = build("Linear", "ops.BasicLinear")
    twin.load_state_dict(model.state_dict(), strict=False)
    assert_same(live_values(twin), values)
    first_forward(model)
    assert_same(live_values(model), values)
    model.load_state_dict(train(twin).state_dict(), strict=False)
    assert_same(live_values(model), live_values(twin))


@pytest.mark.parametrize("in_bytes_io", [False, True])
def test_a_pickle_that_names_a_function_loads_only_with_the_opt_in(in_bytes_io, monkeypatch):
    state, model = torch.load(DATA / "stock-2.21/delayed/full.pt"), recorded_model()
    content = {**pickle.loads(state["1._extra_state"].numpy().tobytes()), "mine": build}
    if in_bytes_io:
        torch.save(content, file := io.BytesIO())
    else:
        file = torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
    state["1._extra_state"] = file
    monkeypatch.delenv(OPT_IN, raising=False)
    with pytest.raises(te.ExtraStateError, match=OPT_IN):
        model.load_state_dict(state)
    monkeypatch.setenv(OPT_IN, "1")
    model.load_state_dict(state)
    assert_same(live_values(model), torch.load(DATA / "stock-2.21/delayed/live.pt"))


def test_the_switch_stays_on_its_thread():
    module = train(MODULES["Linear"]())
    with ThreadPoolExecutor() as pool, te.extra_state_format("tensor"):
        assert isinstance(pool.submit(module.get_extra_state).result(), dict)
        assert torch.is_tensor(module.get_extra_state())


def test_the_switch_reaches_the_thread_of_an_async_save(tmp_path):
    module = train(MODULES["Linear"]())

    class Planner(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            assert threading.current_thread() is not threading.main_thread()
            super().set_up_planner(module.state_dict(), storage_meta, is_coordinator)

    with te.extra_state_format("tensor"):
        metadata = dcp.async_save({}, checkpoint_id=tmp_path, planner=Planner()).result()
    assert metadata.state_dict_metadata["_extra_state"].properties.dtype == torch.uint8
