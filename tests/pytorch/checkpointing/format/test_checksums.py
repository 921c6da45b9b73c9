"""Each form of a state carries a checksum, so that damage is refused and never loaded."""

import dataclasses
import io
import pickle
import zlib

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.checkpointing.format.forms import decode, to_tensor, with_checksum

from support.cpu_training import MODULES, TENSOR_KEYS, assert_same, live_values, train

SMALL = DelayedScaling(amax_history_len=2)


def saved_bytes(form):
    with te.extra_state_format(form):
        return train(MODULES["Linear"](), SMALL).get_extra_state().numpy().tobytes()


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def flips(tensor):
    """Flip each bit of a tensor in turn, in place."""
    data = tensor.view(torch.uint8).view(-1).numpy()
    for index in range(len(data)):
        for bit in range(8):
            data[index] ^= 1 << bit
            yield
            data[index] ^= 1 << bit


@pytest.mark.parametrize("form", ["tensor", "pickle"])
def test_every_flipped_bit_is_called_damage(form):
    state = as_tensor(saved_bytes(form))
    for _ in flips(state):
        with pytest.raises(te.ExtraStateError, match="damaged"):
            decode(state)
    assert decode(state).module == "Linear"


@pytest.mark.parametrize("form", ["tensor", "pickle"])
def test_a_truncated_state_is_refused(form):
    state = as_tensor(saved_bytes(form))
    module = MODULES["Linear"]()
    # A pickle that has lost its checksum and nothing else is whole.
    lengths = {*range(1, len(state), 7), *range(len(state) - 12, len(state))}
    for length in lengths - ({len(state) - 8} if form == "pickle" else set()):
        with pytest.raises(te.ExtraStateError, match="damaged"):
            module.set_extra_state(state[:length])
    assert live_values(module) == {}


def test_damage_cannot_pass_for_version_1_which_has_no_checksum():
    data = saved_bytes("tensor").replace(b'"version":2', b'"version":1')
    with pytest.raises(te.ExtraStateError, match="damaged"):
        decode(as_tensor(data))


def test_a_sound_state_of_a_later_version_is_not_called_damaged():
    data = saved_bytes("tensor")[:-4].replace(b'"version":2', b'"version":3')
    with pytest.raises(te.ExtraStateError, match="newer format"):
        decode(as_tensor(data + zlib.crc32(data).to_bytes(4, "little")))


def test_a_script_can_unpickle_a_state_and_edit_it():
    content = pickle.loads(saved_bytes("pickle"))
    content["scale_fwd"][0] = 42
    assert decode(as_tensor(pickle.dumps(content))).tensors["scale_fwd"][0] == 42


def test_the_dict_of_get_extra_state_can_be_edited():
    state = train(MODULES["Linear"]()).get_extra_state()
    state["scale_fwd"][0] = 42
    module = MODULES["Linear"]()
    module.set_extra_state(state)
    assert live_values(module)["scale_fwd"][0] == 42


def test_a_saved_state_dict_has_a_checksum_in_the_dict_form_too(tmp_path):
    with te.extra_state_format("dict"):
        state = train(MODULES["Linear"]()).state_dict()
    assert "checksum" not in state["_extra_state"][1]
    torch.save(state, tmp_path / "file")
    saved = torch.load(tmp_path / "file", weights_only=True)
    saved["_extra_state"][1]["scale_fwd"][0] *= 2
    with pytest.raises(te.ExtraStateError, match="checksum"):
        MODULES["Linear"]().load_state_dict(saved)


def test_the_dict_form_for_a_file_refuses_every_change():
    state = train(MODULES["Linear"](), SMALL).get_extra_state()
    file = io.BytesIO()
    torch.save(with_checksum({**state, "of_a_subclass": 1}), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    assert_same(decode(saved).tensors, {key: state[key] for key in TENSOR_KEYS})
    for key in TENSOR_KEYS:
        for _ in flips(saved[key]):
            with pytest.raises(te.ExtraStateError, match="damaged"):
                decode(saved)
    for change in ({"world_size": 3}, {"recipe": {**state["recipe"], "margin": 1}}, {"rank": 0}):
        with pytest.raises(te.ExtraStateError, match="delete its key 'checksum'"):
            decode((2, {**saved, **change}))
    assert decode({**saved, "of_a_subclass": 2}).module == "Linear"


@pytest.mark.parametrize("experts", [1, 64])
def test_the_tensor_form_is_as_long_with_every_optional_key(experts):
    state = decode(train(te.GroupedLinear(experts, 16, 16, device="cpu")).get_extra_state())
    recipe = {**state.recipe, "amax_compute_algo": "most_recent"}
    recipe["scaling_factor_compute_algo"] = "<callable>"
    longest = dataclasses.replace(
        state,
        module="DotProductAttention",
        recipe=recipe,
        missed_updates=(10**9, 10**9),
        world_size=10**6,
        rank=10**6 - 1,
        same_on=(10**6 - 2, 10**6, 10**5),
        update_is_due=False,
        trains=False,
        discarded=False,
        is_copy=False,
        tied_weights=tuple(range(experts)),
        weight_scale_inv=(1.2345678901234567e-05,) * experts,
    )
    assert len(to_tensor(longest)) == len(to_tensor(state))
