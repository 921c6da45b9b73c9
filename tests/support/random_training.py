"""Carry out the plan of a random run, on a GPU or on the emulated kernels."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from transformer_engine.common.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
)
from transformer_engine.pytorch.quantization import DelayedScalingRequest

# The shape of a batch: sequence, samples, width. A GPU's kernels need whole tiles and blocks.
SHAPES = {"cuda": (128, 2, 256), "cpu": (16, 2, 32)}


def _delayed_requests(role):
    return DelayedScalingRequest(amax_history_len=8)


RECIPES = {
    "delayed": DelayedScaling(amax_history_len=4),
    "short": DelayedScaling(amax_history_len=1, margin=1, amax_compute_algo="most_recent"),
    "attention": DelayedScaling(amax_history_len=2, fp8_dpa=True),
    "unreduced": DelayedScaling(amax_history_len=3, reduce_amax=False),
    "lambda": DelayedScaling(amax_history_len=16, amax_compute_algo=lambda h: h.mean(dim=0)),
    "custom": CustomRecipe(qfactory=_delayed_requests),
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
}
# FP8 attention is not emulated, and the CPU's layers are narrower than a block.
ON_THE_CPU = {"attention": "delayed", "block": "current"}


class Experts(te.GroupedLinear):
    def forward(self, x):
        rows = x.reshape(-1, x.shape[-1])
        return super().forward(rows, [len(rows) // 2] * 2).view_as(x)


def _operations(width, device, params_dtype):
    options = {"device": device, "dtype": params_dtype}
    return te.ops.Sequential(
        te.ops.BasicLinear(width, width, **options),
        te.ops.Bias(width, **options),
        te.ops.GELU(),
        te.ops.BasicLinear(width, width, **options),
    )


def _transformer_layer(width, **options):
    options.update(hidden_dropout=0, attention_dropout=0, fuse_qkv_params=True)
    return te.TransformerLayer(width, width, 2, **options)


LAYERS = {
    "Linear": lambda width, **options: te.Linear(width, width, **options),
    "LayerNormLinear": lambda width, **options: te.LayerNormLinear(width, width, **options),
    "LayerNormMLP": lambda width, **options: te.LayerNormMLP(width, 2 * width, **options),
    "GroupedLinear": lambda width, **options: Experts(2, width, width, **options),
    "TransformerLayer": _transformer_layer,
    "ops": _operations,
}


class Model(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, run_layer):
        for number, layer in enumerate(self.layers):
            x = x + run_layer(number, layer, x)
        return x


@functools.cache
def _mesh(sharding, device):
    if sharding == "hsdp":
        return init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("shard",))


def _weights_and_scales(model):
    """This rank's values, read straight off the modules. FP8 weights are not rounded."""
    values = {}
    for name, weight in model.named_parameters():
        weight = weight._local_tensor if isinstance(weight, DTensor) else weight
        if isinstance(weight, te.QuantizedTensor):
            weight = weight.dequantize(dtype=torch.float32)
        values[name] = weight.detach().clone()
    for name, module in model.named_modules():
        metas = [getattr(module, "fp8_meta", None)]
        metas += (getattr(module, "_fp8_metas", None) or {}).values()
        for meta in filter(None, metas):
            for key in ("scaling_fwd", "scaling_bwd"):
                if getattr(meta.get(key), "scale", None) is not None:
                    values[f"{name}.{key}.scale"] = meta[key].scale.clone()
                    values[f"{name}.{key}.amax_history"] = meta[key].amax_history.clone()
    return values


