"""te-checkpoint on what trainers save: nothing is lost without a word."""

import json
import os
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.commands import convert, inspect
from support.cpu_training import assert_same, build, train
from support.frozen_samples import DATA

STOCK = DATA / "stock-2.21/delayed"
WEIGHTS = {"weight": torch.ones(2), "bias": torch.zeros(2)}


def names_in(folder):
    return sorted(os.listdir(folder))


@pytest.fixture
def step(tmp_path):
    (tmp_path / "step").mkdir()
    return tmp_path / "step"


@pytest.mark.parametrize("is_trainers", [True, False])
def test_lightnings_meta_file_is_merged(is_trainers, step, tmp_path):
    optimizer = {"state": {"weight": {"step": torch.ones(())}}, "param_groups": [{"lr": 1}]}
    dcp.save({"model": WEIGHTS, "optimizer_0": optimizer}, checkpoint_id=step)
    rest = {"global_step": 3, "loops": {"7": torch.ones(1)}}
    rest |= {"pytorch-lightning_version": "2.6.0"} if is_trainers else {}
    torch.save(rest, step / "meta.pt")
    text = convert(step, tmp_path / "new.ckpt")
    assert "Merged meta.pt" in text and "Left out" not in text and "integers" not in text
    if is_trainers:
        rest |= {"state_dict": WEIGHTS, "optimizer_states": [optimizer]}
    else:
        rest |= {"model": WEIGHTS, "optimizer_0": optimizer}
    new, key = torch.load(tmp_path / "new.ckpt"), "pytorch-lightning_version"
    assert new.pop(key, None) == rest.pop(key, None)
    assert_same(new, rest)
    assert "folder: meta.pt." in convert(step, tmp_path / "new.safetensors")
    text = convert(step, tmp_path / "model.pt", "--only", "model")
    assert "folder: meta.pt." in text and "Left out by --only: optimizer_0." in text
    assert "Copied unchanged: meta.pt." in convert(step, tmp_path / "new", "--state", "drop")


def test_a_trainers_fsdp_folder(step, tmp_path):
    dcp.save({"model": WEIGHTS}, checkpoint_id=step / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": WEIGHTS}, checkpoint_id=step / "optimizer_0")
    for name in ("config.json", "trainer_state.json"):
        (step / name).write_text("{}")
    rest = "config.json, optimizer_0/, trainer_state.json."
    assert f"Left out of the source folder: {rest}" in convert(step, tmp_path / "new.pt")
    assert f"Copied unchanged: {rest}" in convert(step, new := tmp_path / "new")
    assert names_in(new) == names_in(step) and inspect(new) == inspect(step)
    assert names_in(new / "optimizer_0") == names_in(step / "optimizer_0")

    flags = "--format", "pretrained", "--state", "drop"
    assert "pass --only model." in convert(step, plain := tmp_path / "plain", *flags, status=2)
    text = convert(step, plain, *flags, "--only", "model")
    assert "folder: optimizer_0/." in text and "also needs" not in text
    assert names_in(plain) == ["config.json", "model.safetensors", "trainer_state.json"]


def test_other_weights_and_links_are_named_and_not_copied(step, tmp_path):
    for name in ("templates/a.jinja", "checkpoint-1/model.safetensors", ".git/HEAD"):
        (step / name).parent.mkdir()
        (step / name).touch()
    for name in ("part.safetensors", "model-00001-of-00002.safetensors"):
        save_file(WEIGHTS, step / name)
    index = {"weight_map": dict.fromkeys(WEIGHTS, "part.safetensors")}
    (step / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.save(WEIGHTS, step / "pytorch_model.bin")
    (step / "here").symlink_to(".")
    (step / "loop").symlink_to("loop")
    text = convert(step, tmp_path / "new")
    assert "itself: checkpoint-1/, model-00001-of-00002.safetensors, pytorch_model.bin." in text
    assert "folder: .git/, here/, loop." in text
    assert names_in(tmp_path / "new") == ["model.safetensors", "templates"]
    assert (tmp_path / "new/templates/a.jinja").exists()


@pytest.mark.parametrize(
    "content, only",
    [
        ({"state_dict": WEIGHTS, "epoch": 1}, "state_dict"),
        ({"rng": torch.ones(1), "app": {"net": WEIGHTS}}, "app.net"),
        ({"ema": WEIGHTS, "model": WEIGHTS}, "model"),
        ({"state_dict": {f"net.{key}": value for key, value in WEIGHTS.items()}}, "state_dict.net"),
    ],
)
def test_nested_weights_are_not_for_from_pretrained(content, only, tmp_path):
    moments = dict.fromkeys(("step", "exp_avg", "exp_avg_sq"), torch.ones(1))
    torch.save({"opt": {"state": {0: moments}}, **content}, tmp_path / "old.pt")
    arguments = tmp_path / "old.pt", tmp_path / "new", "--format", "pretrained"
    assert re.search(rf"--only {only}(\.$| if)", convert(*arguments, status=2))
    convert(*arguments, "--only", only)
    assert_same(load_file(tmp_path / "new/model.safetensors"), WEIGHTS)


def test_state_that_is_saved_beside_an_adapter(step):
    save_file(WEIGHTS, step / "adapter_model.safetensors")
    te.save_fp8_state(train(build("Linear", "Linear")), step)
    report = inspect(step, "--json")
    assert [(m["name"], m["format"]) for m in report["modules"]] == [(n, "dict") for n in "01"]
    assert report["findings"] == [] and "te.load_fp8_state" in report["how_to_load"]
    text = inspect(step / "adapter_model.safetensors")
    assert "stripped" not in text and "Name their folder" in text
    state = torch.load(step / "fp8_state_0.pt")
    state["0._extra_state"]["scale_fwd"][0] = -1
    torch.save(state, step / "fp8_state_2.pt")
    text = inspect(step, status=1)
    assert "Unreadable: 0" in text and "1 of 3 ranks, such as fp8_state_1.pt" in text


def test_keys_that_dcp_changes_or_omits(step, tmp_path):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 1, 5])
    state = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    state["list"] = [{}, {"step": 1}]
    dcp.save({**state, "losses": {10: 0.5}}, checkpoint_id=step)
    assert "saves as strings: 1 (losses)." in convert(step, tmp_path / "new.pt")
    new = torch.load(tmp_path / "new.pt")
    assert new == {**state, "losses": {"10": 0.5}}
    assert sorted(new["scheduler"]["milestones"].elements()) == [1, 1, 5]


