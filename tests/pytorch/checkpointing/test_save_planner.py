"""TESavePlanner, on real DCP and real process groups."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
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
from test_load_planner import load_and_warn, save
from torch.distributed.checkpoint.format_utils import (
    dcp_to_torch_save,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from transformer_engine.common.recipe import DelayedScaling

UNREDUCED = DelayedScaling(amax_history_len=4, reduce_amax=False)


KINDS = ("Linear", "LayerNormMLP", "ops.BasicLinear")


def stored_states(folder):
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return [key for key in keys if "_extra_state" in key]


@pytest.mark.parametrize("form", ["dict", "pickle"])
@pytest.mark.parametrize("nested", [False, True])
def test_without_flattening(nested, form, tmp_path):
    source, target = train(build()), build()
    with te.extra_state_format(form):
        state = {"model": source.state_dict()} if nested else source.state_dict()
    dcp.save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner(flatten_state_dict=False))
    state = {"model": target.state_dict()} if nested else target.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner(flatten_state_dict=False))
    target.load_state_dict(state["model"] if nested else state)
    assert_same(live_values(target), live_values(source))


def test_another_librarys_bytes_pass_through(tmp_path):
    saved = {"a._extra_state": torch.tensor([1, 2, 3], dtype=torch.uint8)}
    loaded = {"a._extra_state": torch.zeros(3, dtype=torch.uint8)}
    dcp.save(saved, checkpoint_id=tmp_path, planner=te.TESavePlanner())
    dcp.load(loaded, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
    assert_same(loaded, saved)


def train_apart(rank, cause):
    """Train so that the ranks end with different state."""
    seeds, model = range(10 * rank, 10 * rank + 3), build(*KINDS)
    if cause == "reduce_amax=False":
        return train(model, UNREDUCED, seeds)
    if cause == "small group":
        return train(model, RECIPE, seeds, group=dist.new_subgroups(dist.get_world_size() // 2)[0])
    train(model, RECIPE, seeds)
    if cause == "no-grad pass":
        with torch.no_grad():
            step(model, seed=100 + rank)
    return model


def save_on_ranks(world_size, folder, cause, planner=te.TESavePlanner, form="dict"):
    def run(rank):
        model = train_apart(rank, cause)
        with te.extra_state_format(form):
            save(model, folder, planner())
        return live_values(model)

    return on_ranks(world_size, run)


def load_on_ranks(world_size, folder, planner=te.TELoadPlanner):
    return on_ranks(world_size, lambda rank: load_and_warn(build(*KINDS), folder, planner()))


CAUSES = ["reduce_amax=False", "small group", "no-grad pass"]


class TestSeveralRanks:
    @pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
    @pytest.mark.parametrize("cause", CAUSES)
    def test_each_rank_gets_its_own_state(self, cause, form, tmp_path):
        saved = save_on_ranks(2, tmp_path, cause, form=form)
        key = "0.amax_history_fwd"
        assert not torch.equal(saved[0][key], saved[1][key])
        for (values, warned), expected in zip(load_on_ranks(2, tmp_path), saved, strict=True):
            assert_same(values, expected)
            assert warned == []

    @pytest.mark.parametrize("loader", [dcp.DefaultLoadPlanner, te.TELoadPlanner])
    @pytest.mark.parametrize("cause", [*CAUSES, "none"])
    def test_the_default_save_planner_warns_once_at_load(self, cause, loader, tmp_path):
        save_on_ranks(2, tmp_path, cause, dcp.DefaultSavePlanner)
        for _, warned in load_on_ranks(2, tmp_path, loader):
            assert len(warned) == (cause != "none")
            assert all("TESavePlanner" in text and "TELoadPlanner" in text for text in warned)

    @pytest.mark.parametrize("cause", ["no-grad pass", "none"])
    def test_the_default_load_planner_warns_only_if_ranks_differed(self, cause, tmp_path):
        save_on_ranks(2, tmp_path, cause)
        for _, warned in load_on_ranks(2, tmp_path, dcp.DefaultLoadPlanner):
            assert len(warned) == (cause != "none")

    def test_state_that_is_saved_again_may_still_differ(self, tmp_path):
        save_on_ranks(2, tmp_path / "first", "no-grad pass")

        def save_again(rank):
            model = dcp_load(build(*KINDS), tmp_path / "first", te.TELoadPlanner())
            save(model, tmp_path / "second")

        on_ranks(2, save_again)
        assert [len(warned) for _, warned in load_on_ranks(2, tmp_path / "second")] == [1, 1]

    @pytest.mark.parametrize("form", ["dict", "pickle"])
    @pytest.mark.parametrize("cause, copies", [("none", 1), ("small group", 2), (CAUSES[0], 4)])
    def test_identical_state_is_stored_once(self, cause, copies, form, tmp_path):
        save_on_ranks(4, tmp_path, cause, form=form)
        assert len(stored_states(tmp_path)) == copies * len(KINDS)

    @pytest.mark.parametrize("world_size", [1, 4])
    def test_another_world_size_merges_so_that_nothing_overflows(self, world_size, tmp_path):
        first, second = save_on_ranks(2, tmp_path, "reduce_amax=False")
        pick = {"scale": torch.minimum, "amax": torch.maximum}
        expected = {k: pick["amax" if "amax" in k else "scale"](first[k], second[k]) for k in first}
        for values, (warning,) in load_on_ranks(world_size, tmp_path):
            assert_same(values, expected)
            assert "largest amax" in warning

    def test_states_of_different_shapes_cannot_be_merged(self, tmp_path):
        def run(rank):
            recipe = DelayedScaling(amax_history_len=2 + rank, reduce_amax=False)
            save(train(build("Linear"), recipe), tmp_path, te.TESavePlanner())

        on_ranks(2, run)
        with pytest.raises(dcp.CheckpointException, match="0._extra_state.*cannot be merged"):
            dcp_load(build("Linear"), tmp_path, te.TELoadPlanner())

    def test_another_world_size_is_exact_if_ranks_agreed(self, tmp_path):
        expected, _ = save_on_ranks(2, tmp_path, "none")
        for values, warned in load_on_ranks(4, tmp_path):
            assert_same(values, expected)
            assert warned == []

    def test_async_save_while_training_goes_on(self, tmp_path):
        def run(rank):
            model = train_apart(rank, "reduce_amax=False")
            values, state = live_values(model), {"model": model.state_dict()}
            saving = dcp.async_save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner())
            train(model, UNREDUCED)
            saving.result()
            return values

        saved = on_ranks(2, run)
        assert_same([values for values, _ in load_on_ranks(2, tmp_path)], saved)

    def test_pipeline_stages_with_disjoint_keys(self, tmp_path):
        def stage(rank):
            return torch.nn.ModuleDict({f"stage{rank // 2}": build(*KINDS)})

        def run(rank):
            model = train(stage(rank), UNREDUCED, [rank])
            save(model, tmp_path, te.TESavePlanner())
            new_process()
            return live_values(model), *load_and_warn(stage(rank), tmp_path, te.TELoadPlanner())

        for expected, values, warned in on_ranks(4, run):
            assert_same(values, expected)
            assert warned == []

    def test_state_that_only_some_ranks_have(self, tmp_path):
        def run(rank):
            model = train(build(*KINDS), UNREDUCED, [rank], skip=[str(rank)])
            with pytest.raises(dcp.CheckpointException, match="AssertionError"):
                save(model, tmp_path / "default")
            save(model, tmp_path / "te", te.TESavePlanner())
            return live_values(model)

        saved = on_ranks(2, run)
        for (values, warned), expected in zip(
            load_on_ranks(2, tmp_path / "te"), saved, strict=True
        ):
            assert_same(values, expected)
            assert warned == []
        merged, _ = load_and_warn(build(*KINDS), tmp_path / "te", te.TELoadPlanner())
        assert_same(merged["0.scale_fwd"], saved[1]["0.scale_fwd"])

    @pytest.mark.parametrize("recipe", [RECIPE, CUSTOM_RECIPE])
    @pytest.mark.parametrize("slot, tp_size, differs", [(1, 1, False), (1, 2, True), (0, 1, True)])
    def test_only_a_whole_weights_amax_is_known_to_agree(self, slot, tp_size, differs, recipe):
        (module,) = train(build("Linear"), recipe)
        module.tp_size = tp_size
        quantizers(module, "fwd")[slot].calibrate(torch.ones(1))
        assert module.get_extra_state()["may_differ"] == differs

    def test_state_dict_starts_no_collective(self):
        def run(rank):
            model = train_apart(rank, "small group")
            return model.state_dict()["0._extra_state"][1]["may_differ"] if rank == 0 else None

        assert on_ranks(2, run) == [True, None]

    @pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
    @pytest.mark.parametrize("nested", [False, True])
    def test_dcp_to_torch_save_gives_a_model_that_loads(self, nested, form, tmp_path):
        def run(rank):
            model = train_apart(rank, "reduce_amax=False")
            with te.extra_state_format(form):
                state = {"model": model.state_dict()} if nested else model.state_dict()
            dcp.save(state, checkpoint_id=tmp_path / "dcp", planner=te.TESavePlanner())
            return live_values(model)

        saved, model = on_ranks(2, run), build(*KINDS)
        dcp_to_torch_save(tmp_path / "dcp", tmp_path / "full.pt")
        state = torch.load(tmp_path / "full.pt")
        with pytest.warns(te.InexactResumeWarning, match="may have differed"):
            model.load_state_dict(state.pop("model") if nested else state)
        assert_same(live_values(model), saved[0])
        assert not nested or state == {}

    def test_a_cached_plan_follows_the_state(self, tmp_path):
        def run(rank):
            model, results = train_apart(rank, "none"), []
            for number, grad in enumerate([True, False, True]):
                with torch.set_grad_enabled(grad):
                    step(model, seed=100 + rank + number)
                planner = te.TESavePlanner(enable_plan_caching=True)
                save(model, tmp_path / str(number), planner)
                results.append((live_values(model), model[0].weight.detach()))
            planner.set_up_planner({"model": model.state_dict()})
            assert not planner.create_local_plan().usable
            for number, (expected, weight) in enumerate(results):
                twin = build(*KINDS)
                values, warned = load_and_warn(twin, tmp_path / str(number), te.TELoadPlanner())
                assert_same((values, twin[0].weight), (expected, weight))
                assert warned == []

        on_ranks(2, run)

    def test_a_saving_process_records_the_ranks_of_the_job(self, tmp_path):
        def run(rank):
            # The saving processes meet here.
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            model, group = train_apart(rank, "reduce_amax=False"), dist.new_group([0, 2])
            if rank == 1:
                return
            dcp.async_save(
                {"model": model.state_dict()},
                checkpoint_id=tmp_path,
                planner=te.TESavePlanner(),
                process_group=group,
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            ).result()
            twin = build(*KINDS)
            state = {"model": twin.state_dict()}
            with fp8_warnings() as warned:
                planner = te.TELoadPlanner()
                dcp.load(state, checkpoint_id=tmp_path, planner=planner, process_group=group)
                twin.load_state_dict(state["model"])
            assert_same(live_values(twin), live_values(model))
            assert warned == []

        on_ranks(3, run)

    @pytest.mark.parametrize("apart", ["nothing", "model", "everything"])
    def test_shards_under_one_key_are_refused(self, apart, tmp_path):
        def state_of(seed, rank):
            torch.manual_seed(seed)
            model = build("Linear")
            optimizer = torch.optim.Adam(model.parameters())
            (model[0].weight * torch.randn(16, 16)).sum().backward()
            optimizer.step()
            model_key = "model" if apart == "nothing" else f"model{rank}"
            optimizer_key = f"optimizer{rank}" if apart == "everything" else "optimizer"
            state = {model_key: model.state_dict(), optimizer_key: optimizer.state_dict()}
            return state, [model[0].weight, optimizer.state[model[0].weight]["exp_avg"]]

        def run(rank):
            state, expected = state_of(rank, rank)
            if apart != "everything":
                key = "model.0.weight" if apart == "nothing" else "optimizer.state.0.exp_avg"
                with pytest.raises(dcp.CheckpointException, match=f"{key}.*a key of its own"):
                    dcp.save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner())
                return
            dcp.save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner())
            state, loaded = state_of(9, rank)
            dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
            assert_same(loaded, expected)

        on_ranks(2, run)
