"""Plain tensors that are shards, and not copies, come back to the rank that saved them."""

import copy
import gc
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor
from transformer_engine.pytorch.checkpointing.distributed.checksums import checksum

from support.cpu_training import assert_same, fp8_warnings, live_values, on_ranks, train
from support.differing_ranks import UNREDUCED
from support.ways_to_save import SAVES, needs_safetensors_writer, stripped


def split_layers(group):
    split = {"tp_group": group, "device": "cpu"}
    return torch.nn.Sequential(
        te.Linear(16, 64, parallel_mode="column", **split),
        te.Linear(64, 16, parallel_mode="row", **split),
        te.LayerNormMLP(16, 96, set_parallel_mode=True, **split),
        te.ops.BasicLinear(
            16, 48, tensor_parallel_mode="column", tensor_parallel_group=group, device="cpu"
        ),
    )


def experts(_):
    return te.GroupedLinear(2, 16, 16, device="cpu")


def trained(build, group, seed, mesh=None):
    torch.manual_seed(seed)
    model = train(build(group), seeds=[seed], group=group)
    model = fully_shard(model, mesh=mesh) if mesh else model
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = weight.detach() * 3 + seed
    optimizer.step()
    return model, optimizer


def values_of(model, optimizer):
    weights = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    return [w.to_local() if isinstance(w, DTensor) else w for w in weights], live_values(model)


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def assert_loads(run, folder, expected):
    with fp8_warnings() as warned:
        dcp.load(state_of(*run), checkpoint_id=folder)
    assert_same(values_of(*run), expected)
    assert warned == []


@pytest.mark.parametrize("build", [split_layers, experts])
def test_with_their_moments_in_every_kind_of_save(build, tmp_path):
    def run(rank):
        saved = trained(build, dist.group.WORLD, rank)
        ways = {**SAVES, "copied": lambda state, path: SAVES["sync"](copy.deepcopy(state), path)}
        for name, save in ways.items():
            save(state_of(*saved), tmp_path / name)
            assert_loads(trained(build, dist.group.WORLD, 9), tmp_path / name, values_of(*saved))

    on_ranks(2, run)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_under_fsdp2(build, tmp_path):
    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        group = mesh["model"].get_group()
        saved = trained(build, group, rank % 2, mesh["data"])
        dcp.save(state_of(*saved), checkpoint_id=tmp_path)
        assert_loads(trained(build, group, 9, mesh["data"]), tmp_path, values_of(*saved))

    on_ranks(4, run)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_an_optimizer_that_is_saved_alone(build, tmp_path):
    def run(rank):
        saved, loaded = (trained(build, dist.group.WORLD, seed) for seed in (rank, 9))
        dcp.save(copy.deepcopy(saved[1].state_dict()), checkpoint_id=tmp_path)
        dcp.load(loaded[1].state_dict(), checkpoint_id=tmp_path)
        assert_same(loaded[1].state_dict()["state"], saved[1].state_dict()["state"])

    on_ranks(2, run)


def test_with_more_data_parallel_ranks(tmp_path):
    def save(rank):
        dcp.save(
            state_of(*(saved := trained(split_layers, dist.group.WORLD, rank))),
            checkpoint_id=tmp_path,
        )
        return values_of(*saved)

    def load(rank):
        assert_loads(trained(split_layers, dist.new_subgroups(2)[0], 9), tmp_path, saved[rank % 2])

    saved = on_ranks(2, save)
    on_ranks(4, load)


