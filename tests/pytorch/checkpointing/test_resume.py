"""FP8 state survives a save and a load, and the run goes on as if it had not stopped."""

import copy
import io
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from cpu_training import (
    CUSTOM_RECIPE,
    MODULES,
    RECIPE,
    TENSOR_KEYS,
    assert_same,
    bf16_pass,
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
    on_ranks,
    quantizers,
    step,
    train,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling, Format
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

RECIPES = {
    "delayed": RECIPE,
    "default history": DelayedScaling(),
    "margin": DelayedScaling(amax_history_len=1, margin=2, fp8_format=Format.E4M3),
    "lambda": DelayedScaling(amax_history_len=4, amax_compute_algo=lambda h: h.mean(dim=0)),
    "custom": CUSTOM_RECIPE,
    "current with attention": Float8CurrentScaling(fp8_dpa=True),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
every_module = pytest.mark.parametrize("kind", MODULES)


def global_buffer_sizes():
    buffers = FP8GlobalStateManager.quantization_state.global_amax_buffer
    return {key: len(tensors) for key, tensors in buffers.items()}


@every_recipe
def test_resumes_through_the_default_planners(recipe, tmp_path):
    model = train(build(), recipe)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    expected = live_values(train(model, recipe, seeds=[3, 4]))

    new_process()
    with fp8_warnings() as warned:
        resumed = dcp_load(build(), tmp_path)
        assert global_buffer_sizes() == {}
        train(resumed, recipe, seeds=[3, 4])
    assert_same(live_values(resumed), expected)
    assert warned == []


@pytest.mark.parametrize("seed", range(25))
def test_any_schedule_resumes_from_any_number_of_stops(seed):
    rng = random.Random(seed)
    recipe, autocast_each = rng.choice([*RECIPES.values()]), rng.random() < 0.5
    names = [str(index) for index in range(len(MODULES))]
    schedule = [(rng.sample(names, rng.randrange(5)), rng.random() < 0.8) for _ in range(6)]

    def run(stops):
        new_process()
        model = build()
        for number, (skip, grad) in enumerate([*schedule, ((), True)]):
            if number in stops:
                state = model.state_dict()
                new_process()
                model = build()
                model.load_state_dict(state)
            with torch.set_grad_enabled(grad):
                step(model, recipe, number, skip, autocast_each)
        return live_values(model)

    assert_same(run(stops=rng.sample(range(7), 4)), run(stops=[]))


@every_module
def test_state_is_a_native_dict_that_really_applies(kind):
    source = train(MODULES[kind]())
    state = source.get_extra_state()
    assert type(state) is dict
    assert state["recipe"]["name"] == "DelayedScaling"
    target = MODULES[kind]()
    target.set_extra_state(state)
    assert_same(live_values(target), live_values(source))


def test_state_opens_without_transformer_engine(tmp_path):
    torch.save(train(build(), RECIPES["lambda"]).state_dict(), tmp_path / "model.pt")
    script = (
        "import sys, torch; state = torch.load(sys.argv[1], weights_only=True);"
        "assert 'transformer_engine' not in sys.modules; print(state['0._extra_state'][0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.pt"])
    assert output.split() == [b"1"]


@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling()])
def test_a_module_without_data_saves_an_empty_tensor(recipe):
    model = train(build(), recipe) if recipe else build()
    states = [value for key, value in model.state_dict().items() if key.endswith("_extra_state")]
    assert {(value.dtype, value.numel()) for value in states} == {(torch.uint8, 0)}


def test_a_state_dict_is_a_snapshot_in_both_directions():
    model = train(build())
    state, expected = model.state_dict(), live_values(model)
    train(model, seeds=[7])
    for recipe in (RECIPE, CUSTOM_RECIPE):
        resumed, loaded = build(), copy.deepcopy(state)
        resumed.load_state_dict(loaded)
        loaded["0._extra_state"][1]["scale_fwd"].zero_()
        with fp8_warnings():
            first_forward(resumed, recipe)
        assert_same(live_values(resumed), expected)


def test_a_module_shares_storage_only_with_itself():
    state = train(build("Linear", "Linear")).state_dict()["0._extra_state"][1]
    assert state["scale_fwd"].untyped_storage().nbytes() == 4 * 5 * (1 + RECIPE.amax_history_len)


