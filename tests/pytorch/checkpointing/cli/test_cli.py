"""te-checkpoint inspect."""

import argparse
import collections
import dataclasses
import enum
import fractions
import io
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import save_file

from support.commands import convert, inspect
from support.cpu_training import build, train
from support.frozen_samples import DATA


@pytest.mark.parametrize(
    "sample, form",
    [
        ("stock-2.21/delayed/dcp", "pickle"),
        ("stock-2.21/delayed/full.pt", "pickle"),
        ("format-1/dcp", "dict"),
        ("format-1/full.pt", "dict"),
        ("format-1/tensor.pt", "tensor"),
    ],
)
def test_recorded_checkpoints(sample, form):
    report = inspect(DATA / sample, "--json")
    live = torch.load((DATA / sample).with_name("live.pt"))
    assert [m["name"].removeprefix("model.") for m in report["modules"]] == ["0", "1", "2.0"]
    module, scales = report["modules"][2], torch.cat([live["2.0.scale_fwd"], live["2.0.scale_bwd"]])
    assert (module["format"], module["history_length"], module["recipe"]["margin"]) == (form, 16, 1)
    assert (module["min_scale"], module["max_scale"]) == (scales.min().item(), scales.max().item())
    assert report["findings"] == []
    assert list(report) == ["kind", "modules", "findings", "how_to_load"]
    assert set(module) == {
        *("name", "format", "recipe", "history_length", "min_scale", "max_scale", "non_finite"),
        *("rank_states", "ranks_lost", "ranks_unknown", "error"),
    }


def test_safetensors_files_and_folders(tmp_path):
    with te.extra_state_format("tensor"):
        state = train(build("Linear", "Linear"), skip=["1"]).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert [m["format"] for m in inspect(path, "--json")["modules"]] == ["tensor", "none"]


def save_shards(folder, name, save, index=None):
    state = torch.load(DATA / "format-1/tensor.pt")
    files = {key: name.format(int(key[0]) + 1) for key in state}
    for file in set(files.values()):
        (folder / file).parent.mkdir(exist_ok=True)
        save({key: state[key] for key in state if files[key] == file}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    "name, save, index",
    [
        ("model-{:05}-of-00003.safetensors", save_file, "model.safetensors.index.json"),
        ("model-{:05}-of-00003.safetensors", save_file, None),
        ("shard-00001-model-{:05}-of-00003.safetensors", save_file, None),
        ("part{}.safetensors", save_file, "model.safetensors.index.json"),
        ("weights/part{}.safetensors", save_file, "model.safetensors.index.json"),
        ("model-{:05}-of-00005.safetensors", save_file, "model.safetensors.index.json"),
        ("pytorch_model-{:05}-of-00003.bin", torch.save, "pytorch_model.bin.index.json"),
    ],
)
def test_a_shard_that_is_gone(name, save, index, tmp_path):
    save_shards(tmp_path, name, save, index)
    report = inspect(tmp_path, "--json")
    assert [m["name"] for m in report["modules"]] == ["0", "1", "2.0"]
    assert report["findings"] == []
    (tmp_path / name.format(3)).unlink()
    assert "is incomplete" in inspect(tmp_path, status=2)


def test_one_shard_gets_no_all_clear(tmp_path):
    save_shards(tmp_path, "model-{:05}-of-00003.safetensors", save_file)
    text = inspect(tmp_path / "model-00001-of-00003.safetensors")
    assert "Not checked: the model's other shards" in text and "Nothing is missing" not in text


def test_two_models_in_a_folder_do_not_hide_each_other(tmp_path):
    state = torch.load(DATA / "format-1/tensor.pt")
    save_file({"0._extra_state": state["0._extra_state"][:-4]}, tmp_path / "model.safetensors")
    save_file({"0._extra_state": state["0._extra_state"]}, tmp_path / "model_1.safetensors")
    modules = inspect(tmp_path, "--json", status=1)["modules"]
    assert {m["name"]: m["format"] for m in modules} == {
        "model:0": "unreadable",
        "model_1:0": "tensor",
    }


def save_as(kind, state, folder):
    if kind == "DCP":
        dcp.save(state, checkpoint_id=folder)
        return folder
    (torch.save if kind == "torch.save" else save_file)(state, folder / "model")
    return folder / "model"


