"""The three forms of a state, and the switch between them."""

import pickle
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformer_engine.pytorch as te

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    assert_same,
    bf16_pass,
    build,
    first_forward,
    live_values,
    train,
)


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


def test_the_switch_stays_on_its_thread():
    module = train(MODULES["Linear"]())
    with ThreadPoolExecutor() as pool, te.extra_state_format("tensor"):
        assert isinstance(pool.submit(module.get_extra_state).result(), dict)
        assert torch.is_tensor(module.get_extra_state())


def test_a_module_of_megatrons_gives_the_pickle_form():
    class Megatrons(te.GroupedLinear):
        def sharded_state_dict(self):
            return self.state_dict()

    bf16_pass(module := train(Megatrons(2, 16, 16, device="cpu")))
    for value in (module.get_extra_state(), module.sharded_state_dict()["_extra_state"]):
        assert pickle.loads(value.numpy().tobytes())["recipe"] == RECIPE
    assert module.fp8_meta["fp8_checkpoint"]


@pytest.mark.parametrize("form", ["tensor", "pickle"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_bytes_that_an_export_has_cast_still_load(dtype, form):
    source, target = train(MODULES["Linear"]()), MODULES["Linear"]()
    with te.extra_state_format(form):
        target.load_state_dict({key: v.to(dtype) for key, v in source.state_dict().items()})
    assert_same(live_values(target), live_values(source))


def test_our_own_pickle_of_a_custom_recipe_needs_no_opt_in():
    source, target = train(MODULES["Linear"](), CUSTOM_RECIPE), MODULES["Linear"]()
    with te.extra_state_format("pickle"):
        target.set_extra_state(source.get_extra_state())
    first_forward(target, CUSTOM_RECIPE)
    assert_same(live_values(target), live_values(source))


@pytest.mark.parametrize(
    "shape", [b"[1099511627776,3]", b"[-1,3]", b"[4,-3]", b"[4.0,3]", b"[[0],99999999999999]"]
)
def test_a_header_that_lies_about_a_shape_is_refused_at_once(shape):
    with te.extra_state_format("tensor"):
        data = train(MODULES["Linear"]()).get_extra_state().numpy().tobytes()
    data = data[:-4].replace(b"[4,3]", shape)
    data += zlib.crc32(data).to_bytes(4, "little")
    started = time.monotonic()
    with pytest.raises(te.ExtraStateError, match="damaged"):
        MODULES["Linear"]().set_extra_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    assert time.monotonic() - started < 5


@pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "source, target",
    [
        (MODULES["LayerNormMLP"], MODULES["Linear"]),
        (MODULES["Linear"], MODULES["ops.BasicLinear"]),
        (lambda: te.GroupedLinear(2, 16, 16, device="cpu"), MODULES["LayerNormMLP"]),
        (lambda: te.GroupedLinear(3, 16, 16, device="cpu"), MODULES["GroupedLinear"]),
    ],
)
def test_another_modules_state_is_refused(source, target, trained, form):
    with te.extra_state_format(form):
        state = train(source()).get_extra_state()
    with pytest.raises(te.ExtraStateError, match="was saved by a|has the slots"):
        (train(target()) if trained else target()).set_extra_state(state)