def test_snapshots_never_overlap_whatever_their_size_and_thread():
    # The largest is more than the 2 MiB that the others are cut from.
    lengths = [1, 50, 1024, 40_000, 120_000]
    modules = [train(MODULES["Linear"](), DelayedScaling(amax_history_len=n), [n]) for n in lengths]
    order = random.Random(0).choices(modules, k=100)
    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(lambda module: module.get_extra_state(), order))
    for module, state in zip(order, states):
        assert_same({key: state[key] for key in TENSOR_KEYS}, live_values(module))


def test_a_running_modules_buffers_share_one_storage():
    meta = train(MODULES["LayerNormMLP"]()).fp8_meta
    first, last = meta["scaling_fwd"].scale, meta["scaling_bwd"].amax_history
    assert first.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()


@pytest.mark.parametrize("trained", [False, True])
def test_tensors_that_only_look_packed_load_by_their_values(trained):
    state = train(MODULES["Linear"]()).get_extra_state()
    state["amax_history_fwd"] = state["amax_history_fwd"].view(3, 4).t()
    module = train(MODULES["Linear"]()) if trained else MODULES["Linear"]()
    module.set_extra_state(state)
    assert_same(live_values(module)["amax_history_fwd"], state["amax_history_fwd"].contiguous())


def test_buffers_that_were_pointed_elsewhere_are_saved_by_their_values():
    module = train(MODULES["Linear"]())
    module.fp8_meta["scaling_bwd"].scale.data = torch.tensor([2.0, 3.0])
    state = module.get_extra_state()
    assert_same({key: state[key] for key in TENSOR_KEYS}, live_values(module))


@pytest.mark.parametrize("seed", range(20))
def test_only_row_0_of_a_history_makes_ranks_differ(seed):
    rng = random.Random(seed)
    recipe = DelayedScaling(amax_history_len=rng.randint(1, 3))
    module = train(te.GroupedLinear(rng.randint(1, 3), 16, 16, device="cpu"), recipe)
    way = rng.choice(["fwd", "bwd"])
    history = module.fp8_meta[f"scaling_{way}"].amax_history
    row, slot = map(rng.randrange, history.shape)
    history[row, slot] = 5
    is_weight = way == "fwd" and slot % 3 == 1
    assert module.get_extra_state()["may_differ"] == (row == 0 and not is_weight)


@every_recipe
def test_a_bf16_pass_before_the_save(recipe):
    model = train(build(), recipe)
    bf16_pass(model)
    state = model.state_dict()
    expected = live_values(train(model, recipe, seeds=[3]))
    new_process()
    resumed = build()
    resumed.load_state_dict(state)
    assert_same(live_values(train(resumed, recipe, seeds=[3])), expected)


@pytest.mark.parametrize("validate_before_save", [False, True])
def test_rollback_across_bf16_passes(validate_before_save, tmp_path):
    model = train(build())
    if validate_before_save:
        bf16_pass(model)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    if not validate_before_save:
        bf16_pass(model)
    expected = live_values(train(model, seeds=[3]))
    if not validate_before_save:
        bf16_pass(model)
    dcp_load(model, tmp_path)
    if not validate_before_save:
        bf16_pass(model)
    assert_same(live_values(train(model, seeds=[3])), expected)


@every_recipe
def test_load_then_save_changes_nothing(recipe):
    state = train(build(), recipe).state_dict()
    new_process()
    model = build()
    model.load_state_dict(state)
    for key, again in model.state_dict().items():
        if isinstance(again, tuple):
            tensors = [name for name, value in again[1].items() if torch.is_tensor(value)]
            assert_same([again[1].pop(n) for n in tensors], [state[key][1].pop(n) for n in tensors])
            assert again == state[key]
        else:
            assert torch.equal(again, state[key])


@every_recipe
def test_rollback_keeps_the_buffers_and_registers_nothing(recipe):
    model = train(build(), recipe)
    state, sizes = model.state_dict(), global_buffer_sizes()
    expected = live_values(train(model, recipe, seeds=[3]))
    for _ in range(3):
        model.load_state_dict(state)
        assert_same(live_values(train(model, recipe, seeds=[3])), expected)
    assert global_buffer_sizes() == sizes


def test_rollback_drops_scales_stashed_by_an_abandoned_step():
    module = train(MODULES["Linear"]())
    state = module.state_dict()
    FP8GlobalStateManager.copy_forward_fp8_meta_tensors_for_recompute(module.fp8_meta)
    module.load_state_dict(state)
    (stash,) = FP8GlobalStateManager.quantization_state.fp8_tensors_recompute_buffer
    assert len(stash) == 0