def test_an_optimizer_alone_loads_with_more_data_parallel_ranks(tmp_path):
    def save(rank):
        model, optimizer = trained(split_layers, dist.group.WORLD, rank)
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
        return optimizer.state_dict()["state"]

    def load(rank):
        model, optimizer = trained(split_layers, dist.new_subgroups(2)[0], 9)
        state = optimizer.state_dict()
        with fp8_warnings() as warned:
            dcp.load(state, checkpoint_id=tmp_path)
        assert_same(state["state"], saved[rank % 2])
        assert warned == []

    saved = on_ranks(2, save)
    on_ranks(4, load)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_an_optimizers_state_of_other_shapes(build, tmp_path):
    def stepped(seed):
        model, _ = trained(build, dist.group.WORLD, seed)
        optimizer = torch.optim.Adafactor(model.parameters())
        for _ in range(1 + seed):
            optimizer.step()
        return model, optimizer

    def run(rank):
        dcp.save(state_of(*(saved := stepped(rank))), checkpoint_id=tmp_path)
        dcp.load(state_of(*(loaded := stepped(9))), checkpoint_id=tmp_path)
        assert_same(loaded[1].state_dict()["state"], saved[1].state_dict()["state"])

    on_ranks(2, run)


@pytest.mark.parametrize("gathers", [False, True])
def test_shards_that_the_user_describes_or_gathers_load_at_another_size(gathers, tmp_path):
    def state_with(layer):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        state = layer.state_dict()
        for key in ("weight", "bias"):
            shard = DTensor.from_local(state[key], mesh, [Shard(0)])
            state[key] = shard.full_tensor() if gathers else shard
        return state

    def save(_):
        layers = train(split_layers(dist.group.WORLD))
        keys = dcp.save(state_with(layers[0]), checkpoint_id=tmp_path).state_dict_metadata
        assert keys.keys() == {"weight", "bias", "_extra_state"}
        return live_values(layers[0])

    expected, whole = on_ranks(2, save)[0], te.Linear(16, 64, device="cpu")
    dcp.load(whole.state_dict(), checkpoint_id=tmp_path)
    assert_same(live_values(whole), expected)


def test_a_norm_in_the_shape_of_a_split_bias_loads_alone(tmp_path):
    def save(_):
        layers = split_layers(dist.group.WORLD)
        dcp.save({"norm": torch.ones(32), **layers.state_dict()}, checkpoint_id=tmp_path)

    on_ranks(2, save)
    dcp.load(state := {"norm": torch.zeros(32)}, checkpoint_id=tmp_path)
    assert state["norm"].all()


@pytest.mark.parametrize("build", [split_layers, experts])
def test_through_one_file(build, tmp_path):
    def run(rank):
        saved, loaded = (trained(build, dist.group.WORLD, seed)[0] for seed in (rank, 9))
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "dcp")
        dcp_to_torch_save(tmp_path / "dcp", file := tmp_path / f"{rank}.pt")
        loaded.load_state_dict(torch.load(file))
        assert_same(dict(loaded.state_dict()), dict(saved.state_dict()))

    on_ranks(2, run)


class OwnLookup(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        return self.transform_object(item, self.state_dict[item.index.fqn])


@pytest.mark.parametrize("planner", [OwnLookup(), OwnLookup(flatten_state_dict=False)])
def test_experts_that_differ_in_one_value_under_a_frameworks_planner(planner, tmp_path):
    def run(rank):
        saved, loaded = (trained(experts, None, seed)[0] for seed in (0, 9))
        saved.weight1.data[3, 5] = rank
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path, planner=planner)
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
        assert_same(dict(loaded.state_dict()), dict(saved.state_dict()))

    on_ranks(2, run)


def test_experts_in_saving_processes_under_a_frameworks_planner(tmp_path):
    def run(rank):
        # The saving processes meet here.
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        saved = trained(experts, None, rank)
        options = {"planner": OwnLookup(), "async_checkpointer_type": AsyncCheckpointerType.PROCESS}
        dcp.async_save(state_of(*saved), checkpoint_id=tmp_path, **options).result()
        assert_loads(trained(experts, None, 9), tmp_path, values_of(*saved))

    on_ranks(2, run)


