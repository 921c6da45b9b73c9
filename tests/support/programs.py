"""Things that users do with models and state dicts, for `case_jobs`, on stock and on the fork.

Each program asserts what its user expects, returns what it has computed, and declares where stock
fails it.
"""

import copy
import gc
import pickle
import traceback
import types
import warnings
import weakref

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.utils import _pytree
from transformer_engine.common.recipe import DelayedScaling

from support.program_runs import (
    AFTER,
    BEFORE,
    BF16,
    PROGRAMS,
    RECIPES,
    WIDTH,
    Failure,
    Run,
    mapped,
    program,
    same,
    through_a_file,
)

DIFFERS = Failure("Tensor-likes are not equal")
OTHER_SIZE = Failure("Size mismatch between saved")
ONCE = {"layers": ["Linear"], "recipes": ["bf16"]}
DELAYED = {"recipes": ["delayed"]}


def weights_of(model):
    return [weight.detach().to("cpu", copy=True) for weight in model.parameters()]


# State dicts


@program()
def values_are_cloned(run):
    return run.resumes_through(mapped(lambda value: value.detach().clone()))


@program()
def values_go_to_the_cpu(run):
    return run.resumes_through(mapped(lambda value: value.to("cpu", copy=True)))


@program()
def values_are_averaged(run):
    return run.resumes_through(mapped(lambda v: (v + v) / 2 if v.is_floating_point() else v))


@program()
def values_go_into_safetensors(run):
    from safetensors.torch import load_file, save_file

    def way(model):
        save_file(model.state_dict(), run.folder / "model.safetensors")
        return load_file(run.folder / "model.safetensors")

    return run.resumes_through(way)


@program()
def a_load_assigns(run):
    state = through_a_file((model := run.trained()).state_dict())
    expected = run.train(model)
    (model := run.fresh()).load_state_dict(state, assign=True)
    return same(run.train(model), expected)


@program()
def best_beside_last(run):
    best = mapped(lambda v: v.clone() if v.is_floating_point() else v)(model := run.trained())
    expected = run.train(model)
    return run.resumes(through_a_file({"last": model.state_dict(), "best": best})["best"], expected)


@program(DIFFERS)
def a_kept_state_dict_is_saved_later(run):
    state = (model := run.fresh(seed=0)).state_dict()
    run.train(model, BEFORE)
    return run.resumes(through_a_file(state), run.train(model))


@program()
def a_weight_changes_before_backward(run):
    loss = run.forward(model := run.fresh(), 0).sum()
    for value in model.state_dict().values():
        value.mul_(2 if value.dim() == 2 else 1)
    try:
        loss.backward()
    except RuntimeError as error:
        return [torch.tensor("modified by an inplace operation" in str(error))]
    return [weight.grad.cpu() for weight in model.parameters()]


@program()
def a_rollback_from_a_file(run):
    state = through_a_file((model := run.trained()).state_dict())
    return run.resumes(state, run.train(model), model)


# Under delayed scaling, stock passes or fails by chance. Its pickles hold memory addresses as text,
# and DCP refuses one that has another length than the saved one.
@program(recipes=["current", "bf16"])
def a_rollback(run):
    dcp.save((model := run.trained()).state_dict(), checkpoint_id=run.folder)
    expected = run.train(model)
    return run.resumes(run.dcp_loaded(model), expected, model)


@program()
def a_rollback_through_a_kept_state_dict(run):
    state = (model := run.trained()).state_dict()
    dcp.save(state, checkpoint_id=run.folder)
    expected = run.train(model)
    dcp.load(state, checkpoint_id=run.folder)
    return run.resumes(state, expected, model)


@program(OTHER_SIZE)
def a_rollback_to_step_0(run):
    dcp.save((model := run.fresh()).state_dict(), checkpoint_id=run.folder)
    expected = run.train(model)
    return run.resumes(run.dcp_loaded(model), expected, model)


