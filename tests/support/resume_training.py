"""An ordinary training script, with a switch for each thing that a case can vary."""

import contextlib
import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from support.gpu_job import IS_EMULATED
from support.resume_cases import BATCH, HIDDEN, LAYERS, SEQUENCE, tensor_parallel_mlp

SAVE_STEP = 4
LAST_STEP = 7


@functools.cache
def mesh_for(parallel):
    ranks = dist.get_world_size()
    if parallel == "hsdp":
        return init_device_mesh("cuda", (2, ranks // 2), mesh_dim_names=("replicate", "shard"))
    if "tp" in parallel:
        return init_device_mesh("cuda", (ranks // 2, 2), mesh_dim_names=("shard", "tp"))
    return init_device_mesh("cuda", (ranks,), mesh_dim_names=("shard",))


class Model(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)
        self.run_layer = lambda number, layer, x: layer(x)

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = x + self.run_layer(number, layer, x)
        return x


def weights_of(model):
    """This rank's shards. FP8 weights are dequantised without rounding."""
    weights = {}
    for name, weight in model.named_parameters():
        weight = weight._local_tensor if isinstance(weight, DTensor) else weight
        if isinstance(weight, te.QuantizedTensor):
            weight = weight.dequantize(dtype=torch.float32)
        weights[name] = weight.detach().to("cpu", copy=True)
    return weights


def scales_of(model):
    """The scales and amax histories, read straight off the modules."""
    values = {}
    for name, module in model.named_modules():
        metas = [getattr(module, "fp8_meta", None)]
        metas += (getattr(module, "_fp8_metas", None) or {}).values()
        for meta in filter(None, metas):
            for key in ("scaling_fwd", "scaling_bwd"):
                for field in ("scale", "amax_history"):
                    if getattr(meta.get(key), field, None) is not None:
                        values[f"{name}.{key}.{field}"] = getattr(meta[key], field).to(
                            "cpu", copy=True
                        )
    return values


class Run:
    def __init__(self, case, seed):
        self.case = case
        self.mesh = mesh_for(case.parallel)
        self.tp_rank = self.mesh["tp"].get_local_rank() if "tp" in case.parallel else None
        torch.manual_seed(seed + 10 * (self.tp_rank or 0))
        # Where the mesh has two dimensions, this group is smaller than the world.
        self.amax_group = self.mesh["shard"].get_group()
        self.model = self._build()
        self.model.run_layer = self._run_layer
        if case.fp8_weights:
            parameters = self.model.parameters()
            self.optimizer = te.optimizers.FusedAdam(parameters, lr=1e-3, master_weights=True)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.skip = False
        self.fp8 = False

    def _build(self):
        case = self.case
        if self.tp_rank is None:
            layer = LAYERS[case.layer]
        else:
            group = self.mesh["tp"].get_group()
            layer = functools.partial(tensor_parallel_mlp, group, case.layer == "gated")
        with contextlib.ExitStack() as contexts:
            if case.fp8_weights:
                contexts.enter_context(
                    te.quantized_model_init(recipe=case.built_under or case.recipe)
                )
            elif case.built_under:
                contexts.enter_context(te.autocast(recipe=case.built_under))
            device = "meta" if case.meta else "cuda"
            model = Model(layer(device=device, params_dtype=torch.bfloat16) for _ in range(2))
        if "sdp" in case.parallel:
            mesh = self.mesh if case.parallel == "hsdp" else self.mesh["shard"]
            for module in (*model.layers, model):
                fully_shard(module, mesh=mesh)
        for module in model.modules():
            if case.meta and hasattr(module, "reset_parameters"):
                module.reset_parameters()
            if case.init_by_hand and isinstance(module, te.LayerNormMLP):
                with self._autocast(True):
                    module.init_fp8_metadata(2)
        return model

    def capture_graphs(self):
        sample = self._batch(0).requires_grad_()
        te.make_graphed_callables(self.model, (sample,), enabled=True, recipe=self.case.recipe)

    def _autocast(self, enabled):
        return te.autocast(
            enabled=enabled, recipe=self.case.recipe, amax_reduction_group=self.amax_group
        )

    def _run_layer(self, number, layer, x):
        case = self.case
        if self.skip and number == 1:
            return 0
        if case.recompute and torch.is_grad_enabled():
            layer = functools.partial(
                te.checkpoint, layer, use_reentrant=case.recompute == "reentrant"
            )
        if case.autocast_each or number not in case.fp8_layers:
            with self._autocast(self.fp8 and number in case.fp8_layers):
                return layer(x)
        return layer(x)

    def _batch(self, number):
        data_rank = dist.get_rank() if self.tp_rank is None else dist.get_rank() // 2
        generator = torch.Generator().manual_seed(1000 * number + data_rank)
        batch = torch.randn(SEQUENCE, BATCH, HIDDEN, generator=generator) * (3 - number % 3)
        return batch.to("cuda", torch.bfloat16)

    def _loss(self, number, fp8):
        self.fp8 = fp8 and self.case.recipe is not None
        batch = self._batch(number).requires_grad_()
        outer = contextlib.nullcontext() if self.case.autocast_each else self._autocast(self.fp8)
        with outer:
            output = self.model(batch)
        return (output.float() - batch.detach().roll(1, 0).float()).square().mean()

    def train(self, steps):
        losses = []
        for step in steps:
            self.skip = self.case.skip_after_save and step == SAVE_STEP
            self.optimizer.zero_grad()
            for microbatch in range(self.case.microbatches):
                losses.append(self._loss(step * self.case.microbatches + microbatch, fp8=True))
                losses[-1].backward()
            self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).detach().cpu()

    @torch.no_grad()
    def validate(self):
        self.model.train("train mode" in self.case.validation)
        self._loss(99, fp8="fp8" in self.case.validation)
        self.model.train()
        if "sdp" in self.case.parallel:
            self.model.reshard()

    # This makes a run a Stateful.

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer)))

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def save(self, folder):
        """Returns a future if the save goes on in the background."""
        case = self.case
        if case.save == "full":
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            state = get_state_dict(self.model, self.optimizer, options=options)
            if dist.get_rank() == 0:
                torch.save(state, f"{folder}.pt")
        elif case.save == "async":
            # Without NCCL, the save's collectives would mix with those of training.
            group = dist.new_group(backend="gloo") if IS_EMULATED else None
            state = {"run": self.state_dict()}
            return dcp.async_save(state, checkpoint_id=folder, process_group=group)
        else:
            state = self if case.save == "stateful" else self.state_dict()
            dcp.save({"run": state}, checkpoint_id=folder)
        return None

    def load(self, folder, drop_extra_state=False):
        def kept(model):
            return {k: v for k, v in model.items() if not (drop_extra_state and "_extra_" in k)}

        if self.case.save == "full":
            model, optimizer = torch.load(f"{folder}.pt") if dist.get_rank() == 0 else ({}, {})
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_optimizer_state_dict(self.model, self.optimizer, optimizer, options=options)
            set_model_state_dict(self.model, kept(model), options=options)
        elif self.case.save == "stateful" and not drop_extra_state:
            dcp.load({"run": self}, checkpoint_id=folder)
        else:
            state = self.state_dict()
            state["model"] = kept(state["model"])
            dcp.load({"run": state}, checkpoint_id=folder)
            self.load_state_dict(state)
