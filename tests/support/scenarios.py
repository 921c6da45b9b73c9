"""Resumes with FP8 weights and unusual schedules, for `case_jobs`. Each asserts what must hold."""

import contextlib
import copy
import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformer_engine.common.recipe import Float8BlockScaling, Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support import quantized_weights
from support.quantized_weights import QUANTIZERS, ROWS_ONLY, first_ranks
from support.resume_cases import CUSTOM, HIDDEN, LAYERS, delayed
from support.resume_training import mesh_for, scales_of, weights_of

RECIPES = {
    "delayed": delayed(amax_history_len=4),
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
    "custom": CUSTOM,
}
BUILT_IN = ["delayed", "current", "block"]
# For each name: the number of ranks, and the function.
SCENARIOS = {}


def scenario(ranks, **choices):
    def register(function):
        for values in itertools.product(*choices.values()):
            name = "-".join([function.__name__, *map(str, values)])
            SCENARIOS[name] = ranks, functools.partial(function, **dict(zip(choices, values)))
        return function

    return register


def build(seed, layer="Linear", fp8_weights=None, reshard=None):
    FP8GlobalStateManager.reset()
    torch.manual_seed(seed)
    # FSDP2 dequantizes a block-scaled weight that it has to split.
    device = "meta" if fp8_weights == "block" and reshard is not None and layer != "ops" else "cuda"
    with te.quantized_model_init(enabled=bool(fp8_weights), recipe=RECIPES.get(fp8_weights)):
        model = torch.nn.Sequential(LAYERS[layer](device=device, params_dtype=torch.bfloat16))
    for module in () if reshard is None else (model[0], model):
        fully_shard(module, mesh=mesh_for("fsdp"), reshard_after_forward=reshard)
    if device == "meta":
        model[0].reset_parameters()
    return model


def adam(model):
    return te.optimizers.FusedAdam(model.parameters(), lr=1e-2, master_weights=True)


def batch(number):
    generator = torch.Generator().manual_seed(number + 100 * dist.get_rank())
    values = torch.randn(128, 2, HIDDEN, generator=generator) * (1 + number % 3)
    return values.to("cuda", torch.bfloat16).requires_grad_()


def train(forward, steps, optimizer=None, recipe="delayed"):
    seen = []
    for number in steps:
        inputs = batch(number)
        with te.autocast(enabled=recipe is not None, recipe=RECIPES.get(recipe)):
            outputs = forward(inputs)
        outputs.float().square().mean().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        seen += [outputs.detach(), inputs.grad]
    return seen


def assert_same(actual, expected):
    assert len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def load(model, folder, applies=True):
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    if applies:
        model.load_state_dict(state)
    return model


def save_optimizer(model, optimizer, folder):
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "optimizer")


def load_optimizer(model, optimizer, folder):
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "optimizer")
    set_optimizer_state_dict(model, optimizer, state)
    return optimizer


@contextlib.contextmanager
def warns(match):
    with warnings.catch_warnings(), pytest.warns(te.InexactResumeWarning, match=match):
        warnings.simplefilter("always")
        yield


# FP8 weights


@scenario(4, kind=["delayed", "current", "block", "block_1d_rows"], rows=[512, 400])
def weights_reshard(folder, kind, rows):
    """Each shard is cast by itself, so that under current scaling each has a scale of its own."""
    quantizer = (QUANTIZERS | ROWS_ONLY)[kind]

    def sharded(values, count):
        return quantized_weights.sharded(quantizer, values, count, shares_scale=False)

    values = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)).cuda().bfloat16()
    for before, after in [(2, 1), (4, 2), (1, 4), (3, 2), (2, 3), (2, 2)]:
        path = folder / f"{before}-{after}"
        groups = [first_ranks(n)[1] for n in (before, after)]
        if dist.get_rank() < before:
            dcp.save(
                {"weight": sharded(values, before)}, checkpoint_id=path, process_group=groups[0]
            )
        dist.barrier(first_ranks(4)[1])
        if dist.get_rank() < after:
            weight = sharded(torch.ones_like(values), after)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                options = {"process_group": groups[1]}
                dcp.load({"weight": weight}, checkpoint_id=path, **options)
            shards = [quantizer()(part.contiguous()) for part in values.chunk(before)]
            saved = torch.cat([shard.dequantize(dtype=torch.float32) for shard in shards])
            saved = saved.chunk(after)[dist.get_rank()]
            loaded = weight._local_tensor.dequantize(dtype=torch.float32)
            if any(warning.category is te.InexactResumeWarning for warning in caught):
                assert kind != "delayed" and before != after and not loaded.equal(saved)
                torch.testing.assert_close(loaded, saved, rtol=1 / 15, atol=1e-4)
            else:
                assert_same(loaded, saved)