@program(OTHER_SIZE)
def a_load_in_place(run):
    dcp.async_save((model := run.trained()).state_dict(), checkpoint_id=run.folder).result()
    expected = run.train(model)
    run.dcp_loaded(model := run.fresh())
    return same(run.train(model), expected)


@program(OTHER_SIZE)
def a_fallback_after_a_damaged_checkpoint(run):
    state = (model := run.trained()).state_dict()
    dcp.save(state, checkpoint_id=run.folder / "older")
    garbage = {key: torch.full((99,), 7, dtype=torch.uint8) for key in state if "_extra" in key}
    dcp.save(state | garbage, checkpoint_id=run.folder / "newest")
    expected = run.train(model)
    model = run.fresh()
    try:
        model.load_state_dict(run.dcp_loaded(model, "newest"))
    except (Exception, dcp.CheckpointException):
        return run.resumes(run.dcp_loaded(model, "older"), expected, model)
    raise AssertionError("the damaged state was accepted")


@program(Failure("Missing key.*_extra_state", recipes=tuple(RECIPES)))
def bare_weights_are_loaded(run):
    weights = {k: v for k, v in run.fresh(seed=0).state_dict().items() if "_extra" not in k}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* were loaded without FP8 state")
        return run.resumes(weights, run.train(run.fresh(seed=0)))


@program()
def weights_are_initialised_through_the_state_dict(run):
    for value in (model := run.fresh()).state_dict().values():
        if value.is_floating_point():
            torch.nn.init.normal_(value, std=0.02)
    return run.train(model)


@program()
def a_moving_average_is_kept_through_the_state_dict(run):
    model = run.fresh()
    average = run.layer().eval()
    seen = []
    for step in BEFORE:
        seen += run.train(model, [step])
        for old, new in zip(average.state_dict().values(), model.state_dict().values()):
            if new.is_floating_point():
                old.lerp_(new, 0.1)
        with torch.no_grad():
            seen.append(run.forward(average, 9).cpu())
    return seen


@program()
def a_teacher_is_synced(run):
    student = run.trained()
    teacher = run.layer().eval()
    seen = []
    for step in AFTER:
        teacher.load_state_dict(student.state_dict())
        seen += run.train(student, [step])
        with torch.no_grad():
            seen.append(run.forward(teacher, 9).cpu())
    return seen


@program()
def a_bf16_model_is_fine_tuned_with_fp8_weights(run):
    state = run.fresh(seed=0).state_dict()
    with te.quantized_model_init(enabled=run.recipe is not None, recipe=run.recipe):
        model = run.layer()
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, foreach=False)
    seen = []
    for step in AFTER:
        seen.append(run.forward(model, step))
        seen[-1].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [output.detach().cpu() for output in seen]


@program()
def entries_are_kept_and_the_model_is_deleted(run):
    # On stock, only the very pickles that were saved are certain to have the saved length.
    state = (model := run.trained()).state_dict()
    dcp.save(state, checkpoint_id=run.folder)
    dcp.load(state, checkpoint_id=run.folder)
    run.entries = [value for key, value in state.items() if "_extra" in key]
    return weights_of(model)


@program()
def the_leaves_of_a_state_dict_are_plain_tensors(run):
    state = (model := run.trained()).state_dict()
    leaves, structure = _pytree.tree_flatten(state)
    assert all(type(leaf) is torch.Tensor for leaf in leaves)
    sent = pickle.loads(pickle.dumps(([leaf.clone() for leaf in leaves], structure)))
    return run.resumes(_pytree.tree_unflatten(*sent), run.train(model))


@program(layers=["Linear", "GroupedLinear"])
def extra_state_is_bound_to_an_instance(run):
    def with_notes(layer, notes):
        layer.notes = notes
        layer.get_extra_state = types.MethodType(lambda self: self.notes, layer)
        layer.set_extra_state = types.MethodType(lambda self, x: setattr(self, "notes", x), layer)
        return layer

    notes = torch.tensor(list(pickle.dumps([1.5] * 100)), dtype=torch.uint8)
    state = (model := with_notes(run.fresh(), notes)).state_dict()
    run.train(model, BEFORE)
    twin = with_notes(run.fresh(), notes[:0])
    twin.load_state_dict(through_a_file(state))
    return [same(twin.notes, notes)]