def test_rollback_warns_of_updates_that_it_cannot_replay():
    state = train(build("Linear", "Linear")).state_dict()
    new_process()
    model = build("Linear", "Linear")
    model.load_state_dict(state)
    state = train(model, skip=["1"]).state_dict()
    with pytest.warns(UserWarning, match="had not run since its own resume"):
        train(model).load_state_dict(state)


def test_a_long_idle_time_is_caught_up_at_once():
    model = train(build("Linear", "Linear"))
    state = model.state_dict()
    expected = live_values(train(train(model, seeds=range(9), skip=["1"]), seeds=[9]))
    state["1._extra_state"][1]["missed_updates"] = (10**15, 10**15)
    new_process()
    resumed = build("Linear", "Linear")
    resumed.load_state_dict(state)
    assert_same(live_values(train(resumed, seeds=[9]))["1.scale_bwd"], expected["1.scale_bwd"])


def test_another_models_updates_are_not_replayed():
    model = train(build())
    twin = build()
    twin.load_state_dict(model.state_dict())
    expected = live_values(train(model, seeds=[3, 4]))
    assert_same(live_values(train(twin, seeds=[3, 4])), expected)


def test_a_copied_or_pickled_model_keeps_its_waiting_state():
    model = train(te.Linear(16, 16, device="cpu", bias=False), CUSTOM_RECIPE)
    # The default initialisers cannot be pickled.
    waiting = te.Linear(16, 16, device="cpu", init_method=torch.nn.init.normal_, bias=False)
    waiting.load_state_dict(model.state_dict())
    file = io.BytesIO()
    torch.save(waiting, file)
    file.seek(0)
    for twin in (copy.deepcopy(waiting), torch.load(file, weights_only=False)):
        first_forward(twin, CUSTOM_RECIPE)
        assert_same(live_values(twin), live_values(model))


def test_a_users_hook_may_rewrite_the_state_first():
    source, target = train(MODULES["Linear"]()), MODULES["Linear"]()
    state = source.state_dict()
    state["_extra_state"] = {"nested": state["_extra_state"]}
    target._register_load_state_dict_pre_hook(
        lambda state, *_: state.update(_extra_state=state["_extra_state"]["nested"])
    )
    target.load_state_dict(state)
    assert_same(live_values(target), live_values(source))


def test_a_full_state_dict_is_broadcast_from_rank_0():
    model = train(build())
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    def resume(rank):
        resumed = build()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(resumed, {} if rank else full, options=options)
        return live_values(resumed)

    assert_same(on_ranks(2, resume), [live_values(model)] * 2)


def test_dcps_placeholder_for_an_absent_key_is_a_missing_key():
    model = build("Linear")
    weights = {key: value for key, value in model.state_dict().items() if "_extra" not in key}
    options = StateDictOptions(full_state_dict=True, strict=False)
    assert set_model_state_dict(model, weights, options=options).missing_keys == ["0._extra_state"]


class TestConstruction:
    @every_module
    def test_bf16_allocates_no_buffers(self, kind):
        assert live_values(MODULES[kind]()) == {}

    def test_the_number_of_gemms_is_always_known(self):
        model = build("Linear", "LayerNormMLP", "GroupedLinear", "DotProductAttention")
        assert [module.fp8_meta["num_gemms"] for module in model] == [1, 2, 4, 3]

    @every_module
    def test_a_known_recipe_allocates_but_commits_to_nothing(self, kind):
        with te.autocast(recipe=RECIPE):
            module = MODULES[kind]()
        assert len(live_values(module)["amax_history_fwd"]) == RECIPE.amax_history_len
        assert not getattr(module, "fp8_initialized", False)
        assert global_buffer_sizes() == {}
        assert module.get_extra_state().numel() == 0

    def test_on_the_meta_device(self):
        with te.autocast(recipe=RECIPE):
            module = te.LayerNormMLP(16, 16, device="meta")
        assert_same(live_values(module)["scale_fwd"], torch.ones(6))

    @every_recipe
    def test_the_first_forwards_recipe_wins(self, recipe):
        expected = train(build(), recipe)
        new_process()
        with te.autocast(recipe=DelayedScaling(amax_history_len=2, margin=5)):
            model = build()
        with fp8_warnings() as warned:
            train(model, recipe)
        assert warned == []
        assert_same(live_values(model), live_values(expected))
        assert quantizers(model[0], "bwd")[0].dtype == quantizers(expected[0], "bwd")[0].dtype

    @pytest.mark.parametrize("before_load", [True, False])
    def test_init_fp8_metadata_by_hand_still_works(self, before_load):
        source, target = train(MODULES["LayerNormMLP"]()), MODULES["LayerNormMLP"]()
        state = source.state_dict()
        expected = live_values(train(source, seeds=[3]))
        new_process()
        if not before_load:
            target.load_state_dict(state)
        with torch.no_grad(), te.autocast(recipe=RECIPE):
            target.init_fp8_metadata(2)
        if before_load:
            target.load_state_dict(state)
        assert_same(live_values(train(target, seeds=[3])), expected)

    @pytest.mark.parametrize("built_length", [2, 4, 8])
    def test_fp8_weights_keep_their_buffers_and_lose_no_history(self, built_length):
        source = train(MODULES["Linear"](), seeds=range(5))
        with te.quantized_model_init(recipe=DelayedScaling(amax_history_len=built_length)):
            module = te.Linear(16, 16, device="meta")
        assert isinstance(module.get_extra_state(), dict)
        weight_scale = quantizers(module, "fwd")[1].scale
        module.set_extra_state(source.get_extra_state())
        assert weight_scale == live_values(source)["scale_fwd"][1]
        first_forward(module)
        assert_same(live_values(module), live_values(source))


