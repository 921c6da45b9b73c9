"""State from earlier releases loads without running its pickle.

The layouts are reconstructed from each release's source.
"""

import io
import os
import pickle
import sys
import time
import types
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Float8CurrentScaling, Format

from support.cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    TENSOR_KEYS,
    assert_same,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    train,
)
from support.stock_pickles import RECORDED_RECIPE, as_tensor, old_recipe, pickled, recorded, resume

OPT_IN = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
EXTRA = {"fp8_checkpoint": True, "num_gemms": 2, "fp8_max_fwd": 448, "fp8_max_bwd": 57344}


def saved(content):
    file = io.BytesIO()
    torch.save(content, file)
    return file


def from_gpu(serialize, content):
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:7"):
        return serialize(content)


def with_scale_inv(tensors):
    inverses = {k.replace("scale", "scale_inv"): 1 / v for k, v in tensors.items() if "scale" in k}
    return {**tensors, **inverses, "extra_fp8_variables": EXTRA}


def op_part(keys, column=slice(None), **more):
    tensors = {key: value[..., column].clone() for key, value in recorded("op", keys).items()}
    return {**tensors, "extra_fp8_variables": {}, **more}


FWD, BWD = TENSOR_KEYS[:2], TENSOR_KEYS[2:]
MODULE_LAYOUTS = {
    "1.0": lambda: from_gpu(
        saved,
        {
            **with_scale_inv(recorded("mlp")),
            "global_fp8_buffer": {"FWD_AMAX_1": [torch.zeros(6)] * 3},
            "global_fp8_state": {"FP8_AUTOCAST_COUNTER": 5, "buffer_delete_key_fwd": None},
        },
    ),
    "1.13": lambda: from_gpu(saved, with_scale_inv(recorded("mlp"))),
    "1.13 in ONNX mode": lambda: from_gpu(pickled, with_scale_inv(recorded("mlp"))),
    "2.0": lambda: pickled(
        {"recipe": old_recipe(interval=-1), **recorded("mlp"), "extra_fp8_variables": EXTRA}
    ),
    "2.3 and 2.8": lambda: pickled(
        {"recipe": old_recipe(), **recorded("mlp"), "extra_fp8_variables": EXTRA}
    ),
}
OP_LAYOUTS = {
    "1.13": lambda: {
        "input": with_scale_inv(op_part(FWD, slice(0, 1))),
        "param": with_scale_inv(op_part(FWD, slice(1, 2))),
        "grad_output": with_scale_inv(op_part(BWD)),
    },
    "2.0": lambda: {"forward": op_part(FWD), "backward": op_part(BWD)},
    "2.3 and 2.8": lambda: {
        "forward": op_part(FWD, recipe=old_recipe()),
        "backward": op_part(BWD, recipe=old_recipe()),
    },
}


@pytest.mark.parametrize("release", MODULE_LAYOUTS)
def test_a_modules_layout(release):
    assert_same(resume(MODULES["LayerNormMLP"](), MODULE_LAYOUTS[release]()), recorded("mlp"))


@pytest.mark.parametrize("release", OP_LAYOUTS)
def test_an_operations_layout(release):
    state = pickled(OP_LAYOUTS[release]())
    assert_same(resume(MODULES["ops.BasicLinear"](), state), recorded("op"))


def test_another_modules_old_state_is_refused():
    with pytest.raises(te.ExtraStateError, match="has the slots"):
        MODULES["Linear"]().set_extra_state(MODULE_LAYOUTS["1.13"]())


def test_attention_under_current_scaling():
    recipe = Float8CurrentScaling(fp8_dpa=True)
    source, target = (MODULES["DotProductAttention"]() for _ in range(2))
    values, meta = live_values(train(source, recipe)), source.fp8_meta
    extra = {"local_recipes": meta["local_recipes"]}
    with fp8_warnings() as warned:
        state = pickled({"recipe": meta["recipe"], **values, "extra_fp8_variables": extra})
        target.set_extra_state(state)
        first_forward(target, recipe)
    assert warned == []
    assert_same(live_values(target), values)


def test_an_enum_pickled_by_name():
    by_name = lambda self, protocol: (getattr, (Format, self.name))  # noqa: E731
    with mock.patch.object(Format, "__reduce_ex__", by_name):
        state = MODULE_LAYOUTS["2.0"]()
    assert b"getattr" in state.numpy().tobytes()
    assert_same(resume(MODULES["LayerNormMLP"](), state), recorded("mlp"))


@pytest.mark.parametrize("serialize", [pickled, saved])
@pytest.mark.parametrize(
    "content", [None, {}, {"recipe": Float8CurrentScaling(), "extra_fp8_variables": EXTRA}]
)
def test_stateless_pickles_are_ignored(content, serialize):
    module = MODULES["Linear"]()
    module.set_extra_state(serialize(content))
    assert live_values(module) == {}


