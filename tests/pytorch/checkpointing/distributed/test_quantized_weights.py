"""Weights of every quantized format come through DCP, at any sharding."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from transformer_engine.common import recipe

from support.cpu_training import assert_same, fp8_warnings, on_ranks
from support.quantized_weights import QUANTIZERS, both_ways, first_ranks, sharded, values_of

every_kind = pytest.mark.parametrize("kind", QUANTIZERS)


def through_dcp(folder, before, saved, after, target):
    """Save on the first `before` ranks, and load on the first `after`. Returns the warnings."""
    saving = first_ranks(before)[1]
    loading = first_ranks(after)[1]
    if dist.get_rank() < before:
        dcp.save({"weight": saved()}, checkpoint_id=folder, process_group=saving)
    dist.barrier()
    if dist.get_rank() >= after:
        return None, []
    weight = target()
    with fp8_warnings() as warned:
        dcp.load({"weight": weight}, checkpoint_id=folder, process_group=loading)
    return weight, warned


def assert_is_shard_of(weight, whole, count, dimension=0):
    assert_same(both_ways(weight), both_ways(whole).chunk(count, 1 + dimension)[dist.get_rank()])


@every_kind
def test_any_number_of_ranks_gets_the_saved_bytes(kind, tmp_path):
    def run(rank):
        values = values_of(512, 512)
        others = values_of(512, 512, seed=1)
        whole = QUANTIZERS[kind]()(values)
        layouts = [(2, 2, 0), (4, 2, 0), (2, 4, 0), (1, 4, 0), (4, 1, 0), (2, 4, 1), (4, 2, 1)]
        for number, (before, after, dimension) in enumerate(layouts):
            weight, warned = through_dcp(
                tmp_path / str(number),
                before,
                lambda before=before: sharded(QUANTIZERS[kind], values, before),
                after,
                lambda after=after, dimension=dimension: sharded(
                    QUANTIZERS[kind], others, after, dimension
                ),
            )
            if rank < after:
                assert_is_shard_of(weight, whole, after, dimension)
                assert warned == []

    on_ranks(4, run)


@every_kind
def test_bf16_weights_are_cast_as_one_tensor(kind, tmp_path):
    def run(rank):
        values = values_of()
        for before in (1, 2):
            weight, warned = through_dcp(
                tmp_path / str(before),
                before,
                lambda before=before: sharded(None, values, before),
                2,
                lambda: sharded(QUANTIZERS[kind], values_of(seed=1), 2),
            )
            assert_is_shard_of(weight, QUANTIZERS[kind]()(values), 2)
            assert warned == []

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["current", "nvfp4"])
def test_shards_with_scales_of_their_own_get_one_scale_and_a_warning(kind, tmp_path):
    def run(rank):
        values = values_of()
        saved = torch.cat([QUANTIZERS[kind]()(shard).float() for shard in values.chunk(2)])
        results = []
        for after in (1, 2, 4):
            weight, warned = through_dcp(
                tmp_path / str(after),
                2,
                lambda: sharded(QUANTIZERS[kind], values, 2, shares_scale=False),
                after,
                lambda after=after: sharded(QUANTIZERS[kind], values_of(seed=1), after),
            )
            if rank < after:
                expected = saved if after == 2 else QUANTIZERS[kind]()(saved).float()
                assert_same(both_ways(weight)[0], expected.chunk(after)[rank])
            results.append(len(warned))
        return results

    assert on_ranks(4, run)[0] == [1, 0, 1]


def test_a_rank_that_loads_alone_starts_no_collective(tmp_path):
    def run(rank):
        saved = sharded(QUANTIZERS["current"], values_of(), 2)
        weight = sharded(QUANTIZERS["current"], values_of(seed=1), 2)
        dcp.save({"weight": saved}, checkpoint_id=tmp_path / "fp8")
        dcp.save({"weight": values_of()}, checkpoint_id=tmp_path / "bf16")
        if rank == 0:
            dcp.load({"weight": weight}, checkpoint_id=tmp_path / "fp8", no_dist=True)
            assert_same(both_ways(weight), both_ways(saved))
            with pytest.raises(te.ExtraStateError, match="cast with one scale"):
                dcp.load({"weight": weight}, checkpoint_id=tmp_path / "bf16", no_dist=True)

    on_ranks(2, run)


def test_blocks_that_have_moved_are_cast_again(tmp_path):
    def run(rank):
        values = values_of(400)
        saved = torch.cat([QUANTIZERS["block"]()(shard).float() for shard in values.chunk(2)])
        weight, _ = through_dcp(
            tmp_path,
            2,
            lambda: sharded(QUANTIZERS["block"], values, 2),
            1,
            lambda: sharded(QUANTIZERS["block"], -values, 1),
        )
        if rank == 0:
            assert_is_shard_of(weight, QUANTIZERS["block"]()(saved), 1)

    on_ranks(2, run)


@every_kind
def test_an_exact_load_needs_no_kernel(kind, tmp_path, monkeypatch):
    saved, weight = (QUANTIZERS[kind]()(values_of(seed=seed)) for seed in (0, 1))
    dcp.save({"weight": saved}, checkpoint_id=tmp_path)
    with monkeypatch.context() as patches:
        patches.delattr(tex, "quantize")
        patches.delattr(tex, "dequantize")
        dcp.load({"weight": weight}, checkpoint_id=tmp_path)
    assert_same(both_ways(weight), both_ways(saved))


@pytest.mark.parametrize("saved_as, kind", itertools.permutations(["current", "mxfp8", "nvfp4"], 2))
def test_one_format_loads_into_another(saved_as, kind, tmp_path):
    saved = QUANTIZERS[saved_as]()(values_of())
    weight = QUANTIZERS[kind]()(values_of(seed=1))
    dcp.save({"weight": saved}, checkpoint_id=tmp_path)
    dcp.load({"weight": weight}, checkpoint_id=tmp_path)
    assert_same(both_ways(weight), both_ways(QUANTIZERS[kind]()(saved.float())))


@every_kind
def test_every_format_loads_into_plain_weights(kind, tmp_path):
    saved = QUANTIZERS[kind]()(values_of())
    weight = values_of(seed=1)
    dcp.save({"weight": saved}, checkpoint_id=tmp_path)
    dcp.load({"weight": weight}, checkpoint_id=tmp_path)
    assert_same(weight, saved.dequantize())


@every_kind
def test_a_stager_keeps_the_bytes_of_shards(kind, tmp_path):
    def run(rank):
        saved = sharded(QUANTIZERS[kind], values_of(), 2)
        expected = both_ways(saved)
        staged = BlockingAsyncStager().stage({"weight": saved})
        saved._local_tensor.quantize_(values_of(256, seed=2))
        dcp.save(staged, checkpoint_id=tmp_path / "staged")
        weight = sharded(QUANTIZERS[kind], values_of(seed=1), 2)
        dcp.load({"weight": weight}, checkpoint_id=tmp_path / "staged")
        assert_same(both_ways(weight), expected)

        dcp.async_save({"weight": saved}, checkpoint_id=tmp_path / "async").result()
        dcp.load({"weight": weight}, checkpoint_id=tmp_path / "async")
        assert_same(both_ways(weight), both_ways(saved))

    on_ranks(2, run)


# Planners


class Looking(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        self.seen = tensor.clone()


class Halving(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        tensor[:].div_(2)


class Adding(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, read_item):
        return torch.empty_like(super().resolve_tensor(read_item))

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).add_(tensor)


@pytest.mark.parametrize("kind", ["current", "nvfp4"])
def test_planners_see_and_change_real_values(kind, tmp_path):
    quantizer = QUANTIZERS[kind]()
    saved = quantizer(values_of())
    dcp.save({"weight": saved}, checkpoint_id=tmp_path)
    present = quantizer(values_of(seed=1)).dequantize()
    looking = Looking()
    for planner, expected in [
        (looking, saved),
        (Halving(), quantizer(saved.dequantize() / 2)),
        (Adding(), quantizer(present + saved.dequantize())),
    ]:
        weight = quantizer(values_of(seed=1))
        dcp.load({"weight": weight}, checkpoint_id=tmp_path, planner=planner)
        assert_same(both_ways(weight), both_ways(expected))
    assert_same(looking.seen, saved.dequantize())


# Formats that are not known


class HalfTensor(te.QuantizedTensor):
    def __new__(cls, shape, dtype, *, halves, **options):
        tensor = super().__new__(cls, shape, dtype, **options)
        tensor._halves = halves
        tensor._quantizer = None
        return tensor

    def get_metadata(self):
        return {"halves": self._halves}

    def get_data_tensors(self):
        return [self._halves]

    def dequantize(self, *, dtype=None):
        return self._halves.to(dtype or self.dtype)

    def quantize_(self, tensor):
        self._halves.copy_(tensor)


def test_an_unknown_format_is_copied_whole_and_refused_in_pieces(tmp_path):
    def run(rank):
        values = values_of(8, 8)
        weight = HalfTensor((8, 8), torch.bfloat16, halves=torch.zeros(8, 8).half(), device="cpu")
        dcp.save({"weight": sharded(None, values, 2)}, checkpoint_id=tmp_path / "pieces")
        with pytest.raises(dcp.CheckpointException, match="layout of HalfTensor is not known"):
            dcp.load({"weight": weight}, checkpoint_id=tmp_path / "pieces")
        assert not weight._halves.any()
        dcp.save({"weight": values}, checkpoint_id=tmp_path / "whole")
        dcp.load({"weight": weight}, checkpoint_id=tmp_path / "whole")
        assert_same(weight._halves, values.half())

    on_ranks(2, run)


# Layers under FSDP2

RECIPES = {
    "current": recipe.Float8CurrentScaling,
    "block": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
    "nvfp4": recipe.NVFP4BlockScaling,
}


def fsdp_layer(kind):
    with te.quantized_model_init(recipe=RECIPES[kind]()):
        layer = te.Linear(256, 512, bias=False, params_dtype=torch.bfloat16, device="meta")
    fully_shard(layer, mesh=first_ranks(2)[0])
    layer.reset_parameters()
    return layer


@pytest.mark.parametrize("kind", RECIPES)
def test_every_way_to_load_bf16_weights_under_fsdp2(kind, tmp_path):
    values = values_of()

    def in_place(layer):
        dcp.save({"weight": sharded(None, values, 2)}, checkpoint_id=tmp_path)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)

    def from_shards(layer):
        layer.load_state_dict({"weight": sharded(None, values, 2)})

    def from_every_rank(layer):
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(layer, {"weight": values}, options=options)

    def from_rank_0(layer):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state = {"weight": values} if dist.get_rank() == 0 else {}
        set_model_state_dict(layer, state, options=options)

    def run(rank):
        expected = both_ways(QUANTIZERS[kind]()(values))
        wrong = []
        for load in (in_place, from_shards, from_every_rank, from_rank_0):
            layer = fsdp_layer(kind)
            load(layer)
            if not both_ways(layer.weight).equal(expected.chunk(2, 1)[rank]):
                wrong.append(load.__name__)
        return wrong

    assert on_ranks(2, run) == [[], []]


@pytest.mark.parametrize("kind", ["current", "nvfp4"])
def test_tensor_parallel_shards_get_one_scale_under_fsdp2(kind, tmp_path):
    """Each FSDP2 shard is one whole chunk of the checkpoint, with a scale of its own."""

    def run(rank):
        with te.quantized_model_init(recipe=RECIPES[kind]()):
            options = {"parallel_mode": "column", "tp_group": dist.group.WORLD}
            split = te.Linear(256, 512, bias=False, params_dtype=torch.bfloat16, **options)
        split.load_state_dict({"weight": values_of().chunk(2)[rank]})
        dcp.save(split.state_dict(), checkpoint_id=tmp_path)
        layer = fsdp_layer(kind)
        with fp8_warnings() as warned:
            dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
        saved = torch.cat([QUANTIZERS[kind]()(shard).float() for shard in values_of().chunk(2)])
        assert_is_shard_of(layer.weight, QUANTIZERS[kind]()(saved), 2)
        return len(warned)

    assert on_ranks(2, run)[0] == 1


def test_delayed_scales_of_tensor_parallel_ranks_become_one_under_fsdp2(tmp_path):
    def run(rank):
        unreduced = recipe.DelayedScaling(amax_history_len=4, reduce_amax=False)
        with te.quantized_model_init(recipe=unreduced):
            options = {"bias": False, "params_dtype": torch.bfloat16}
            split = te.Linear(
                256, 512, parallel_mode="column", tp_group=dist.group.WORLD, **options
            )
            layer = te.Linear(256, 512, **options)
        split.weight._quantizer.scale.fill_(10 + 7 * rank)
        split.weight.detach().copy_(values_of().chunk(2)[rank])
        dcp.save(split.state_dict(), checkpoint_id=tmp_path)
        fully_shard(layer, mesh=first_ranks(2)[0])
        with fp8_warnings():
            dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
        shard = layer.weight._local_tensor
        torch.testing.assert_close(shard.float(), split.weight.float(), rtol=1 / 15, atol=1e-3)
        return shard._scale_inv.item()

    assert on_ranks(2, run) == [pytest.approx(0.1)] * 2


def test_shards_that_trained_with_different_delayed_scales_keep_them(tmp_path):
    def build():
        unreduced = recipe.DelayedScaling(amax_history_len=4, reduce_amax=False)
        with te.quantized_model_init(recipe=unreduced):
            layer = te.Linear(256, 512, bias=False, params_dtype=torch.bfloat16)
        return fully_shard(layer, mesh=first_ranks(2)[0])

    def run(rank):
        saved = build()
        saved.weight._local_tensor._quantizer.scale.fill_(10 + 7 * rank)
        saved.weight._local_tensor.quantize_(values_of().chunk(2)[rank])
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
        dcp.load((layer := build()).state_dict(), checkpoint_id=tmp_path)
        assert_same(both_ways(layer.weight), both_ways(saved.weight))

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["current", "nvfp4"])
def test_initialising_an_optimizer_leaves_the_shards_their_common_scale(kind):
    def run(rank):
        layer = fsdp_layer(kind)
        expected = both_ways(layer.weight)
        get_optimizer_state_dict(layer, torch.optim.AdamW(layer.parameters(), foreach=False))
        assert_same(both_ways(layer.weight), expected)

    on_ranks(2, run)


@pytest.mark.parametrize("kind, warnings", [("block", 0), ("mxfp8", 1), ("nvfp4", 1)])
def test_a_full_state_dict_warns_if_it_loses_anything(kind, warnings):
    def run(rank):
        with fp8_warnings() as warned:
            get_model_state_dict(fsdp_layer(kind), options=StateDictOptions(full_state_dict=True))
        return len(warned)

    assert on_ranks(2, run) == [warnings] * 2
