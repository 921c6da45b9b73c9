"""Measure the checkpoints of examples/train_llama.py on one rank, with and without FP8 state.

The difference is close to the disk's noise. So the state is also saved and loaded by itself, which
charges it with all of DCP's fixed costs.
"""

import gc
import tempfile
from concurrent.futures import Future
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train_llama import BATCH, SEQUENCE, VOCABULARY, Llama, TrainingState
from transformer_engine.common.recipe import DelayedScaling

from .worker import IS_FORK, Stopwatch, serve


class FP8StateAlone(TrainingState):
    def state_dict(self) -> dict[str, Any]:
        entries = get_model_state_dict(self.model).items()
        return {"model": {key: value for key, value in entries if key.endswith("_extra_state")}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_model_state_dict(self.model, state["model"], options=StateDictOptions(strict=False))


class ResizingPlanner(dcp.DefaultLoadPlanner):
    """What stock needs to load its own checkpoint."""

    def set_up_planner(
        self, state_dict: dict, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        model = state_dict["state"]["model"]
        for key in [key for key in model if key.endswith("_extra_state")]:
            size = metadata.state_dict_metadata[f"state.model.{key}"].size
            model[key] = torch.empty(size, dtype=torch.uint8)
        super().set_up_planner(state_dict, metadata, is_coordinator)


def build() -> tuple[Llama, torch.optim.Optimizer]:
    model = Llama()
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, cast_forward_inputs=False)
    for module in (*model.layers, model):
        fully_shard(module, mp_policy=precision, reshard_after_forward=False)
    return model, torch.optim.AdamW(model.parameters())


def train_one_step(model: Llama, optimizer: torch.optim.Optimizer) -> None:
    with te.autocast(recipe=DelayedScaling()):
        logits = model(torch.randint(VOCABULARY, (BATCH, SEQUENCE), device="cuda"))
    logits.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class Measurements:
    """A model that has trained for a step. Each save of it is loaded into a new one."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.time, self.lap = stopwatch.time, stopwatch.lap
        self.trained = build()
        train_one_step(*self.trained)
        # The first save and load import much of DCP.
        self.fp8_state_alone()

    def fp8_state_alone(self) -> None:
        self._save_and_load("fp8", FP8StateAlone)

    def whole_checkpoint(self) -> None:
        self._save_and_load("whole", TrainingState)

    def stripped_checkpoint(self) -> None:
        self._save_and_load("stripped", TrainingState, keep_fp8=False)

    def _save_and_load(self, name: str, kind: type[TrainingState], keep_fp8: bool = True) -> None:
        # Free the GPU memory of the last model, which FSDP2's reference cycles hold.
        gc.unfreeze()
        gc.collect()
        trained, new = kind(*self.trained, keep_fp8), kind(*build(), keep_fp8)
        planner = None if IS_FORK else ResizingPlanner()
        with tempfile.TemporaryDirectory() as folder:
            with self.time(f"{name} save"):
                saving = dcp.async_save({"state": trained}, checkpoint_id=folder)
                self.lap(f"{name} blocks")
                cast(Future, saving).result()
            with self.time(f"{name} load"):
                dcp.load({"state": new}, checkpoint_id=folder, planner=planner)


def main() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    serve(Measurements)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
