"""te-checkpoint convert: forms, formats, FP8 weights and failures."""

import collections
import contextlib
import io
import json
import os
import pickle
import shutil

import pytest
import safetensors
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.checkpointing.cli.__main__ import main

from support.commands import convert, diff, inspect, verify
from support.cpu_training import assert_same, build, first_forward, live_values, train
from support.frozen_samples import DATA, recorded_model

STOCK = DATA / "stock-2.21/delayed"


def weights_in(state):
    return {key: value for key, value in state.items() if "_extra_state" not in key}


def read(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=True)
    if path.suffix == ".safetensors":
        return load_file(path)
    state = recorded_model().state_dict()
    dcp.load(state, checkpoint_id=path)
    return state


@pytest.mark.parametrize(
    "source, name",
    [
        *(("stock-2.21/delayed/dcp", name) for name in ("new.pt", "new.safetensors", "new")),
        ("stock-2.21/delayed/full.pt", "new.pt"),
        ("format-1/full.pt", "new.safetensors"),
        ("format-1/dcp", "new"),
    ],
)
def test_to_the_present_form(source, name, tmp_path):
    source, new = DATA / source, tmp_path / name
    text = convert(source, new, *(("--only", "model") if source.is_dir() else ()))
    assert "States written in the tensor form: 3" in text and "weights_only" not in text
    assert [module["format"] for module in inspect(new, "--json")["modules"]] == ["tensor"] * 3
    model = recorded_model()
    model.load_state_dict(read(new))
    first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
    assert_same(dict(model.named_parameters()), weights_in(torch.load(source.with_name("full.pt"))))
    live = torch.load(source.with_name("live.pt"))
    saved = {key: model.get_submodule(key.rpartition(".")[0]).get_extra_state() for key in live}
    assert_same({key: state[key.rpartition(".")[2]] for key, state in saved.items()}, live)
    assert os.listdir(tmp_path) == [name]


def test_stocks_form_has_stocks_layout_after_a_trip_through_ours(tmp_path):
    """Stock's state does not say whether it is a module's or an operation's."""
    convert(STOCK / "full.pt", tmp_path / "ours.pt")
    convert(tmp_path / "ours.pt", tmp_path / "stock.pt", "--state", "stock")
    original, new = read(STOCK / "full.pt"), read(tmp_path / "stock.pt")
    assert list(new) == list(original)
    for key in original.keys() - weights_in(original):
        wanted, found = (pickle.loads(state[key].numpy().tobytes()) for state in (original, new))
        for mode in ("forward", "backward") if "forward" in wanted else (None,):
            one, other = (found[mode], wanted[mode]) if mode else (found, wanted)
            assert repr(one["recipe"]) == repr(other["recipe"])
            assert one["extra_fp8_variables"].items() <= other["extra_fp8_variables"].items()
            tensors = {name: value for name, value in other.items() if torch.is_tensor(value)}
            assert_same({name: one[name] for name in tensors}, tensors)


def test_every_kind_of_module_through_stocks_form(tmp_path):
    model = train(build())
    torch.save(model.state_dict(), tmp_path / "ours.pt")
    convert(tmp_path / "ours.pt", tmp_path / "stock.pt", "--state", "stock")
    assert {m["format"] for m in inspect(tmp_path / "stock.pt", "--json")["modules"]} == {"pickle"}
    fresh = build()
    fresh.load_state_dict(read(tmp_path / "stock.pt"))
    first_forward(fresh)
    assert_same(live_values(fresh), live_values(model))


def test_state_from_1_x_loads_with_weights_only(tmp_path):
    live, file = torch.load(DATA / "format-1/live.pt"), io.BytesIO()
    torch.save({key[2:]: value for key, value in live.items() if key.startswith("0.")}, file)
    torch.save({"_extra_state": file}, tmp_path / "old.pt")
    convert(tmp_path / "old.pt", tmp_path / "new.pt")
    layer = te.Linear(32, 32, device="cpu")
    layer.set_extra_state(read(tmp_path / "new.pt")["_extra_state"])
    assert_same(layer.get_extra_state()["amax_history_bwd"], live["0.amax_history_bwd"])


def test_only_two_tensors_with_one_name_are_refused_for_safetensors(tmp_path):
    torch.save({"losses": collections.deque([torch.ones(1)], maxlen=9)}, tmp_path / "deque.pt")
    convert(tmp_path / "deque.pt", new := tmp_path / "new.safetensors")
    assert_same(read(new), {"losses.0": torch.ones(1)})
    torch.save({"a": {"b": torch.ones(1)}, "a.b": torch.zeros(1)}, tmp_path / "twice.pt")
    text = convert(tmp_path / "twice.pt", tmp_path / "twice.safetensors", status=2)
    assert "two values named a.b" in text


