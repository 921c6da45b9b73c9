"""Train a Llama-style model in FP8 under FSDP2, and resume by itself after any interruption.

    torchrun --nproc-per-node 8 examples/train_llama.py checkpoints/llama

The model has 136M parameters, and reads Python's standard library byte by byte. Its sizes are in
llama_config.json. To serve it in FP8 with Transformers or vLLM, export a checkpoint:

    te-checkpoint convert checkpoints/llama/step-00000300 llama-fp8 --only state.model \\
        --names examples/llama_names.json --config examples/llama_config.json \\
        --dtype bfloat16 --quantize fp8
"""

import argparse
import json
import math
import os
import shutil
import sysconfig
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tqdm import tqdm
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.attention import RotaryPositionEmbedding

CONFIG = json.loads(Path(__file__).with_name("llama_config.json").read_bytes())
VOCABULARY = CONFIG["vocab_size"]
SEQUENCE = CONFIG["max_position_embeddings"]
BATCH = 8
PEAK_LR = 4e-4
WARMUP_STEPS = 30
KEPT_CHECKPOINTS = 2


class Llama(torch.nn.Module):
    """A decoder with the sizes in a config of Transformers' LlamaForCausalLM."""

    def __init__(self, config: dict[str, Any] = CONFIG) -> None:
        super().__init__()
        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        self.embedding = torch.nn.Embedding(config["vocab_size"], width, device="cuda")
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                width,
                config["intermediate_size"],
                heads,
                num_gqa_groups=config["num_key_value_heads"],
                layernorm_epsilon=config["rms_norm_eps"],
                normalization="RMSNorm",
                activation="swiglu",
                bias=False,
                hidden_dropout=0,
                attention_dropout=0,
                fuse_qkv_params=True,
                attn_input_format="bshd",
            )
            for _ in range(config["num_hidden_layers"])
        )
        self.norm = te.RMSNorm(width, eps=config["rms_norm_eps"])
        self.head = torch.nn.Linear(width, config["vocab_size"], bias=False, device="cuda")
        rotary = RotaryPositionEmbedding(width // heads, rotary_base=config["rope_theta"])
        self.rotary = rotary(config["max_position_embeddings"]).cuda()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, rotary_pos_emb=self.rotary)
        return self.head(self.norm(hidden))


class TrainingState:
    """A Stateful: DCP calls these two methods."""

    def __init__(self, model: Llama, optimizer: torch.optim.Optimizer, keep_fp8: bool) -> None:
        self.model = model
        self.optimizer = optimizer
        self.keep_fp8 = keep_fp8
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        if not self.keep_fp8:
            model = {key: value for key, value in model.items() if "_extra_state" not in key}
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=StateDictOptions(strict=self.keep_fp8),
        )
        self.step = state["step"]


class Checkpoints:
    """Each save has a folder of its own, so a job that is killed in one still has the last."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The background thread must not share a process group with training.
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        self.saving: Future | None = None

    def finished(self) -> list[Path]:
        # DCP writes .metadata last, when every rank has written its data.
        return sorted(path.parent for path in self.folder.glob("step-*/.metadata"))

    def resume(self, state: TrainingState) -> None:
        if finished := self.finished():
            dcp.load({"state": state}, checkpoint_id=finished[-1], process_group=self.group)

    def save(self, state: TrainingState) -> None:
        self.wait()
        path = self.folder / f"step-{state.step:08}"
        saving = dcp.async_save({"state": state}, checkpoint_id=path, process_group=self.group)
        self.saving = cast(Future, saving)

    def wait(self) -> None:
        if self.saving:
            self.saving.result()
        if dist.get_rank() == 0:
            for old in self.finished()[:-KEPT_CHECKPOINTS]:
                shutil.rmtree(old)


def read_text() -> torch.Tensor:
    """The bytes of the Python files in the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)


def batch_at(text: torch.Tensor, step: int) -> torch.Tensor:
    """The batch depends on the step and the rank alone, so there is no loader state to save."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    starts = torch.randint(len(text) - SEQUENCE, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(SEQUENCE + 1)].long().cuda()


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = Llama()
    text = read_text()
    recipe = DelayedScaling()
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, cast_forward_inputs=False)
    for module in (*model.layers, model):
        fully_shard(module, mp_policy=precision, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    state = TrainingState(model, optimizer, keep_fp8=not options.drop_extra_state)
    checkpoints = Checkpoints(options.folder)
    checkpoints.resume(state)

    steps = range(state.step, options.steps)
    is_first_rank = dist.get_rank() == 0
    progress = tqdm(steps, initial=state.step, total=options.steps, disable=not is_first_rank)
    for step in progress:
        decay = 0.55 + 0.45 * math.cos(math.pi * step / options.steps)
        optimizer.param_groups[0]["lr"] = PEAK_LR * min((step + 1) / WARMUP_STEPS, decay)
        tokens = batch_at(text, step)
        with te.autocast(recipe=recipe):
            logits = model(tokens[:, :-1])
        loss = torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), tokens[:, 1:].flatten()
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        state.step = step + 1
        if is_first_rank:
            progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
            with open(options.folder / "losses.jsonl", "a", encoding="utf-8") as log:
                print(json.dumps({"step": step, "loss": loss.item()}), file=log)
        if state.step % options.save_every == 0 or state.step == options.steps:
            checkpoints.save(state)
    checkpoints.wait()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where checkpoints and losses.jsonl go")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument(
        "--drop-extra-state", action="store_true", help="the usual workaround, for comparison"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    # Without this, no two runs are alike, whether they are interrupted or not.
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    ranks.join()
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