@pytest.mark.parametrize(
    "old, new",
    [
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model"),
        ("diffusion_pytorch_model-00001-of-00001.safetensors", "diffusion_pytorch_model"),
        ("adapter_model.bin", "adapter_model"),
        ("pytorch_model.bin", "model"),
    ],
)
def test_weights_keep_the_name_that_their_library_looks_for(old, new, step, tmp_path):
    (torch.save if old.endswith(".bin") else save_file)(WEIGHTS, step / old)
    convert(step, tmp_path / "new")
    assert names_in(tmp_path / "new") == [f"{new}.safetensors"]


def test_safetensors_metadata_is_kept_or_named(step, tmp_path):
    for n, (key, value) in enumerate(WEIGHTS.items(), 1):
        metadata = {"format": "pt", "license": "MIT", "part": key}
        save_file({key: value}, step / f"model-0000{n}-of-00002.safetensors", metadata)
    save_file(WEIGHTS, step / "model_1.safetensors", {"owner": "another model"})
    assert "metadata: part." in convert(step, new := tmp_path / "a.safetensors", "--only", "model")
    assert safe_open(new, "pt").metadata() == {"format": "pt", "license": "MIT"}
    assert "metadata: license." in convert(new, tmp_path / "new.pt")


def test_a_dtype_that_safetensors_lacks(tmp_path):
    torch.save({"phase": torch.ones(2, dtype=torch.complex128)}, tmp_path / "old.pt")
    message = convert(tmp_path / "old.pt", tmp_path / "new.safetensors", status=2)
    assert "phase in" in message and "complex128, which safetensors cannot hold" in message


# Of a member's entry in the zip directory: the flag for encryption, and the compression method.
@pytest.mark.parametrize("offset, bits", [(8, 1), (10, 1), (10, 8), (10, 12), (10, 14)])
def test_a_changed_zip_header(offset, bits, tmp_path):
    torch.save({"_extra_state": torch.load(STOCK / "full.pt")["0._extra_state"]}, tmp_path / "a.pt")
    data = bytearray((tmp_path / "a.pt").read_bytes())
    data[data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + offset] ^= bits
    (tmp_path / "a.pt").write_bytes(data)
    assert "is damaged" in inspect(tmp_path / "a.pt", status=1)
    assert "is damaged" in convert(tmp_path / "a.pt", tmp_path / "new.pt", status=2)


def test_a_link_to_itself(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    assert "link that leads nowhere" in convert(loop, tmp_path / "new.pt", status=2)


def test_a_checkpoint_with_state_is_suggested_before_other_files(tmp_path):
    folder = shutil.copytree(STOCK, tmp_path / "run")
    assert inspect(folder, status=2).endswith(f"try {folder / 'dcp'}.\n")
    shutil.rmtree(folder / "dcp")
    assert inspect(folder, status=2).endswith(f"try {folder / 'full.pt'}.\n")