def test_a_dcp_folder_becomes_what_dcps_own_tool_makes(tmp_path):
    convert(STOCK / "dcp", tmp_path / "copy")
    convert(tmp_path / "copy", tmp_path / "ours.pt")
    dcp_to_torch_save(STOCK / "dcp", tmp_path / "theirs.pt")
    ours, theirs = read(tmp_path / "ours.pt"), read(tmp_path / "theirs.pt")
    assert_same(weights_in(ours["model"]), weights_in(theirs["model"]))
    assert_same(ours["optimizer"]["state"], theirs["optimizer"]["state"])
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]
    assert "left out, as safetensors holds only tensors" in convert(
        STOCK / "dcp", tmp_path / "all.safetensors"
    )


def test_an_optimizer_finds_its_moments(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    (optimizer := torch.optim.Adam([weight])).step()
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path / "dcp")
    convert(tmp_path / "dcp", tmp_path / "new.pt")
    (fresh := torch.optim.Adam([weight])).load_state_dict(read(tmp_path / "new.pt")["optimizer"])
    assert_same(fresh.state[weight], optimizer.state[weight])


@pytest.mark.parametrize("name", ["new.pt", "new.safetensors"])
def test_tensors_of_any_layout(name, tmp_path):
    flat = torch.arange(24.0)
    state = {"a": flat[4:16].view(3, 4).T, "b": flat[::5], "tied": flat, "again": flat}
    state |= {"none": torch.empty(0, 3), "scalar": torch.tensor(7), "mask": flat > 3}
    state |= {"wide": torch.ones(1).expand(1, 3), "parameter": torch.nn.Parameter(flat.half())}
    state |= {"fp8": flat.to(torch.float8_e5m2), "other._extra_state": torch.arange(3)}
    torch.save({"run": {f"net.{key}": value for key, value in state.items()}}, tmp_path / "old.pt")
    convert(tmp_path / "old.pt", tmp_path / name, "--state", "drop", "--only", "run.net")
    assert_same(new := read(tmp_path / name), state)
    assert name != "new.pt" or new["tied"].data_ptr() == new["again"].data_ptr()
    assert (tmp_path / name).stat().st_mode == (tmp_path / "old.pt").stat().st_mode


def fp8_bytes(*shape):
    """Any finite values, in either format."""
    return torch.randint(0, 0x78, shape, dtype=torch.uint8) | torch.randint(0, 2, shape).byte() << 7


def per_tensor(fp8_dtype=te.DType.kFloat8E4M3, transposed=False):
    data = {"data": fp8_bytes(160, 288)}
    data = {"data": None, "data_transpose": data["data"].T.contiguous()} if transposed else data
    options = {"fp8_scale_inv": torch.rand(1), "fp8_dtype": fp8_dtype, "device": "cpu"}
    weight = te.Float8Tensor((160, 288), torch.bfloat16, **data, **options)
    return weight, weight.dequantize()


def block_scaled(dimensions, way="rowwise"):
    quantizer = te.Float8BlockQuantizer(
        te.DType.kFloat8E4M3, rowwise=True, columnwise=True, block_scaling_dim=dimensions
    )
    parts = dict.fromkeys(f"{w}wise_{x}" for w in ("row", "column") for x in ("data", "scale_inv"))
    parts[f"{way}_data"] = fp8_bytes(160, 288) if way == "rowwise" else fp8_bytes(288, 160)
    parts[f"{way}_scale_inv"] = torch.rand(quantizer.get_scale_shape((160, 288), way != "rowwise"))
    options = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer, "device": "cpu"}
    weight = te.Float8BlockwiseQTensor(
        (160, 288), torch.bfloat16, is_2D_scaled=dimensions == 2, **parts, **options
    )
    return weight, weight.dequantize()