@program(Failure("it loads"), **DELAYED)
def a_flipped_bit_is_noticed(run):
    state = through_a_file((model := run.trained()).state_dict())
    key = next(key for key in state if key.endswith("_extra_state"))
    # The fork's tensor form and stock's pickle both hold the bytes of a scale as they are.
    scale = run.scales_of(model)[0].numpy().tobytes()
    state[key][state[key].numpy().tobytes().index(scale) + 2] ^= 0x10
    try:
        run.fresh().load_state_dict(state)
    except RuntimeError as error:
        assert "damaged" in str(error)
        return [torch.tensor(True)]
    raise AssertionError("it loads")


# Copies and evaluations


@program(DIFFERS)
def a_copy_trains_like_its_original(run):
    twin = copy.deepcopy(run.trained())
    return same(run.train(twin), run.train(run.trained()))


@program()
def an_original_trains_on_beside_its_copy(run):
    twin = copy.deepcopy(model := run.trained())
    seen = run.train(model)
    del twin
    return same(seen, run.train(run.trained()))


@program(**DELAYED)
def the_scales_update_after_a_copy_is_resumed(run):
    twin = copy.deepcopy(run.trained())
    run.train(twin)
    state = through_a_file(twin.state_dict())
    (model := run.fresh()).load_state_dict(state)
    run.train(model, [5])
    before = run.scales_of(model)
    run.train(model, [50, 60])
    assert not run.scales_of(model).equal(before)
    return [before.isfinite()]


@program(DIFFERS)
def a_job_stops_after_a_save_and_a_validation(run):
    state = through_a_file((model := run.trained()).state_dict())
    with torch.no_grad():
        run.forward(model.eval(), 9)
    return run.resumes(state, run.train(model.train()))


# Planners


@program(**ONCE)
def a_planner_is_freed_with_its_class(run):
    def save(weights):
        class Planner(dcp.DefaultSavePlanner):
            def transform_object(self, item, value):
                return super().transform_object(item, weights.get(item.index.fqn, value))

        dcp.save(weights, checkpoint_id=run.folder, planner=Planner())
        return weakref.ref(weights["weight"])

    weight = save({"weight": torch.ones(4, device="cuda")})
    gc.collect()
    assert weight() is None
    return [torch.tensor(True)]


@program()
def a_planner_renames_keys(run):
    class Renaming(dcp.DefaultLoadPlanner):
        def create_local_plan(self):
            self.state_dict = {k.replace("new.", "old."): v for k, v in self.state_dict.items()}
            return super().create_local_plan()

    dcp.save({"old": (model := run.fresh(seed=0)).state_dict()}, checkpoint_id=run.folder)
    dcp.load(
        {"new": (twin := run.fresh()).state_dict()}, checkpoint_id=run.folder, planner=Renaming()
    )
    return same(weights_of(twin), weights_of(model))


