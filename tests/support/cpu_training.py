"""Drive the real FP8 bookkeeping of modules, with random amaxes in place of the kernels' own."""

import contextlib
import io
import multiprocessing
import tempfile
import traceback
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8CurrentScaling,
    Format,
)
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
from transformer_engine.pytorch.ops.fuser import OperationFuser
from transformer_engine.pytorch.quantization import DelayedScalingRequest, FP8GlobalStateManager

RECIPE = DelayedScaling(amax_history_len=4)
TENSOR_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")
MODULES = {
    "Linear": lambda: te.Linear(16, 16, device="cpu"),
    "LayerNormLinear": lambda: te.LayerNormLinear(16, 16, device="cpu"),
    "LayerNormMLP": lambda: te.LayerNormMLP(16, 16, device="cpu"),
    "GroupedLinear": lambda: te.GroupedLinear(4, 16, 16, device="cpu"),
    "DotProductAttention": lambda: te.DotProductAttention(2, 16),
    "ops.BasicLinear": lambda: te.ops.BasicLinear(16, 16, device="cpu"),
    "ops.Quantize": te.ops.Quantize,
}


def build(*kinds):
    return torch.nn.Sequential(*(MODULES[kind]() for kind in kinds or MODULES))


def picklable_linear():
    """Upstream's default initialisers are local functions, which cannot be pickled."""
    return te.Linear(16, 16, device="cpu", bias=False, init_method=torch.nn.init.normal_)


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def delayed_request(role):
    return DelayedScalingRequest(amax_history_len=4)


CUSTOM_RECIPE = CustomRecipe(qfactory=delayed_request)


def stateful_modules(model):
    kinds = (TransformerEngineBaseModule, te.ops.BasicOperation)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def begin_forward(module):
    """What a forward pass does before its first kernel."""
    if isinstance(module, TransformerEngineBaseModule):
        known = {te.LayerNormMLP: 2, te.DotProductAttention: 3}
        num_gemms = getattr(module, "num_gemms", known.get(type(module), 1))
        inp = SimpleNamespace(is_cuda=True, dtype=torch.float32, is_contiguous=lambda: True)
        module.prepare_forward(inp, num_gemms)
        module.end_forward()
        return
    manager = FP8GlobalStateManager
    fuser = vars(module).setdefault("test_fuser", OperationFuser([module]))
    recipe = manager.get_fp8_recipe() if manager.is_fp8_enabled() else None
    fuser.maybe_fuse_ops(True, recipe, torch.empty(0, requires_grad=True), [[]])
    module.pre_fuser_forward(requires_grad=True)


def quantizers(module, way):
    if isinstance(module, TransformerEngineBaseModule):
        return module.quantizers[f"scaling_{way}"]
    return (module._quantizers or {}).get({"fwd": "forward", "bwd": "backward"}[way], [])


def record_amaxes(module, way, generator):
    for quantizer in quantizers(module, way):
        if isinstance(quantizer, te.Float8Quantizer):
            quantizer.calibrate(torch.randn(4, generator=generator))


def step(model, recipe=RECIPE, seed=0, skip=(), autocast_each=False, group=None):
    generator = torch.Generator().manual_seed(seed)
    modules = [module for name, module in stateful_modules(model).items() if name not in skip]
    for region in [[module] for module in modules] if autocast_each else [modules]:
        with te.autocast(recipe=recipe, amax_reduction_group=group):
            for module in region:
                begin_forward(module)
                record_amaxes(module, "fwd", generator)
    if torch.is_grad_enabled():
        for module in modules:
            record_amaxes(module, "bwd", generator)
        FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)


def train(model, recipe=RECIPE, seeds=range(3), **options):
    for seed in seeds:
        step(model, recipe, seed, **options)
    return model


def evaluate(model, recipe=RECIPE, seed=99):
    with torch.no_grad():
        step(model.eval(), recipe, seed)
    return model.train()


def bf16_pass(model):
    for module in stateful_modules(model).values():
        begin_forward(module)


def first_forward(model, recipe=RECIPE):
    """Set the model up for a recipe, and change no scale."""
    with torch.no_grad(), te.autocast(recipe=recipe):
        bf16_pass(model)


def live_values(model):
    """Copies of the scales and amax histories, read straight off the modules."""
    values = {}
    for name, module in stateful_modules(model).items():
        if isinstance(module, TransformerEngineBaseModule):
            metas = [module.fp8_meta]
        else:
            metas = filter(None, (module._fp8_metas or {}).values())
        for meta in metas:
            for key in TENSOR_KEYS:
                field, _, way = key.rpartition("_")
                tensor = getattr(meta.get(f"scaling_{way}"), field, None)
                if tensor is not None:
                    values[f"{name}.{key}".lstrip(".")] = tensor.clone()
    return values


def assert_same(actual, expected):
    assert len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def new_process():
    FP8GlobalStateManager.reset()


def dcp_load(model, folder, planner=None):
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder, planner=planner)
    model.load_state_dict(state["model"])
    return model


@contextlib.contextmanager
def fp8_warnings():
    """Collects the text of every warning about FP8 state or recipes, repeats included."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    for warning in caught:
        text = str(warning.message)
        if "FP8" in text or "Recipe type" in text or warning.category is te.InexactResumeWarning:
            may_be_no_resume = "ecipe" in text or "were loaded without FP8 state" in text
            assert may_be_no_resume or warning.category is te.InexactResumeWarning, text
            messages.append(text)


def on_ranks(world_size, function):
    """Run a function on forked ranks of a real process group, and return their results."""

    def run(rank, folder):
        try:
            # Renew the thread pool that the fork has broken, before new threads race to do it.
            torch.set_num_threads(1)
            new_process()
            dist.init_process_group(
                "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size
            )
            result = function(rank)
            dist.barrier()
        except BaseException:
            result = RuntimeError(traceback.format_exc())
        torch.save(result, f"{folder}/{rank}")

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=(rank, folder)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(timeout=120)
            process.kill()
        results = [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(world_size)]
    errors = [str(result) for result in results if isinstance(result, RuntimeError)]
    assert not errors, "\n".join(errors)
    return results


RECIPES = {
    "delayed": RECIPE,
    "default history": DelayedScaling(),
    "margin": DelayedScaling(amax_history_len=1, margin=2, fp8_format=Format.E4M3),
    "lambda": DelayedScaling(amax_history_len=4, amax_compute_algo=lambda h: h.mean(dim=0)),
    "custom": CUSTOM_RECIPE,
    "current with attention": Float8CurrentScaling(fp8_dpa=True),
}
