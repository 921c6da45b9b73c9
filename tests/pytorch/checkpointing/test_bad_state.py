"""Bad state is refused with a clear error, and leaves its module as it was."""

import time

import pytest
import torch
import transformer_engine.pytorch as te
from cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    assert_damage_is_refused,
    assert_same,
    build,
    first_forward,
    live_values,
    train,
)
from transformer_engine.pytorch.checkpointing.state import ExtraStateError

NAN, INF = float("nan"), float("inf")


def good_state():
    return train(MODULES["Linear"](), seeds=[9]).get_extra_state()


def changed(**fields):
    return lambda state: (1, {**state, **fields})


def without(*keys):
    return lambda state: (1, {key: value for key, value in state.items() if key not in keys})


def with_recipe(**fields):
    return lambda state: (1, {**state, "recipe": {**state["recipe"], **fields}})


BAD_STATES = {
    "newer version": (lambda state: (2, state), "newer format version.*Upgrade"),
    "newer version in a dict": (lambda state: {**state, "version": 2}, "newer format version"),
    "version is text": (lambda state: ("1", state), "format version is '1'"),
    "no dict": (lambda state: (1, None), "NoneType in place of a dict"),
    "text": (lambda state: "state", "a str is not a form"),
    "float tensor": (lambda state: torch.ones(8), "torch.float32 tensor"),
    "half scale": (changed(scale_fwd=torch.ones(3).half()), "dtype torch.float16"),
    "list scale": (changed(scale_fwd=[1.0, 1.0, 1.0]), "not a dense tensor"),
    "meta scale": (changed(scale_fwd=torch.ones(3, device="meta")), "not a dense tensor"),
    "long scale": (changed(scale_fwd=torch.ones(4)), r"shape \[4, 3\], and scale_fwd \[4\]"),
    "flat history": (changed(amax_history_bwd=torch.ones(2)), "amax_history_bwd has shape"),
    "empty history": (changed(amax_history_bwd=torch.ones(0, 2)), "amax_history_bwd has shape"),
    "negative scale": (changed(scale_bwd=torch.tensor([1.0, -1.0])), "scale_bwd holds a negative"),
    "NaN scale": (changed(scale_bwd=torch.tensor([NAN, 1.0])), "scale_bwd holds a .* NaN"),
    "negative amax": (changed(amax_history_bwd=-torch.ones(4, 2)), "amax_history_bwd holds"),
    "huge view": (changed(amax_history_fwd=torch.ones(1, 3).expand(2**40, 3)), "limit of 256 MiB"),
    "huge bytes": (lambda state: torch.ones(1, dtype=torch.uint8).expand(2**40), "limit of 256"),
    "no history": (without("amax_history_fwd"), "only one of scale_fwd"),
    "no direction": (without("scale_bwd", "amax_history_bwd"), "has the slots"),
    "no recipe": (without("recipe"), "recipe is missing"),
    "mistyped margin": (with_recipe(margin="big"), "mistyped 'margin'"),
    "bad counts": (changed(missed_updates=(0, -1)), "missed_updates"),
}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("spoil, cause", BAD_STATES.values(), ids=BAD_STATES)
def test_refused_before_anything_changes(spoil, cause, trained):
    state = {**build("Linear").state_dict(), "0._extra_state": spoil(good_state())}
    model = train(build("Linear")) if trained else build("Linear")
    before = [model[0].weight.clone(), live_values(model)]
    with pytest.raises(ExtraStateError, match=f"into Linear '0': .*{cause}"):
        model.load_state_dict(state)
    assert_same([model[0].weight, live_values(model)], before)


def test_an_impossible_recipe_is_refused():
    with pytest.raises(ExtraStateError, match="not a valid recipe"):
        MODULES["Linear"]().set_extra_state(with_recipe(fp8_format="E9M9")(good_state()))


@pytest.mark.parametrize("amax", [INF, NAN])
def test_amaxes_that_overflowed_load(amax):
    state, module = good_state(), MODULES["Linear"]()
    state["amax_history_bwd"][1] = amax
    module.set_extra_state(state)
    assert_same(live_values(module)["amax_history_bwd"], state["amax_history_bwd"])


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
    with pytest.raises(ExtraStateError, match="was saved by a|has the slots"):
        (train(target()) if trained else target()).set_extra_state(state)


def test_layernorm_linear_and_linear_have_the_same_slots():
    source, target = train(MODULES["LayerNormLinear"]()), MODULES["Linear"]()
    target.set_extra_state(source.get_extra_state())
    assert_same(live_values(target), live_values(source))


def test_pending_state_is_refused_at_every_forward_and_is_not_lost():
    state = train(te.GroupedLinear(3, 16, 16, device="cpu"), CUSTOM_RECIPE).get_extra_state()
    module = MODULES["GroupedLinear"]()
    module.set_extra_state(state)
    for _ in range(2):
        with pytest.raises(ExtraStateError, match="GroupedLinear: the state has the slots"):
            first_forward(module, CUSTOM_RECIPE)
    assert_same(module.get_extra_state()["scale_fwd"], state["scale_fwd"])


def test_a_damaged_tensor_form_is_refused():
    assert_damage_is_refused("tensor")


@pytest.mark.parametrize(
    "shape", [b"[1099511627776,3]", b"[-1,3]", b"[4,-3]", b"[4.0,3]", b"[[0],99999999999999]"]
)
def test_a_header_that_lies_about_a_shape_is_refused_at_once(shape):
    with te.extra_state_format("tensor"):
        data = good_state().numpy().tobytes().replace(b"[4,3]", shape)
    started = time.monotonic()
    with pytest.raises(ExtraStateError, match="damaged"):
        MODULES["Linear"]().set_extra_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    assert time.monotonic() - started < 5