class Run:
    """A job that follows a plan. `seen` collects each output, and each gradient of an input."""

    def __init__(self, plan, device, seed):
        torch.manual_seed(seed)
        self.plan = plan
        self.device = device
        name = ON_THE_CPU.get(plan.recipe, plan.recipe) if device == "cpu" else plan.recipe
        self.first_recipe = RECIPES[name]
        self.recipe = self.first_recipe
        self.seen = []
        self.amax_group = None
        if plan.reduces_within_replica:
            self.amax_group = _mesh(plan.sharding, device).get_group("shard")
        self.models = {"student": self._sharded(self._build(plan.layers, plan.fp8_weights))}
        if plan.teacher:
            is_copied = any(event == "copy to teacher" for event, _ in plan.events)
            layers = plan.layers if is_copied else plan.layers[:2]
            teacher = self._sharded(self._build(layers, is_copied and plan.fp8_weights))
            self.models["teacher"] = teacher.requires_grad_(False).eval()
        self.optimizer = self._new_optimizer()

    @property
    def student(self):
        return self.models["student"]

    def _build(self, layers, fp8_weights, device=None):
        device = device or ("meta" if self.plan.on_meta_device else self.device)
        width = SHAPES[self.device][-1]
        with te.quantized_model_init(enabled=fp8_weights, recipe=self.first_recipe):
            options = {"device": device, "params_dtype": torch.bfloat16}
            model = Model(LAYERS[name](width, **options) for name in layers)
        if self.plan.tied:
            model.layers[1].weight = model.layers[0].weight
        return model

    def _units(self, model):
        """The modules that FSDP2 wraps. Tied layers have to be in one unit, which is the root."""
        if self.plan.sharding is None:
            return []
        return [*model.layers[2 if self.plan.tied else 0 :], model]

    def _sharded(self, model):
        for unit in self._units(model):
            mesh = _mesh(self.plan.sharding, self.device)
            fully_shard(unit, mesh=mesh, reshard_after_forward=self.plan.reshard_after_forward)
        if self.plan.on_meta_device:
            for module in model.modules():
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()
        return model

    def _reshard(self, model):
        for unit in self._units(model):
            unit.reshard()

    def _new_optimizer(self):
        parameters = list(self.student.parameters())
        if self.plan.fused_adam:
            return te.optimizers.FusedAdam(parameters, lr=1e-3, master_weights=True)
        if self.plan.fp8_weights:
            return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=False)
        return torch.optim.AdamW(parameters, lr=1e-3)

    # Training

    def _batch(self, number):
        generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
        batch = torch.randn(SHAPES[self.device], generator=generator) * (3 - number % 3)
        return batch.to(self.device, torch.bfloat16).requires_grad_()

    def _forward(self, model, batch, event, skipped=None):
        def autocast(applies):
            if not applies:
                return contextlib.nullcontext()
            in_fp8 = "bf16" not in event
            return te.autocast(in_fp8, recipe=self.recipe, amax_reduction_group=self.amax_group)

        def run_layer(number, layer, x):
            if event == "skip" and number == skipped:
                return 0
            # te.checkpoint does not know te.ops, and would recompute them outside FP8.
            if event.startswith("recompute") and not isinstance(layer, te.ops.Sequential):
                layer = functools.partial(te.checkpoint, layer, use_reentrant="reentrant" in event)
            with autocast(self.plan.autocast_each):
                return layer(x)

        with autocast(not self.plan.autocast_each):
            output = model(batch, run_layer)
        self.seen.append(output.detach().clone())
        return output

    @torch.no_grad()
    def _teach(self, moment, batch):
        if self.plan.teacher == moment:
            self._forward(self.models["teacher"], batch, "validate")

    def validate(self, event, number):
        batch = self._batch(number)
        self.student.train("train mode" in event)
        with torch.inference_mode("inference" in event):
            with torch.set_grad_enabled("gradients" in event):
                self._forward(self.student, batch, event)
        self._reshard(self.student.train())

    def _step(self, event, number, skipped):
        for microbatch in range(2 if event == "accumulate" else 1):
            batch = self._batch(number + 50 * microbatch)
            self._teach("first", batch)
            output = self._forward(self.student, batch, event, skipped)
            self._teach("last", batch)
            (output.float() - batch.detach().roll(1, 0)).square().mean().backward()
            self.seen.append(batch.grad)
        if self.plan.sharding is None and dist.get_world_size() > 1:
            for weight in self.student.parameters():
                if weight.grad is not None:
                    dist.all_reduce(weight.grad.div_(dist.get_world_size()))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def switch_recipe(self):
        is_stateless = self.plan.recipe in ("current", "block")
        other = RECIPES["delayed" if is_stateless else "current"]
        self.recipe = other if self.recipe is self.first_recipe else self.first_recipe

    def _go_on_with_a_copy(self):
        moments = self.optimizer.state_dict()
        self.models["student"] = copy.deepcopy(self.student)
        self.optimizer = self._new_optimizer()
        self.optimizer.load_state_dict(moments)

    def play(self, numbers):
        for number in numbers:
            event, skipped = self.plan.events[number]
            if event.startswith("validate"):
                self.validate(event, number)
                continue
            if event == "switch recipe":
                self.switch_recipe()
            if event == "go on with a copy":
                self._go_on_with_a_copy()
            if event == "sync teacher" and self.plan.teacher:
                self.models["teacher"].load_state_dict(self.student.state_dict(), strict=False)
            self._step(event, number, skipped)
            if event == "copy to teacher" and self.plan.teacher:
                self.models["teacher"] = copy.deepcopy(self.student).requires_grad_(False).eval()

    def outcome(self):
        outputs = {f"seen {number}": value for number, value in enumerate(self.seen)}
        return outputs | _weights_and_scales(torch.nn.ModuleDict(self.models))

    # Checkpoints

    def model_state(self, options=None):
        form = self.plan.form
        with te.extra_state_format(form) if form else contextlib.nullcontext():
            return {k: get_model_state_dict(m, options=options) for k, m in self.models.items()}

    def optimizer_state(self):
        return {"optimizer": get_optimizer_state_dict(self.student, self.optimizer)}

    def save(self, folder, cached):
        dcp.save(self.optimizer_state(), checkpoint_id=folder / "optimizer")
        if self.plan.save == "whole":
            state = self.model_state(StateDictOptions(full_state_dict=True))
            if dist.get_rank() == 0:
                torch.save(state, folder / "models.pt")
            dist.barrier()
        elif self.plan.save in ("sync", "cached"):
            dcp.save(cached or self.model_state(), checkpoint_id=folder / "models")
        elif self.plan.save == "async":
            dcp.async_save(self.model_state(), checkpoint_id=folder / "models").result()
        else:
            writer = dcp.FileSystemWriter(folder / "models")
            dcp.async_save(self.model_state(), storage_writer=writer).result()

    def save_second_model(self, folder):
        if self.plan.second_model and dist.get_rank() == 0:
            state = self.student.state_dict()
            torch.save({k: v for k, v in state.items() if "_extra_state" in k}, folder / "second")

    def load(self, folder):
        self._load_second_model("before", folder)
        if self.plan.optimizer_first:
            self._load_optimizer(folder)
        self._load_models(folder)
        if not self.plan.optimizer_first:
            self._load_optimizer(folder)
        self._load_second_model("after", folder)

    def _load_second_model(self, moment, folder):
        if self.plan.second_model == moment and dist.get_rank() == 0:
            self.second_model = self._build(self.plan.layers, self.plan.fp8_weights, self.device)
            self.second_model.load_state_dict(torch.load(folder / "second"), strict=False)

    def _load_optimizer(self, folder):
        state = self.optimizer_state()
        dcp.load(state, checkpoint_id=folder / "optimizer")
        set_optimizer_state_dict(self.student, self.optimizer, state["optimizer"])

    def _load_models(self, folder):
        if self.plan.save == "whole":
            state = torch.load(folder / "models.pt", weights_only=False)
            # PyTorch cannot load a whole state dict into a teacher that has stayed gathered.
            for model in self.models.values():
                self._reshard(model)
        else:
            state = self.model_state()
            dcp.load(state, checkpoint_id=folder / "models")
        if self.plan.calls_load_state_dict:
            is_full = self.plan.save == "whole" and self.plan.sharding is not None
            options = StateDictOptions(full_state_dict=is_full)
            for key, model in self.models.items():
                set_model_state_dict(model, state[key], options=options)


