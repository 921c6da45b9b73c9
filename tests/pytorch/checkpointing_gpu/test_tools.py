"""Other tools save and load a model that was trained with delayed scaling."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from build_tools import stock
from support import gpu_job

gpu_job.skip_without_gpu(can_be_emulated=False)

RECIPE = DelayedScaling(amax_history_len=16)


def build():
    # The default initialisers are local functions, which keep any model from being pickled whole.
    options = {"bias": False, "init_method": torch.nn.init.xavier_normal_}
    return torch.nn.Sequential(te.Linear(64, 64, **options), te.Linear(64, 64, **options))


def batch(seed):
    return torch.randn(32, 64, generator=torch.Generator().manual_seed(seed)).cuda()


def train(model):
    FP8GlobalStateManager.reset()
    for seed in range(3):
        with te.autocast(recipe=RECIPE):
            output = model(batch(seed))
        output.square().sum().backward()
    return model


@torch.no_grad()
def output_of(model):
    with te.autocast(recipe=RECIPE):
        return model(batch(9))


def loaded(state):
    model = build()
    model.load_state_dict(state)
    return model


def safetensors_file(model, folder):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(model.state_dict(), folder / "model.safetensors")
    return loaded(safetensors.load_file(folder / "model.safetensors"))


def hugging_face_model():
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "te_test"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.layers = build()
            self.post_init()

    return Model(Config())


def save_pretrained(model, folder):
    wrapper = hugging_face_model()
    wrapper.layers = model
    wrapper.save_pretrained(folder)
    state = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    return loaded({key.removeprefix("layers."): value for key, value in state.items()})


def from_pretrained(model, folder):
    wrapper = hugging_face_model()
    wrapper.layers = model
    wrapper.save_pretrained(folder)
    return type(wrapper).from_pretrained(folder).cuda().layers


def accelerate_state(model, folder):
    accelerate = pytest.importorskip("accelerate")
    saving = accelerate.Accelerator()
    loading = accelerate.Accelerator()
    fresh = build()
    saving.prepare(model)
    saving.save_state(folder)
    loading.prepare(fresh)
    loading.load_state(folder)
    return fresh


def lightning_trainer(model, folder):
    lightning = pytest.importorskip("lightning")
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

        def training_step(self, inputs):
            with te.autocast(recipe=RECIPE):
                return self.layers(inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    batches = torch.utils.data.DataLoader([batch(0), batch(1)], batch_size=None)

    def fit(layers, checkpoint=None):
        environment = LightningEnvironment()
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(devices=1, max_steps=2, plugins=environment, **options)
        trainer.fit(Module(layers), batches, ckpt_path=checkpoint)
        layers.cuda()
        return trainer

    fit(model).save_checkpoint(folder / "last.ckpt")
    fresh = build()
    fit(fresh, folder / "last.ckpt")
    return fresh


def deepcopy(model, folder):
    return loaded(copy.deepcopy(model).state_dict())


def whole_model(model, folder):
    torch.save(model, folder / "model.pt")
    return torch.load(folder / "model.pt", weights_only=False)


def converted_dcp(model, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    dcp_to_torch_save(folder / "dcp", folder / "model.pt")
    return loaded(torch.load(folder / "model.pt"))


NEED_TENSORS = [safetensors_file, save_pretrained, from_pretrained, accelerate_state]
TOOLS = [*NEED_TENSORS, lightning_trainer, deepcopy, whole_model, converted_dcp]


def chosen(form):
    return te.extra_state_format(form) if form else contextlib.nullcontext()


@pytest.mark.parametrize("form", [None, "dict", "pickle"])
@pytest.mark.parametrize("tool", TOOLS)
def test_round_trip(tool, form, tmp_path):
    model = train(build())
    if form == "dict" and tool in NEED_TENSORS:
        # The user's own choice holds, even against a framework's needs.
        with pytest.raises((AttributeError, ValueError), match="tuple"), chosen(form):
            tool(model, tmp_path)
        return
    with chosen(form):
        restored = tool(model, tmp_path)
    for before, after in zip(model, restored, strict=True):
        assert torch.equal(after.weight, before.weight)
        for key in ("scaling_fwd", "scaling_bwd"):
            assert torch.equal(after.fp8_meta[key].amax_history, before.fp8_meta[key].amax_history)
    assert torch.equal(output_of(restored), output_of(model))


@pytest.mark.parametrize("form", [None, "dict", "pickle"])
def test_onnx_export(form, tmp_path):
    onnx = pytest.importorskip("onnx")
    from transformer_engine.pytorch.export import te_translation_table

    model = train(build()).eval()
    with chosen(form), torch.no_grad(), te.autocast(recipe=RECIPE), te.onnx_export(enabled=True):
        torch.onnx.export(
            model,
            (batch(0),),
            tmp_path / "model.onnx",
            dynamo=True,
            custom_translation_table=te_translation_table,
        )
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert sum("QuantizeLinear" in node.op_type for node in nodes) >= 2


STOCK_SCRIPT = """
import sys, torch, transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
assert not hasattr(te, "TELoadPlanner")
state, batch, expected = torch.load(sys.argv[1])
model = torch.nn.Sequential(te.LayerNormMLP(64, 64), te.ops.Sequential(te.ops.BasicLinear(64, 64)))
model.load_state_dict(state)
with torch.no_grad(), te.autocast(recipe=DelayedScaling(amax_history_len=16)):
    print(torch.equal(model(batch), expected))
"""


def test_stock_reads_the_pickle_form(tmp_path):
    layers = te.LayerNormMLP(64, 64), te.ops.Sequential(te.ops.BasicLinear(64, 64))
    model = train(torch.nn.Sequential(*layers))
    with te.extra_state_format("pickle"):
        torch.save((model.state_dict(), batch(9), output_of(model)), tmp_path / "model.pt")
    path = os.pathsep.join([str(stock.lay_out(tmp_path / "stock")), os.getenv("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    command = [sys.executable, "-c", STOCK_SCRIPT, tmp_path / "model.pt"]
    assert subprocess.check_output(command, env=environment).split()[-1] == b"True"
