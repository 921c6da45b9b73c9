"""The training set-ups that must resume."""

import dataclasses

import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    Recipe,
)
from transformer_engine.pytorch.quantization import DelayedScalingRequest

from support.gpu_job import IS_EMULATED

HIDDEN = 256
# The emulated kernels are slow.
SEQUENCE = 64 if IS_EMULATED else 128
BATCH = 2


class Experts(te.GroupedLinear):
    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        return super().forward(rows, [len(rows) // 2] * 2).view_as(x)


def tensor_parallel_mlp(group, is_gated, **options):
    options.update(activation="swiglu" if is_gated else "gelu")
    options.update(tp_group=group, tp_size=group.size())
    return te.LayerNormMLP(HIDDEN, 2 * HIDDEN, set_parallel_mode=True, bias=False, **options)


def operations(device, params_dtype):
    options = {"device": device, "dtype": params_dtype}
    return te.ops.Sequential(
        te.ops.BasicLinear(HIDDEN, HIDDEN, **options),
        te.ops.Bias(HIDDEN, **options),
        te.ops.GELU(),
        te.ops.BasicLinear(HIDDEN, HIDDEN, **options),
    )


LAYERS = {
    "Linear": lambda **options: te.Linear(HIDDEN, HIDDEN, **options),
    "LayerNormLinear": lambda **options: te.LayerNormLinear(HIDDEN, HIDDEN, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(HIDDEN, 2 * HIDDEN, **options),
    "GroupedLinear": lambda **options: Experts(2, HIDDEN, HIDDEN, **options),
    "TransformerLayer": lambda **options: te.TransformerLayer(
        HIDDEN, HIDDEN, 2, hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True, **options
    ),
    "ops": operations,
}


def delayed(**settings):
    return DelayedScaling(**{"amax_history_len": 16, **settings})


def delayed_requests(role):
    return DelayedScalingRequest(amax_history_len=8)


def mixed_quantizers(role):
    if role is not None and role.tensor_type == "weight":
        return te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device=torch.device("cuda"))
    return DelayedScalingRequest(amax_history_len=8)


@dataclasses.dataclass
class Case:
    layer: str = "LayerNormMLP"  # Under tensor parallelism, this or "gated".
    recipe: Recipe | None = dataclasses.field(default_factory=delayed)
    ranks: int = 2
    parallel: str = "fsdp"  # or hsdp, tp, fsdp+tp, none
    environment: tuple[tuple[str, str], ...] = ()
    # Construction
    meta: bool = False
    fp8_weights: bool = False
    built_under: Recipe | None = None
    init_by_hand: bool = False
    # Training
    fp8_layers: tuple[int, ...] = (0, 1)
    autocast_each: bool = False
    skip_after_save: bool = False
    recompute: str = ""  # reentrant or non-reentrant
    microbatches: int = 1
    graphs: str = ""  # captured "before load" or "after load"
    validation: str = ""  # just before the save: in "bf16", in "fp8", or "fp8 in train mode"
    # Checkpointing
    save: str = "sync"  # or async, stateful, full
    rollback: bool = False
    save_again: bool = False
    resume_ranks: tuple[int, ...] = ()
    # Expectations
    has_state: bool = True
    ranks_differ: bool = False
    exact: bool = True

    @property
    def can_be_emulated(self):
        """CUDA graphs and attention in FP8 need the real kernels."""
        return not self.graphs and not getattr(self.recipe, "fp8_dpa", False)


BY_MEAN = delayed(amax_history_len=3, amax_compute_algo=lambda history: history.mean(dim=0))
CUSTOM = CustomRecipe(qfactory=delayed_requests)
UNREDUCED = delayed(reduce_amax=False)
NO_GRAD = "fp8 in train mode"

CASES = {
    **{layer: Case(layer) for layer in LAYERS},
    "fp8_attention": Case("TransformerLayer", delayed(fp8_dpa=True)),
    "fp8_attention_mha": Case("TransformerLayer", delayed(fp8_dpa=True, fp8_mha=True)),
    # Recipes
    "default_history": Case(recipe=DelayedScaling()),
    "short_history_and_margin": Case(recipe=delayed(amax_history_len=2, margin=2)),
    "most_recent_e4m3": Case(
        recipe=delayed(amax_history_len=1, amax_compute_algo="most_recent", fp8_format=Format.E4M3)
    ),
    "lambda": Case(recipe=BY_MEAN),
    "lambda_ops": Case("ops", BY_MEAN),
    "current": Case(recipe=Float8CurrentScaling(), has_state=False),
    # Hopper has no kernel for this, and the emulation saves delayed slots but does not use them.
    "current_fp8_attention": Case(
        "TransformerLayer",
        Float8CurrentScaling(fp8_dpa=True),
        environment=(("NVTE_UnfusedDPA_Emulate_FP8", "1"),),
        has_state=False,
    ),
    "current_with_delayed_attention": Case(
        "TransformerLayer",
        Float8CurrentScaling(fp8_dpa=True),
        environment=(("NVTE_DPA_FP8_RECIPE", "DelayedScaling"),),
    ),
    "block": Case(recipe=Float8BlockScaling(), has_state=False),
    "custom": Case(recipe=CUSTOM),
    "custom_mixed": Case("Linear", CustomRecipe(qfactory=mixed_quantizers)),
    "custom_ops": Case("ops", CUSTOM),
    "bf16": Case("TransformerLayer", None, has_state=False),
    "some_layers": Case(fp8_layers=(1,)),
    # Construction
    "meta": Case("TransformerLayer", meta=True),
    "meta_under_autocast": Case(meta=True, built_under=delayed()),
    "built_under_another_format": Case(
        "TransformerLayer", built_under=delayed(fp8_format=Format.E4M3, amax_history_len=4)
    ),
    "built_under_another_format_ops": Case("ops", built_under=delayed(fp8_format=Format.E4M3)),
    "init_by_hand": Case(init_by_hand=True),
    "fp8_weights_current": Case(
        recipe=Float8CurrentScaling(), fp8_weights=True, meta=True, has_state=False
    ),
    "fp8_weights_block": Case(
        recipe=Float8BlockScaling(), fp8_weights=True, meta=True, has_state=False
    ),
    "fp8_weights_built_with_another_history": Case(
        fp8_weights=True, meta=True, built_under=DelayedScaling()
    ),
    # Training
    "recompute": Case("TransformerLayer", recompute="reentrant"),
    "recompute_non_reentrant": Case(recompute="non-reentrant"),
    "accumulation": Case(microbatches=2),
    "bf16_validation": Case("TransformerLayer", validation="bf16"),
    "bf16_validation_ops": Case("ops", validation="bf16"),
    "autocast_each": Case(autocast_each=True),
    "autocast_each_lambda": Case(recipe=BY_MEAN, autocast_each=True),
    "autocast_each_lambda_ops": Case("ops", BY_MEAN, autocast_each=True),
    "skipped_layer": Case(recipe=delayed(amax_history_len=2), skip_after_save=True),
    "skipped_layer_lambda": Case(recipe=BY_MEAN, skip_after_save=True),
    # Checkpointing
    "stateful": Case(save="stateful"),
    "async": Case("TransformerLayer", save="async"),
    "full_broadcast": Case("TransformerLayer", save="full"),
    "save_again": Case(save_again=True),
    "save_again_custom": Case(recipe=CUSTOM, save_again=True),
    "rollback": Case("TransformerLayer", delayed(fp8_dpa=True), rollback=True),
    "rollback_ops": Case("ops", rollback=True),
    "rollback_recompute": Case(recompute="reentrant", rollback=True),
    "fp8_validation_full_broadcast": Case(validation="fp8", save="full"),
    "fp8_weights_ops_bf16_validation": Case("ops", fp8_weights=True, validation="bf16"),
    "fp8_validation_ops": Case("ops", validation="fp8"),
    # A full state dict cannot hold this, and the load says so.
    "unreduced_full_broadcast": Case(recipe=UNREDUCED, save="full", exact=False),
    "hsdp_fp8_weights_current": Case(
        recipe=Float8CurrentScaling(), parallel="hsdp", ranks=4, fp8_weights=True, has_state=False
    ),
    # One rank
    "fp8_weights_one_rank": Case(fp8_weights=True, ranks=1),
    "fp8_weights_unsharded": Case(
        "Linear", fp8_weights=True, ranks=1, parallel="none", rollback=True
    ),
    "fp8_weights_unsharded_ops": Case("ops", fp8_weights=True, ranks=1, parallel="none"),
}
for _name, _options in {
    "graphs": {},
    "graphs_ops": {"layer": "ops"},
    "graphs_custom": {"recipe": CUSTOM},
    "graphs_fp8_weights": {"fp8_weights": True},
}.items():
    _options.update(ranks=1, parallel="none")
    CASES[f"{_name}_after_load"] = Case(graphs="after load", **_options)
    CASES[f"{_name}_before_load"] = Case(graphs="before load", **_options)
    CASES[f"{_name}_rollback"] = Case(graphs="before load", rollback=True, **_options)

for _name, _case in {
    "unreduced": Case(recipe=UNREDUCED, resume_ranks=(1, 4)),
    "unreduced_async": Case(recipe=UNREDUCED, save="async"),
    "no_grad_pass": Case(validation=NO_GRAD),
    "no_grad_pass_autocast_each": Case(validation=NO_GRAD, autocast_each=True),
    "no_grad_pass_skipped_layer": Case(validation=NO_GRAD, skip_after_save=True),
    "fp8_weights_full_broadcast": Case(fp8_weights=True, meta=True, save="full"),
    "fp8_weights": Case("TransformerLayer", fp8_weights=True, meta=True, resume_ranks=(1, 4)),
    "fp8_weights_grouped": Case("GroupedLinear", fp8_weights=True, meta=True),
    "fp8_weights_ops": Case("ops", fp8_weights=True),
    "fp8_weights_async": Case(fp8_weights=True, save="async"),
    "fp8_weights_autocast_each": Case(fp8_weights=True, meta=True, autocast_each=True),
    "fp8_weights_rollback": Case(fp8_weights=True, meta=True, rollback=True),
    "tensor_parallel": Case(parallel="tp"),
    "built_under_another_group": Case(built_under=delayed(), parallel="tp"),
    "hsdp": Case(parallel="hsdp", ranks=4),
    "hsdp_fp8_weights": Case(parallel="hsdp", ranks=4, fp8_weights=True),
    "fsdp_with_tensor_parallel": Case(parallel="fsdp+tp", ranks=4),
    "fsdp_with_tensor_parallel_async": Case(parallel="fsdp+tp", ranks=4, save="async"),
    "fsdp_with_tensor_parallel_gated": Case("gated", parallel="fsdp+tp", ranks=4),
    "fsdp_with_tensor_parallel_fp8_weights": Case(
        "gated", parallel="fsdp+tp", ranks=4, fp8_weights=True
    ),
    "hsdp_rollback": Case("ops", parallel="hsdp", ranks=4, rollback=True),
}.items():
    CASES[_name] = dataclasses.replace(_case, ranks_differ=True)
