"""Delayed-scaling state is plain data, which DCP can load into a model that has not run."""

import contextlib
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format
from transformer_engine.pytorch._extra_state import UNSAFE_PICKLE_EXTRA_STATE_ENV
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

fp8_available, reason_for_no_fp8 = te.is_fp8_available(return_reason=True)
pytestmark = pytest.mark.skipif(not fp8_available, reason=reason_for_no_fp8)

SIZE = 64
RECIPE = DelayedScaling(amax_history_len=4)
TENSOR_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")


class TwoExperts(te.GroupedLinear):
    def __init__(self):
        super().__init__(2, SIZE, SIZE)

    def forward(self, x):
        return super().forward(x.view(-1, SIZE), [32, 32])


LAYERS = {
    "Linear": lambda: te.Linear(SIZE, SIZE),
    "LayerNormLinear": lambda: te.LayerNormLinear(SIZE, SIZE),
    "LayerNormMLP": lambda: te.LayerNormMLP(SIZE, SIZE),
    "GroupedLinear": TwoExperts,
    "TransformerLayer": lambda: te.TransformerLayer(
        SIZE, SIZE, 4, hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True
    ),
    "ops": lambda: te.ops.Sequential(te.ops.BasicLinear(SIZE, SIZE), te.ops.GELU()),
}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.delenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, raising=False)
    FP8GlobalStateManager.reset()


def build(layer="Linear", seed=0):
    torch.manual_seed(seed)
    return LAYERS[layer]()


def train(model, steps=range(3), recipe=RECIPE):
    """The output of each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    outputs = []
    for step in steps:
        torch.manual_seed(step)
        with te.autocast(recipe=recipe):
            output = model(torch.randn(32, 2, SIZE, device="cuda", requires_grad=True))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach().clone())
    return outputs


def trained(model):
    train(model)
    return model


def load(model, path, planner=None):
    state_dict = model.state_dict()
    dcp.load(state_dict, checkpoint_id=path, planner=planner)
    model.load_state_dict(state_dict)
    return model


def buffers(module):
    """Copies of a module's live scales and amax histories."""
    return {
        f"{name}_{direction}": getattr(module.fp8_meta[f"scaling_{direction}"], name).cpu().clone()
        for name in ("scale", "amax_history")
        for direction in ("fwd", "bwd")
    }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("how", ["initialize", "quantized_model_init", "autocast", "planner"])
def test_resume_is_exact(layer, how, tmp_path):
    def new_model(seed):
        FP8GlobalStateManager.reset()
        has_context = how in ("quantized_model_init", "autocast")
        with getattr(te, how)(recipe=RECIPE) if has_context else contextlib.nullcontext():
            return build(layer, seed)

    model = trained(new_model(seed=0))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    expected = train(model, range(3, 6))

    model = new_model(seed=1)
    if how == "initialize" or (how, layer) == ("autocast", "ops"):
        te.initialize_fp8_state(model, RECIPE)
    load(model, tmp_path, te.TELoadPlanner() if how == "planner" else None)
    assert_equal(train(model, range(3, 6)), expected)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("is_initialized", [False, True])
def test_rollback_to_step_0(layer, is_initialized):
    model = build(layer)
    if is_initialized:
        te.initialize_fp8_state(model, RECIPE)
    at_start = {key: value.clone() for key, value in model.state_dict().items()}
    expected = train(model)
    model.load_state_dict(at_start)
    assert_equal(train(model), expected)


@pytest.mark.parametrize("layer", ["TransformerLayer", "ops"])
def test_initialize_does_not_change_a_run(layer):
    expected = train(build(layer), range(6))
    model = build(layer)
    te.initialize_fp8_state(model, RECIPE)
    outputs = train(model, range(3))
    te.initialize_fp8_state(model, RECIPE)
    assert_equal(outputs + train(model, range(3, 6)), expected)


def test_first_autocast_decides_the_recipe():
    recipe = DelayedScaling(amax_history_len=2, fp8_format=Format.E4M3)
    expected = train(build("LayerNormMLP"), recipe=recipe)
    model = build("LayerNormMLP")
    te.initialize_fp8_state(model, RECIPE)
    assert_equal(train(model, recipe=recipe), expected)


def test_stateless_recipe_has_no_state():
    model = build()
    te.initialize_fp8_state(model, Float8CurrentScaling())
    assert model.state_dict()["_extra_state"].numel() == 0