FOREIGN = {
    "floats": torch.ones(2, 3),
    "integers": torch.arange(3),
    "bytes": torch.arange(1, 99, dtype=torch.uint8),
    "pickle": torch.frombuffer(bytearray(pickle.dumps(fractions.Fraction(1))), dtype=torch.uint8),
    "dict": {"version": 3, "step": 7},
    "pair": (2, {"step": 7}),
    "text": "text",
    "object": fractions.Fraction(1, 3),
}


@pytest.mark.parametrize(
    "kind, name",
    [
        (kind, name)
        for kind in ("DCP", "torch.save", "safetensors")
        for name in FOREIGN
        if kind != "safetensors" or torch.is_tensor(FOREIGN[name])
    ],
)
def test_the_state_of_another_library(kind, name, tmp_path):
    ours = torch.load(DATA / "format-1/tensor.pt")["0._extra_state"]
    path = save_as(kind, {"a._extra_state": ours, "b._extra_state": FOREIGN[name]}, tmp_path)
    report = inspect(path, "--json")
    assert {m["name"]: m["format"] for m in report["modules"]} == {"a": "tensor", "b": "foreign"}
    (finding,) = report["findings"]
    assert finding.startswith("Not checked: 1 of 2 modules (b)")


def test_foreign_state_does_not_hide_that_ours_was_stripped(tmp_path):
    assert "were stripped" in inspect(save_as("DCP", {"b._extra_state": "text"}, tmp_path))


@pytest.mark.parametrize("kind", ["DCP", "torch.save", "safetensors"])
@pytest.mark.parametrize("sample", ["format-1/tensor.pt", "stock-2.21/delayed/full.pt"])
@pytest.mark.parametrize("harm", [lambda data: data[:80], lambda data: data[8:], torch.zeros_like])
def test_our_damaged_state_is_not_taken_for_another_library(kind, sample, harm, tmp_path):
    state = {"a._extra_state": harm(torch.load(DATA / sample)["0._extra_state"]).clone()}
    assert "Unreadable: a" in inspect(save_as(kind, state, tmp_path), status=1)


