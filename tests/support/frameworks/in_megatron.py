"""Megatron-Core's dist_checkpointing, on its own dense and grouped MLPs and its own recipe."""

from unittest import mock

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.extensions import transformer_engine as layers
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import TEGroupedMLP

from support.frameworks.model import HIDDEN, TOKENS, batch, loss_of

# On each pipeline stage. The stages train side by side, and pass nothing on.
LAYERS = 2


class Model(MegatronModule):
    def __init__(self, config):
        super().__init__(config)
        self.experts = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        self.layers = torch.nn.ModuleList(self.build_layer() for _ in range(LAYERS))
        self.losses = []

    def build_layer(self):
        if not self.experts:
            parts = MLPSubmodules(
                linear_fc1=layers.TEColumnParallelLinear, linear_fc2=layers.TERowParallelLinear
            )
            return MLP(self.config, parts, ffn_hidden_size=self.config.ffn_hidden_size)
        parts = MLPSubmodules(
            linear_fc1=layers.TEColumnParallelGroupedLinear,
            linear_fc2=layers.TERowParallelGroupedLinear,
        )
        groups = ProcessGroupCollection.use_mpu_process_groups()
        return TEGroupedMLP(self.experts, self.config, parts, pg_collection=groups)

    def forward(self, x):
        routing = ()
        if self.experts:
            routing = torch.full((self.experts,), TOKENS // self.experts), torch.ones_like(x[:, 0])
        hidden = x
        with get_fp8_context(self.config):
            for layer in self.layers:
                hidden = hidden + layer(hidden, *routing)[0]
        loss = loss_of(hidden, x)
        self.losses.append(loss.detach())
        return loss

    def sharded_state_dict(self):
        """The layers share their keys, and differ in an offset, as in Megatron's own models."""
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True)}
        state = {}
        first = LAYERS * parallel_state.get_pipeline_model_parallel_rank()
        for number, layer in enumerate(self.layers):
            offset = (0, first + number, self.config.num_layers)
            shards = layer.sharded_state_dict("mlp.", (offset,), metadata)
            for key, shard in shards.items():
                state[key.replace("mlp", f"layers.{number}", 1)] = shard
        return state


def train(run, experts=None, tensor_parallel=1, expert_parallel=1, stages=1, saves_state=True):
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            tensor_parallel, stages, expert_model_parallel_size=expert_parallel
        )
    config = TransformerConfig(
        num_layers=LAYERS * stages,
        hidden_size=HIDDEN,
        ffn_hidden_size=2 * HIDDEN,
        num_attention_heads=2,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8="hybrid",
        fp8_recipe="delayed",
        fp8_amax_history_len=16,
        fp8_amax_compute_algo="max",
        num_moe_experts=experts,
        moe_grouped_gemm=bool(experts),
        tensor_model_parallel_size=tensor_parallel,
        expert_model_parallel_size=expert_parallel,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.bfloat16,
        init_method_std=0.1,
        use_cpu_initialization=run.device == "cpu",
    )
    if run.device == "cuda":
        model_parallel_cuda_manual_seed(torch.initial_seed())
        return train_model(run, Model(config), saves_state)
    # Megatron asks for the current GPU, to keep flags on it.
    with mock.patch.object(torch.cuda, "current_device", lambda: "cpu"):
        return train_model(run, Model(config), saves_state)


def sharded_state_dict(model, with_state):
    everything = model.sharded_state_dict()
    return {key: everything[key] for key in everything if with_state or "_extra_state" not in key}


def train_model(run, model, saves_state):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if run.first_step:
        wanted = sharded_state_dict(model, with_state=not run.control)
        state = dist_checkpointing.load(wanted, str(run.checkpoint))
        model.load_state_dict(state, strict=not run.control)
    for step in run.steps:
        model.set_is_first_microbatch()
        model(batch(step, parallel_state.get_data_parallel_rank(), run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if checkpoint := run.checkpoint_after(step):
            checkpoint.mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(sharded_state_dict(model, saves_state), str(checkpoint))
    return model