def mxfp8(way="rowwise", swizzled=False):
    """Its own dequantize needs a Blackwell GPU, so the values follow the format's definition."""
    quantizer, axis = te.MXFP8Quantizer(te.DType.kFloat8E4M3), int(way == "rowwise")
    shape = quantizer.get_scale_shape((160, 288), way != "rowwise")
    data, exponents = fp8_bytes(160, 288), torch.randint(110, 140, shape, dtype=torch.uint8)
    parts = dict.fromkeys(f"{w}wise_{x}" for w in ("row", "column") for x in ("data", "scale_inv"))
    parts |= {f"{way}_data": data, f"{way}_scale_inv": exponents}
    options = {"fp8_dtype": quantizer.dtype, "quantizer": quantizer, "device": "cpu"}
    weight = te.MXFP8Tensor(
        (160, 288), torch.bfloat16, with_gemm_swizzled_scales=swizzled, **parts, **options
    )
    scales = 2.0 ** (exponents.repeat_interleave(32, axis)[:160, :288].int() - 127)
    return weight, (data.view(torch.float8_e4m3fn).float() * scales).bfloat16()


WEIGHTS = {
    "E4M3": per_tensor,
    "E5M2": lambda: per_tensor(te.DType.kFloat8E5M2),
    "transposed": lambda: per_tensor(transposed=True),
    "tiles": lambda: block_scaled(2),
    "tiles by columns": lambda: block_scaled(2, "columnwise"),
    "rows": lambda: block_scaled(1),
    "columns": lambda: block_scaled(1, "columnwise"),
    "MXFP8": mxfp8,
    "MXFP8 by columns": lambda: mxfp8("columnwise"),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_fp8_weights_are_dequantized_or_kept(kind, tmp_path):
    weight, values = WEIGHTS[kind]()
    state = {"weight": weight, "_extra_state": read(STOCK / "full.pt")["0._extra_state"]}
    torch.save(state, tmp_path / "fp8.pt")
    for name in ("plain.pt", "plain.safetensors"):
        convert(tmp_path / "fp8.pt", tmp_path / name, "--state", "drop")
        layer = torch.nn.Linear(288, 160, bias=False, dtype=torch.bfloat16)
        layer.load_state_dict(new := read(tmp_path / name))
        assert type(new["weight"]) is torch.Tensor
        assert_same(new, {"weight": values})
    assert "dequantized" not in convert(tmp_path / "fp8.pt", tmp_path / "kept.pt")
    kept = read(tmp_path / "kept.pt")["weight"]
    assert type(kept) is type(weight)
    assert_same(kept.get_data_tensors(), weight.get_data_tensors())
    assert "may round them" in convert(tmp_path / "fp8.pt", tmp_path / "recast.safetensors")


def test_weights_that_cannot_be_dequantized_are_refused_by_name(tmp_path):
    torch.save({"fc.weight": mxfp8(swizzled=True)[0]}, tmp_path / "fp8.pt")
    message = convert(tmp_path / "fp8.pt", tmp_path / "new.pt", "--state", "drop", status=2)
    assert "fc.weight in" in message and "MXFP8 tensor with swizzled scales" in message
    torch.save({"fc.weight": torch.eye(2).to_sparse()}, tmp_path / "sparse.pt")
    assert "sparse" in convert(tmp_path / "sparse.pt", tmp_path / "new.safetensors", status=2)
    assert sorted(os.listdir(tmp_path)) == ["fp8.pt", "sparse.pt"]


def test_a_sharded_folder_becomes_one_for_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "te_convert_test"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
            self.post_init()

    model = Model(Config())
    model.layers = train(build("Linear", "Linear"))
    model.save_pretrained(tmp_path / "fp8", max_shard_size=1500)
    assert len(list(tmp_path.glob("fp8/*.safetensors"))) > 1
    convert(tmp_path / "fp8", tmp_path / "plain", "--state", "drop")
    assert sorted(os.listdir(tmp_path / "plain")) == ["config.json", "model.safetensors"]
    plain, problems = Model.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(problems.values())
    assert_same(plain.state_dict(), weights_in(model.state_dict()))


def test_one_of_several_models(tmp_path):
    (folder := tmp_path / "step").mkdir()
    for number, name in enumerate(("model", "model_1")):
        save_file({"weight": torch.tensor([number])}, folder / f"{name}.safetensors")
    assert "--only, from model, model_1" in convert(folder, tmp_path / "new.pt", status=2)
    convert(folder, tmp_path / "new.pt", "--only", "model_1")
    assert read(tmp_path / "new.pt") == {"weight": 1}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "destination, flags, cause",
    [
        ("taken.pt", (), "exists already"),
        ("dangling.pt", (), "exists already"),
        ("dcp/new.pt", (), "inside the source"),
        ("link/new.pt", (), "inside the source"),
        ("absent/new.pt", (), "create it first"),
        ("new.pt", ("--only", "net"), "its keys start with model, optimizer"),
        ("new.pt", ("--only", "model.0.weight"), "has no dict under"),
        ("new.pt", ("--tp-rank", "0"), "no tensor-parallel shards"),
    ],
)
def test_refusals_change_nothing(destination, flags, cause, tmp_path):
    source = shutil.copytree(STOCK / "dcp", tmp_path / "dcp")
    (tmp_path / "taken.pt").write_text("a checkpoint")
    (tmp_path / "dangling.pt").symlink_to("nowhere")
    (tmp_path / "link").symlink_to("dcp")
    before = files_in(tmp_path)
    assert cause in convert(source, tmp_path / destination, *flags, status=2)
    assert files_in(tmp_path) == before