@scenario(2, recipe=BUILT_IN)
def a_sharded_model_loads_whole(folder, recipe):
    model = build(0, "LayerNormMLP", recipe, reshard=True)
    train(model, range(2), adam(model), recipe)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    whole = load(build(1, "LayerNormMLP", recipe), folder)
    shards = {key: value.chunk(2)[dist.get_rank()] for key, value in weights_of(whole).items()}
    assert_same(shards, weights_of(model))


@scenario(1, layer=["Linear", "GroupedLinear", "ops"], applies=[True, False])
def weights_that_the_writer_has_staged(folder, layer, applies):
    model = build(0, layer, "delayed", reshard=True)
    train(model, range(3), optimizer := adam(model))
    save_optimizer(model, optimizer, folder)
    writer = dcp.FileSystemWriter(folder)
    dcp.async_save(model.state_dict(), storage_writer=writer).result()
    expected = train(model, range(3, 8), optimizer)
    model = build(1, layer, "delayed", reshard=True)
    optimizer = load_optimizer(model, adam(model), folder)
    assert_same(train(load(model, folder, applies), range(3, 8), optimizer), expected)


@scenario(2, recipe=["delayed", "current"], way=["staged by the writer", "full"])
def weights_whose_scale_has_moved_on(folder, recipe, way):
    model = build(0, fp8_weights=recipe, reshard=True)
    optimizer = te.optimizers.FusedAdam(model.parameters(), lr=1.0, master_weights=True)
    train(model, range(2), optimizer, recipe)
    # With no optimizer step, a delayed scale moves on from the one that the weight was cast with.
    train(model, [2], recipe=recipe)
    twin = build(1, fp8_weights=recipe, reshard=True)
    full = StateDictOptions(full_state_dict=True)
    if way != "full":
        dcp.async_save(model.state_dict(), storage_writer=dcp.FileSystemWriter(folder)).result()
        load(twin, folder)
    elif recipe == "delayed":
        set_model_state_dict(twin, get_model_state_dict(model, options=full), options=full)
    else:
        with warns("a full state dict loses their scales"):
            get_model_state_dict(model, options=full)
        return
    assert_same(weights_of(twin), weights_of(model))


@scenario(2, recipe=BUILT_IN)
def bf16_weights_are_broadcast_into_fp8_weights(folder, recipe):
    model = build(0, "LayerNormMLP")
    state = {key: value for key, value in model.state_dict().items() if "_extra_state" not in key}
    reference = build(1, "LayerNormMLP", recipe)
    reference.load_state_dict(state)
    served = build(2, "LayerNormMLP", recipe, reshard=True)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(served, state if dist.get_rank() == 0 else {}, options=options)
    expected = {
        key: value.chunk(2)[dist.get_rank()] for key, value in weights_of(reference).items()
    }
    assert_same(weights_of(served), expected)


@scenario(2, recipe=BUILT_IN, sharded=[False, True])
def bf16_weights_into_fp8_weights(folder, recipe, sharded):
    model = build(0, "LayerNormMLP", reshard=True)
    train(model, range(3), recipe=recipe)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    state = {
        k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in model.state_dict().items()
    }
    (reference := build(1, "LayerNormMLP", recipe)).load_state_dict(state)
    served = load(build(2, "LayerNormMLP", recipe, reshard=sharded or None), folder)
    expected = weights_of(reference)
    if sharded:
        expected = {key: value.chunk(2)[dist.get_rank()] for key, value in expected.items()}
    assert_same(weights_of(served), expected)


