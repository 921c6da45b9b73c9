"""Savers, planners and transports that work on stock work on the fork, and keep everything."""

import copy
import gc
import io
import pickle
import types
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint import default_planner, planner_helpers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.utils import _pytree
from transformer_engine.pytorch.checkpointing.format.forms import TENSOR_MAGIC

from support.cpu_training import (
    MODULES,
    assert_same,
    build,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    train,
)
from support.differing_ranks import KINDS, UNREDUCED, train_apart
from support.ways_to_save import every_form, state_of, stripped

every_kind = pytest.mark.parametrize("kind", ["Linear", "GroupedLinear", "ops.BasicLinear"])


def split_and_whole(seed):
    torch.manual_seed(seed)
    split = {"set_parallel_mode": True, "tp_group": dist.group.WORLD, "device": "cpu"}
    layers = te.LayerNormMLP(16, 32, activation="swiglu", **split), *build("GroupedLinear")
    return train(torch.nn.Sequential(*layers), UNREDUCED, [seed])


def values_of(model):
    return dict(stripped(model.state_dict())), live_values(model)


def save_by_hand(state, folder, cache):
    """Drive the planner as nvidia-resiliency-ext does, which may keep the plan for later saves."""
    planner = dcp.DefaultSavePlanner()
    writer = dcp.FileSystemWriter(folder)
    is_first = dist.get_rank() == 0
    planner.set_up_planner(state, is_coordinator=is_first)
    writer.set_up_storage_writer(is_first)
    parts = [None] * dist.get_world_size()
    writer.prepare_local_plan(dcp.SavePlan([]))
    if not cache:
        dist.all_gather_object(parts, planner.create_local_plan())
        cache += dcp.DefaultSavePlanner().create_global_plan(parts)
    plan = planner.finish_plan(writer.prepare_global_plan(cache[0])[dist.get_rank()])
    dist.all_gather_object(parts, writer.write_data(plan, planner).wait())
    if is_first:
        writer.finish(cache[1], parts)
    dist.barrier()


def load_by_hand(state, folder):
    planner = dcp.DefaultLoadPlanner()
    reader = dcp.FileSystemReader(folder)
    planner.set_up_planner(state, metadata := reader.read_metadata())
    reader.set_up_storage_reader(metadata, False)
    reader.read_data(planner.finish_plan(planner.create_local_plan()), planner).wait()


def test_a_saver_and_a_loader_that_drive_the_planner(tmp_path):
    def run(rank):
        cache = []
        for number in range(2):
            saved = split_and_whole(rank + 2 * number)
            with fp8_warnings() as warned:
                save_by_hand(saved.state_dict(), tmp_path / str(number), cache)
                load_by_hand((loaded := split_and_whole(9)).state_dict(), tmp_path / str(number))
            assert_same(values_of(loaded), values_of(saved))
            assert warned == []

    on_ranks(2, run)


def test_a_kept_plan_from_before_the_first_step_is_not_silent(tmp_path):
    def run(_):
        cache = []
        save_by_hand((model := build()).state_dict(), tmp_path / "first", cache)
        with pytest.warns(te.InexactResumeWarning, match="plan from an earlier save"):
            save_by_hand(train(model).state_dict(), tmp_path / "second", cache)

    on_ranks(1, run)


class AloneSaving(dcp.DefaultSavePlanner):
    """It calls none of the default methods after `set_up_planner`."""

    def create_local_plan(self):
        return default_planner.create_default_local_save_plan(self.state_dict, self.is_coordinator)

    def create_global_plan(self, all_plans):
        plans = default_planner.dedup_save_plans(all_plans)
        return default_planner.create_default_global_save_plan(plans)

    def finish_plan(self, new_plan):
        return new_plan

    def resolve_data(self, item):
        value = default_planner.find_state_dict_object(self.state_dict, item.index)
        return self.transform_object(item, value)