@needs_safetensors_writer
def test_shards_that_a_checkpoint_cannot_hold_are_reported(tmp_path):
    def run(rank):
        pair, alone = dist.new_group([0, 1]), dist.new_group([0])
        state = trained(experts, None, rank)[0].state_dict()
        # A state dict may outlive its model.
        gc.collect()
        layers = te.Linear(32, 256, parallel_mode="column", tp_group=dist.group.WORLD, device="cpu")
        with fp8_warnings() as warned:
            dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hf")))
            if rank < 2:
                dcp.save(state, checkpoint_id=tmp_path / "pair", process_group=pair)
            if rank == 0:
                dcp.save(layers.state_dict(), checkpoint_id=tmp_path / "tp", process_group=alone)
            dist.barrier()
            dcp.load(state, checkpoint_id=tmp_path / "pair")
        if rank == 1:
            with pytest.raises(dcp.CheckpointException, match="lacks the shard tp1of4"):
                dcp.load(layers.state_dict(), checkpoint_id=tmp_path / "tp", no_dist=True)
        return [("safetensors" in text, "the 2 ranks" in text) for text in warned]

    assert on_ranks(4, run) == [[(True, False)], [], [(False, True)], [(False, True)]]


def test_a_group_that_is_not_set_yet_is_named_as_the_fix(tmp_path):
    def run(rank):
        layers = [te.Linear(16, 32, parallel_mode="column", tp_size=2, device="cpu") for _ in "ab"]
        layers[0].set_tensor_parallel_group(dist.group.WORLD)
        dcp.save(layers[0].state_dict(), checkpoint_id=tmp_path)
        del layers[0]
        gc.collect()
        with pytest.raises(dcp.CheckpointException, match="Call set_tensor_parallel_group"):
            dcp.load(layers[0].state_dict(), checkpoint_id=tmp_path)

    on_ranks(2, run)


def test_experts_on_another_number_of_ranks_warn(tmp_path):
    def save(rank):
        saved = trained(experts, None, rank)
        dcp.save(state_of(*saved), checkpoint_id=tmp_path)

    on_ranks(2, save)
    with pytest.warns(te.InexactResumeWarning, match="'model.weight0' differed between the 2"):
        dcp.load(state_of(*trained(experts, None, 9)), checkpoint_id=tmp_path)


def test_keys_of_the_users_own_still_work(tmp_path):
    def run(rank):
        saved, loaded = (trained(split_layers, dist.group.WORLD, seed) for seed in (rank, 9))
        dcp.save({f"tp{rank}": state_of(*saved)}, checkpoint_id=tmp_path)
        dcp.load({f"tp{rank}": state_of(*loaded)}, checkpoint_id=tmp_path)
        assert_same(values_of(*loaded), values_of(*saved))

    on_ranks(2, run)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_the_sharded_tensors_of_fsdp1_pass_unread(build, tmp_path):
    def run(rank):
        spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        model, optimizer = trained(build, dist.group.WORLD, rank)
        state = state_of(model, optimizer)
        state["model"]["sharded"] = state["model"]["0.sharded"] = sharded_tensor.ones(spec, 16, 16)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dcp.save(state, checkpoint_id=tmp_path)
            dcp.load(state, checkpoint_id=tmp_path)
        places = {f"{warning.filename}:{warning.lineno}" for warning in caught}
        assert [place for place in places if "transformer_engine/pytorch" in place] == []

    on_ranks(2, run)


def test_copies_and_what_is_not_ours_are_stored_as_on_stock(tmp_path):
    class Sharded(torch.Tensor):
        """Tells DCP of its shards itself, as a CheckpointableTensor does."""

        def __create_write_items__(self, fqn, _):
            return shard.__create_write_items__(fqn, shard)

        def __get_tensor_shard__(self, _):
            return shard.to_local()

    def run(rank):
        nonlocal shard
        values = torch.full((16, 16), float(rank))
        shard = DTensor.from_local(values, init_device_mesh("cpu", (2,)), [Shard(0)])
        state = state_of(*trained(experts, None, 0))
        state |= {"state": {"mine": torch.full((3, 3), rank)}, "own": values.as_subclass(Sharded)}
        keys = dcp.save(state, checkpoint_id=tmp_path).state_dict_metadata
        assert "own" in keys and not any("@" in key for key in keys)

    shard = None
    on_ranks(2, run)


