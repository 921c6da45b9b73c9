"""Plain DCP keeps the FP8 state of every rank, on real process groups."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformer_engine.common.recipe import DelayedScaling

from support.cpu_training import (
    CUSTOM_RECIPE,
    RECIPE,
    assert_same,
    build,
    dcp_load,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    quantizers,
    step,
    train,
)
from support.differing_ranks import (
    KINDS,
    UNREDUCED,
    assert_comes_back,
    model_of_every_rank,
    train_apart,
)
from support.ways_to_save import (
    HAS_STAGER,
    SAVES,
    every_form,
    load_and_warn,
    needs_safetensors_writer,
    on_its_own_thread,
    save,
    state_of,
)

CAUSES = ["reduce_amax=False", "small group", "no-grad pass", "no-grad pass on one rank"]


def save_on_ranks(world_size, folder, cause):
    def run(rank):
        save(model := train_apart(rank, cause), folder)
        return live_values(model)

    return on_ranks(world_size, run)


def load_on_ranks(world_size, folder):
    return on_ranks(world_size, lambda rank: load_and_warn(build(*KINDS), folder))


@pytest.mark.parametrize("cause", CAUSES)
def test_each_rank_gets_its_own_state_in_every_form_and_kind_of_save(cause, tmp_path):
    ways = [*SAVES.values(), on_its_own_thread] if HAS_STAGER else SAVES.values()

    def run(rank):
        model = train_apart(rank, cause)
        for form in ("dict", "tensor", "pickle"):
            for number, way in enumerate(ways):
                with fp8_warnings() as warned:
                    way({"model": state_of(model, form)}, folder := tmp_path / f"{form}{number}")
                assert warned == []
                history = assert_comes_back(model, folder)
        return history

    assert not torch.equal(*on_ranks(2, run))


def test_ranks_that_agree_store_one_state_and_load_on_any_number(tmp_path):
    expected, _ = save_on_ranks(2, tmp_path, "none")
    assert not any(
        "@" in key for key in dcp.FileSystemReader(tmp_path).read_metadata().planner_data
    )
    for values, warned in load_on_ranks(3, tmp_path):
        assert_same(values, expected)
        assert warned == []


@pytest.mark.parametrize("world_size", [1, 3])
def test_another_world_size_merges_so_that_nothing_overflows(world_size, tmp_path):
    first, second = save_on_ranks(2, tmp_path, "reduce_amax=False")
    pick = {"scale": torch.minimum, "amax": torch.maximum}
    expected = {k: pick["amax" if "amax" in k else "scale"](first[k], second[k]) for k in first}
    for values, (warning,) in load_on_ranks(world_size, tmp_path):
        assert_same(values, expected)
        assert "largest amax" in warning


def test_another_world_size_is_quiet_if_the_ranks_turn_out_alike(tmp_path):
    on_ranks(2, lambda rank: save(train(model_of_every_rank(), UNREDUCED), tmp_path))
    assert_comes_back(train(build(*KINDS), UNREDUCED), tmp_path)


def test_states_of_different_shapes_cannot_be_merged(tmp_path):
    def run(rank):
        recipe = DelayedScaling(amax_history_len=2 + rank, reduce_amax=False)
        save(train(model_of_every_rank(), recipe), tmp_path)

    on_ranks(2, run)
    with pytest.raises(dcp.CheckpointException, match="0._extra_state.*cannot be merged"):
        dcp_load(build(*KINDS), tmp_path)


@pytest.mark.parametrize("way", ["no_dist", "subgroup", "torch.save"])
def test_a_rank_whose_state_was_not_saved_warns(way, tmp_path):
    def run(rank):
        group, counts = dist.new_group([0]), []
        for cause in ("none", "reduce_amax=False"):
            state, path = {"model": train_apart(rank, cause).state_dict()}, tmp_path / cause
            if rank == 0 and way == "torch.save":
                torch.save(state, path)
            elif rank == 0:
                dcp.save(state, checkpoint_id=path, process_group=group, no_dist=way == "no_dist")
            dist.barrier()
            with fp8_warnings() as warned:
                if way == "torch.save":
                    build(*KINDS).load_state_dict(torch.load(path)["model"])
                else:
                    dcp_load(build(*KINDS), path)
            counts.append(sum("does not hold this rank's" in text for text in warned))
        return counts

    assert on_ranks(2, run) == [[0, 0], [0, 1]]


def test_state_that_is_saved_again_is_still_each_ranks(tmp_path):
    def run(rank):
        save(model := train_apart(rank, "no-grad pass"), tmp_path / "first")
        new_process()
        save(dcp_load(build(*KINDS), tmp_path / "first"), tmp_path / "second")
        assert_comes_back(model, tmp_path / "second")

    on_ranks(2, run)


def test_pipeline_stages_with_disjoint_keys(tmp_path):
    def stage(rank):
        return torch.nn.ModuleDict({f"stage{rank // 2}": model_of_every_rank()})

    def run(rank):
        save(model := train(stage(rank), UNREDUCED, [rank]), tmp_path)
        new_process()
        return live_values(model), *load_and_warn(stage(rank), tmp_path)

    for expected, values, warned in on_ranks(4, run):
        assert_same(values, expected)
        assert warned == []


@every_form
def test_state_that_only_some_ranks_have(form, tmp_path):
    def run(rank):
        model = train(model_of_every_rank(), UNREDUCED, [rank], skip=[str(rank)])
        dcp.save({"model": state_of(model, form)}, checkpoint_id=tmp_path)
        assert_same(load_and_warn(build(*KINDS), tmp_path)[0], live_values(model))
        return live_values(model)

    saved = on_ranks(2, run)
    merged, _ = load_and_warn(build(*KINDS), tmp_path)
    assert_same(merged["0.scale_fwd"], saved[1]["0.scale_fwd"])


@pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE])
@pytest.mark.parametrize("slot, tp_size, differs", [(1, 1, False), (1, 2, True), (0, 1, True)])
def test_only_a_whole_weights_amax_is_known_to_agree(slot, tp_size, differs, recipe):
    (module,) = train(build("Linear"), recipe)
    module.tp_size = tp_size
    quantizers(module, "fwd")[slot].calibrate(torch.ones(1))
    assert module.get_extra_state()["may_differ"] == differs


def test_state_dict_starts_no_collective():
    def run(rank):
        model = train_apart(rank, "small group")
        return model.state_dict()["0._extra_state"]["may_differ"] if rank == 0 else None

    assert on_ranks(2, run) == [True, None]


def test_dcp_to_torch_save_keeps_every_ranks_state(tmp_path):
    saved = save_on_ranks(2, tmp_path / "dcp", "reduce_amax=False")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "full.pt")

    def run(rank):
        with fp8_warnings() as warned:
            (model := build(*KINDS)).load_state_dict(torch.load(tmp_path / "full.pt")["model"])
        return live_values(model), len(warned)

    assert_same(on_ranks(2, run), [(values, 0) for values in saved])
    assert run(0)[1] == 1


def test_a_full_state_dict_holds_the_amaxes_that_wait_on_every_rank():
    def run(rank):
        model = fully_shard(train_apart(rank, "no-grad pass"), mesh=init_device_mesh("cpu", (2,)))
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        everyone = [None, None]
        dist.all_gather_object(everyone, state)
        expected = live_values(train(model, seeds=[20 + rank]))
        new_process()
        with fp8_warnings() as warned:
            (twin := build(*KINDS)).load_state_dict(everyone[0])
        assert_same(live_values(train(twin, seeds=[20 + rank])), expected)
        assert warned == []

    on_ranks(2, run)


def test_a_cached_plan_follows_the_state(tmp_path):
    def run(rank):
        model = train_apart(rank, "none")
        for number, grad in enumerate([True, False, False, True]):
            with torch.set_grad_enabled(grad):
                step(model, seed=100 + rank + number)
            save(model, tmp_path / str(number), dcp.DefaultSavePlanner(enable_plan_caching=True))
            assert_comes_back(model, tmp_path / str(number))

    on_ranks(2, run)


def test_a_frameworks_own_planners_keep_their_methods(tmp_path):
    # It knows the keys of the model, and no others.
    names = {key: f"mine.{key}" for key in build(*KINDS).state_dict()}

    class Saving(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            renamed = {names[key]: value for key, value in state_dict["model"].items()}
            super().set_up_planner(renamed, storage_meta, is_coordinator)

    class Loading(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            renamed = {names[key]: value for key, value in state_dict["model"].items()}
            super().set_up_planner(renamed, metadata, is_coordinator)

    def run(rank):
        save(model := train_apart(rank, "reduce_amax=False"), tmp_path, planner := Saving())
        assert type(planner) is Saving and "mine.0.weight" in planner.state_dict
        assert_comes_back(model, tmp_path, planner=Loading())

    on_ranks(2, run)


@pytest.mark.parametrize("nested", [False, True])
def test_without_flattening(nested, tmp_path):
    source, target = train(build()), build()
    state = {"model": source.state_dict()} if nested else source.state_dict()
    dcp.save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner(flatten_state_dict=False))
    state = {"model": target.state_dict()} if nested else target.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner(flatten_state_dict=False))
    target.load_state_dict(state["model"] if nested else state)
    assert_same(live_values(target), live_values(source))


def test_saving_processes_on_a_subgroup_keep_the_ranks_of_the_job(tmp_path):
    def run(rank):
        # The saving processes meet here.
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        model, group = train_apart(rank, "reduce_amax=False"), dist.new_group([0, 2])
        if rank != 1:
            state = {k: v for k, v in model.state_dict().items() if "_extra" in k}
            options = {"checkpoint_id": tmp_path, "process_group": group}
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save({"model": state}, async_checkpointer_type=kind, **options).result()
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
            assert_comes_back(model, tmp_path, planner=planner, process_group=group)

    on_ranks(3, run)


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, te.TESavePlanner])
@needs_safetensors_writer
def test_safetensors_open_and_the_save_warns_if_ranks_differ(planner, tmp_path):
    def run(rank):
        counts = []
        for cause in ("none", "reduce_amax=False"):
            state, folder = train_apart(rank, cause).state_dict(), tmp_path / cause
            writer = dcp.HuggingFaceStorageWriter(str(folder))
            with fp8_warnings() as warned:
                dcp.save(
                    state, storage_writer=writer, planner=planner(dedup_save_to_lowest_rank=True)
                )
            (file,) = folder.glob("*.safetensors")
            assert load_file(file).keys() == state.keys()
            counts.append(len(warned))
        return counts

    assert on_ranks(2, run) == [[0, 1], [0, 0]]


def test_a_file_of_one_rank_suits_its_whole_amax_group():
    def run(rank):
        files = [None] * 4
        dist.all_gather_object(files, train_apart(rank, "small group").state_dict())
        counts = []
        for saver in (0, 2):
            with fp8_warnings() as warned:
                build(*KINDS).load_state_dict(files[saver])
            counts.append(len(warned))
            train(build("Linear"), UNREDUCED, [0])
        return counts

    assert on_ranks(4, run) == [[0, 1], [0, 1], [1, 0], [1, 0]]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_save_inside_the_autocast_of_a_whole_step(ranks, rolls_back, tmp_path):
    def steps(model, numbers):
        for number in numbers:
            generator = torch.Generator().manual_seed(number + 10 * dist.get_rank())
            values = torch.randn(16, 16, generator=generator) * (1 + number)
            with te.autocast(recipe=RECIPE):
                model(values.requires_grad_()).sum().backward()
                if number == 1:
                    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        return live_values(model)

    def run(_):
        with fp8_warnings() as warned:
            expected = steps(model := model_of_every_rank(), range(4))
            if not rolls_back:
                new_process()
                model = model_of_every_rank()
            dcp.load(model.state_dict(), checkpoint_id=tmp_path)
            actual = steps(model, range(2, 4))
        if rolls_back and ranks > 1:
            # No rank can know that the others have rolled back too, so none starts a reduction.
            assert len(warned) == 1 and "had yet to reduce" in warned[0]
        else:
            assert_same(actual, expected)
            assert warned == []

    on_ranks(ranks, run)


@pytest.mark.parametrize("key", ["0._extra_state@node3", "0.@node3._extra_state"])
def test_a_later_layout_is_refused(key, tmp_path):
    state = train(build("Linear")).state_dict()
    dcp.save({**state, key: torch.ones(1)}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Upgrade Transformer Engine"):
        dcp.load(state, checkpoint_id=tmp_path)