class AloneLoading(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        stored = self.metadata.state_dict_metadata
        values = self.state_dict.items()
        reads = (planner_helpers._create_read_items(k, stored[k], v) for k, v in values)
        return dcp.LoadPlan([item for items in reads for item in items])

    def commit_tensor(self, read_item, tensor):
        pass


class Scrambling(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        value = super().transform_object(write_item, value)
        return 255 - value if value.dtype == torch.uint8 else -value


class Unscrambling(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        tensor.copy_(255 - tensor if tensor.dtype == torch.uint8 else -tensor)


def renamed(flat):
    return {key.replace("model.", "stored."): value for key, value in flat.items()}


class RenamingSave(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        self.state_dict = renamed(self.state_dict)
        return super().create_local_plan()


class RenamingLoad(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        self.state_dict = renamed(self.state_dict)
        return super().create_local_plan()


class ResizingFlatCopy(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for key in self.state_dict:
            if key.endswith("_extra_state"):
                size = metadata.state_dict_metadata[key].size
                self.state_dict[key] = torch.empty(size, dtype=torch.uint8)


class ResizingIntoUsedMemory(ResizingFlatCopy):
    """`torch.empty` may return the memory of an earlier state, which then looks like one."""

    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        super().set_up_planner(state_dict, metadata, is_coordinator)
        for key, buffer in self.state_dict.items():
            if key.endswith("_extra_state") and len(buffer):
                buffer[: len(TENSOR_MAGIC)] = torch.tensor(list(TENSOR_MAGIC))


class ResizingUsersDict(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        for key in state_dict["model"]:
            if key.endswith("_extra_state"):
                size = metadata.state_dict_metadata[f"model.{key}"].size
                state_dict["model"][key] = torch.zeros(size, dtype=torch.uint8)
        super().set_up_planner(state_dict, metadata, is_coordinator)


PLANNERS = {
    "without super": (AloneSaving, AloneLoading),
    "transforming": (Scrambling, Unscrambling),
    "renaming": (RenamingSave, RenamingLoad),
    "resizing the flat copy": (dcp.DefaultSavePlanner, ResizingFlatCopy),
    "resizing into used memory": (dcp.DefaultSavePlanner, ResizingIntoUsedMemory),
    "resizing the user's dict": (dcp.DefaultSavePlanner, ResizingUsersDict),
}


@pytest.mark.parametrize("saving, loading", PLANNERS.values(), ids=PLANNERS)
def test_a_frameworks_planners(saving, loading, tmp_path):
    def run(rank):
        models = {
            "split": (split_and_whole(rank), lambda: split_and_whole(9)),
            "new": (train_apart(rank, "reduce_amax=False"), lambda: build(*KINDS)),
        }
        if loading is ResizingUsersDict:
            del models["split"]
        for name, (saved, new) in models.items():
            planners = saving(), loading()
            state = {"model": (loaded := new()).state_dict()}
            with fp8_warnings() as warned:
                options = {"checkpoint_id": tmp_path / name}
                dcp.save({"model": saved.state_dict()}, planner=planners[0], **options)
                dcp.load(state, planner=planners[1], **options)
                loaded.load_state_dict(state["model"])
            assert_same(values_of(loaded), values_of(saved))
            assert warned == []
            for planner in planners:
                assert not any(map(callable, vars(planner).values()))

    on_ranks(2, run)


@pytest.mark.parametrize("held", ["zeros", "an earlier state"])
def test_a_buffer_of_the_users_is_filled_in_place_with_this_ranks_state(held, tmp_path):
    def run(rank):
        saved = train(build("Linear"), UNREDUCED, [rank]).state_dict()
        dcp.save(saved, checkpoint_id=tmp_path)
        earlier = train(build("Linear"), UNREDUCED, [9]).state_dict()["0._extra_state"]
        buffer = torch.tensor(earlier.tolist(), dtype=torch.uint8) * (held != "zeros")
        dcp.load({"0._extra_state": buffer}, checkpoint_id=tmp_path)
        assert buffer.tolist() == saved["0._extra_state"].tolist()

    on_ranks(2, run)


def test_what_a_writer_gets_pickles_as_plain_data():
    (planner := dcp.DefaultSavePlanner()).set_up_planner(train(build()).state_dict())
    items = planner.finish_plan(planner.create_local_plan()).items
    torch.save([planner.resolve_data(item) for item in items], file := io.BytesIO())
    assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == len(items)


def test_a_planner_and_its_class_are_freed(tmp_path):
    def save_and_load(state):
        class Saving(dcp.DefaultSavePlanner):
            kept = state

        class Loading(dcp.DefaultLoadPlanner):
            kept = state

        dcp.save(state, checkpoint_id=tmp_path, planner=Saving())
        dcp.load(state, checkpoint_id=tmp_path, planner=Loading())
        return weakref.ref(state["0.weight"])

    weight = save_and_load(train(build("Linear")).state_dict())
    gc.collect()
    assert weight() is None


def test_the_plan_cache_is_used_while_the_values_allow_it(tmp_path):
    sent = []

    class Caching(dcp.DefaultSavePlanner):
        def create_global_plan(self, all_plans):
            sent.append(any(plan.usable for plan in all_plans))
            return super().create_global_plan(all_plans)

    def run(rank):
        for number, differs in enumerate([False, False, True, True, False]):
            torch.manual_seed(10 * number + rank * differs)
            saved = build("GroupedLinear")
            planner = Caching(enable_plan_caching=True)
            dcp.save(saved.state_dict(), checkpoint_id=tmp_path / str(number), planner=planner)
            loaded = build("GroupedLinear")
            dcp.load(loaded.state_dict(), checkpoint_id=tmp_path / str(number))
            assert_same(dict(loaded.state_dict()), dict(saved.state_dict()))
        return sent

    assert on_ranks(2, run)[0] == [True, False, True, False, True]


def test_an_entry_that_a_reader_leaves_unread_is_not_silent(tmp_path):
    dcp.save(train(build()).state_dict(), checkpoint_id=tmp_path)

    class Skipping(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            items = super().create_local_plan().items
            return dcp.LoadPlan([item for item in items if "_extra" not in item.dest_index.fqn])

    dcp.load(state := (model := build()).state_dict(), checkpoint_id=tmp_path, planner=Skipping())
    model.load_state_dict(state)
    with pytest.warns(te.InexactResumeWarning, match="without FP8 state"):
        train(model)


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("form", ["tensor", "pickle"])
def test_a_transport_of_plain_leaves(form, has_trained):
    source = train(build(), seeds=[1] * has_trained)
    leaves, structure = _pytree.tree_flatten_with_path(state_of(source, form))
    assert {type(leaf) for _, leaf in leaves} == {torch.Tensor}
    leaves, structure = pickle.loads(pickle.dumps((leaves, structure)))
    new_process()
    (target := build()).load_state_dict(structure.unflatten([leaf for _, leaf in leaves]))
    torch.testing.assert_close(values_of(target), values_of(source), rtol=0, atol=0)


def test_tree_map_pairs_a_state_dict_with_a_file():
    state = train(build()).state_dict()
    torch.save(state, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    for trees in ((state, saved), (saved, state), (state, copy.deepcopy(state))):
        results = _pytree.tree_map(torch.equal, *trees)
        assert results == dict.fromkeys(state, True)
    with pytest.raises(ValueError):
        _pytree.tree_map(torch.equal, state, stripped(saved))


def test_a_map_that_changes_nothing_keeps_loads_in_place(tmp_path):
    dcp.save((source := train(build())).state_dict(), checkpoint_id=tmp_path)
    dcp.load(_pytree.tree_map(lambda x: x, (model := build()).state_dict()), checkpoint_id=tmp_path)
    assert_same(live_values(model), live_values(source))


@every_kind
@pytest.mark.parametrize("content", [b"", b"PK own bytes", pickle.dumps({"amax": [1.5] * 9})])
def test_methods_that_are_bound_to_a_layer_keep_their_own_state(content, kind, tmp_path):
    def with_own_state(size):
        layer = MODULES[kind]()
        layer.mine = torch.zeros(size, dtype=torch.uint8)
        layer.get_extra_state = types.MethodType(lambda self: self.mine, layer)
        layer.set_extra_state = lambda state: setattr(layer, "mine", state)
        return layer

    saved = with_own_state(0)
    saved.mine = torch.tensor(list(content), dtype=torch.uint8)
    state = saved.state_dict()
    train(saved)
    torch.save(state, tmp_path / "file")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    (from_file := with_own_state(3)).load_state_dict(torch.load(tmp_path / "file"))
    from_dcp = with_own_state(0)
    dcp.load(state := from_dcp.state_dict(), checkpoint_id=tmp_path / "dcp")
    from_dcp.load_state_dict(state)
    assert bytes(from_file.mine.tolist()) == bytes(from_dcp.mine.tolist()) == content


@every_form
def test_every_key_that_holds_state_ends_in_extra_state(form, tmp_path):
    def run(rank):
        state = {"model": state_of(train_apart(rank, "reduce_amax=False"), form)}
        return dcp.save(state, checkpoint_id=tmp_path).state_dict_metadata, [*state["model"]]

    stored, keys = on_ranks(3, run)[0]
    added = stored.keys() - {f"model.{key}" for key in keys}
    assert added == {f"model.0.@states{rank}of3._extra_state" for rank in range(3)}


@pytest.mark.parametrize("replicas_that_gather", [1, 2])
def test_one_replica_may_gather_alone(replicas_that_gather):
    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        model = fully_shard(train_apart(rank, "none"), mesh=mesh)
        expected = live_values(model)
        if rank // 2 < replicas_that_gather:
            with fp8_warnings() as warned:
                full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
                new_process()
                (twin := build(*KINDS)).load_state_dict(full)
                first_forward(twin)
            assert_same(live_values(twin), expected)
            assert warned == []

    on_ranks(4, run)


class Counted(list):
    reads = 0

    def __iter__(self):
        Counted.reads += 1
        return super().__iter__()


def test_a_large_object_beside_the_model_is_not_searched():
    state = (model := train(build())).state_dict()
    train(model)
    torch.save({"data": {"order": Counted([(1, 2)] * 10)}, "model": state}, io.BytesIO())
    # That one is pickle's own.
    assert Counted.reads == 1
