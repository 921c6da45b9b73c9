"""te-checkpoint verify."""

import os
import random
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import save_file
from transformer_engine.common.recipe import DelayedScaling

from support.commands import convert, run, verify
from support.cpu_training import RECIPES, build, train
from support.frozen_samples import DATA

KINDS = ["dcp", "file.pt", "file.safetensors"]


def save(state, path):
    if path.suffix == ".pt":
        torch.save(state, path)
    elif path.suffix == ".safetensors":
        save_file(state, path)
    else:
        dcp.save(state, checkpoint_id=path)
    return path


def problems(path):
    return {(p["kind"], p["name"]) for p in verify(path, "--json", status=1)["problems"]}


def test_every_frozen_sample_is_sound():
    folders = [path.parent for path in DATA.rglob(".metadata")]
    files = [path for name in ("full.pt", "tensor.pt", "pickle.pt") for path in DATA.rglob(name)]
    assert len(folders) > 5 and len(files) > 4
    for path in (*folders, *files):
        assert verify(path).endswith(f"{path} is sound.\n")


@pytest.mark.parametrize(
    "recipe", [*RECIPES.values(), DelayedScaling(amax_compute_algo="most_recent")]
)
def test_trained_scales_fit_their_history(recipe, tmp_path):
    model = train(train(build(), recipe, seeds=range(6)), recipe, skip=["1"])
    report = verify(save(model.state_dict(), tmp_path / "dcp"), "--json")
    assert report["sound"] and report["states"] > 0 and report["notes"] == []


@pytest.mark.parametrize("factor", [1e3, 1e-3])
@pytest.mark.parametrize(
    "key, slot, name", [("scale_fwd", 4, "fc2 weight"), ("scale_bwd", 0, "fc1 output gradient")]
)
def test_a_scale_far_from_its_history(factor, key, slot, name, tmp_path):
    model = train(build("Linear", "LayerNormMLP"), seeds=range(6))
    model[1].fp8_meta[key.replace("scale", "scaling")].scale[slot] *= factor
    path = save(model.state_dict(), tmp_path / "dcp")
    assert problems(path) == {("far_scale", "1")}
    assert f"1: the {name} scale is" in verify(path, status=1)


def test_an_infinite_amax(tmp_path):
    model = train(build("Linear"))
    model[0].fp8_meta["scaling_bwd"].amax_history[2, 0] = torch.inf
    assert "history of its output gradient" in verify(
        save(model.state_dict(), tmp_path / "a.pt"), status=1
    )


DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2]


@pytest.mark.parametrize("kind", KINDS)
def test_values_that_are_not_finite(kind, tmp_path):
    state = {
        "integers": torch.full((3,), -1),
        "e4m3": torch.tensor([448, torch.nan]).to(torch.float8_e4m3fn),
    }
    for dtype in DTYPES:
        limits = torch.finfo(dtype)
        for value in (limits.max, limits.min, torch.nan, torch.inf, -torch.inf):
            state[f"{dtype} {value}"] = torch.tensor([1, value], dtype=torch.float64).to(dtype)
    # The last value is in a block of its own.
    state["long nan"] = torch.cat([torch.ones(2**19), torch.tensor([torch.nan])])
    expected = {key for key in state if key.endswith(("nan", "inf", "e4m3"))}
    assert problems(save(state, tmp_path / kind)) == {("non_finite", key) for key in expected}
    assert "more, which --json lists" in verify(tmp_path / kind, status=1)


@pytest.mark.parametrize("kind", ["dcp", "file.pt"])
def test_fp8_weights_and_moments(kind, tmp_path):
    def weight(code, scale):
        options = {"fp8_scale_inv": torch.tensor([scale]), "fp8_dtype": te.DType.kFloat8E4M3}
        data = torch.full((4, 4), code, dtype=torch.uint8)
        return te.Float8Tensor((4, 4), torch.float32, data=data, device="cpu", **options)

    model = {"good": weight(0x7E, 1.0), "code": weight(0xFF, 1.0), "scale": weight(1, torch.nan)}
    optimizer = {"state": {0: {"exp_avg": torch.full((2,), torch.nan)}}}
    path = save({"model": model, "optimizer": optimizer}, tmp_path / kind)
    names = {"model.code", "model.scale", "optimizer.state.0.exp_avg"}
    assert problems(path) == {("non_finite", name) for name in names}


