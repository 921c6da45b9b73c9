"""Everyday things that users do with a state dict: python programs.py RESULTS

They run on stock and on the fork. Each asserts what its user expects, and returns what it computed.
RESULTS gets that, or the traceback, with the GPU memory that the program left behind.
"""

import copy
import gc
import io
import itertools
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ.update(NVTE_TORCH_COMPILE="0", NVTE_BIAS_GELU_NVFUSION="0")

import torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling  # noqa: E402
from transformer_engine.pytorch.quantization import FP8GlobalStateManager  # noqa: E402

# A weight has 2 MiB, so that one too many shows in the memory.
WIDTH, BF16 = 1024, torch.bfloat16
BEFORE, AFTER = range(2), range(2, 5)


class Experts(te.GroupedLinear):
    def forward(self, x):
        return super().forward(x, [16, 16])


LAYERS = {
    "Linear": lambda: te.Linear(WIDTH, WIDTH, params_dtype=BF16),
    "GroupedLinear": lambda: Experts(2, WIDTH, WIDTH, params_dtype=BF16),
    "ops": lambda: te.ops.Sequential(
        te.ops.BasicLinear(WIDTH, WIDTH, dtype=BF16), te.ops.Bias(WIDTH, dtype=BF16)
    ),
}
RECIPES = {
    "delayed": DelayedScaling(amax_history_len=4),
    "current": Float8CurrentScaling(),
    "bf16": None,
}
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Run:
    def __init__(self, layer, recipe, folder):
        self.layer, self.recipe, self.folder = LAYERS[layer], RECIPES[recipe], folder

    def fresh(self, seed=1):
        """The model as a new process builds it."""
        FP8GlobalStateManager.reset()
        torch.manual_seed(seed)
        return self.layer()

    def trained(self):
        self.train(model := self.fresh(seed=0), BEFORE)
        return model

    def forward(self, model, step):
        values = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step)) * (1 + step)
        with te.autocast(enabled=self.recipe is not None, recipe=self.recipe):
            return model(values.to("cuda", BF16).requires_grad_())

    def train(self, model, steps=AFTER):
        """The outputs, and some of the gradients and weights of each step."""
        seen, optimizer = [], torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
        for step in steps:
            outputs = self.forward(model, step)
            outputs.float().square().mean().backward()
            optimizer.step()
            seen += [outputs, *(t for w in model.parameters() for t in (w[:4], w.grad[:4]))]
            seen = [tensor.detach().to("cpu", copy=True) for tensor in seen]
            optimizer.zero_grad()
        return seen

    def resumes(self, state, expected, model=None):
        model = self.fresh() if model is None else model
        model.load_state_dict(state)
        return same(self.train(model), expected)

    def resumes_through(self, way):
        state = way(model := self.trained())
        return self.resumes(state, self.train(model))

    def dcp_loaded(self, model, name=""):
        dcp.load(state := model.state_dict(), checkpoint_id=self.folder / name)
        return state


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return actual


def mapped(function):
    return lambda model: {key: function(value) for key, value in model.state_dict().items()}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@program
def values_are_cloned(run):
    return run.resumes_through(mapped(lambda value: value.detach().clone()))


@program
def values_go_to_the_cpu(run):
    return run.resumes_through(mapped(lambda value: value.to("cpu", copy=True)))


@program
def values_are_averaged(run):
    return run.resumes_through(mapped(lambda v: (v + v) / 2 if v.is_floating_point() else v))


@program
def values_go_into_safetensors(run):
    def way(model):
        save_file(model.state_dict(), run.folder / "model.safetensors")
        return load_file(run.folder / "model.safetensors")

    return run.resumes_through(way)


@program
def a_load_assigns(run):
    state = through_a_file((model := run.trained()).state_dict())
    expected = run.train(model)
    (model := run.fresh()).load_state_dict(state, assign=True)
    return same(run.train(model), expected)


@program
def best_beside_last(run):
    best = mapped(lambda v: v.clone() if v.is_floating_point() else v)(model := run.trained())
    expected = run.train(model)
    return run.resumes(through_a_file({"last": model.state_dict(), "best": best})["best"], expected)


@program
def a_kept_state_dict_is_saved_later(run):
    state = (model := run.fresh(seed=0)).state_dict()
    run.train(model, BEFORE)
    return run.resumes(through_a_file(state), run.train(model))


@program
def a_weight_changes_before_backward(run):
    loss = run.forward(model := run.fresh(), 0).sum()
    for value in model.state_dict().values():
        value.mul_(2 if value.dim() == 2 else 1)
    try:
        loss.backward()
    except RuntimeError as error:
        return [torch.tensor("modified by an inplace operation" in str(error))]
    return [weight.grad.cpu() for weight in model.parameters()]


