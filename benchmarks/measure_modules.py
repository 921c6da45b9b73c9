"""Measure a tree of small modules, whose checkpoints are nearly all FP8 state."""

import contextlib
import io
import tempfile
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from .worker import IS_FORK, Stopwatch, serve

# Each side's default form comes last.
FORMS = ("pickle", "tensor") if IS_FORK else ("pickle",)


def build(modules: int) -> torch.nn.Module:
    """Ten children to a parent, as PyTorch's load_state_dict is quadratic in siblings."""
    if modules == 1:
        return te.Linear(16, 16, bias=False)
    shares = ((modules + child) // 10 for child in range(10))
    return torch.nn.Sequential(*(build(share) for share in shares if share))


def in_form(form: str) -> contextlib.AbstractContextManager:
    """A user who wants the default form sets nothing."""
    return contextlib.nullcontext() if form == FORMS[-1] else te.extra_state_format(form)


def as_read_from_a_file(state: dict[str, Any]) -> dict[str, Any]:
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


class Measurements:
    """A model that has trained, and its checkpoint in each form."""

    def __init__(self, stopwatch: Stopwatch, modules: int, history: int) -> None:
        FP8GlobalStateManager.reset()
        self.time, self.samples = stopwatch.time, stopwatch.samples
        self.modules, self.recipe = modules, DelayedScaling(amax_history_len=history)
        self.model = build(modules)
        self.saved = {"bare": as_read_from_a_file(self.model.state_dict())}
        self._step()
        for form in FORMS:
            with in_form(form):
                self.saved[form] = as_read_from_a_file(self.model.state_dict())

    def _step(self) -> None:
        batch = torch.randn(16, 16, device="cuda", requires_grad=True)
        with te.autocast(recipe=self.recipe):
            outputs = [m(batch) for m in self.model.modules() if isinstance(m, te.Linear)]
        torch.stack(outputs).sum().backward()

    def train(self) -> None:
        with self.time("step"):
            self._step()

    def save(self) -> None:
        for form in FORMS:
            with in_form(form), self.time(f"save {form}"):
                state = self.model.state_dict()
            del state
        with self.time("step after a save"):
            self._step()

    def resume(self) -> None:
        """Load each form into a new model. The last one trains on, and is rolled back."""
        for form in FORMS:
            # As in a new process, no earlier model takes part in the updates of the scales.
            FP8GlobalStateManager.reset()
            del self.model
            with self.time("construction"):
                self.model = build(self.modules)
            with self.time("bare save"):
                state = self.model.state_dict()
            del state
            with self.time("bare load"):
                self.model.load_state_dict(self.saved["bare"])
            with self.time(f"load {form}"):
                self.model.load_state_dict(self.saved[form])
        with self.time("first step"):
            self._step()
        together = self.samples[f"load {form}"][-1] + self.samples["first step"][-1]
        self.samples["load and first step"].append(together)
        with self.time(f"rollback {form}"):
            self.model.load_state_dict(self.saved[form])
        with self.time("step after a rollback"):
            self._step()

    def async_save(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            with self.time("async_save"):
                saving = dcp.async_save({"model": self.model.state_dict()}, checkpoint_id=folder)
            cast(Future, saving).result()
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            self.samples["megabytes"].append(size / 1e6)


def set_up(stopwatch: Stopwatch, modules: int, history: int) -> Measurements:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    warm_up = Measurements(stopwatch, 10, history)
    for measure in (warm_up.save, warm_up.resume, warm_up.async_save):
        measure()
    return Measurements(stopwatch, modules, history)


if __name__ == "__main__":
    serve(set_up)