def test_two_states_with_one_dotted_name(tmp_path):
    state = read(STOCK / "full.pt")["0._extra_state"]
    torch.save({"a": {"b._extra_state": state}, "a.b._extra_state": state}, tmp_path / "old.pt")
    assert "Two states" in convert(tmp_path / "old.pt", tmp_path / "new.pt", status=2)


@pytest.mark.parametrize("name", ["new.pt", "new.safetensors", "new"])
@pytest.mark.parametrize("sample", ["dcp/__1_0.distcp", "full.pt"])
def test_a_changed_bit_in_a_weight(sample, name, tmp_path):
    file = shutil.copytree(STOCK, tmp_path / "old") / sample
    data = bytearray(file.read_bytes())
    data[data.index(read(STOCK / "full.pt")["2.0.weight"][-1].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    before = files_in(tmp_path)
    message = convert(tmp_path / "old" / sample.partition("/")[0], tmp_path / name, status=2)
    assert f"{file} is damaged" in message and "checksum" in message
    assert files_in(tmp_path) == before


def test_damaged_state_can_only_be_dropped(tmp_path):
    state = read(STOCK / "full.pt")
    torch.save(state | {"1._extra_state": state["1._extra_state"][:500]}, tmp_path / "old.pt")
    message = convert(tmp_path / "old.pt", tmp_path / "new.pt", status=2)
    assert "old.pt" in message and "1._extra_state" in message and "--state drop" in message
    convert(tmp_path / "old.pt", tmp_path / "new.pt", "--state", "drop")
    assert_same(read(tmp_path / "new.pt"), weights_in(state))


@pytest.mark.parametrize("name", ["new.pt", "new.safetensors", "new"])
def test_ctrl_c_halfway_leaves_nothing(name, tmp_path):
    class Terminal(io.StringIO):
        def write(self, text):
            if text.startswith(" 5"):
                assert any(files_in(tmp_path).values())
                raise KeyboardInterrupt

    with contextlib.redirect_stderr(Terminal()), pytest.raises(KeyboardInterrupt):
        main(["convert", str(STOCK / "dcp"), str(tmp_path / name)])
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "dtype, shape", [("F8_E8M0", [2, 3]), ("F4", [2, 6]), ("F4", [4, 3]), ("F6_E2M3", [8])]
)
def test_the_narrow_dtypes_of_safetensors(dtype, shape, tmp_path):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, 6]}
    header = json.dumps({"weight": entry}).encode()
    old, new = tmp_path / "old.safetensors", tmp_path / "new.safetensors"
    old.write_bytes(len(header).to_bytes(8, "little") + header + b"abcdef")
    assert "damaged" not in inspect(old) + verify(old)
    convert(old, new)
    diff(old, new)
    ((_, found),) = safetensors.deserialize(new.read_bytes())
    assert (found["dtype"], found["shape"], bytes(found["data"])) == (dtype, shape, b"abcdef")
    if shape[0] == 2 and (dtype != "F4" or hasattr(torch, "float4_e2m1fn_x2")):
        convert(old, tmp_path / "new.pt")
        weight = read(tmp_path / "new.pt")["weight"]
        assert weight.dtype == load_file(old)["weight"].dtype and weight.shape == (2, 3)
    else:
        assert "has no dtype" in convert(old, tmp_path / "new.pt", status=2)


@pytest.mark.parametrize("flags", [(), ("--dtype", "bfloat16")])
def test_a_lack_of_memory_is_not_blamed_on_the_disk(flags, tmp_path):
    # The file is tiny, and the tensor is larger than any address space.
    torch.save({"huge": torch.ones(1).expand(2**58)}, tmp_path / "old.pt")
    text = convert(tmp_path / "old.pt", tmp_path / "new.safetensors", "--quiet", *flags, status=2)
    assert text.startswith("te-checkpoint: out of memory") and text.count("\n") == 1
    assert os.listdir(tmp_path) == ["old.pt"]