# FSDP2 cannot gather a block-scaled weight on a single rank.
@scenario(2, layer=["Linear"], recipe=["block"], applies=[True, False])
@scenario(1, layer=["Linear", "ops"], recipe=["delayed", "current"], applies=[True, False])
def the_optimizer_is_restored_second(folder, layer, recipe, applies):
    model = build(0, layer, recipe, reshard=True)
    train(model, range(3), optimizer := adam(model), recipe)
    save_optimizer(model, optimizer, folder)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    expected = train(model, range(3, 8), optimizer, recipe), scales_of(model)
    model = load(build(1, layer, recipe, reshard=True), folder, applies=applies)
    optimizer = load_optimizer(model, adam(model), folder)
    assert_same((train(model, range(3, 8), optimizer, recipe), scales_of(model)), expected)


@scenario(1)
def initialising_the_optimizer_leaves_loaded_weights_alone(folder):
    model = build(0, fp8_weights="delayed")
    # With no optimizer step, the scale moves on from the one that the weight was cast with.
    train(model, range(2))
    dcp.save(model.state_dict(), checkpoint_id=folder)
    twin = load(build(1, fp8_weights="delayed"), folder)
    get_optimizer_state_dict(twin, adam(twin))
    assert_same((weights_of(twin), scales_of(twin)), (weights_of(model), scales_of(model)))


@scenario(1, layer=["Linear", "ops"])
@scenario(2, layer=["GroupedLinear"])
def an_idle_layer_is_stepped_before_its_first_pass(folder, layer):
    def model_of(seed):
        model = torch.nn.ModuleList([build(seed, layer, "delayed", True), build(seed + 5)])
        return model, adam(model[0])

    def go_on(model, optimizer):
        for number in (3, 4):
            for weight in model[0].parameters():
                weight.grad = torch.ones_like(weight)
            train(model[1], [number], optimizer)
        return train(model[0], [5, 6], optimizer)

    model, optimizer = model_of(0)
    train(lambda x: model[1](model[0](x)), range(3), optimizer)
    save_optimizer(model[0], optimizer, folder)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    expected = go_on(model, optimizer)
    model, optimizer = model_of(1)
    assert_same(go_on(load(model, folder), load_optimizer(model[0], optimizer, folder)), expected)


@scenario(1, layer=["Linear", "GroupedLinear", "ops"], reshard=[None, False, True])
def the_transpose_follows_the_weight(folder, layer, reshard):
    model = build(0, layer, "delayed", reshard)
    train(model, range(3), optimizer := adam(model))
    save_optimizer(model, optimizer, folder)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    expected = train(model, range(3, 6), optimizer)
    model = build(1, layer, "delayed", reshard)
    optimizer = load_optimizer(model, adam(model), folder)
    assert_same(train(load(model, folder), range(3, 6), optimizer), expected)


@scenario(1, layer=["Linear", "GroupedLinear", "ops"])
def weights_that_an_evaluation_has_left_gathered(folder, layer):
    model = build(0, layer, "delayed", reshard=False)
    with torch.no_grad(), te.autocast(recipe=RECIPES["delayed"]):
        model(batch(0))
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    expected = train(model, [1, 2])
    assert_same(train(load(build(1, layer, "delayed", reshard=False), folder), [1, 2]), expected)


@scenario(1, recipe=["delayed", "custom"], then_in_bf16=[False, True], reshard=[None, False])
def operations_saved_after_a_bf16_step(folder, recipe, then_in_bf16, reshard):
    def go_on(model):
        return train(model, [4, 5], sgd(model), None if then_in_bf16 else recipe) + train(
            model, [6, 7], sgd(model), recipe
        )

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

    model = build(0, "ops", recipe, reshard)
    train(model, range(3), sgd(model), recipe)
    train(model, [3], sgd(model), recipe=None)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    expected = go_on(model)
    assert_same(go_on(load(model, folder)), expected)
    assert_same(go_on(load(build(1, "ops", recipe, reshard), folder)), expected)