@pytest.mark.parametrize("kind", ["DCP", "torch.save"])
def test_a_changed_bit_in_a_scale(kind, tmp_path):
    state = torch.load(DATA / "format-1/full.pt")["0._extra_state"]
    path = save_as(kind, {"a._extra_state": state}, tmp_path)
    file = next(path.glob("*.distcp")) if kind == "DCP" else path
    data = bytearray(file.read_bytes())
    data[data.index(state[1]["scale_fwd"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert "checksum" in inspect(path, status=1)


def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.load(DATA / "format-1/full.pt"), tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert inspect(tmp_path / "model.pt") == inspect(DATA / "format-1/full.pt")


def test_metadata_from_a_newer_pytorch(tmp_path, monkeypatch):
    """torch 2.15 gave TensorProperties a sixth field, which earlier versions fail to unpickle."""
    folder = shutil.copytree(DATA / "format-1/dcp", tmp_path / "dcp")
    metadata = dcp.FileSystemReader(folder).read_metadata()
    metadata.addition = {Stage.FIRST: collections.deque([Progress(1, {})])}
    properties = dcp.metadata.TensorProperties
    fields = properties.__getstate__
    monkeypatch.setattr(properties, "__getstate__", lambda self: (*fields(self), Stage.FIRST))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert inspect(folder) == inspect(DATA / "format-1/dcp")

    del metadata.storage_data
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    message = inspect(folder, status=2)
    assert "newer PyTorch" in message and "damaged" not in message


class Stage(enum.Enum):
    FIRST = 1


@dataclasses.dataclass(slots=True)
class Progress:
    step: int
    model: dict

    class Timer:
        class Unit(enum.Enum):
            SECOND = 1


Pair = collections.namedtuple("Pair", "step model")


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_whatever_else_a_file_holds(protocol, tmp_path):
    state = torch.load(DATA / "format-1/full.pt")
    first, second, third = ({key: state[key]} for key in state if "_extra_state" in key)
    content = {
        "losses": collections.deque([1.0], maxlen=9),
        "others": [{1}, frozenset([2]), b"", b"\xff", 2**99, 1j, range(3), np.ones(3), Path("a")],
        "tensors": [torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.float8_e4m3fn)],
        "nested classes": [Progress.Timer(), Progress.Timer.Unit.SECOND, Progress.Timer],
        "progress": Progress(1, first),
        "stages": collections.defaultdict(list, {Stage.FIRST: second}),
        "history": collections.deque([Pair(1, third)]),
    }
    content["itself"] = content
    torch.save(content, tmp_path / "model.pt", pickle_protocol=protocol)
    found = inspect(tmp_path / "model.pt", "--json")["modules"]
    expected = inspect(DATA / "format-1/full.pt", "--json")["modules"]
    assert found[0]["name"] == "progress.model.0"
    assert [{**m, "name": ""} for m in found] == [{**m, "name": ""} for m in expected]

    assert "weights_only=True refuses" in convert(tmp_path / "model.pt", tmp_path / "new.pt")
    new = torch.load(tmp_path / "new.pt", weights_only=False)
    timer, *classes = new["nested classes"]
    assert [type(timer), *classes] == [Progress.Timer, Progress.Timer.Unit.SECOND, Progress.Timer]
    assert new["itself"] is new and new["progress"].step == 1
    assert [repr(new[k]) for k in ("losses", "others", "tensors")] == [
        repr(content[k]) for k in ("losses", "others", "tensors")
    ]
    states = new["progress"].model | new["stages"][Stage.FIRST] | new["history"][0].model
    assert [value.dtype for value in states.values()] == [torch.uint8] * 3


@pytest.mark.parametrize(
    "name", ["step-{}", "checkpoint-{}/pytorch_model_fsdp_0", "run/epoch=0-step={}.ckpt"]
)
def test_the_newest_finished_checkpoint_is_suggested(name, tmp_path):
    for step in (2, 11, 12):
        shutil.copytree(DATA / "format-1/dcp", tmp_path / name.format(step))
    (tmp_path / name.format(12) / ".metadata").unlink()
    newest = tmp_path / name.format(11).removesuffix("/pytorch_model_fsdp_0")
    assert inspect(tmp_path, status=2).endswith(f"try {newest}.\n")
    assert inspect(newest) == inspect(DATA / "format-1/dcp")


@pytest.mark.parametrize("margin", ["nan", "inf", "-inf"])
def test_json_has_no_non_finite_number(margin, tmp_path):
    state = torch.load(DATA / "format-1/full.pt")
    state["0._extra_state"][1]["recipe"]["margin"] = float(margin)
    state["0._extra_state"][1]["amax_history_fwd"][3, 0] = float("nan")
    module = inspect(save_as("torch.save", state, tmp_path), "--json")["modules"][0]
    assert (module["recipe"]["margin"], module["non_finite"]) == (margin, 2)


def test_what_is_missing(tmp_path):
    assert "no FP8 state in 3 of 3 modules" in inspect(DATA / "stock-2.21/current/dcp")
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    text = inspect(tmp_path)
    assert "there is no _extra_state key" in text and "dcp.load(state, checkpoint_id=PATH)," in text


def test_what_differs_between_ranks(tmp_path):
    text = inspect(DATA / "format-1/per-rank")
    assert "Different between ranks: 3 of 3" in text and "on 2 ranks" in text
    state = torch.load(DATA / "format-1/full.pt")
    state["1._extra_state"][1]["may_differ"] = True
    torch.save(state, tmp_path / "model.pt")
    assert "Possibly different between ranks: 1 of 3 modules (1)" in inspect(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "key, slot, lost",
    [("amax_history_fwd", 0, True), ("amax_history_bwd", 1, True), ("amax_history_fwd", 1, False)],
)
def test_amaxes_that_stock_had_not_reduced(key, slot, lost, tmp_path):
    saved = torch.load(DATA / "stock-2.21/delayed/full.pt")["0._extra_state"]
    content = pickle.loads(saved.numpy().tobytes())
    content[key][0, slot] = 1
    data = torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
    torch.save({"0._extra_state": data}, tmp_path / "model.pt")
    (module,) = inspect(tmp_path / "model.pt", "--json")["modules"]
    assert (module["ranks_lost"], module["ranks_unknown"]) == (lost, not lost)
    sentence = "Possibly different between ranks: 1 of 1" if lost else "Stock does not record"
    assert sentence in inspect(tmp_path / "model.pt")
    # One rank's folder may be from a job of one rank, or from rank 0 alone.
    assert "Stock does not record" in inspect(
        save_as("DCP", {"0._extra_state": data}, tmp_path / "d")
    )


def test_dcp_files_in_a_subfolder(tmp_path):
    shutil.copytree(DATA / "format-1/dcp", tmp_path / "data")
    metadata = dcp.FileSystemReader(tmp_path / "data").read_metadata()
    for place in metadata.storage_data.values():
        place.relative_path = f"data/{place.relative_path}"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert inspect(tmp_path) == inspect(DATA / "format-1/dcp")


def test_non_finite_and_damaged_state(tmp_path):
    state = torch.load(DATA / "format-1/full.pt")
    state["0._extra_state"][1]["amax_history_bwd"][3] = float("inf")
    state["0._extra_state"][1]["scale_bwd"][0] = float("inf")
    state["1._extra_state"][1]["scale_fwd"][0] = float("nan")
    torch.save(state, tmp_path / "model.pt")
    first, second, _ = inspect(tmp_path / "model.pt", "--json", status=1)["modules"]
    assert first["non_finite"] == 3
    assert "scale_fwd holds a negative value or a NaN" in second["error"]


def test_state_from_1_x_among_other_objects(tmp_path):
    live, file = torch.load(DATA / "format-1/live.pt"), io.BytesIO()
    torch.save({key[2:]: value for key, value in live.items() if key.startswith("0.")}, file)
    content = {"args": argparse.Namespace(lr=1), "models": [{"fc._extra_state": file}]}
    torch.save(content, tmp_path / "model.pt")
    (module,) = inspect(tmp_path / "model.pt", "--json")["modules"]
    assert (module["name"], module["format"]) == ("models.0.fc", "BytesIO")


def test_names_are_printed_as_text(tmp_path):
    torch.save({"a\x1b[2J\nb{}._extra_state": torch.empty(0)}, tmp_path / "model.pt")
    text = inspect(tmp_path / "model.pt")
    assert "\x1b" not in text and text.count(r"a\x1b[2J\nb{}") == 2


def test_no_weight_is_read(tmp_path):
    folder = shutil.copytree(DATA / "format-1/dcp", tmp_path / "dcp")
    for index, place in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        if "_extra_state" not in index.fqn:
            with open(folder / place.relative_path, "r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    assert inspect(folder) == inspect(DATA / "format-1/dcp")


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    torch.save({"x": Payload()}, tmp_path / "model.pt")
    inspect(tmp_path, status=2)
    assert "there is no _extra_state key" in inspect(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def bad_paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "empty").mkdir()
    shutil.copytree(DATA / "format-1/dcp", folder / "run/step-1")
    (shutil.copytree(DATA / "format-1/dcp", folder / "unfinished") / ".metadata").unlink()
    os.truncate(shutil.copytree(DATA / "format-1/dcp", folder / "short") / "__1_0.distcp", 99)
    (folder / "notes.txt").write_text("some notes")
    with zipfile.ZipFile(folder / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "some notes")
    torch.save(torch.ones(2), folder / "tensor.pt")
    shutil.copy(DATA / "format-1/running.pt", folder / "model.pt")
    torch.save({}, folder / "old.pt", _use_new_zipfile_serialization=False)
    os.truncate(shutil.copy(DATA / "format-1/full.pt", folder / "short.pt"), 5000)
    save_file({"weight": torch.ones(100)}, folder / "short.safetensors")
    os.truncate(folder / "short.safetensors", 200)
    (folder / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    return folder


@pytest.mark.parametrize(
    "path, cause",
    [
        ("nothing", "does not exist"),
        ("run", "holds some: try"),
        ("empty", "holds no checkpoint"),
        ("unfinished", "unfinished checkpoint"),
        ("short", "__1_0.distcp is missing or cut short"),
        ("short/.metadata", "name its folder"),
        ("notes.txt", "not a DCP folder, a torch.save file or a safetensors file"),
        ("other.zip", "not a state dict"),
        ("tensor.pt", "not a state dict"),
        ("model.pt", "not a state dict"),
        ("pointer.safetensors", "git lfs pull"),
        ("old.pt", "format from before 1.6"),
        ("short.pt", "cut short"),
        ("short.safetensors", "cut short"),
    ],
)
def test_one_sentence_for_what_is_no_checkpoint(path, cause, bad_paths, tmp_path):
    (message,) = inspect(bad_paths / path, status=2).splitlines()
    assert cause in message and str(bad_paths) in message
    assert convert(bad_paths / path, tmp_path / "new.pt", status=2) == message + "\n"