@program
def a_deep_copy_trains_on(run):
    twin = copy.deepcopy(model := run.trained())
    return run.train(twin) + run.train(model)


@program
def a_rollback(run):
    dcp.save((model := run.trained()).state_dict(), checkpoint_id=run.folder)
    expected = run.train(model)
    return run.resumes(run.dcp_loaded(model), expected, model)


@program
def a_rollback_to_step_0(run):
    dcp.save((model := run.fresh()).state_dict(), checkpoint_id=run.folder)
    expected = run.train(model)
    return run.resumes(run.dcp_loaded(model), expected, model)


@program
def a_load_in_place(run):
    dcp.async_save((model := run.trained()).state_dict(), checkpoint_id=run.folder).result()
    expected = run.train(model)
    run.dcp_loaded(model := run.fresh())
    return same(run.train(model), expected)


@program
def a_fallback_after_a_damaged_checkpoint(run):
    state = (model := run.trained()).state_dict()
    dcp.save(state, checkpoint_id=run.folder / "older")
    garbage = {key: torch.full((99,), 7, dtype=torch.uint8) for key in state if "_extra" in key}
    dcp.save(state | garbage, checkpoint_id=run.folder / "newest")
    expected, model = run.train(model), run.fresh()
    try:
        model.load_state_dict(run.dcp_loaded(model, "newest"))
    except (Exception, dcp.CheckpointException):
        return run.resumes(run.dcp_loaded(model, "older"), expected, model)
    raise AssertionError("the damaged state was accepted")


@program
def bare_weights_are_loaded(run):
    weights = {k: v for k, v in run.fresh(seed=0).state_dict().items() if "_extra" not in k}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* were loaded without FP8 state")
        return run.resumes(weights, run.train(run.fresh(seed=0)))


@program
def weights_are_initialised_through_the_state_dict(run):
    for value in (model := run.fresh()).state_dict().values():
        if value.is_floating_point():
            torch.nn.init.normal_(value, std=0.02)
    return run.train(model)


@program
def a_moving_average_is_kept_through_the_state_dict(run):
    model, average, seen = run.fresh(), run.layer().eval(), []
    for step in BEFORE:
        seen += run.train(model, [step])
        for old, new in zip(average.state_dict().values(), model.state_dict().values()):
            if new.is_floating_point():
                old.lerp_(new, 0.1)
        with torch.no_grad():
            seen.append(run.forward(average, 9).cpu())
    return seen


@program
def a_teacher_is_synced(run):
    student, teacher, seen = run.trained(), run.layer().eval(), []
    for step in AFTER:
        teacher.load_state_dict(student.state_dict())
        seen += run.train(student, [step])
        with torch.no_grad():
            seen.append(run.forward(teacher, 9).cpu())
    return seen


@program
def a_bf16_model_is_fine_tuned_with_fp8_weights(run):
    state = run.fresh(seed=0).state_dict()
    with te.quantized_model_init(enabled=run.recipe is not None, recipe=run.recipe):
        model = run.layer()
    model.load_state_dict(state)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False), []
    for step in AFTER:
        seen.append(run.forward(model, step))
        seen[-1].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [output.detach().cpu() for output in seen]


@program
def entries_are_kept_and_the_model_is_deleted(run):
    dcp.save(run.trained().state_dict(), checkpoint_id=run.folder)
    model = run.trained()
    run.entries = [value for key, value in run.dcp_loaded(model).items() if "_extra" in key]
    return [weight.detach().to("cpu", copy=True) for weight in model.parameters()]


NAMES = ["-".join(parts) for parts in itertools.product(PROGRAMS, LAYERS, RECIPES)]


def outcome(name):
    function, layer, recipe = name.split("-")
    with tempfile.TemporaryDirectory() as folder:
        run = Run(layer, recipe, Path(folder))
        # This allocates the workspaces, which stay.
        run.train(run.fresh(), [0])
        gc.collect()
        before = torch.cuda.memory_allocated()
        try:
            result = {"values": PROGRAMS[function](run)}
        except (Exception, dcp.CheckpointException):
            result = {"error": traceback.format_exc()}
    gc.collect()
    return result | {"left": torch.cuda.memory_allocated() - before}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if hasattr(te, "InexactResumeWarning"):
        warnings.simplefilter("error", te.InexactResumeWarning)
    else:
        os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"
    # Collecting is slow while it has to visit all that has been imported.
    gc.freeze()
    results = {name: outcome(name) for name in sys.argv[2:] or NAMES}
    torch.save((hasattr(te, "InexactResumeWarning"), results), sys.argv[1])