@program(recipes=["delayed", "current"])
def a_planner_sees_every_weight(run):
    seen = {}

    class Looking(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            seen[item.dest_index.fqn] = tensor.float().cpu()

    def matrices(model):
        return {key: value for key, value in model.state_dict().items() if value.dim() == 2}

    dcp.save(saved := matrices(run.fresh(seed=0)), checkpoint_id=run.folder)
    with te.quantized_model_init(recipe=run.recipe):
        model = run.layer()
    dcp.load(matrices(model), checkpoint_id=run.folder, planner=Looking())
    # On stock it sees them as they have been cast.
    expected = {key: value.float().cpu() for key, value in saved.items()}
    torch.testing.assert_close(seen, expected, rtol=0.07, atol=0.002)
    return [torch.tensor(len(seen))]


@program(DIFFERS)
def a_planner_resizes_the_state(run):
    """It is the workaround of TransformerEngine#1860, left in place."""

    class Resizing(dcp.DefaultLoadPlanner):
        def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
            super().set_up_planner(state_dict, metadata, is_coordinator)
            for key, stored in metadata.state_dict_metadata.items():
                if key.endswith("_extra_state"):
                    self.state_dict[key] = torch.empty(stored.size, dtype=torch.uint8)

    dcp.save({"model": (model := run.trained()).state_dict()}, checkpoint_id=run.folder)
    expected = run.train(model)
    state = {"model": (model := run.fresh()).state_dict()}
    dcp.load(state, checkpoint_id=run.folder, planner=Resizing())
    return run.resumes(state["model"], expected, model)


@program(**ONCE)
def a_plan_of_a_pipeline_stage_is_small(run):
    """One stage of two is sharded over 2,048 ranks, and each sends its plan to the coordinator."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4096)
    try:
        mesh = init_device_mesh("cuda", (2, 2048), mesh_dim_names=("stages", "shards"))["shards"]
        layers = torch.nn.ModuleList(te.Linear(16, 2048, bias=False) for _ in range(50))
        for layer in layers:
            shard = DTensor.from_local(layer.weight.detach()[:1], mesh, [Shard(0)])
            layer.weight = torch.nn.Parameter(shard)
        planner = getattr(te, "TESavePlanner", dcp.DefaultSavePlanner)()
        planner.set_up_planner(layers.state_dict())
        plan = planner.create_local_plan()
    finally:
        dist.destroy_process_group()
    assert len(pickle.dumps(plan)) < 50_000
    return [torch.tensor(len(plan.items))]


# Optimizers of models that have no layer of ours


@program(**ONCE)
def an_optimizer_steps_under_fake_tensors(run):
    with FakeTensorMode():
        model = torch.nn.Linear(16, 16, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(torch.randn(4, 16, device="cuda")).sum().backward()
            optimizer.step()
    return [torch.tensor(len(optimizer.state))]


@program(**ONCE)
def an_optimizer_step_is_captured_in_a_cuda_graph(run):
    weight = torch.nn.Parameter(torch.ones(16, device="cuda"))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam([weight], capturable=True)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    graph.replay()
    return [weight.detach().cpu()]


@program(**ONCE)
def an_optimizer_defines_equality(run):
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self.defaults == other.defaults

    weight = torch.nn.Parameter(torch.ones(16, device="cuda"))
    weight.grad = torch.ones_like(weight)
    Comparable([weight]).step()
    return [weight.detach().cpu()]


# Several ranks


def load_a_second_model_on_rank_0(run, state):
    if dist.get_rank() == 0:
        run.average = run.layer()
        run.average.load_state_dict(state)


# With te.ops, stock hangs in these two, as a load registers the operation on that rank alone.
@program(ranks=2, layers=["Linear", "GroupedLinear"], **DELAYED)
def a_rollback_beside_a_second_model_on_rank_0(run):
    state = copy.deepcopy((model := run.trained()).state_dict())
    expected = run.train(model)
    load_a_second_model_on_rank_0(run, state)
    return run.resumes(state, expected, model)


@program(ranks=2, layers=["Linear", "GroupedLinear"], **DELAYED)
def a_resume_beside_a_second_model_on_rank_0(run):
    state = copy.deepcopy((model := run.trained()).state_dict())
    expected = run.train(model)
    (model := run.fresh()).load_state_dict(state)
    load_a_second_model_on_rank_0(run, state)
    return same(run.train(model), expected)


@program(ranks=2, recipes=["bf16"])
def batch_norm_differs_beside_our_layers(run):
    def build():
        return torch.nn.Sequential(
            run.fresh(), torch.nn.BatchNorm1d(WIDTH, device="cuda", dtype=BF16)
        )

    run.forward(model := build(), 0)
    dcp.save(model.state_dict(), checkpoint_id=run.folder / "dcp")
    dcp_to_torch_save(run.folder / "dcp", file := run.folder / f"{dist.get_rank()}.pt")
    (twin := build()).load_state_dict(torch.load(file))
    return same(weights_of(twin), weights_of(model))


@program(ranks=2, **DELAYED)
def an_export_drops_state_by_its_key(run):
    run.recipe = DelayedScaling(amax_history_len=4, reduce_amax=False)
    model = run.fresh(seed=0)
    for step in BEFORE:
        run.forward(model, step).float().square().mean().backward()
    dcp.save(model.state_dict(), checkpoint_id=run.folder)
    keys = dcp.FileSystemReader(run.folder).read_metadata().state_dict_metadata
    left = {key for key in keys if not key.endswith("_extra_state")}
    assert left == {key for key in model.state_dict() if not key.endswith("_extra_state")}
    return [torch.tensor(len(left))]


def column_parallel():
    group = dist.group.WORLD
    return te.Linear(WIDTH, WIDTH, parallel_mode="column", tp_group=group, params_dtype=BF16)


def assert_every_rank_gets_back(run, build, save):
    """All ranks raise together, so that none waits for another that has failed."""
    torch.manual_seed(10 + dist.get_rank())
    save((model := build()).state_dict())
    run.dcp_loaded(twin := build())
    verdicts = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, all(map(torch.equal, weights_of(twin), weights_of(model))))
    assert all(verdicts), "a rank has another's shard"
    return weights_of(twin)


SHARDS_ARE_LOST = Failure("a rank has another's shard", recipes=["bf16"])


@program(SHARDS_ARE_LOST, ranks=2, **ONCE)
def an_embedding_is_split_beside_our_layers(run):
    def build():
        return torch.nn.ModuleList(
            [torch.nn.Embedding(50, WIDTH, device="cuda"), column_parallel()]
        )

    return assert_every_rank_gets_back(
        run, build, lambda state: dcp.save(state, checkpoint_id=run.folder)
    )


@program(SHARDS_ARE_LOST, ranks=2, **ONCE)
def a_saver_drives_the_planner(run):
    def gathered(value):
        dist.all_gather_object(values := [None] * dist.get_world_size(), value)
        return values

    def save(state):
        is_first = dist.get_rank() == 0
        planner = dcp.DefaultSavePlanner()
        writer = dcp.FileSystemWriter(run.folder)
        planner.set_up_planner(state, is_coordinator=is_first)
        writer.set_up_storage_writer(is_first)
        local_plans = gathered(writer.prepare_local_plan(planner.create_local_plan()))
        plans, metadata = planner.create_global_plan(local_plans)
        plan = planner.finish_plan(writer.prepare_global_plan(plans)[dist.get_rank()])
        written = gathered(writer.write_data(plan, planner).wait())
        if is_first:
            writer.finish(metadata, written)
        gathered(None)

    return assert_every_rank_gets_back(run, column_parallel, save)


@program(ranks=4, layers=["Linear", "ops"], **DELAYED)
def one_replica_gathers_a_full_state_dict(run):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicas", "shards"))
    expected = weights_of(model := run.fresh())
    fully_shard(model := torch.nn.Sequential(model), mesh=mesh)
    if mesh.get_coordinate()[0] == 0:
        full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        same([full[name].cpu() for name, _ in model.named_parameters()], expected)
    return expected


def run_case(name, folder):
    """Return the program's values or its traceback, and the GPU memory that it has left behind."""
    chosen = PROGRAMS[name]
    (folder / name).mkdir(parents=True, exist_ok=True)
    run = Run(chosen.layer, chosen.recipe, folder / name)
    # This allocates the workspaces, which stay.
    run.train(run.fresh(), [0])
    gc.collect()
    before = torch.cuda.memory_allocated()
    try:
        result = {"values": chosen.function(run)}
    except (Exception, dcp.CheckpointException):
        if chosen.ranks > 1 and chosen.error_on_stock is None:
            # The other ranks may be waiting for this one, so the job has to end.
            raise
        result = {"error": traceback.format_exc()}
    # A backward pass that raises returns while autograd's thread still holds its tensors.
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    gc.collect()
    return result | {"left": torch.cuda.memory_allocated() - before}
