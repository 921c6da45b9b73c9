"""TELoadPlanner and TESavePlanner, on real DCP and real process groups."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    CUSTOM_RECIPE,
    DATA,
    RECIPE,
    assert_same,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    quantizers,
    recorded_model,
    step,
    train,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from transformer_engine.common.recipe import DelayedScaling

UNREDUCED = DelayedScaling(amax_history_len=4, reduce_amax=False)
KINDS = ("Linear", "LayerNormMLP", "ops.BasicLinear")


def load_and_warn(model, folder, planner):
    with fp8_warnings() as warned:
        dcp_load(model, folder, planner)
    return live_values(model), warned


def save(model, folder, planner=None):
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder, planner=planner)


def stored_states(folder):
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return [key for key in keys if "_extra_state" in key]


class TestOneRank:
    def test_a_real_checkpoint_from_stock(self):
        folder = DATA / "stock-2.21/delayed"
        values, warned = load_and_warn(recorded_model(), folder / "dcp", te.TELoadPlanner())
        assert_same(values, torch.load(folder / "live.pt"))
        assert warned == []

    @pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, te.TELoadPlanner])
    def test_a_real_stateless_checkpoint_from_stock(self, planner):
        folder, model = DATA / "stock-2.21/current", recorded_model()
        assert load_and_warn(model, folder / "dcp", planner()) == ({}, [])
        assert torch.equal(model[0].weight, torch.load(folder / "full.pt")["0.weight"])

    @pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
    @pytest.mark.parametrize("offered", ["dict", "tensor", "fresh"])
    def test_any_form_under_any_nesting(self, form, offered, tmp_path):
        class Wrapper:
            def __init__(self, model):
                self.model = model

            def state_dict(self):
                return {"parts": [{"a": self.model.state_dict()}], "step": 3}

            def load_state_dict(self, state):
                self.model.load_state_dict(state["parts"][0]["a"])

        source = train(build())
        expected = live_values(source)
        with te.extra_state_format(form):
            dcp.save({"app": Wrapper(source)}, checkpoint_id=tmp_path)
        target = build() if offered == "fresh" else train(build(), seeds=[8])
        with te.extra_state_format("dict" if offered == "fresh" else offered):
            dcp.load({"app": Wrapper(target)}, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
        assert_same(live_values(target), expected)

    @pytest.mark.parametrize("form", ["dict", "pickle"])
    @pytest.mark.parametrize("nested", [False, True])
    def test_without_flattening(self, nested, form, tmp_path):
        source, target = train(build()), build()
        with te.extra_state_format(form):
            state = {"model": source.state_dict()} if nested else source.state_dict()
        dcp.save(state, checkpoint_id=tmp_path, planner=te.TESavePlanner(flatten_state_dict=False))
        state = {"model": target.state_dict()} if nested else target.state_dict()
        dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner(flatten_state_dict=False))
        target.load_state_dict(state["model"] if nested else state)
        assert_same(live_values(target), live_values(source))

    def test_weights_of_plain_linears_warn_once_if_they_need_state(self, tmp_path):
        source = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
        save(source, tmp_path)
        target = build("Linear", "Linear")
        assert load_and_warn(target, tmp_path, te.TELoadPlanner()) == ({}, [])
        assert torch.equal(target[1].weight, source[1].weight)
        with fp8_warnings() as warned:
            train(target)
        assert len(warned) == 1 and "Linear '0' were loaded without FP8 state" in warned[0]

    @pytest.mark.parametrize("stripped", [False, True])
    def test_a_model_keeps_its_state_if_the_checkpoint_has_none(self, stripped, tmp_path):
        state = {k: v for k, v in build().state_dict().items() if not (stripped and "_extra" in k)}
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        model = train(build())
        before = live_values(model)
        with fp8_warnings() as warned:
            first_forward(dcp_load(model, tmp_path, te.TELoadPlanner()))
        assert_same(live_values(model), before)
        assert len(warned) == 1 and "not an exact resume" in warned[0]

    @pytest.mark.parametrize("form", ["dict", "tensor"])
    def test_a_read_that_fails_leaves_the_states_as_they_were(self, form, tmp_path):
        save(train(build()), tmp_path)
        (data,) = tmp_path.glob("*.distcp")
        data.write_bytes(data.read_bytes()[:-2000])
        model = train(build(), seeds=[7])
        expected = live_values(model)
        with te.extra_state_format(form):
            state = {"model": model.state_dict()}
        with pytest.raises(dcp.CheckpointException):
            dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
        twin = build()
        twin.load_state_dict(state["model"])
        assert_same(live_values(twin), expected)

    def test_a_missing_weight_is_still_an_error_unless_allowed(self, tmp_path):
        save(train(build("Linear")), tmp_path)
        with pytest.raises(dcp.CheckpointException, match="Missing key.*1.weight"):
            dcp_load(build("Linear", "Linear"), tmp_path, te.TELoadPlanner())
        planner = te.TELoadPlanner(allow_partial_load=True)
        values, _ = load_and_warn(build("Linear", "Linear"), tmp_path, planner)
        assert "0.scale_fwd" in values

    def test_a_tensor_that_is_no_state_is_refused(self, tmp_path):
        state = {**build("Linear").state_dict(), "0._extra_state": torch.ones(3)}
        dcp.save({"model": state}, checkpoint_id=tmp_path)
        with pytest.raises(dcp.CheckpointException, match="'model.0._extra_state'.*torch.uint8"):
            dcp_load(build("Linear"), tmp_path, te.TELoadPlanner())

    def test_another_librarys_bytes_pass_through(self, tmp_path):
        saved = {"a._extra_state": torch.tensor([1, 2, 3], dtype=torch.uint8)}
        loaded = {"a._extra_state": torch.zeros(3, dtype=torch.uint8)}
        dcp.save(saved, checkpoint_id=tmp_path, planner=te.TESavePlanner())
        dcp.load(loaded, checkpoint_id=tmp_path, planner=te.TELoadPlanner())
        assert_same(loaded, saved)

    def test_another_librarys_bytes_must_be_in_the_checkpoint(self, tmp_path):
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path)
        state = {"a._extra_state": torch.zeros(3, dtype=torch.uint8)}
        with pytest.raises(dcp.CheckpointException, match="Missing key.*a._extra_state"):
            dcp.load(state, checkpoint_id=tmp_path, planner=te.TELoadPlanner())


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
            model, group = train_apart(rank, "reduce_amax=False"), dist.new_group([1, 2])
            if rank == 0:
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

    def test_the_frozen_sample_of_layout_version_1(self):
        folder = DATA / "format-1"

        def run(rank):
            model = dcp_load(recorded_model(), folder / "per-rank", te.TELoadPlanner())
            first_forward(model, DelayedScaling(amax_history_len=16, margin=1))
            return live_values(model)

        assert_same(on_ranks(2, run), torch.load(folder / "per-rank-live.pt"))

    @pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, te.TELoadPlanner])
    @pytest.mark.parametrize("scales", [(2.0, 2.0), (1.0, 4.0), (4.0, 1.0)])
    def test_shards_of_an_fp8_weight_keep_their_values(self, scales, planner, tmp_path):
        def weight(values, scale_inv):
            quantizer = te.Float8Quantizer(
                torch.ones(1) / scale_inv, torch.zeros(1), te.DType.kFloat8E4M3
            )
            data = (values / scale_inv).to(torch.float8_e4m3fn).view(torch.uint8)
            return quantizer.create_tensor_from_data(data)

        values = torch.arange(16.0).reshape(4, 4)

        def run(rank):
            shard = weight(values.chunk(2)[rank], scales[rank])
            sharded = DTensor.from_local(shard, init_device_mesh("cpu", (2,)), [Shard(0)])
            dcp.save({"weight": sharded}, checkpoint_id=tmp_path)

        on_ranks(2, run)
        loaded = weight(torch.zeros(4, 4), 1.0)
        with fp8_warnings() as warned:
            dcp.load({"weight": loaded}, checkpoint_id=tmp_path, planner=planner())
        assert_same(loaded._data.view(torch.float8_e4m3fn).float() * loaded._scale_inv, values)
        assert len(warned) == (scales[0] != scales[1])