def test_a_stateless_custom_recipe_needs_no_opt_in():
    module = MODULES["Linear"]()
    module.set_extra_state(pickled({"recipe": CUSTOM_RECIPE, "extra_fp8_variables": EXTRA}))
    assert live_values(module) == {}


def test_a_function_in_the_recipe_needs_the_opt_in(monkeypatch):
    content = {"recipe": CUSTOM_RECIPE, **recorded("mlp"), "extra_fp8_variables": EXTRA}
    state, module = from_gpu(pickled, content), MODULES["LayerNormMLP"]()
    with pytest.raises(te.ExtraStateError, match=f"cpu_training.delayed_request'.*{OPT_IN}"):
        module.set_extra_state(state)
    monkeypatch.setenv(OPT_IN, "1")
    module.set_extra_state(state)
    assert_same(module.get_extra_state()["scale_fwd"], content["scale_fwd"])


class Call:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("serialize", [pickled, saved])
def test_no_pickle_is_run(serialize, nested, tmp_path):
    payload = Call(os.mkdir, str(tmp_path / "ran"))
    if nested:
        payload = Call(torch.storage._load_from_bytes, pickle.dumps(payload, protocol=2))
    with pytest.raises(te.ExtraStateError, match="damaged" if nested else f"global .*{OPT_IN}"):
        MODULES["Linear"]().set_extra_state(serialize({"scale_fwd": payload}))
    assert not (tmp_path / "ran").exists()


def test_no_module_is_imported(monkeypatch):
    trap = types.ModuleType("trap")
    trap.__getattr__ = lambda name: pytest.fail("looked up")
    monkeypatch.setitem(sys.modules, "trap", trap)
    with pytest.raises(te.ExtraStateError, match="'trap.function'"):
        MODULES["Linear"]().set_extra_state(as_tensor(b"\x80\x02ctrap\nfunction\n."))


def zip_bomb():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(2**24))
    return file


def tensor_of_shape(shape, strides, offset=0):
    storage = torch.ones(3).storage()
    tensor = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})
    return pickled({"scale_fwd": torch.ones(3), "amax_history_fwd": tensor})


HOSTILE = {
    "huge view": lambda: tensor_of_shape((2**35, 3), (0, 1)),
    "outside its storage": lambda: tensor_of_shape((2, 3), (3, 1)),
    "negative offset": lambda: tensor_of_shape((1, 3), (3, 1), -5),
    "huge bytes": lambda: as_tensor(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")),
    "huge memo": lambda: as_tensor(b"\x80\x04]r\xff\xff\xff\x7f."),
    "key with 2**99 leaves": lambda: as_tensor(
        b"\x80\x04}(" + b"(" * 99 + b"Nq\x00" + b"h\x00tq\x00" * 99 + b"Nu\x8c\x09scale_fwd."
    ),
    "stray stop": lambda: as_tensor(b"\x80\x04}." + pickle.dumps(recorded("mlp"))),
    "endless": lambda: as_tensor(b"\x80\x04" + b"N" * 10**6),
    "zip bomb": zip_bomb,
    "not a zip": lambda: io.BytesIO(b"not a zip file"),
    "recipe without scales": lambda: pickled({"recipe": old_recipe(), "extra_fp8_variables": {}}),
    "a tensor in place of a mode": lambda: pickled({"forward": torch.ones(2)}),
    "recipe is a number": lambda: pickled({"recipe": 1, **recorded("mlp")}),
}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_input_is_refused_quickly(name):
    state, started = HOSTILE[name](), time.monotonic()
    with pytest.raises(te.ExtraStateError):
        MODULES["Linear"]().set_extra_state(state)
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("through_dcp", [False, True])
def test_attention_from_1_6_and_1_7(through_dcp, tmp_path):
    def model():
        return torch.nn.ModuleDict({"core_attention": MODULES["DotProductAttention"]()})

    values = live_values(train(model()["core_attention"], RECORDED_RECIPE))
    state = {"core_attention.fused_attention._extra_state": saved(with_scale_inv(values))}
    target = model()
    if through_dcp:
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        dcp_load(target, tmp_path)
    else:
        target.load_state_dict(state)
    first_forward(target, RECORDED_RECIPE)
    assert_same(live_values(target["core_attention"]), values)


def test_layers_that_had_no_key_up_to_1_12_load_strictly_and_quietly():
    def model():
        norms = te.LayerNorm(16, device="cpu"), te.RMSNorm(16, device="cpu")
        return torch.nn.Sequential(MODULES["Linear"](), *norms, MODULES["DotProductAttention"]())

    state = train(model()).state_dict()
    state = {k: v for k, v in state.items() if "_extra_state" not in k or k.startswith("0.")}
    with fp8_warnings() as warned:
        (target := model()).load_state_dict(state)
        train(target)
    assert warned == [] and len(state) == 6
