"""te-checkpoint inspect."""

import argparse
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import DATA, build, on_ranks, train
from safetensors.torch import save_file
from transformer_engine.pytorch.checkpointing.cli.__main__ import main


@pytest.fixture
def inspect(capsys):
    def run(path, *flags, status=0):
        assert main(["inspect", str(path), *flags]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if flags else output.err if status == 2 else output.out

    return run


@pytest.mark.parametrize(
    "sample, form, planner",
    [
        ("stock-2.21/delayed/dcp", "pickle", True),
        ("stock-2.21/delayed/full.pt", "pickle", False),
        ("format-1/dcp", "dict", False),
        ("format-1/full.pt", "dict", False),
        ("format-1/tensor.pt", "tensor", False),
    ],
)
def test_recorded_checkpoints(sample, form, planner, inspect):
    report = inspect(DATA / sample, "--json")
    live = torch.load((DATA / sample).with_name("live.pt"))
    assert [m["name"].removeprefix("model.") for m in report["modules"]] == ["0", "1", "2.0"]
    module, scales = report["modules"][2], torch.cat([live["2.0.scale_fwd"], live["2.0.scale_bwd"]])
    assert (module["format"], module["history_length"], module["recipe"]["margin"]) == (form, 16, 1)
    assert (module["min_scale"], module["max_scale"]) == (scales.min().item(), scales.max().item())
    assert report["findings"] == []
    assert ("TELoadPlanner" in report["how_to_load"]) == planner


def test_the_installed_command():
    command = [Path(sys.executable).with_name("te-checkpoint"), "inspect", DATA / "format-1/dcp"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines[0] == "DCP checkpoint: 3 of 3 modules have FP8 state."
    assert lines[3].split()[:7] == "model.0 dict DelayedScaling HYBRID margin 1 16".split()


def test_a_reader_that_has_left_causes_no_traceback():
    command = [Path(sys.executable).with_name("te-checkpoint"), "inspect", DATA / "format-1/dcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 0


def test_safetensors_files_and_folders(inspect, tmp_path):
    with te.extra_state_format("tensor"):
        state = train(build("Linear", "Linear"), skip=["1"]).state_dict()
    save_file(state, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert [m["format"] for m in inspect(path, "--json")["modules"]] == ["tensor", "none"]


def test_what_is_missing(inspect, tmp_path):
    assert "no FP8 state in 3 of 3 modules" in inspect(DATA / "stock-2.21/current/dcp")
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
    text = inspect(tmp_path)
    assert "there is no _extra_state key" in text and "TELoadPlanner" in text


def test_what_differs_between_ranks(inspect, tmp_path):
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
def test_amaxes_that_stock_had_not_reduced(key, slot, lost, inspect, tmp_path):
    saved = torch.load(DATA / "stock-2.21/delayed/full.pt")["0._extra_state"]
    content = pickle.loads(saved.numpy().tobytes())
    content[key][0, slot] = 1
    data = torch.frombuffer(bytearray(pickle.dumps(content)), dtype=torch.uint8)
    state = {"0._extra_state": data, "a": torch.ones(9999), "b": torch.ones(9999)}
    on_ranks(2, lambda rank: bool(dcp.save(state, checkpoint_id=tmp_path / "two ranks")))
    dcp.save(state, checkpoint_id=tmp_path / "one rank")
    torch.save(state, tmp_path / "model.pt")
    for path in ("two ranks", "model.pt"):
        (module,) = inspect(tmp_path / path, "--json")["modules"]
        assert (module["ranks_lost"], module["ranks_unknown"]) == (lost, not lost)
        sentence = "Possibly different between ranks: 1 of 1" if lost else "Stock does not record"
        assert sentence in inspect(tmp_path / path)
    assert "Nothing is missing, non-finite or different" in inspect(tmp_path / "one rank")


def test_non_finite_and_damaged_state(inspect, tmp_path):
    state = torch.load(DATA / "format-1/full.pt")
    state["0._extra_state"][1]["amax_history_bwd"][3] = float("inf")
    state["0._extra_state"][1]["scale_bwd"][0] = float("inf")
    state["1._extra_state"][1]["scale_fwd"][0] = float("nan")
    torch.save(state, tmp_path / "model.pt")
    first, second, _ = inspect(tmp_path / "model.pt", "--json", status=1)["modules"]
    assert first["non_finite"] == 3
    assert "scale_fwd holds a negative value or a NaN" in second["error"]


def test_state_from_1_x_among_other_objects(inspect, tmp_path):
    live, file = torch.load(DATA / "format-1/live.pt"), io.BytesIO()
    torch.save({key[2:]: value for key, value in live.items() if key.startswith("0.")}, file)
    content = {"args": argparse.Namespace(lr=1), "models": [{"fc._extra_state": file}]}
    torch.save(content, tmp_path / "model.pt")
    (module,) = inspect(tmp_path / "model.pt", "--json")["modules"]
    assert (module["name"], module["format"]) == ("models.0.fc", "BytesIO")


def test_names_are_printed_as_text(inspect, tmp_path):
    torch.save({"a\x1b[2J\nb{}._extra_state": torch.empty(0)}, tmp_path / "model.pt")
    text = inspect(tmp_path / "model.pt")
    assert "\x1b" not in text and text.count(r"a\x1b[2J\nb{}") == 2


def test_no_weight_is_read(inspect, tmp_path):
    folder = shutil.copytree(DATA / "format-1/dcp", tmp_path / "dcp")
    for index, place in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        if "_extra_state" not in index.fqn:
            with open(folder / place.relative_path, "r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    assert inspect(folder) == inspect(DATA / "format-1/dcp")


def test_no_code_in_a_checkpoint_runs(inspect, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    torch.save({"x": Payload()}, tmp_path / "model.pt")
    inspect(tmp_path, status=2)
    inspect(tmp_path / "model.pt", status=2)
    assert not (tmp_path / "ran").exists()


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
        ("short.pt", "cut short"),
        ("short.safetensors", "cut short"),
    ],
)
def test_one_sentence_for_what_is_no_checkpoint(path, cause, inspect, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(DATA / "format-1/dcp", tmp_path / "run/step-1")
    (shutil.copytree(DATA / "format-1/dcp", tmp_path / "unfinished") / ".metadata").unlink()
    os.truncate(shutil.copytree(DATA / "format-1/dcp", tmp_path / "short") / "__1_0.distcp", 99)
    (tmp_path / "notes.txt").write_text("some notes")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "some notes")
    torch.save(torch.ones(2), tmp_path / "tensor.pt")
    os.truncate(shutil.copy(DATA / "format-1/full.pt", tmp_path / "short.pt"), 5000)
    save_file({"weight": torch.ones(100)}, tmp_path / "short.safetensors")
    os.truncate(tmp_path / "short.safetensors", 200)
    (message,) = inspect(tmp_path / path, status=2).splitlines()
    assert cause in message