def test_extra_state_is_a_dict_of_cpu_tensors():
    model = trained(build())
    state = model.get_extra_state()
    assert_equal({key: state[key] for key in TENSOR_KEYS}, buffers(model))
    loaded = build()
    loaded.set_extra_state(state)
    assert_equal(buffers(loaded), buffers(model))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_state_dict_holds_only_tensors(device):
    model = trained(build())
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state_dict = torch.load(file, weights_only=True)
    assert type(state_dict["_extra_state"]) is torch.Tensor
    loaded = build()
    loaded.load_state_dict({key: value.to(device) for key, value in state_dict.items()})
    assert_equal(buffers(loaded), buffers(model))


def test_copy_of_a_state_dict_can_be_loaded_into(tmp_path):
    model = trained(build())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    loaded = build()
    te.initialize_fp8_state(loaded, RECIPE)
    state_dict = {key: value.detach().clone() for key, value in loaded.state_dict().items()}
    dcp.load(state_dict, checkpoint_id=tmp_path)
    loaded.load_state_dict(state_dict)
    assert_equal(buffers(loaded), buffers(model))


def test_state_outlasts_a_pass_in_high_precision():
    model = trained(build())
    model(torch.randn(32, SIZE, device="cuda"))
    loaded = build()
    loaded.load_state_dict(model.state_dict())
    assert_equal(buffers(loaded), buffers(model))


@pytest.mark.parametrize("cause", ["damaged", "Linear"], ids=["damaged", "other_module"])
def test_bad_state_changes_nothing(cause):
    state = trained(build("Linear" if cause == "damaged" else "LayerNormMLP")).state_dict()
    state = torch.tensor(state["_extra_state"].tolist(), dtype=torch.uint8)
    if cause == "damaged":
        state[-10] ^= 1
    model = trained(build(seed=1))
    expected = buffers(model)
    with pytest.raises(RuntimeError, match=cause):
        model.set_extra_state(state)
    assert_equal(buffers(model), expected)


@pytest.mark.parametrize("old_format", ["tensor", "BytesIO"])
def test_planner_loads_old_checkpoint(old_format, tmp_path, monkeypatch):
    model = trained(build())
    old = {"recipe": RECIPE, "extra_fp8_variables": {"num_gemms": 1}, **buffers(model)}
    if old_format == "tensor":
        entry = torch.frombuffer(bytearray(pickle.dumps(old)), dtype=torch.uint8)
    else:
        entry = io.BytesIO()
        torch.save(old, entry)
    dcp.save({**model.state_dict(), "_extra_state": entry}, checkpoint_id=tmp_path)
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    assert_equal(buffers(load(build(), tmp_path, te.TELoadPlanner())), buffers(model))


def test_planner_loads_empty_state(tmp_path):
    model = build()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    expected = train(model)
    assert_equal(train(load(model, tmp_path, te.TELoadPlanner())), expected)


def test_planner_leaves_state_dict_alone_if_load_fails(tmp_path):
    dcp.save(trained(build()).state_dict(), checkpoint_id=tmp_path)
    for file in tmp_path.glob("*.distcp"):
        file.unlink()
    state_dict = build().state_dict()
    with pytest.raises(dcp.CheckpointException, match="distcp"):
        dcp.load(state_dict, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
    assert state_dict["_extra_state"].numel() == 0


def test_megatron_modules(tmp_path, monkeypatch):
    """Megatron-Core's modules have this method, and its GroupedLinear unpickles the state."""

    class Linear(te.Linear):
        sharded_state_dict = torch.nn.Module.state_dict

    class GroupedLinear(TwoExperts):
        sharded_state_dict = torch.nn.Module.state_dict

    model = trained(torch.nn.Sequential(Linear(SIZE, SIZE), GroupedLinear()))
    entry = model[1].sharded_state_dict()["_extra_state"]
    assert_equal(pickle.loads(entry.numpy().tobytes())["scale_fwd"], buffers(model[1])["scale_fwd"])

    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    loaded = torch.nn.Sequential(Linear(SIZE, SIZE), GroupedLinear())
    load(loaded, tmp_path, te.TELoadPlanner())
    assert_equal(list(map(buffers, loaded)), list(map(buffers, model)))


def test_subclass_keeps_its_own_keys():
    class Counting(te.Linear):
        count = 0

        def get_extra_state(self):
            return {"fp8": super().get_extra_state(), "count": self.count}

        def set_extra_state(self, state):
            super().set_extra_state(state["fp8"])
            self.count = state["count"]

    model = trained(Counting(SIZE, SIZE))
    model.count = 3
    loaded = Counting(SIZE, SIZE)
    loaded.load_state_dict(model.state_dict())
    assert loaded.count == 3
    assert_equal(buffers(loaded), buffers(model))