# Schedules


@scenario(1)
def a_teacher_beside_operations_saved_after_a_bf16_step(folder):
    def models_of(seed):
        return torch.nn.ModuleList([build(seed, "ops", "delayed"), build(seed + 5)])

    @torch.no_grad()
    def teach(models, number):
        with te.autocast(recipe=RECIPES["delayed"]):
            return [models[1](batch(number))]

    models = models_of(0)
    train(models[0], range(3))
    teach(models, 2)
    train(models[0], [3], recipe=None)
    dcp.save(models.state_dict(), checkpoint_id=folder)
    expected = train(models[0], [4]) + teach(models, 4)
    models = models_of(1)
    train(LAYERS["Linear"](params_dtype=torch.bfloat16), [0])
    load(models, folder)
    assert_same(train(models[0], [4]) + teach(models, 4), expected)


@scenario(2, layer=["Linear", "ops"])
def ranks_start_with_different_experts(folder, layer):
    def experts_of(seed):
        return torch.nn.ModuleList(
            [build(seed, layer), build(seed + 5, "LayerNormMLP"), build(seed + 9, layer)]
        )

    def routed(experts, numbers):
        return lambda x: sum(experts[number](x * 10**number) for number in numbers)

    def go_on(experts):
        routes = [[dist.get_rank()], [2 - dist.get_rank(), 0], [0, 1, 2], [2, 1, 0]]
        return [train(routed(experts, route), [3 + n]) for n, route in enumerate(routes)]

    experts = experts_of(0)
    train(routed(experts, [0, 1, 2]), range(3))
    dcp.save(experts.state_dict(), checkpoint_id=folder)
    expected = go_on(experts)
    assert_same(go_on(load(experts_of(1), folder)), expected)


@scenario(1, layer=["LayerNormMLP", "ops"])
def a_validation_in_inference_mode_comes_first(folder, layer):
    def go_on(model):
        with torch.inference_mode(), te.autocast(recipe=RECIPES["delayed"]):
            model(batch(9))
        # te.checkpoint does not know te.ops.
        recomputed = functools.partial(te.checkpoint, model, use_reentrant=False)
        return train(model if layer == "ops" else recomputed, range(3, 6))

    train(model := build(0, layer), range(3))
    dcp.save(model.state_dict(), checkpoint_id=folder)
    expected = go_on(model)
    model = build(1, layer)
    for _ in range(2):
        assert_same(go_on(load(model, folder)), expected)


@scenario(1)
def a_copy_is_loaded_between_a_recomputed_forward_and_its_backward(folder):
    gradients = []
    for loads in (False, True):
        model = build(0)
        inputs = batch(0)
        with te.autocast(recipe=RECIPES["delayed"]):
            outputs = te.checkpoint(model, inputs, use_reentrant=True)
        if loads:
            copy.deepcopy(model).load_state_dict(model.state_dict())
        outputs.sum().backward()
        gradients.append([inputs.grad])
    assert_same(*gradients)


@scenario(2, sharded=[False, True])
def a_teacher_is_synced_before_its_first_pass(folder, sharded):
    def models_of(seed):
        return torch.nn.ModuleList(build(seed + n, reshard=sharded or None) for n in (0, 5))

    @torch.no_grad()
    def evaluate(model):
        with te.autocast(recipe=RECIPES["delayed"]):
            return [model(batch(9) * 3)]

    def go_on(student, teacher):
        train(student, [3])
        evaluate(student)
        teacher.load_state_dict(student.state_dict())
        return train(student, [4]) + evaluate(teacher)

    train((models := models_of(0))[0], range(3))
    evaluate(models[1])
    dcp.save(models.state_dict(), checkpoint_id=folder)
    expected = go_on(*models)
    assert_same(go_on(*load(models_of(1), folder)), expected)


def run_case(name, folder):
    warnings.simplefilter("error", te.InexactResumeWarning)
    SCENARIOS[name][1](folder / name)
