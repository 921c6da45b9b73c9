"""Train at random, stop at random, and compare: torchrun random_runs.py FOLDER FIRST_SEED COUNT

Each seed gives one plan. Its verdict goes to FOLDER/verdicts-RANKS-FIRST_SEED.jsonl.
"""

import contextlib
import dataclasses
import functools
import json
import os
import random
import shutil
import sys
import traceback
import warnings
from pathlib import Path

from support import gpu_job

os.environ.update(gpu_job.ENVIRONMENT)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402
from resume_cases import BATCH, BY_MEAN, CUSTOM, HIDDEN, LAYERS, SEQUENCE, delayed  # noqa: E402
from resume_training import Model, mesh_for, scales_of, weights_of  # noqa: E402
from torch.distributed.checkpoint.state_dict import (  # noqa: E402
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard  # noqa: E402
from transformer_engine.common.recipe import Float8BlockScaling, Float8CurrentScaling  # noqa: E402
from transformer_engine.pytorch.quantization import FP8GlobalStateManager  # noqa: E402

RECIPES = {
    "delayed": delayed(amax_history_len=4),
    "short": delayed(amax_history_len=1, margin=1, amax_compute_algo="most_recent"),
    "attention": delayed(amax_history_len=2, fp8_dpa=True),
    "unreduced": delayed(amax_history_len=3, reduce_amax=False),
    "lambda": BY_MEAN,
    "custom": CUSTOM,
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
}
EVENTS = {
    "train": 6,
    "accumulate": 2,
    "skip": 3,
    "recompute": 1,
    "recompute reentrant": 1,
    "train in bf16": 1,
    "validate in bf16": 1,
    "validate": 2,
    "validate in train mode": 1,
    "validate in inference mode": 1,
    "validate with gradients": 1,
    "switch recipe": 0.7,
    "sync teacher": 1,
}
SAVES = ("sync", "async", "staged by the writer", "cached", "whole")


@dataclasses.dataclass
class Plan:
    layers: list[str]
    recipe: str
    fp8_weights: bool
    reshard_after_forward: bool | None  # None: no FSDP2
    on_meta_device: bool
    fused_adam: bool
    autocast_each: bool
    teacher: str | None  # runs "first" or "last"
    events: list[tuple[str, int]]  # each with the layer that it may skip
    stop: int
    save: str
    form: str | None
    # The resume
    calls_load_state_dict: bool
    optimizer_first: bool
    before: str | None  # what has run before the load: "another module", "the model" or "the run"


def draw(seed, ranks):
    rng = random.Random(seed)
    recipe = rng.choices([*RECIPES], [5, 2, 1, 1, 2, 2, 1, 1])[0]
    # FSDP2 cannot gather uneven shards of FP8 weights.
    fp8_weights = ranks != 3 and rng.random() < 0.3
    layers = rng.choices([*LAYERS], [3, 2, 3, 3, 1, 3], k=rng.randint(2, 3))
    reshard = rng.choice([True, True, False, *[None, None] * (ranks == 1)])
    events = []
    while len(events) < 7:
        event = rng.choices([*EVENTS], EVENTS.values())[0]
        if _stock_can(event, events, fp8_weights, reshard):
            events.append((event, rng.randrange(len(layers))))
    # On one rank, a gathered weight is still in FP8, and PyTorch cannot shard that again.
    save = rng.choice(SAVES[:-1] if fp8_weights and reshard is not None and ranks == 1 else SAVES)
    # The first pass pads an uneven shard from the meta device anew, and a cached one stays behind.
    may_be_meta = save != "cached" or HIDDEN % ranks == 0
    return Plan(
        layers=layers,
        recipe=recipe,
        fp8_weights=fp8_weights,
        reshard_after_forward=reshard,
        on_meta_device=reshard is not None
        and "ops" not in layers
        and rng.random() < 0.5
        and may_be_meta,
        fused_adam=fp8_weights and (reshard is not None or rng.random() < 0.3),
        autocast_each=rng.random() < 0.3,
        teacher=rng.choice([None, None, "first", "last"]),
        events=[*events, ("train", 0)],
        stop=rng.randint(0, 6),
        save=save,
        form=rng.choice([None, None, None, "dict", "pickle"]),
        calls_load_state_dict=save == "whole" or rng.random() < 0.7,
        optimizer_first=rng.random() < 0.8,
        before=rng.choice([None, None, None, "another module", "the model", "the run"]),
    )


def _stock_can(event, earlier, fp8_weights, reshard):
    """Leave out what fails in a run that is never saved."""
    if event == "validate in inference mode":
        # Whatever is first built in that mode cannot be written to later.
        return reshard is None and earlier and earlier[-1][0] in ("train", "accumulate")
    if event.startswith("recompute"):
        # For the backward pass, only the transpose of an FP8 weight is gathered.
        return not (fp8_weights and reshard)
    return event not in ("switch recipe", "sync teacher") or not fp8_weights


class Run:
    def __init__(self, plan, seed):
        torch.manual_seed(seed)
        self.plan, self.recipe, self.seen = plan, RECIPES[plan.recipe], []
        with te.quantized_model_init(enabled=plan.fp8_weights, recipe=self.recipe):
            self.models = {"student": self._build(plan.layers)}
        if plan.teacher:
            self.models["teacher"] = self._build(plan.layers[:2])
        self.student = self.models["student"]
        for model in self.models.values() if plan.reshard_after_forward is not None else ():
            for module in (*model.layers, model):
                options = {"reshard_after_forward": plan.reshard_after_forward}
                fully_shard(module, mesh=mesh_for("fsdp"), **options)
            for module in model.modules() if plan.on_meta_device else ():
                getattr(module, "reset_parameters", lambda: None)()
        if plan.teacher:
            self.models["teacher"].requires_grad_(False).eval()
        parameters = list(self.student.parameters())
        if plan.fused_adam:
            self.optimizer = te.optimizers.FusedAdam(parameters, lr=1e-3, master_weights=True)
        elif plan.fp8_weights:
            self.optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=False)
        else:
            self.optimizer = torch.optim.AdamW(parameters, lr=1e-3)

    def _build(self, layers):
        device = "meta" if self.plan.on_meta_device else "cuda"
        return Model(LAYERS[name](device=device, params_dtype=torch.bfloat16) for name in layers)

    def _forward(self, model, batch, event, skipped):
        def run_layer(number, layer, x):
            if event == "skip" and number == skipped:
                return 0
            # te.checkpoint does not know te.ops, and would recompute them outside FP8.
            if event.startswith("recompute") and not isinstance(layer, te.ops.Sequential):
                layer = functools.partial(te.checkpoint, layer, use_reentrant="reentrant" in event)
            with autocast() if self.plan.autocast_each else contextlib.nullcontext():
                return layer(x)

        autocast = functools.partial(te.autocast, "bf16" not in event, recipe=self.recipe)
        model.run_layer = run_layer
        with contextlib.nullcontext() if self.plan.autocast_each else autocast():
            output = model(batch)
        self.seen.append(output.detach().clone())
        return output

    @torch.no_grad()
    def _teach(self, moment, batch):
        if self.plan.teacher == moment:
            self._forward(self.models["teacher"], batch, "validate", None)

    def _batch(self, number):
        generator = torch.Generator().manual_seed(1000 * number + dist.get_rank())
        batch = torch.randn(SEQUENCE, BATCH, HIDDEN, generator=generator) * (3 - number % 3)
        return batch.to("cuda", torch.bfloat16).requires_grad_()

    def play(self, numbers):
        for number in numbers:
            event, skipped = self.plan.events[number]
            if event == "switch recipe":
                self.switch_recipe()
            if event == "sync teacher" and self.plan.teacher:
                self.models["teacher"].load_state_dict(self.student.state_dict(), strict=False)
            if event.startswith("validate"):
                self._validate(event, self._batch(number))
                continue
            for microbatch in range(2 if event == "accumulate" else 1):
                batch = self._batch(number + 50 * microbatch)
                self._teach("first", batch)
                output = self._forward(self.student, batch, event, skipped)
                self._teach("last", batch)
                (output.float() - batch.detach().roll(1, 0)).square().mean().backward()
                self.seen.append(batch.grad)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _validate(self, event, batch):
        self.student.train("train mode" in event)
        with torch.inference_mode("inference" in event), torch.set_grad_enabled(
            "gradients" in event
        ):
            self._forward(self.student, batch, event, None)
        self._reshard(self.student.train())

    def _reshard(self, model):
        for module in (*model.layers, model) if self.plan.reshard_after_forward is not None else ():
            module.reshard()

    def switch_recipe(self):
        own = RECIPES[self.plan.recipe]
        other = RECIPES["delayed" if self.plan.recipe in ("current", "block") else "current"]
        self.recipe = other if self.recipe is own else own

    def outcome(self):
        both = torch.nn.ModuleDict(self.models)
        return {**dict(enumerate(self.seen)), **weights_of(both), **scales_of(both)}

    # Checkpoints

    def model_state(self, options=None):
        with te.extra_state_format(self.plan.form) if self.plan.form else contextlib.nullcontext():
            return {k: get_model_state_dict(m, options=options) for k, m in self.models.items()}

    def optimizer_state(self):
        return {"optimizer": get_optimizer_state_dict(self.student, self.optimizer)}

    def save(self, folder, cached):
        plan = self.plan
        dcp.save(self.optimizer_state(), checkpoint_id=folder / "optimizer")
        if plan.save == "whole":
            state = self.model_state(StateDictOptions(full_state_dict=True))
            if dist.get_rank() == 0:
                torch.save(state, folder / "models.pt")
            dist.barrier()
        elif plan.save in ("sync", "cached"):
            dcp.save(cached or self.model_state(), checkpoint_id=folder / "models")
        else:
            place = {"checkpoint_id": folder / "models"}
            if plan.save != "async":
                place = {"storage_writer": dcp.FileSystemWriter(folder / "models")}
            dcp.async_save(self.model_state(), **place).result()

    def load(self, folder):
        for part in (self._load_optimizer, self._load_models)[
            :: 1 if self.plan.optimizer_first else -1
        ]:
            part(folder)

    def _load_optimizer(self, folder):
        dcp.load(state := self.optimizer_state(), checkpoint_id=folder / "optimizer")
        set_optimizer_state_dict(self.student, self.optimizer, state["optimizer"])

    def _load_models(self, folder):
        plan = self.plan
        if plan.save == "whole":
            state = torch.load(folder / "models.pt", weights_only=False)
            # PyTorch cannot load a whole state dict into a teacher that has stayed gathered.
            for model in self.models.values():
                self._reshard(model)
        else:
            dcp.load(state := self.model_state(), checkpoint_id=folder / "models")
        for key, model in self.models.items() if plan.calls_load_state_dict else ():
            is_full = plan.save == "whole" and plan.reshard_after_forward is not None
            set_model_state_dict(
                model, state[key], options=StateDictOptions(full_state_dict=is_full)
            )