def test_infinities_that_are_meant_and_padding(tmp_path):
    buffer = torch.tensor([1, 2, torch.nan])
    state = {"best": torch.tensor(torch.inf), "mask": torch.full((3, 3), -torch.inf).triu(1)}
    text = verify(save({**state, "first": buffer[:1], "second": buffer[1:2]}, tmp_path / "a.pt"))
    assert "so far: 2 (best, mask)" in text
    path = save({"first": buffer[:1], "last": buffer[2:]}, tmp_path / "b.pt")
    assert problems(path) == {("non_finite", "last")}


@pytest.mark.parametrize("sample", ["format-1/dcp", "format-1/full.pt"])
def test_a_changed_bit_is_found_or_changes_nothing(sample, tmp_path):
    """Some bytes of a zip archive, such as its padding, are never used."""
    path = shutil.copytree(DATA / "format-1", tmp_path / "copy") / sample.partition("/")[2]
    file = path / "__0_0.distcp" if path.is_dir() else path
    original = file.read_bytes()
    generator = random.Random(0)
    found = 0
    for _ in range(20):
        data = bytearray(original)
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        file.write_bytes(data)
        try:
            verify(path, status=1)
            found += 1
        except AssertionError:
            run("diff", path, DATA / sample)
    assert found > 5


def test_every_lost_file_is_named(tmp_path):
    folder = shutil.copytree(DATA / "format-1/dcp", tmp_path / "dcp")
    (folder / "__0_0.distcp").unlink()
    os.truncate(folder / "__1_0.distcp", 100)
    assert "__0_0.distcp, __1_0.distcp are missing or cut short" in verify(folder, status=1)
    (folder / ".metadata").unlink()
    assert "unfinished" in verify(folder, status=1)
    assert "does not exist" in verify(tmp_path / "absent", status=2)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_file_that_is_cut_short(kind, size, tmp_path):
    path = save({"weight": torch.ones(99)}, tmp_path / kind)
    path.write_bytes(path.read_bytes()[:size])
    assert problems(path) == {("damaged", str(path))}


def test_damaged_state_in_a_file_without_checksums(tmp_path):
    state = {key: value.clone() for key, value in train(build("Linear")).state_dict().items()}
    assert "tensors that have no checksum" in verify(save(state, tmp_path / "good.safetensors"))
    state["0._extra_state"][-30] ^= 1
    assert problems(save(state, tmp_path / "bad.safetensors")) == {("damaged", "0")}


def test_the_rest_of_a_trainers_folder(tmp_path):
    save({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    save({"state": {"exp_avg": torch.ones(2)}}, tmp_path / "optimizer_0")
    torch.save(range(3), tmp_path / "training_args.bin")
    (tmp_path / "trainer_state.json").write_text("{}")
    (tmp_path / "README.md").touch()
    te.save_fp8_state(train(build("Linear")), tmp_path)
    report = verify(tmp_path, "--json")
    assert (report["tensors"], report["states"]) == (2, 1) and "README.md" in report["notes"][-1]

    save({"state": {0: {"exp_avg": torch.full((2,), torch.nan)}}}, tmp_path / "optimizer.pt")
    os.truncate(tmp_path / "training_args.bin", 100)
    (tmp_path / "rng_state.pth").touch()
    (tmp_path / "optimizer_0/.metadata").unlink()
    (tmp_path / "trainer_state.json").write_text("{")
    damaged = ("training_args.bin", "rng_state.pth", "optimizer_0", "trainer_state.json")
    expected = {("damaged", name) for name in damaged}
    assert problems(tmp_path) == {*expected, ("non_finite", "optimizer.pt:state.0.exp_avg")}


def test_a_file_that_was_zipped_anew(tmp_path):
    save({"good": torch.ones(9), "bad": torch.full((9,), torch.nan)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old:
        with zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    assert problems(tmp_path / "b.pt") == {("non_finite", "bad")}
    convert(tmp_path / "b.pt", tmp_path / "c.pt")
    run("diff", tmp_path / "a.pt", tmp_path / "c.pt")
