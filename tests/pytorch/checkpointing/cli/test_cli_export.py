"""te-checkpoint convert for inference: names, dtypes, and FP8 weights with their scales."""

import json
import os
import re
import shlex
import shutil
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te
from safetensors.torch import load_file, save_file
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.attention import multi_head_attention, rope

from support.commands import convert, diff, run
from support.cpu_training import assert_same, new_process
from support.exported_llama import EXAMPLES, export_llama, losses_in_transformers, train_llama

TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}


def unfused_rope(*arguments, **options):
    return rope.apply_rotary_pos_emb(*arguments, **{**options, "fused": False})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder with the trained example and its two exports, and its loss in BF16."""
    pytest.importorskip("tqdm", reason="the example needs it")
    folder = tmp_path_factory.mktemp("llama")
    new_process()
    with mock.patch.object(multi_head_attention, "apply_rotary_pos_emb", unfused_rope):
        loss = train_llama(folder, TINY, steps=120, learning_rate=5e-3)
    export_llama(folder, "bf16")
    export_llama(folder, "fp8", "--quantize", "fp8")
    return folder, loss


def changed_copy(folder, name, change):
    """A copy of the FP8 export, in which the scales with this name are changed."""
    file = shutil.copytree(folder / "fp8", folder / name) / "model.safetensors"
    tensors = {k: change(v) if k.endswith(name) else v.clone() for k, v in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return name


def test_transformers_has_the_trained_loss(llama):
    pytest.importorskip("compressed_tensors")
    folder, trained = llama
    names = json.loads((EXAMPLES / "llama_names.json").read_bytes())
    del names["layers.*.self_attention.layernorm_qkv.weight"]["groups"]
    (folder / "ungrouped.json").write_text(json.dumps(names))
    export_llama(folder, "ungrouped", names=folder / "ungrouped.json")
    inverted = changed_copy(folder, "weight_scale", torch.reciprocal)
    losses = losses_in_transformers(folder, "bf16", "fp8", "ungrouped", inverted)
    print(trained, losses)
    assert losses["bf16"] == pytest.approx(trained, rel=1e-3)
    assert losses["fp8"] == pytest.approx(trained, rel=1e-2) and losses["fp8"] != losses["bf16"]
    # The loss does show a wrong split, and weight scales that go the wrong way. It hardly shows
    # input scales that do, so those have a test of their own.
    for name in ("ungrouped", inverted):
        assert losses[name] != pytest.approx(trained, rel=2e-2)


def test_the_export_in_the_docs(llama, tmp_path, monkeypatch):
    folder, _ = llama
    page = (EXAMPLES.parent / "docs/inspecting.md").read_text().partition("## Export")[2]
    _, *arguments = shlex.split(
        re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[0].replace("\\\n", "")
    )
    (tmp_path / "examples").mkdir()
    shutil.copy(EXAMPLES / "llama_names.json", tmp_path / "examples")
    shutil.copy(folder / "config.json", tmp_path / "examples/llama_config.json")
    shutil.copytree(folder / "step", tmp_path / arguments[1])
    monkeypatch.chdir(tmp_path)
    run(*arguments)
    diff(arguments[2], folder / "fp8")


def test_the_layout_of_an_fp8_export(llama):
    folder, _ = llama
    assert sorted(os.listdir(folder / "fp8")) == ["config.json", "model.safetensors"]
    fp8, plain = (load_file(folder / name / "model.safetensors") for name in ("fp8", "bf16"))
    layers = [key.removesuffix(".weight") for key in plain if "_proj" in key]
    scales = {f"{layer}.{kind}_scale" for layer in layers for kind in ("weight", "input")}
    assert len(layers) == 14 and fp8.keys() == plain.keys() | scales
    for layer in layers:
        weight, scale = fp8[f"{layer}.weight"], fp8[f"{layer}.weight_scale"]
        assert weight.dtype == torch.float8_e4m3fn and scale.shape == (1,)
        assert scale == scale.bfloat16()
        expected = plain[f"{layer}.weight"].float()
        torch.testing.assert_close(weight.float() * scale, expected, rtol=0.07, atol=1e-5)
    # vLLM fuses these three, and casts them again unless their scales are equal.
    assert len({fp8[f"model.layers.0.self_attn.{x}_proj.weight_scale"].item() for x in "qkv"}) == 1
    config = json.loads((folder / "fp8/config.json").read_bytes())
    assert config["quantization_config"]["ignore"] == ["model.embed_tokens", "lm_head"]


def test_the_config_is_the_librarys_static_fp8(llama):
    library = pytest.importorskip("compressed_tensors.quantization")
    config = json.loads((llama[0] / "fp8/config.json").read_bytes())["quantization_config"]
    (scheme,) = library.QuantizationConfig.model_validate(config).config_groups.values()
    preset = library.preset_name_to_scheme("FP8", ["Linear"])
    for part in ("weights", "input_activations"):
        for field in ("num_bits", "type", "strategy", "symmetric", "dynamic"):
            assert getattr(getattr(scheme, part), field) == getattr(getattr(preset, part), field)


def quantized(tmp_path, state, names, status=0):
    torch.save(state, tmp_path / "model.pt")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "names.json").write_text(json.dumps(names))
    flags = "--names", tmp_path / "names.json", "--config", tmp_path / "config.json"
    text = convert(
        tmp_path / "model.pt", tmp_path / "new", *flags, "--quantize", "fp8", status=status
    )
    if status:
        return text
    config = json.loads((tmp_path / "new/config.json").read_bytes())["quantization_config"]
    return load_file(tmp_path / "new/model.safetensors"), config


def run_twice(module, recipe, *arguments):
    inputs = torch.randn(32, 16)
    for _ in range(2):
        with te.autocast(recipe=recipe):
            output = module(inputs, *arguments)
        output.sum().backward()
    return inputs


def test_each_product_gets_the_scale_of_its_own_input(tmp_path):
    model = torch.nn.ModuleDict(
        {
            "mlp": te.LayerNormMLP(16, 32, bias=False, device="cpu"),
            "experts": te.GroupedLinear(2, 16, 16, bias=False, device="cpu"),
            "op": te.ops.Sequential(te.ops.BasicLinear(16, 16, device="cpu")),
            "never": te.Linear(16, 16, bias=False, device="cpu"),
        }
    )
    recipe = DelayedScaling(margin=1)
    run_twice(model["mlp"], recipe)
    rows = run_twice(model["experts"], recipe, [16, 16])
    inputs = run_twice(model["op"], recipe)
    names = {"mlp.fc*_weight": "fc*.weight", "experts.weight*": "expert*.weight", "*": "*"}
    tensors, config = quantized(tmp_path, model.state_dict(), names)
    trained = model["mlp"].fp8_meta["scaling_fwd"].scale
    expected = {"fc1": 1 / trained[0], "fc2": 1 / trained[3], "op.0": inputs.abs().max() / 224}
    expected |= {f"expert{n}": part.abs().max() / 224 for n, part in enumerate(rows.chunk(2))}
    found = {k.removesuffix(".input_scale"): v[0] for k, v in tensors.items() if "input_scale" in k}
    torch.testing.assert_close(found, expected)
    assert config["ignore"] == ["never", "lm_head"]
    assert_same(tensors["never.weight"], model["never"].weight)


def test_an_engine_casts_inputs_as_training_did(tmp_path):
    forward = pytest.importorskip("compressed_tensors.quantization.lifecycle.forward")
    scheme = pytest.importorskip("compressed_tensors.quantization").QuantizationScheme
    layer = te.Linear(16, 16, bias=False, device="cpu")
    inputs = run_twice(layer, DelayedScaling())
    tensors, config = quantized(tmp_path, layer.state_dict(), {"weight": "fc.weight"})
    settings = scheme.model_validate(config["config_groups"]["group_0"]).input_activations
    theirs = forward.fake_quantize(inputs, tensors["fc.input_scale"], None, settings)
    torch.testing.assert_close(theirs, layer.quantizers["scaling_fwd"][0](inputs).dequantize())


def test_fp8_weights_keep_their_bits(tmp_path):
    recipe = DelayedScaling()
    with te.quantized_model_init(recipe=recipe):
        layer = te.Linear(16, 16, bias=False, device="cpu", params_dtype=torch.bfloat16)
    with te.autocast(recipe=recipe):
        layer(torch.randn(16, 16).bfloat16())
    tensors, _ = quantized(tmp_path, layer.state_dict(), {"weight": "fc.weight"})
    assert_same(tensors["fc.weight"].view(torch.uint8), layer.weight._data)
    assert_same(tensors["fc.weight_scale"], layer.weight._scale_inv)


def test_a_recipe_without_state_gets_dynamic_inputs(tmp_path):
    model = torch.nn.Sequential(*(te.Linear(16, 16, bias=False, device="cpu") for _ in range(2)))
    run_twice(model, Float8CurrentScaling())
    tensors, config = quantized(tmp_path, model.state_dict(), {"1.*": "lm_head.*", "*": "*"})
    assert tensors.keys() == {"0.weight", "0.weight_scale", "lm_head.weight"}
    assert config["config_groups"]["group_0"]["input_activations"]["dynamic"]


def test_what_cannot_be_quantized(tmp_path):
    state = te.LayerNormMLP(16, 16, device="cpu").state_dict()
    assert "looks for LAYER.weight" in quantized(tmp_path, state, {"*": "*"}, status=2)
    state["fc2_weight"][0, 0] = torch.nan
    names = {"fc*_weight": "fc*.weight", "*": "*"}
    assert "fc2_weight in" in quantized(tmp_path, state, names, status=2)
    del state["_extra_state"]
    assert "no _extra_state keys" in quantized(tmp_path, state, names, status=2)
    assert not (tmp_path / "new").exists()


ROWS = torch.arange(12.0).view(6, 2)


def renamed(tmp_path, text, *flags, status=0):
    torch.save({"a.0.w": ROWS, "count": torch.tensor(3)}, tmp_path / "old.pt")
    (tmp_path / "names.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    new = tmp_path / "new.safetensors"
    message = convert(
        tmp_path / "old.pt", new, "--names", tmp_path / "names.json", *flags, status=status
    )
    return message if status else load_file(new)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_split_in_groups(encoding, tmp_path):
    rules = '{"*": "*",\r\n "a.*.w": {"split": [["q*", 2], ["k*", 1]], "groups": 2.0}}'
    new = renamed(tmp_path, rules.encode(encoding), "--dtype", "float16")
    expected = {"q0": ROWS[[0, 1, 3, 4]].half(), "k0": ROWS[[2, 5]].half()}
    assert_same(new, {**expected, "count": torch.tensor(3)})


@pytest.mark.parametrize(
    "rules, cause",
    [
        ('{"a.*.w": "b.*"}', "no rule for 1 tensors (count)"),
        ('{"*": "b"}', "as many *"),
        ('{"a.0.w": "b", "count": "b"}', "gives the name b to both"),
        ('{"*": "*", "*": null}', 'the key "*" twice'),
        ('{"*": "*",}', "line 1 column"),
        ('["*"]', "one JSON object"),
        ('{"*": "* "}', "has a space"),
        ('{"*": 3}', "must be a name"),
        ('{"*": {"split": [["*", 1]], "group": 2}}', "must be a name"),
        ('{"*": {"split": {"q*": 1, "k*": 1}}}', "a list of pairs"),
        ('{"a*": "*", "*w": "*"}', "fits a.0.w as well as"),
        ('{"*": {"split": [["*", "heads"]]}}', "'heads', which is no positive integer"),
        ('{"a.0.w": {"split": [["q", 3], ["k", 1]]}, "*": "*"}', "does not fit its shape [6, 2]"),
        ('{"*": null}', "leaves out every tensor"),
    ],
)
def test_a_wrong_mapping(rules, cause, tmp_path):
    (message,) = renamed(tmp_path, rules, status=2).splitlines()
    assert cause in message and "names.json" in message
    assert sorted(os.listdir(tmp_path)) == ["names.json", "old.pt"]


def test_a_folders_own_config_follows_the_dtype(tmp_path):
    (folder := tmp_path / "old").mkdir()
    save_file({"weight": torch.tensor([1e5])}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"dtype": "float32", "size": 1}')
    assert "Left out" not in convert(folder, tmp_path / "new", "--dtype", "bfloat16")
    config = json.loads((tmp_path / "new/config.json").read_bytes())
    assert (config["dtype"], config["size"]) == ("bfloat16", 1)
    assert "too large for float16" in convert(
        folder, tmp_path / "x", "--dtype", "float16", status=2
    )
    assert "--format pretrained" in convert(
        folder, tmp_path / "x.pt", "--dtype", "float16", status=2
    )
