"""Saving and loading the delayed-scaling state of modules."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Format
from transformer_engine.pytorch._extra_state import UNSAFE_PICKLE_EXTRA_STATE_ENV
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

fp8_available, reason_for_no_fp8 = te.is_fp8_available(return_reason=True)
pytestmark = pytest.mark.skipif(not fp8_available, reason=reason_for_no_fp8)

SIZE = 32
RECIPE = DelayedScaling(margin=1, amax_history_len=4, fp8_format=Format.E4M3)
MODULES: dict[str, Callable[[], torch.nn.Module]] = {
    "Linear": lambda: te.Linear(SIZE, SIZE),
    "LayerNormLinear": lambda: te.LayerNormLinear(SIZE, SIZE),
    "LayerNormMLP": lambda: te.LayerNormMLP(SIZE, SIZE),
    "GroupedLinear": lambda: te.GroupedLinear(2, SIZE, SIZE),
}


@pytest.fixture(autouse=True)
def clean_state(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.delenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, raising=False)
    yield
    FP8GlobalStateManager.reset()


def run(module: torch.nn.Module, seed: int = 0, recipe: DelayedScaling = RECIPE) -> list:
    """Outputs and input gradients of three FP8 passes."""
    torch.manual_seed(seed)
    args = [[SIZE // 2] * 2] if isinstance(module, te.GroupedLinear) else []
    results = []
    for _ in range(3):
        x = torch.randn(SIZE, SIZE, device="cuda", requires_grad=True)
        with te.autocast(recipe=recipe):
            y = module(x, *args)
        y.square().sum().backward()
        results += [y.detach(), x.grad]
    return results


def trained(name: str = "Linear") -> torch.nn.Module:
    module = MODULES[name]()
    run(module)
    return module


def buffers(module: te.Linear) -> dict[str, torch.Tensor]:
    return {
        f"{key}_{direction}": getattr(module.fp8_meta[f"scaling_{direction}"], key).cpu().clone()
        for key in ("scale", "amax_history")
        for direction in ("fwd", "bwd")
    }


def assert_equal(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def dcp_load(module: torch.nn.Module, path: Path) -> torch.nn.Module:
    state_dict = module.state_dict()
    dcp.load(state_dict, checkpoint_id=path)
    module.load_state_dict(state_dict)
    return module


def legacy_state(module: te.Linear) -> dict:
    return {"recipe": RECIPE, "extra_fp8_variables": {"num_gemms": 1}, **buffers(module)}


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def test_extra_state_is_plain_data() -> None:
    module, file = trained(), io.BytesIO()
    torch.save(module.get_extra_state(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert isinstance(state, dict)
    assert state["recipe"]["margin"] == RECIPE.margin
    new = MODULES["Linear"]()
    new.set_extra_state(state)
    assert_equal(buffers(new), buffers(module))


@pytest.mark.parametrize("name", MODULES)
def test_dcp_resumes_new_module(name: str, tmp_path: Path) -> None:
    module = trained(name)
    dcp.save(module.state_dict(), checkpoint_id=tmp_path)
    expected = run(module, seed=1)
    assert_equal(run(dcp_load(MODULES[name](), tmp_path), seed=1), expected)


def test_dcp_rolls_back_running_module(tmp_path: Path) -> None:
    module = trained()
    dcp.save(module.state_dict(), checkpoint_id=tmp_path)
    expected = run(module, seed=1)
    assert_equal(run(dcp_load(module, tmp_path), seed=1), expected)


def test_dcp_loads_checkpoint_without_fp8_state(tmp_path: Path) -> None:
    module = MODULES["Linear"]()
    dcp.save(module.state_dict(), checkpoint_id=tmp_path)
    assert_equal(dcp_load(trained(), tmp_path).weight, module.weight)


def test_dcp_resumes_operation(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    op, new = (te.ops.Sequential(te.ops.BasicLinear(SIZE, SIZE)) for _ in range(2))
    run(op)
    dcp.save(op.state_dict(), checkpoint_id=tmp_path)
    saved = pickle.loads(op[0].get_extra_state().numpy().tobytes())
    dcp_load(new, tmp_path)
    loaded = pickle.loads(new[0].get_extra_state().numpy().tobytes())
    assert_equal(loaded["forward"]["scale_fwd"], saved["forward"]["scale_fwd"])


def test_state_outlasts_high_precision_pass() -> None:
    module, new = trained(), MODULES["Linear"]()
    module(torch.randn(SIZE, SIZE, device="cuda"))
    new.load_state_dict(module.state_dict())
    assert_equal(buffers(new), buffers(module))


def test_recipe_with_function() -> None:
    recipe = DelayedScaling(amax_history_len=4, amax_compute_algo=lambda h: 2 * h.amax(dim=0))
    module, new = MODULES["Linear"](), MODULES["Linear"]()
    run(module, recipe=recipe)
    new.load_state_dict(module.state_dict())
    expected = run(module, 1, recipe)
    assert_equal(run(new, 1, recipe), expected)


def test_torch_save_and_deepcopy() -> None:
    module, new, file = trained(), MODULES["Linear"](), io.BytesIO()
    torch.save(copy.deepcopy(module.state_dict()), file)
    state_dict = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cuda")
    assert type(state_dict["_extra_state"]) is torch.Tensor
    new.load_state_dict(state_dict)
    assert_equal(buffers(new), buffers(module))


def test_safetensors() -> None:
    safetensors = pytest.importorskip("safetensors.torch")
    module, new = trained(), MODULES["Linear"]()
    new.load_state_dict(safetensors.load(safetensors.save(module.state_dict())))
    assert_equal(buffers(new), buffers(module))


def test_megatron_module_keeps_pickle() -> None:
    module = trained("GroupedLinear")
    vars(module)["sharded_state_dict"] = module.state_dict
    state = pickle.loads(module.state_dict()["_extra_state"].numpy().tobytes())
    assert state["extra_fp8_variables"]["num_gemms"] == 2
    assert_equal(state["scale_fwd"], buffers(module)["scale_fwd"])


def test_dcp_loads_legacy_pickle(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    module = trained()
    pickled = as_tensor(pickle.dumps(legacy_state(module)))
    dcp.save({**module.state_dict(), "_extra_state": pickled}, checkpoint_id=tmp_path)
    assert_equal(buffers(dcp_load(MODULES["Linear"](), tmp_path)), buffers(module))


def test_legacy_bytes_io(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    module, new, file = trained(), MODULES["Linear"](), io.BytesIO()
    torch.save(legacy_state(module), file)
    new.set_extra_state(file)
    assert_equal(buffers(new), buffers(module))


def test_invalid_state_changes_nothing() -> None:
    other, module = trained("LayerNormMLP").get_extra_state(), trained()
    expected, own = buffers(module), module.state_dict()["_extra_state"]
    newer = own.numpy().tobytes().replace(b'"version":1', b'"version":2')
    for state, message in (
        (own[:-4], "truncated"),
        (as_tensor(newer), "Unsupported version"),
        (other, "does not fit Linear"),
    ):
        with pytest.raises(RuntimeError, match=message):
            module.set_extra_state(state)
        assert_equal(buffers(module), expected)


def test_new_module_refuses_state_of_other_module() -> None:
    with pytest.raises(RuntimeError, match="does not fit Linear"):
        MODULES["Linear"]().set_extra_state(trained("LayerNormMLP").get_extra_state())
