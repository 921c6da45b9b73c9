"""An entry of a state dict is a tensor of bytes, whoever takes it and whatever is done with it."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import _pytree

from support.cpu_training import (
    MODULES,
    TENSOR_KEYS,
    assert_same,
    build,
    dcp_load,
    fp8_warnings,
    live_values,
    train,
)
from support.ways_to_save import SAVES, every_form, on_its_own_thread, resumed_values, state_of

COPIES = {
    "clone": lambda value: value.clone(),
    "torch.clone": torch.clone,
    "cpu": lambda value: value.detach().cpu(),
    "to": lambda value: value.to("cpu", non_blocking=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}
WRITES = {
    "copy_": lambda targets, sources: [t.copy_(s) for t, s in zip(targets, sources)],
    "data": lambda targets, sources: [t.data.copy_(s) for t, s in zip(targets, sources)],
    "slice": lambda targets, sources: [t.__setitem__(..., s) for t, s in zip(targets, sources)],
    "foreach": torch._foreach_copy_,
}


@pytest.mark.parametrize("form", ["tensor", "pickle"])
@pytest.mark.parametrize("kind", MODULES)
def test_it_is_indexed_like_the_dict(kind, form):
    module = train(MODULES[kind]())
    entry, state = state_of(module, form)["_extra_state"], module.get_extra_state()
    assert (entry.dtype, entry.dim()) == (torch.uint8, 1)
    for key, value in state.items():
        assert torch.equal(entry[key], value) if key in TENSOR_KEYS else entry[key] == value
    with pytest.raises(KeyError):
        entry["mine"]


def test_the_weights_beside_it_are_plain_aliases():
    module = train(MODULES["Linear"]())
    alias, version = module.state_dict()["weight"], module.weight._version
    alias.mul_(2)
    assert type(alias) is torch.Tensor and alias.data_ptr() == module.weight.data_ptr()
    assert module.weight._version == version + 1


@pytest.mark.parametrize("keep_vars", [False, True])
def test_it_lets_parameters_be_swapped(keep_vars):
    module = train(MODULES["Linear"]())
    entry = module.state_dict(keep_vars=keep_vars)["_extra_state"]
    torch.utils.swap_tensors(module.weight, torch.nn.Parameter(torch.ones(16, 16)))
    assert entry.numel() and module.weight.eq(1).all()


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_is_tied_to_nothing(duplicate, tmp_path):
    state = (model := train(build())).state_dict()
    expected = live_values(model)
    copied = {key: duplicate(value) if "_extra" in key else value for key, value in state.items()}
    dcp.save({"model": copied}, checkpoint_id=tmp_path / "early")
    later = live_values(train(model, seeds=[4]))
    dcp.save({"model": copied}, checkpoint_id=tmp_path / "late")
    dcp.load(
        {"model": {k: v for k, v in copied.items() if "_extra" in k}},
        checkpoint_id=tmp_path / "early",
    )
    assert_same(live_values(model), later)
    assert_same(resumed_values(tmp_path / "late"), expected)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("has_trained", [False, True])
def test_a_copy_into_it_loads_the_module(has_trained, write):
    source, target = train(build()), train(build(), seeds=[8] * has_trained)
    state, saved = target.state_dict(), copy.deepcopy(source.state_dict())
    write(list(state.values()), list(saved.values()))
    assert_same(live_values(target), live_values(source))
    assert_same(dict(state), dict(saved))


def test_a_copy_into_it_leaves_the_module_alone_beside_other_weights():
    source, target = train(build()), train(build(), seeds=[8])
    expected = live_values(target)
    state = {k: v if "_extra" in k else v.clone() for k, v in target.state_dict().items()}
    WRITES["copy_"](state.values(), source.state_dict().values())
    assert_same(live_values(target), expected)


def test_a_copy_into_it_loads_a_first_layer_that_has_no_weight():
    source, target = train(build("ops.Quantize", "Linear")), build("ops.Quantize", "Linear")
    WRITES["copy_"](target.state_dict().values(), source.state_dict().values())
    assert_same(live_values(target), live_values(source))


def test_a_copy_of_it_stays_in_shared_memory():
    model = train(build("Linear"))
    shared = model.state_dict()["0._extra_state"].clone().share_memory_()
    view, later = shared.view(-1), train(model, seeds=[8]).state_dict()["0._extra_state"]
    assert shared.copy_(later).is_shared() and view.equal(later)


def test_empty_ones_that_were_cached_reset_nothing():
    source, target = build(), build()
    old, new = target.state_dict(), source.state_dict()
    expected = live_values(train(target))
    WRITES["copy_"](old.values(), new.values())
    assert_same(live_values(target), expected)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_an_average_of_files_loads_as_weights_without_state(count):
    states = [train(build(), seeds=[seed]).state_dict() for seed in range(count)]
    states, model = pickle.loads(pickle.dumps(states)), build()
    model.load_state_dict({key: sum(each[key] for each in states) / count for key in states[0]})
    assert live_values(model) == {}


@pytest.mark.parametrize("seeds", [[8], []])
def test_an_average_leaves_it_as_it_is(seeds):
    source, target = train(build(), seeds=seeds), train(build())
    expected, state = live_values(target), target.state_dict()
    with fp8_warnings() as warned:
        for old, new in zip(state.values(), source.state_dict().values()):
            old.copy_(0.9 * old + 0.1 * new)
        target.load_state_dict(state)
    assert_same(live_values(target), expected)
    assert warned == []


@every_form
def test_a_file_holds_plain_data(form):
    torch.save(state_of(train(build("Linear")), form), file := io.BytesIO())
    assert b"checkpointing" not in file.getvalue()
    file.seek(0)
    value = torch.load(file, weights_only=True)["0._extra_state"]
    assert type(value) is (tuple if form == "dict" else torch.Tensor)


def test_tree_map_reaches_the_tensors_of_the_dict_form():
    version, state = state_of(train(MODULES["Linear"]()), "dict")["_extra_state"]
    doubled = _pytree.tree_map_only(torch.Tensor, lambda t: 2 * t, state)
    assert_same([doubled[key] for key in TENSOR_KEYS], [2 * state[key] for key in TENSOR_KEYS])
    assert version == doubled["version"] == 2


@every_form
@pytest.mark.parametrize("with_writer", [False, True])
def test_async_save_has_its_own_copy_when_it_returns(with_writer, form, tmp_path):
    state = state_of(model := train(build()), form)
    target = {"checkpoint_id": tmp_path}
    if with_writer:
        target = {"storage_writer": dcp.FileSystemWriter(tmp_path)}
    saving = dcp.async_save({"model": state}, **target)
    _pytree.tree_map_only(torch.Tensor, torch.Tensor.zero_, state)
    saving.result()
    assert_same(live_values(dcp_load(build(), tmp_path)), live_values(model))


@every_form
@pytest.mark.parametrize("save", [*SAVES.values(), on_its_own_thread], ids=[*SAVES, "thread"])
def test_each_form_loads_after_each_kind_of_save(save, form, tmp_path):
    model = train(build())
    save({"model": state_of(model, form)}, tmp_path)
    assert_same(resumed_values(tmp_path), live_values(model))
    assert all(b"checkpointing" not in file.read_bytes() for file in tmp_path.glob("*.distcp"))


def test_a_staging_cache_from_before_the_first_step_takes_the_state(tmp_path):
    model, writer = build(), dcp.FileSystemWriter(tmp_path, cache_staged_state_dict=True)
    for seeds in ([], range(3)):
        state = {"model": train(model, seeds=seeds).state_dict()}
        dcp.async_save(state, storage_writer=writer).result()
    assert_same(resumed_values(tmp_path), live_values(model))


def test_an_empty_one_can_be_resized_and_has_an_address_of_its_own():
    first, second = (
        value for value in build("Linear", "Linear").state_dict().values() if not len(value)
    )
    assert first.untyped_storage().data_ptr() not in (0, second.untyped_storage().data_ptr())
    assert first.untyped_storage().nbytes() == 0
    assert first.resize_(9) is first and first.shape == (9,)