class TestChangedRecipe:
    def resume(self, saved, live, rollback=False):
        source = train(build(), saved, seeds=range(6))
        state, values = source.state_dict(), live_values(source)
        new_process()
        model = train(build(), live) if rollback else build()
        with fp8_warnings() as warned:
            model.load_state_dict(state)
            first_forward(model, live)
        (warning,) = warned
        return values, live_values(model), warning

    @pytest.mark.parametrize("rollback", [False, True])
    @pytest.mark.parametrize("length", [2, 7])
    def test_the_history_is_resized(self, length, rollback):
        live = DelayedScaling(amax_history_len=length, margin=1)
        saved, resumed, warning = self.resume(RECIPE, live, rollback)
        assert f"margin was 0, and is 1; amax_history_len was 4, and is {length}" in warning
        for key in saved:
            if "history" in key:
                saved[key] = torch.nn.functional.pad(saved[key], (0, 0, 0, length - 4))
        assert_same(resumed, saved)

    def test_the_live_format_wins(self):
        module = MODULES["Linear"]()
        module.set_extra_state(train(MODULES["Linear"]()).get_extra_state())
        with pytest.warns(UserWarning, match="fp8_format was HYBRID, and is E4M3"):
            first_forward(module, DelayedScaling(amax_history_len=4, fp8_format=Format.E4M3))
        assert quantizers(module, "bwd")[0].dtype.name == "kFloat8E4M3"

    @pytest.mark.parametrize("rollback", [False, True])
    def test_a_stateless_recipe_drops_the_state(self, rollback):
        _, resumed, warning = self.resume(RECIPE, Float8CurrentScaling(), rollback)
        assert "name was DelayedScaling, and is Float8CurrentScaling" in warning
        assert resumed == {}

    def test_attention_keeps_the_slots_that_both_recipes_have(self):
        current = RECIPES["current with attention"]
        saved, resumed, _ = self.resume(RECIPE, current)
        assert_same(resumed["4.scale_fwd"], saved["4.scale_fwd"][6:])
        saved, resumed, _ = self.resume(current, RECIPE)
        assert_same(resumed["4.scale_bwd"], torch.cat([torch.ones(4), saved["4.scale_bwd"]]))

    def test_a_function_that_is_gone(self):
        *_, warning = self.resume(RECIPES["lambda"], RECIPE)
        assert "amax_compute_algo was <callable>, and is max" in warning


class TestKnownLimits:
    """What DCP does where the state is a tuple. Each of these is in the documentation."""

    def test_an_empty_state_into_a_trained_module_is_an_error(self, tmp_path):
        dcp.save({"model": build("Linear").state_dict()}, checkpoint_id=tmp_path)
        with pytest.raises(dcp.CheckpointException, match="expected BytesStorageMetadata"):
            dcp_load(train(build("Linear")), tmp_path)

    def test_a_staging_cache_from_before_the_first_step_is_an_error(self):
        from torch.distributed._state_dict_utils import CompanionMismatch, _create_cpu_state_dict
        from torch.distributed.checkpoint.staging import BlockingAsyncStager

        model, stager = build("Linear"), BlockingAsyncStager(cache_staged_state_dict=True)
        # As its first save would, but without pinned memory.
        stager.state_dict_cache = _create_cpu_state_dict(model.state_dict())
        with pytest.raises(CompanionMismatch):
            stager.stage(train(model).state_dict())
