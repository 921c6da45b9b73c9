"""Measure whichever Transformer Engine is imported, for checkpoint_cost.py.

Its arguments are MODULES HISTORY. Each line of input names a round, and gets its samples as JSON.
"""

import ctypes
import gc
import json
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections import defaultdict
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


def dcp_save(model: torch.nn.Module, folder: str) -> None:
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def async_save(model: torch.nn.Module, folder: str) -> Any:
    return dcp.async_save({"model": model.state_dict()}, checkpoint_id=folder)


def dcp_load(model: torch.nn.Module, folder: str) -> None:
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder, planner=None if IS_FORK else ResizingPlanner())
    model.load_state_dict(state["model"])


class Rounds:
    """A model that has trained for a step, and the rounds of measurements on it."""

    def __init__(self, modules: int, history: int) -> None:
        FP8GlobalStateManager.reset()
        self.modules, self.recipe = modules, DelayedScaling(amax_history_len=history)
        self.model = build(modules)
        step(self.model, self.recipe)
        self.samples: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, function: Callable, *arguments: Any) -> Any:
        # Leave what was allocated before out of the collections that this call sets off.
        gc.freeze()
        # Have every call pay for the pages that it touches. glibc keeps only a small model's.
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = function(*arguments)
        torch.cuda.synchronize()
        self.samples[name].append(1000 * (time.perf_counter() - started))
        return result

    def state(self) -> None:
        new = self.time("construction", build, self.modules)
        self.time("load_bare", new.load_state_dict, self.time("state_dict_bare", new.state_dict))
        state = self.time("state_dict", self.model.state_dict)
        self.time("load", new.load_state_dict, state)
        self.time("rollback", self.model.load_state_dict, state)
        self.time("state_dict", self.model.state_dict)

    def training(self) -> None:
        self.time("step", step, self.model, self.recipe)

    def floor(self) -> None:
        """One batched copy of all the FP8 state, in each direction."""
        metas = [module.fp8_meta for module in linears(self.model)]
        states = [meta[key] for meta in metas for key in ("scaling_fwd", "scaling_bwd")]
        buffers = [t.view(-1) for state in states for t in (state.scale, state.amax_history)]
        sizes = [buffer.numel() for buffer in buffers]
        flat = self.time("floor_save", lambda: torch.cat(buffers).cpu())
        self.time("floor_load", lambda: torch._foreach_copy_(buffers, flat.cuda().split(sizes)))

    def memory(self) -> None:
        """Host bytes of the fork's FP8 state in a state dict: Python objects and tensor data."""
        if IS_FORK:
            tracemalloc.start()
            states = [module.get_extra_state() for module in linears(self.model)]
            objects, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            data = sum(state["scale_fwd"].untyped_storage().nbytes() for state in states)
            self.samples["memory"].append(objects + data)

    def dcp(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.time("async_save", async_save, self.model, folder).result()
        resumed = self.time("construction", build, self.modules)
        with tempfile.TemporaryDirectory() as folder:
            self.time("dcp_save", dcp_save, self.model, folder)
            self.time("dcp_load", dcp_load, resumed, folder)
            self.samples["disk"].append(sum(f.stat().st_size for f in Path(folder).iterdir()))
        FP8GlobalStateManager.reset()
        self.time("first_step", step, resumed, self.recipe)
        self.model = resumed


def main() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    warm_up = Rounds(10, 16)
    for run in (warm_up.state, warm_up.floor, warm_up.dcp):
        run()
    rounds = Rounds(*map(int, sys.argv[1:]))
    for line in sys.stdin:
        getattr(rounds, line.strip())()
        print(json.dumps(rounds.samples), flush=True)
        rounds.samples.clear()


if __name__ == "__main__":
    main()