def unsaved(plan, device):
    """The run without its save. It needs nothing that stock lacks."""
    run = Run(plan, device, seed=0)
    run.optimizer_state()
    run.play(range(plan.stop))
    if plan.skipped_evaluation:
        run.validate(plan.skipped_evaluation, 30)
    run.play(range(plan.stop, len(plan.events)))


def uninterrupted(plan, device, folder):
    """Train, save and train on. Returns everything that comes after the save."""
    run = Run(plan, device, seed=0)
    # This gives every parameter a state, whether it trains before the save or not.
    run.optimizer_state()
    cached = run.model_state() if plan.save == "cached" else None
    second_stop = plan.stop // 2 if plan.second_model_is_older else plan.stop
    run.play(range(second_stop))
    run.save_second_model(folder)
    run.play(range(second_stop, plan.stop))
    run.save(folder, cached)
    if plan.skipped_evaluation:
        run.validate(plan.skipped_evaluation, 30)
    run.seen.clear()
    run.play(range(plan.stop, len(plan.events)))
    return run.outcome()


def resumed(plan, device, folder):
    """Load what `uninterrupted` has saved into a model from another seed, and train on."""
    run = Run(plan, device, seed=1)
    if plan.before == "the run":
        run.optimizer_state()
        run.play(range(len(plan.events)))
        run.recipe = run.first_recipe
    for event, _ in plan.events[: plan.stop]:
        if event == "switch recipe":
            run.switch_recipe()
    if plan.before == "the model":
        run.play([-1])
    elif plan.before == "another module":
        with te.autocast(recipe=RECIPES["delayed"]):
            te.Linear(16, 16, device=device)(torch.ones(16, 16, device=device))
    run.load(folder)
    run.seen.clear()
    run.play(range(plan.stop, len(plan.events)))
    return run.outcome()
