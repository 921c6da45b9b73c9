"""What only a real device can show: streams, placement, and attention's kernels."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from support import gpu_job

gpu_job.skip_without_gpu(can_be_emulated=False)

RECIPE = DelayedScaling(amax_history_len=4)


@pytest.fixture(autouse=True)
def fresh_global_state():
    FP8GlobalStateManager.reset()


def step(module, recipe=RECIPE):
    with te.autocast(recipe=recipe):
        output = module(torch.randn(32, 32, device="cuda", requires_grad=True))
    output.sum().backward()
    return module


def start_a_slow_step(module):
    """Returns the state from before a step that is still running on another stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # The first steps allocate memory and load kernels, which waits for the device.
        before = step(step(module)).get_extra_state()
        torch.cuda._sleep(10**9)
        step(module)
    assert not stream.query()
    return before


def test_a_snapshot_waits_for_a_step_on_another_stream():
    module = te.Linear(32, 32)
    before = start_a_slow_step(module)
    state = module.get_extra_state()
    torch.cuda.synchronize()
    assert torch.equal(state["amax_history_bwd"], module.fp8_meta["scaling_bwd"].amax_history.cpu())
    assert not torch.equal(state["amax_history_bwd"], before["amax_history_bwd"])


def test_a_rollback_waits_for_a_step_on_another_stream():
    module = te.Linear(32, 32)
    state = start_a_slow_step(module)
    module.set_extra_state(state)
    torch.cuda.synchronize()
    assert torch.equal(state["amax_history_fwd"], module.fp8_meta["scaling_fwd"].amax_history.cpu())


@pytest.mark.parametrize("form", ["dict", "tensor", "pickle"])
def test_state_is_saved_on_the_cpu_and_loads_from_the_gpu(form, tmp_path):
    source = step(te.Linear(32, 32))
    target = te.Linear(32, 32)
    with te.extra_state_format(form), torch.device("cuda"):
        state = source.state_dict()
    extra = state["_extra_state"]
    assert (extra[1]["scale_fwd"] if form == "dict" else extra).is_cpu
    torch.save(state, tmp_path / "model.pt")
    target.load_state_dict(torch.load(tmp_path / "model.pt", map_location="cuda"))
    assert torch.equal(target.fp8_meta["scaling_bwd"].scale, source.fp8_meta["scaling_bwd"].scale)


def test_a_round_trip_in_deterministic_and_inference_mode(request):
    source = step(te.Linear(32, 32))
    target = te.Linear(32, 32)
    # This mode fills whatever memory it takes to be new with NaN.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with torch.inference_mode():
        state = copy.deepcopy(source.state_dict())
    target.load_state_dict(state)
    for key in ("scaling_fwd", "scaling_bwd"):
        assert torch.equal(target.fp8_meta[key].amax_history, source.fp8_meta[key].amax_history)


def test_a_cast_to_fp8_weights_uses_the_saved_scale_and_leaves_no_amax():
    source = step(step(te.Linear(32, 32)))
    with te.quantized_model_init(recipe=RECIPE):
        target = te.Linear(32, 32)
    target.load_state_dict(source.state_dict())
    saved = source.fp8_meta["scaling_fwd"]
    loaded = target.fp8_meta["scaling_fwd"]
    torch.testing.assert_close(target.weight._scale_inv[0], 1 / saved.scale[1])
    assert torch.equal(loaded.amax_history, saved.amax_history)


@pytest.mark.parametrize(
    "live, rows, slots",
    [
        (DelayedScaling(amax_history_len=2, fp8_dpa=True), 2, 9),
        (DelayedScaling(amax_history_len=8, fp8_dpa=True), 8, 9),
        (Float8CurrentScaling(fp8_dpa=True), 1, 3),
    ],
)
def test_fp8_attention_keeps_its_scales_under_another_recipe(live, rows, slots, monkeypatch):
    if not live.delayed():
        # Hopper has no attention kernel for current scaling.
        monkeypatch.setenv("NVTE_UnfusedDPA_Emulate_FP8", "1")
    inputs = [torch.randn(128, 2, 2, 128, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    source = te.DotProductAttention(2, 128)
    target = te.DotProductAttention(2, 128)
    with te.autocast(recipe=DelayedScaling(amax_history_len=4, fp8_dpa=True)):
        source(*inputs)
    target.load_state_dict(source.state_dict())
    with pytest.warns(UserWarning, match=f"amax_history_len was 4, and is {rows}"):
        with torch.no_grad(), te.autocast(recipe=live):
            target(*inputs)
    saved = source.fp8_meta["scaling_fwd"]
    resumed = target.fp8_meta["scaling_fwd"]
    assert saved.scale[-1] != 1
    assert torch.equal(resumed.scale, saved.scale[-slots:])
    assert resumed.amax_history.shape == (rows, slots)


def test_a_compiled_model_resumes():
    source = step(te.Linear(32, 32))
    target = te.Linear(32, 32)
    target.load_state_dict(source.state_dict())
    batch = torch.randn(32, 32, device="cuda")
    with torch.no_grad(), te.autocast(recipe=RECIPE):
        assert torch.equal(torch.compile(target, backend="eager")(batch), source(batch))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_moments_of_low_precision_come_back_as_they_were(dtype):
    def optimizer():
        weights = [torch.nn.Parameter(torch.randn(16, 16, device="cuda")) for _ in range(200)]
        return te.optimizers.FusedAdam(weights, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)

    source = optimizer()
    target = optimizer()
    # The first weight stays idle, and its moments zero.
    for weight in source.param_groups[0]["params"][1:]:
        weight.grad = torch.randn_like(weight)
    source.step()
    state = source.state_dict()
    expected = copy.deepcopy(state["state"])
    target.load_state_dict(state)
    torch.testing.assert_close(target.state_dict()["state"], expected, rtol=0, atol=0)
    torch.testing.assert_close(state["state"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("writer_stages", [False, True])
def test_a_grouped_weight_is_saved_asynchronously(writer_stages, tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_SINGLE_PARAM", "1")
    options = {"single_grouped_weight": True, "single_grouped_bias": True}
    source, target = (te.GroupedLinear(2, 32, 32, **options) for _ in range(2))
    source.bias.rowwise_data.normal_()
    place = {"storage_writer": dcp.FileSystemWriter(tmp_path)} if writer_stages else {}
    dcp.async_save(source.state_dict(), checkpoint_id=tmp_path, **place).result()
    dcp.load(state := target.state_dict(), checkpoint_id=tmp_path)
    target.load_state_dict(state)
    for loaded, saved in zip(target.parameters(), source.parameters(), strict=True):
        assert torch.equal(loaded.rowwise_data, saved.rowwise_data)