@pytest.mark.parametrize("data_parallel_ranks", [1, 2])
def test_whatever_differs_within_a_tensor_parallel_group_is_kept(data_parallel_ranks, tmp_path):
    def model_for(group, seed):
        torch.manual_seed(seed)
        others = torch.nn.Embedding(50 + group.rank(), 16), torch.nn.BatchNorm1d(7)
        others[1].running_mean.normal_()
        return torch.nn.ModuleList([*others, split_layers(group)])

    def save(rank):
        saved = model_for(dist.group.WORLD, rank)
        for name, way in SAVES.items():
            way(saved.state_dict(), tmp_path / name)
        return stripped(saved.state_dict())

    def load(rank):
        group = dist.new_subgroups(2)[0]
        for name in SAVES:
            with fp8_warnings() as warned:
                dcp.load(state := model_for(group, 9).state_dict(), checkpoint_id=tmp_path / name)
            assert_same(stripped(state), saved[rank % 2])
            assert warned == []

    saved = on_ranks(2, save)
    on_ranks(2 * data_parallel_ranks, load)


def test_what_differs_only_between_data_parallel_ranks_has_stocks_keys(tmp_path):
    def run(rank):
        for name, group in (("whole", None), ("split", dist.new_subgroups(2)[0])):
            torch.manual_seed(0)
            mode = {"parallel_mode": "column", "tp_group": group} if group else {}
            layer = te.Linear(16, 16, device="cpu", **mode)
            model = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(layer.out_features))
            optimizer = torch.optim.SGD(model[1].parameters(), momentum=0.9)
            model[1](torch.randn(4, layer.out_features) + rank // 2).square().sum().backward()
            optimizer.step()
            stored = dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path / name)
            assert not any("@" in key for key in stored.state_dict_metadata)

    on_ranks(4, run)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_weights_whose_entries_were_stripped_before_an_async_save(build, tmp_path):
    def run(rank):
        saved, loaded = (trained(build, dist.group.WORLD, seed)[0] for seed in (rank, 9))
        SAVES["async"]({"model": stripped(saved.state_dict())}, tmp_path)
        dcp.load({"model": stripped(loaded.state_dict())}, checkpoint_id=tmp_path)
        assert_same(stripped(loaded.state_dict()), stripped(saved.state_dict()))

    on_ranks(2, run)


def test_experts_that_are_split_over_groups_of_their_own(tmp_path):
    def run(rank):
        group = dist.new_subgroups(2)[0]
        saved, loaded = (trained(split_layers, group, seed) for seed in (rank, 9))
        dcp.save(state_of(*saved), checkpoint_id=tmp_path)
        assert_loads(loaded, tmp_path, values_of(*saved))

    def on_fewer_ranks(_):
        with pytest.raises(dcp.CheckpointException, match="one tensor-parallel shard"):
            dcp.load(state_of(*trained(split_layers, dist.group.WORLD, 9)), checkpoint_id=tmp_path)

    on_ranks(4, run)
    on_ranks(2, on_fewer_ranks)


def test_a_checkpoint_that_has_lost_its_shards_is_refused(tmp_path):
    def run(rank):
        model, _ = trained(split_layers, dist.group.WORLD, rank)
        saved = model.state_dict()
        if rank == 0:
            # This is what stock leaves: one rank's shards, under the usual keys.
            plain = {
                f"other.{number}": value.clone() for number, value in enumerate(saved.values())
            }
            dcp.save(plain, checkpoint_id=tmp_path, no_dist=True)
        dist.barrier()
        state = {f"other.{number}": value for number, value in enumerate(saved.values())}
        with pytest.raises(dcp.CheckpointException, match="one tensor-parallel shard"):
            dcp.load(state, checkpoint_id=tmp_path)

    on_ranks(2, run)