def uninterrupted(plan, folder):
    run = Run(plan, seed=0)
    # This gives every parameter a state, whether it trains before the save or not.
    run.optimizer_state()
    cached = run.model_state() if folder and plan.save == "cached" else None
    run.play(range(plan.stop))
    if folder:
        run.save(folder, cached)
    run.seen.clear()
    run.play(range(plan.stop, len(plan.events)))
    return run.outcome()


def resumed(plan, folder):
    run = Run(plan, seed=1)
    if plan.before == "the run":
        run.play(range(len(plan.events)))
        run.recipe = RECIPES[plan.recipe]
    for event, _ in plan.events[: plan.stop]:
        if event == "switch recipe":
            run.switch_recipe()
    if plan.before == "the model":
        run.play([-1])
    elif plan.before == "another module":
        with te.autocast(recipe=RECIPES["delayed"]):
            te.Linear(16, 16)(torch.ones(16, 16, device="cuda"))
    run.load(folder)
    run.seen.clear()
    run.play(range(plan.stop, len(plan.events)))
    return run.outcome()


def _fails_unsaved(plan):
    FP8GlobalStateManager.reset()
    try:
        uninterrupted(plan, None)
    except Exception:
        return True
    return False


def judge(plan, folder):
    outcomes = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for phase in (uninterrupted, resumed):
            FP8GlobalStateManager.reset()
            try:
                outcomes.append(phase(plan, folder))
            except (Exception, dcp.CheckpointException):
                error = traceback.format_exc()
                return {"fails_unsaved" if _fails_unsaved(plan) else "error": error}
    expected, actual = outcomes
    differing = [str(k) for k, v in expected.items() if k not in actual or not v.equal(actual[k])]
    said = [str(w.message) for w in caught if w.category is te.InexactResumeWarning]
    return {"differing": differing, "warnings": said}


def main(root, first, count):
    rank, ranks = gpu_job.join()
    for seed in range(int(first), int(first) + int(count)):
        plan, folder = draw(seed, ranks), Path(root, f"{ranks}-{seed}")
        folder.mkdir(exist_ok=True)
        dist.all_gather_object(verdicts := [None] * ranks, judge(plan, folder))
        if rank == 0:
            shutil.rmtree(folder)
            with open(Path(root, f"verdicts-{ranks}-{first}.jsonl"), "a", encoding="utf-8") as file:
                record = {"seed": seed, "plan": dataclasses.asdict(plan), "ranks": verdicts}
                print(json.dumps(record), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
