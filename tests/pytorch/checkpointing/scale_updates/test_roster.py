"""Resumes are exact whichever modules run first, on whichever ranks."""

import copy
import gc
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support import small_runs
from support.cpu_training import (
    CUSTOM_RECIPE,
    RECIPE,
    assert_same,
    begin_forward,
    build,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    record_amaxes,
    step,
    train,
)

EXPERTS = ("Linear", "Linear", "LayerNormMLP", "GroupedLinear", "ops.BasicLinear")


def routed_step(model, regions, seed, recipe=RECIPE):
    """Each region is an autocast: its amax group, and the modules that run in it, in order."""
    generator = torch.Generator().manual_seed(seed)
    for group, numbers in regions:
        with te.autocast(recipe=recipe, amax_reduction_group=group):
            for number in numbers:
                begin_forward(model[number])
                record_amaxes(model[number], "fwd", generator)
    if torch.is_grad_enabled():
        for number in (number for _, numbers in regions for number in numbers):
            record_amaxes(model[number], "bwd", generator)
        FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)


def restarted(model, build_model):
    state = copy.deepcopy(model.state_dict())
    new_process()
    model = build_model()
    model.load_state_dict(state)
    return model


def test_ranks_may_route_to_any_experts_after_any_number_of_stops():
    def run(rank, seed, stops):
        own, everyone = random.Random(2 * seed + rank), list(range(len(EXPERTS)))
        shared = random.Random(seed)
        regions, evaluates = shared.randint(1, 2), shared.random() < 0.5
        new_process()
        model = build(*EXPERTS)
        routed_step(model, [(None, everyone)], rank)
        for number in range(5):
            if evaluates:
                with torch.no_grad():
                    routed_step(
                        model,
                        [(None, own.sample(everyone, 2) if number else everyone)],
                        own.randrange(99),
                    )
            if number in stops and not (evaluates and number):
                model = restarted(model, lambda: build(*EXPERTS))
            routes = [(None, own.sample(everyone, own.randrange(4))) for _ in range(regions)]
            routed_step(model, routes, own.randrange(99))
        routed_step(model, [(None, own.sample(everyone, len(everyone)))], rank)
        return live_values(model)

    def compare(rank):
        # Each resume collects garbage, and need not search the imports for it.
        gc.freeze()
        for seed in range(20):
            assert_same(run(rank, seed, stops=(0, 1, 3)), run(rank, seed, stops=()))

    on_ranks(2, compare)


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE], ids=["delayed", "custom"])
def test_experts_keep_an_amax_group_of_their_own(recipe):
    def run(rank):
        pair = dist.new_subgroups(2)[0]

        def go_on(model):
            for number, experts in enumerate([[1 + rank % 2], [3, 4 - rank % 2], [4, 3, 2, 1]]):
                routed_step(model, [(None, [0]), (pair, experts)], 10 * number + rank, recipe)
            return live_values(model)

        model = build(*EXPERTS)
        routed_step(model, [(None, [0]), (pair, [1, 2, 3, 4])], rank, recipe)
        state, expected = copy.deepcopy(model.state_dict()), go_on(model)
        new_process()
        (model := build(*EXPERTS)).load_state_dict(state)
        assert_same(go_on(model), expected)

    on_ranks(4, run)


@pytest.mark.parametrize("autocast_each", [False, True])
def test_a_load_on_one_rank_alone_warns_and_does_not_hang(autocast_each):
    state = train(build()).state_dict()

    def run(rank):
        model = build()
        if rank == 0:
            model.load_state_dict(state)
        with fp8_warnings() as warned:
            train(model, autocast_each=autocast_each)
        return warned

    for (warning,) in on_ranks(2, run):
        assert "Load the checkpoint on every rank" in warning


def test_ranks_that_have_loaded_and_run_different_modules_are_refused():
    kinds = [("Linear",), ("Linear", "LayerNormMLP")]
    states = [train(build(*own)).state_dict() for own in kinds]

    def run(rank):
        (model := build(*kinds[rank])).load_state_dict(states[rank])
        with pytest.raises(te.ExtraStateError, match="its own amax group"):
            train(model)

    on_ranks(2, run)


def with_fp8_weights():
    with te.quantized_model_init(recipe=RECIPE):
        return torch.nn.Sequential(te.Linear(16, 16, device="cuda"))


def train_with_an_optimizer(model, rank):
    optimizer = torch.optim.SGD(model.parameters())
    with fp8_warnings() as warned:
        for number in range(3):
            step(model, seed=2 * number + rank)
            optimizer.step()
    return live_values(model), warned


@pytest.mark.parametrize("resets", [False, True])
def test_a_dropped_model_that_only_one_rank_has_collected(resets):
    state = copy.deepcopy(train(with_fp8_weights()).state_dict())

    def run(rank):
        gc.disable()
        (dropped := with_fp8_weights()).load_state_dict(state)
        # FSDP2 leaves such cycles.
        dropped.cycle = [dropped]
        del dropped
        if rank == 1:
            gc.collect()
        if resets:
            new_process()
        (model := with_fp8_weights()).load_state_dict(state)
        return train_with_an_optimizer(model, rank)

    (first, warned), (second, _) = on_ranks(2, run)
    assert_same(first, second)
    assert warned == []


def test_an_optimizer_step_does_not_register_one_ranks_idle_copy():
    state = copy.deepcopy(train(with_fp8_weights()).state_dict())

    def run(rank):
        models = [with_fp8_weights() for _ in range(2 - rank)]
        for model in models:
            model.load_state_dict(state)
        return train_with_an_optimizer(models[0], rank)[0]

    assert_same(*on_ranks(2, run))


def test_one_rank_may_load_a_copy_for_itself():
    def run(rank):
        model = train(build())
        if rank == 0:
            (twin := build()).load_state_dict(model.state_dict())
            with torch.no_grad():
                step(twin, DelayedScaling(amax_history_len=4, reduce_amax=False))
        return live_values(train(model, seeds=[rank]))

    assert_same(*on_ranks(2, run))


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "an outer autocast"])
def test_an_autocast_without_the_amax_group_is_no_meeting(way):
    """The stages of a pipeline have a group each, and do not run at the same time."""

    def go_on(model, group):
        def in_fp8(function, x):
            with te.autocast(recipe=RECIPE, amax_reduction_group=group):
                return function(x)

        for inputs in map(small_runs.batch, small_runs.AFTER):
            if way == "an outer autocast":
                with te.autocast(recipe=RECIPE):
                    outputs = in_fp8(model[0], inputs)
            else:
                recomputed = partial(te.checkpoint, model[0], use_reentrant=way == "reentrant")
                outputs = in_fp8(recomputed, inputs)
            outputs.float().sum().backward()
        return live_values(model)

    def run(rank):
        stage = dist.new_subgroups(2)[0]
        model = small_runs.new_job("Linear", "Linear")
        with te.autocast(recipe=RECIPE, amax_reduction_group=stage):
            outputs = model(small_runs.batch(0))
        outputs.float().sum().backward()
        state = small_runs.saved(model)
        expected = go_on(model, stage)
        model = small_runs.loaded(small_runs.new_job("Linear", "Linear"), state)
        if rank >= 2:
            dist.barrier()
        actual = go_on(model, stage)
        if rank < 2:
            dist.barrier()
        assert_same(actual["0.scale_fwd"], expected["0.scale_fwd"])

    on_ranks(4, run)
