"""Pickled extra state loads without the unsafe opt-in, and cannot run code."""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format
from transformer_engine.pytorch._extra_state import UNSAFE_PICKLE_EXTRA_STATE_ENV
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

fp8_available, reason_for_no_fp8 = te.is_fp8_available(return_reason=True)
pytestmark = pytest.mark.skipif(not fp8_available, reason=reason_for_no_fp8)

SIZE = 32
RECIPE = DelayedScaling(margin=1, amax_history_len=4, fp8_format=Format.E4M3)
MODULES: dict[str, Callable[[], torch.nn.Module]] = {
    "Linear": lambda: te.Linear(SIZE, SIZE),
    "LayerNormMLP": lambda: te.LayerNormMLP(SIZE, SIZE),
    "ops.BasicLinear": lambda: te.ops.BasicLinear(SIZE, SIZE),
}


@pytest.fixture(autouse=True)
def clean_state(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.delenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, raising=False)
    yield
    FP8GlobalStateManager.reset()


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable, *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple:
        return self.function, self.args


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def pickled(state: object) -> torch.Tensor:
    return as_tensor(pickle.dumps(state))


def archived(state: object) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(state, file)
    return file


def make_state(history_len: int = 4, device: str = "cpu", **items: Any) -> dict:
    """State of a Linear."""
    state: dict = {"extra_fp8_variables": {"num_gemms": 1, "fp8_checkpoint": True}}
    for direction, slots in (("fwd", 3), ("bwd", 2)):
        state[f"scale_{direction}"] = torch.rand(slots, device=device)
        # Megatron-Core saves strided views.
        state[f"amax_history_{direction}"] = torch.rand(history_len, slots, 2, device=device)[
            ..., 1
        ]
    return {**state, **items}


def load(extra_state: object) -> te.Linear:
    module = te.Linear(SIZE, SIZE)
    module.set_extra_state(extra_state)
    return module


def assert_has_state(module: te.Linear, state: dict) -> None:
    for direction in ("fwd", "bwd"):
        for key in ("scale", "amax_history"):
            actual = getattr(module.fp8_meta[f"scaling_{direction}"], key)
            assert torch.equal(actual.cpu(), state[f"{key}_{direction}"].cpu())


def run(module: torch.nn.Module, seed: int) -> list:
    """Outputs and input gradients of three FP8 passes."""
    torch.manual_seed(seed)
    results = []
    for _ in range(3):
        x = torch.randn(SIZE, SIZE, device="cuda", requires_grad=True)
        with te.autocast(recipe=RECIPE):
            y = module(x)
        y.square().sum().backward()
        results += [y.detach(), x.grad]
    return results


@pytest.mark.parametrize("name", MODULES)
def test_resume(name: str) -> None:
    module, new = MODULES[name](), MODULES[name]()
    run(module, seed=0)
    new.load_state_dict(module.state_dict())
    expected = run(module, seed=1)
    torch.testing.assert_close(run(new, seed=1), expected, rtol=0, atol=0)


@pytest.mark.parametrize("serialize", [pickled, archived])
def test_state_with_recipe(serialize: Callable) -> None:
    state = make_state(recipe=RECIPE)
    module = load(serialize(state))
    assert_has_state(module, state)
    assert module.fp8_meta["recipe"] == RECIPE


@pytest.mark.parametrize("serialize", [pickled, archived])
def test_state_from_1x(serialize: Callable) -> None:
    state = make_state(1024, "cuda", scale_inv_fwd=torch.ones(3), scale_inv_bwd=torch.ones(2))
    assert_has_state(load(serialize(state)), state)


def test_recipe_from_other_version() -> None:
    recipe = DelayedScaling(amax_history_len=4, margin=2)
    vars(recipe)["interval"] = 1
    del vars(recipe)["fp8_mha"]
    loaded = load(pickled(make_state(recipe=recipe))).fp8_meta["recipe"]
    assert loaded == DelayedScaling(amax_history_len=4, margin=2)


def test_recipes_of_attention() -> None:
    state = make_state(recipe=RECIPE)
    recipes = state["extra_fp8_variables"]["local_recipes"] = [Float8CurrentScaling(), RECIPE]
    assert load(pickled(state)).fp8_meta["local_recipes"] == recipes


def test_stateless_recipe_is_ignored() -> None:
    state = {"recipe": Float8CurrentScaling(), "extra_fp8_variables": {}}
    assert "recipe" not in load(pickled(state)).fp8_meta


def test_function_in_recipe_needs_opt_in(monkeypatch: pytest.MonkeyPatch) -> None:
    state = make_state(recipe=DelayedScaling(amax_history_len=4, amax_compute_algo=max))
    with pytest.raises(RuntimeError, match=f"builtins.max.*{UNSAFE_PICKLE_EXTRA_STATE_ENV}"):
        load(pickled(state))
    monkeypatch.setenv(UNSAFE_PICKLE_EXTRA_STATE_ENV, "1")
    assert_has_state(load(pickled(state)), state)


@pytest.mark.parametrize("serialize", [pickled, archived])
@pytest.mark.parametrize("in_storage", [False, True])
def test_code_does_not_run(serialize: Callable, in_storage: bool, tmp_path: Path) -> None:
    call = Call(os.mkdir, str(tmp_path / "ran"))
    if in_storage:
        call = Call(torch.storage._load_from_bytes, pickle.dumps(call))
    with pytest.raises(RuntimeError, match=UNSAFE_PICKLE_EXTRA_STATE_ENV):
        load(serialize(make_state(recipe=RECIPE, scale_fwd=call)))
    assert not (tmp_path / "ran").exists()


def test_classes_are_not_modified() -> None:
    # With a plain unpickler, this sets DelayedScaling.marker.
    data = b"ctransformer_engine.common.recipe\nDelayedScaling\n(N}Vmarker\nI1\nstb."
    with pytest.raises(RuntimeError, match=UNSAFE_PICKLE_EXTRA_STATE_ENV):
        load(as_tensor(data))
    assert not hasattr(DelayedScaling, "marker")


@pytest.mark.parametrize(
    "value",
    [
        Call(getattr, Format, "__class__"),
        Call(getattr, DelayedScaling, "HYBRID"),
        torch.ones(3, dtype=torch.int32),
        torch.ones(1).expand(2**40),
    ],
    ids=["enum_attribute", "class_attribute", "int32", "huge"],
)
def test_unexpected_value_is_refused(value: object) -> None:
    with pytest.raises(RuntimeError, match=UNSAFE_PICKLE_EXTRA_STATE_ENV):
        load(pickled(make_state(recipe=RECIPE, scale_fwd=value)))


def test_truncated_pickle_is_refused() -> None:
    state = pickled(make_state(recipe=RECIPE))
    for length in range(1, len(state), 97):
        with pytest.raises(RuntimeError, match=UNSAFE_PICKLE_EXTRA_STATE_ENV):
            load(state[:length])