def test_a_state_dict_loads_the_same_once_its_model_is_gone(tmp_path):
    def run(rank):
        saved = trained(split_layers, dist.group.WORLD, rank)[0].state_dict()
        state = trained(split_layers, dist.group.WORLD, 9)[0].state_dict()
        gc.collect()
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path)
        assert_same(dict(state), dict(saved))

    on_ranks(2, run)


@pytest.mark.parametrize("seed", range(4))
def test_a_checksum_notices_any_one_changed_bit(seed):
    generator = torch.Generator().manual_seed(seed)
    for dtype in (torch.bfloat16, torch.float32, torch.uint8):
        length = int(torch.randint(2, 60000, (), generator=generator))
        tensor = (torch.rand(length, generator=generator) * 200).to(dtype)[1:]
        before = checksum(tensor)
        assert before == checksum(tensor.clone())
        for _ in range(20):
            changed = tensor.clone()
            position = torch.randint(changed.nbytes * 8, (), generator=generator)
            changed.view(torch.uint8)[position // 8] ^= 1 << position % 8
            assert checksum(changed) != before
        assert checksum(tensor.roll(1)) != before


def test_a_folder_for_each_tensor_parallel_rank_still_works(tmp_path):
    def run(rank):
        saved, loaded = (trained(split_layers, dist.group.WORLD, seed) for seed in (rank, 9))
        dcp.save(state_of(*saved), checkpoint_id=tmp_path / str(rank), no_dist=True)
        assert_loads(loaded, tmp_path / str(rank), values_of(*saved))

    on_ranks(2, run)


def test_a_gated_weight_under_a_planner_that_goes_by_the_key_alone(tmp_path):
    def gated(group):
        split = {"set_parallel_mode": True, "tp_group": group, "device": "cpu"}
        return te.LayerNormMLP(16, 32, activation="swiglu", **split)

    def run(rank):
        saved, loaded = (trained(gated, dist.group.WORLD, seed) for seed in (rank, 9))
        dcp.save(state_of(*saved), checkpoint_id=tmp_path, planner=OwnLookup())
        assert_loads(loaded, tmp_path, values_of(*saved))

    on_ranks(2, run)


def test_moments_of_experts_while_the_next_pass_has_gathered_their_weights(tmp_path):
    def run(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "experts"))["data"]
        saved, loaded = (trained(experts, None, seed, mesh) for seed in (rank % 2, 9))
        state, expected = copy.deepcopy(state_of(*saved)), values_of(*saved)
        saved[0].unshard()
        dcp.save(state, checkpoint_id=tmp_path)
        assert_loads(loaded, tmp_path, expected)

    on_ranks(4, run)


@pytest.mark.parametrize("build", [split_layers, experts])
def test_optimizer_state_in_a_tensor_subclass(build, tmp_path):
    def with_subclass(seed):
        model, optimizer = trained(build, dist.group.WORLD, seed)
        for state in optimizer.state.values():
            state["exp_avg"] = TwoTensor(state["exp_avg"], state["exp_avg_sq"].clone())
        return state_of(model, optimizer)

    def run(rank):
        with torch.serialization.safe_globals([TwoTensor]):
            dcp.save(saved := with_subclass(rank), checkpoint_id=tmp_path)
            dcp.load(loaded := with_subclass(9), checkpoint_id=tmp_path)
        moments = [state["optimizer"]["state"][0]["exp_avg"].b for state in (loaded, saved)]
        assert_same(*moments)

    on_ranks(2, run)


