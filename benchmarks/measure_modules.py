"""Measure whichever Transformer Engine is imported, for each line "MODULES HISTORY" of input."""

import gc
import json
import shutil
import statistics
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

IS_FORK = hasattr(te, "TELoadPlanner")


class ResizingPlanner(dcp.DefaultLoadPlanner):
    """What stock needs to load its own checkpoint."""

    def set_up_planner(self, state_dict: dict, metadata: Any, is_coordinator: bool = False) -> None:
        model = state_dict["model"]
        for key in filter(lambda key: key.endswith("_extra_state"), list(model)):
            size = metadata.state_dict_metadata[f"model.{key}"].size
            model[key] = torch.empty(size, dtype=torch.uint8)
        super().set_up_planner(state_dict, metadata, is_coordinator)


def build(modules: int) -> torch.nn.Module:
    """Ten children to a parent, as PyTorch's load_state_dict is quadratic in siblings."""
    if modules == 1:
        return te.Linear(16, 16, bias=False)
    return torch.nn.Sequential(*(build(modules // 10) for _ in range(10)))


def linears(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, te.Linear)]


def step(model: torch.nn.Module, recipe: DelayedScaling) -> None:
    batch = torch.randn(16, 16, device="cuda", requires_grad=True)
    with te.autocast(recipe=recipe):
        outputs = [module(batch) for module in linears(model)]
    torch.stack(outputs).sum().backward()


class Timer:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = {}

    def __call__(self, name: str, function: Callable, *arguments: Any) -> Any:
        # Leave what was allocated before out of the collections that this call sets off.
        gc.freeze()
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = function(*arguments)
        torch.cuda.synchronize()
        self.samples.setdefault(name, []).append(1000 * (time.perf_counter() - started))
        return result


def dcp_save(model: torch.nn.Module, folder: Path) -> None:
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def async_save(model: torch.nn.Module, folder: Path) -> Any:
    return dcp.async_save({"model": model.state_dict()}, checkpoint_id=folder)


def dcp_load(model: torch.nn.Module, folder: Path) -> None:
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder, planner=None if IS_FORK else ResizingPlanner())
    model.load_state_dict(state["model"])


def time_floor(model: torch.nn.Module, timer: Timer) -> None:
    """One batched copy of all the FP8 state, in each direction."""
    states = [m.fp8_meta[key] for m in linears(model) for key in ("scaling_fwd", "scaling_bwd")]
    buffers = [t.view(-1) for state in states for t in (state.scale, state.amax_history)]
    sizes = [buffer.numel() for buffer in buffers]
    for _ in range(3):
        flat = timer("floor_save", lambda: torch.cat(buffers).cpu())
        timer("floor_load", lambda x: torch._foreach_copy_(buffers, x.cuda().split(sizes)), flat)


def state_memory(model: torch.nn.Module) -> int:
    """Host bytes of the FP8 state in a state dict: Python objects and tensor data."""
    tracemalloc.start()
    states = [module.get_extra_state() for module in linears(model)]
    objects, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return objects + sum(state["scale_fwd"].untyped_storage().nbytes() for state in states)


def measure(modules: int, history: int, folder: Path) -> dict[str, float]:
    FP8GlobalStateManager.reset()
    recipe, timer = DelayedScaling(amax_history_len=history), Timer()
    # Repeats of what takes a moment, and of what takes many seconds in a large model.
    quick, slow = {10: (1, 1), 100: (7, 3), 1000: (3, 1), 10000: (1, 1)}[modules]
    model = timer("construction", build, modules)
    for _ in range(max(quick, 3)):
        state = timer("state_dict_bare", model.state_dict)
        timer("load_bare", model.load_state_dict, state)
    step(model, recipe)
    time_floor(model, timer)
    for _ in range(quick):
        state = timer("state_dict", model.state_dict)
        timer("load", timer("construction", build, modules).load_state_dict, state)
        if modules <= 1000:
            timer("rollback", model.load_state_dict, state)
            timer("step", step, model, recipe)
    for _ in range(slow):
        timer("async_save", async_save, model, folder).result()
        shutil.rmtree(folder)
        timer("dcp_save", dcp_save, model, folder)
        resumed = timer("construction", build, modules)
        timer("dcp_load", dcp_load, resumed, folder)
        size = sum(file.stat().st_size for file in folder.iterdir())
        shutil.rmtree(folder)
        if modules <= 1000:
            FP8GlobalStateManager.reset()
            timer("first_step", step, resumed, recipe)
    result = {name: statistics.median(samples) for name, samples in timer.samples.items()}
    for name in {"step", "construction"} & result.keys():
        result[f"{name}_spread"] = max(timer.samples[name]) - min(timer.samples[name])
    return {**result, "disk": size, "memory": state_memory(model) if IS_FORK else 0}


def main() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory() as folder:
        measure(10, 16, Path(folder, "warm-up"))
        print("{}", flush=True)
        for line in sys.stdin:
            modules, history = map(int, line.split())
            print(json.dumps(measure(modules, history, Path(folder, "checkpoint"))), flush=True)


if __name__ == "__main__":
    main()