def test_experts_that_train_through_master_weights_and_have_an_average(tmp_path):
    def state_for(seed):
        model, _ = trained(experts, None, seed)
        masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
        optimizer = torch.optim.Adam(masters)
        sum(master.square().sum() for master in masters).backward()
        optimizer.step()
        average = {name: 2 * weight.detach() for name, weight in model.named_parameters()}
        return model, {**state_of(model, optimizer), "average": average}

    def run(rank):
        (_model, saved), (_twin, loaded) = state_for(rank), state_for(9)
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert_same(loaded["optimizer"]["state"], saved["optimizer"]["state"])
        assert_same(loaded["average"], saved["average"])

    on_ranks(2, run)


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_experts_warn_if_the_same_ranks_are_split_another_way(sizes, tmp_path):
    def run(rank):
        models = []
        for size in sizes:
            torch.manual_seed(0)
            split = {"parallel_mode": "column", "tp_group": dist.group.WORLD} if size > 1 else {}
            dense = te.Linear(16, 32, device="cpu", **split)
            torch.manual_seed(rank)
            models.append(torch.nn.ModuleList([dense, experts(None)]))
        dcp.save(models[0].state_dict(), checkpoint_id=tmp_path)
        with fp8_warnings() as warned:
            dcp.load(models[1].state_dict(), checkpoint_id=tmp_path)
        assert len(warned) == 1 and "split another way" in warned[0]

    on_ranks(2, run)


def test_a_part_that_is_not_split_loads_its_own_state_alone(tmp_path):
    def run(rank):
        whole = train(experts(None), UNREDUCED, [rank])
        split = train(split_layers(dist.group.WORLD), UNREDUCED, [rank])
        dcp.save({"split": split.state_dict(), "whole": whole.state_dict()}, checkpoint_id=tmp_path)
        with fp8_warnings() as warned:
            dcp.load({"whole": (twin := experts(None)).state_dict()}, checkpoint_id=tmp_path)
        assert_same(live_values(twin), live_values(whole))
        assert warned == []

    on_ranks(2, run)


def test_buffers_that_no_layer_knows_get_their_shards(tmp_path):
    def run(rank):
        saved = state_of(*(_kept := trained(split_layers, dist.group.WORLD, rank)))
        dcp.save(saved, checkpoint_id=tmp_path)
        flat = stripped(flatten_state_dict(saved)[0])
        expected = {key: value for key, value in flat.items() if torch.is_tensor(value)}
        buffers = {key: torch.empty_like(value) for key, value in expected.items()}
        dcp.load(buffers, checkpoint_id=tmp_path)
        assert_same(buffers, expected)

    on_ranks(2, run)


@pytest.mark.parametrize("way", SAVES)
def test_two_optimizers_whose_shards_have_one_shape(way, tmp_path):
    def states_for(seed):
        torch.manual_seed(seed)
        split = {"tp_group": dist.group.WORLD, "bias": False, "device": "cpu"}
        layers = [te.Linear(16, 32, parallel_mode="column", **split)]
        layers.append(te.Linear(32, 16, parallel_mode="row", **split))
        optimizers = [torch.optim.Adam(layer.parameters()) for layer in layers]
        for layer, optimizer in zip(layers, optimizers):
            layer.weight.grad = torch.randn_like(layer.weight)
            optimizer.step()
        return (layers, optimizers), [optimizer.state_dict() for optimizer in optimizers]

    def run(rank):
        (_kept, saved), (_also_kept, loaded) = states_for(rank), states_for(9)
        SAVES[way]({"column": saved[0], "row": saved[1]}, tmp_path)
        stored = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
        assert stored["column.state.0.exp_avg"].size == ((32, 16) if way == "sync" else (16, 16))
        for name, state, expected in zip(("column", "row"), loaded, saved):
            dcp.load({name: state}, checkpoint_id=tmp_path)
            assert_same(state["state"], expected["state"])

    on_ranks(2, run)


def test_an_embedding_that_is_tied_to_a_split_layer_is_joined_in_a_copy_too(tmp_path):
    def run(_):
        head = te.Linear(16, 64, parallel_mode="column", tp_group=dist.group.WORLD, device="cpu")
        model = torch.nn.ModuleDict({"embedding": torch.nn.Embedding(32, 16), "head": head})
        model["embedding"].weight = head.weight
        stored = dcp.save(copy.deepcopy(model.state_dict()), checkpoint_id=tmp_path)
        assert stored.state_dict_metadata["embedding.weight"].size == (64, 16)

    on_ranks(2, run)
