"""Draw the plan of a random run: a model, what happens to it, and how it is saved and resumed."""

import dataclasses
import random

# Each name has its weight in the draw. random_training.py says what the names stand for.
RECIPES = {
    "delayed": 5,
    "short": 2,
    "attention": 1,
    "unreduced": 1,
    "lambda": 2,
    "custom": 2,
    "current": 1,
    "block": 1,
}
LAYERS = {
    "Linear": 3,
    "LayerNormLinear": 2,
    "LayerNormMLP": 3,
    "GroupedLinear": 3,
    "TransformerLayer": 1,
    "ops": 3,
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
    "go on with a copy": 1.5,
    "copy to teacher": 1,
}
SAVES = ("sync", "async", "staged by the writer", "cached", "whole")
EVALUATIONS = ("validate", "validate in bf16", "validate in inference mode")


@dataclasses.dataclass
class Plan:
    layers: list[str]
    recipe: str
    # Each event comes with the layer that it may skip. The save comes before the event `stop`.
    events: list[tuple[str, int]]
    stop: int

    # The model. If it is tied, its first two layers share their weight.
    fp8_weights: bool = False
    tied: bool = False
    # None, "fsdp" or "hsdp". Without sharding, the ranks average their gradients.
    sharding: str | None = None
    reshard_after_forward: bool = True
    on_meta_device: bool = False

    # Training. A teacher runs "first" or "last" in each step, without gradients.
    fused_adam: bool = False
    autocast_each: bool = False
    reduces_within_replica: bool = False
    teacher: str | None = None

    # The save, and an evaluation after it that the resumed job does not make.
    save: str = "whole"
    form: str | None = None
    skipped_evaluation: str | None = None

    # The resume. "another module", "the model" or "the run" may have run before the load.
    calls_load_state_dict: bool = True
    optimizer_first: bool = True
    before: str | None = None
    # Rank 0 alone loads a model of its own, "before" or "after" the one that trains.
    second_model: str | None = None
    second_model_is_older: bool = False

    def has_block_weights(self):
        return self.fp8_weights and self.recipe == "block"

    def rolls_back_into_a_copy(self):
        """Whether the teacher has been replaced by a copy when its checkpoint is loaded."""
        is_copied = any(event == "copy to teacher" for event, _ in self.events)
        return self.before == "the run" and self.teacher is not None and is_copied


def draw(seed, ranks):
    rng = random.Random(seed)
    layers = [_weighted(rng, LAYERS) for _ in range(rng.randint(2, 3))]
    plan = Plan(layers, _weighted(rng, RECIPES), events=[], stop=rng.randint(0, 6))
    _draw_model(rng, plan, ranks)
    _draw_training(rng, plan)
    _draw_save(rng, plan, ranks)
    plan.calls_load_state_dict = plan.save == "whole" or rng.random() < 0.7
    plan.optimizer_first = rng.random() < 0.8
    plan.before = rng.choice([None, None, None, "another module", "the model", "the run"])
    plan.second_model = rng.choice([None, None, None, "before", "after"])
    plan.second_model_is_older = rng.random() < 0.5
    return plan


def _weighted(rng, weights):
    return rng.choices(list(weights), weights.values())[0]


def _draw_model(rng, plan, ranks):
    shardings = {None: 2 if ranks == 1 else 1, "fsdp": 3, "hsdp": 4 if ranks == 4 else 0}
    plan.sharding = _weighted(rng, shardings)
    plan.reshard_after_forward = rng.random() < 0.67
    # FSDP2 cannot gather uneven shards of FP8 weights.
    has_uneven_shards = ranks == 3 and plan.sharding is not None
    plan.fp8_weights = not has_uneven_shards and rng.random() < 0.35
    if plan.recipe == "block" and plan.sharding == "fsdp" and ranks == 4:
        # A quarter of a weight has fewer rows than a block, so its scales do not gather right.
        plan.fp8_weights = False
    plan.tied = rng.random() < (0.25 if plan.fp8_weights else 0.05)
    # Block scaling has no state that a tie could share.
    plan.tied &= not plan.has_block_weights()
    if plan.tied:
        plan.layers[:2] = ["Linear", "Linear"]
        # For the backward pass, FSDP2 gathers only the transpose of an FP8 weight. Stock fails at
        # that in the root unit, which has to hold tied layers.
        plan.reshard_after_forward &= not plan.fp8_weights
    # `reset_parameters` unties weights, and that of te.ops cannot initialise a shard.
    can_be_meta = plan.sharding is not None and not plan.tied and "ops" not in plan.layers
    # Stock cannot gather block-scaled weights that come from the meta device.
    can_be_meta &= not plan.has_block_weights()
    plan.on_meta_device = can_be_meta and rng.random() < 0.6


def _draw_training(rng, plan):
    plan.fused_adam = plan.fp8_weights and (plan.sharding is not None or rng.random() < 0.3)
    plan.autocast_each = rng.random() < 0.3
    plan.reduces_within_replica = plan.sharding == "hsdp" and rng.random() < 0.3
    plan.teacher = rng.choice([None, None, "first", "last"])
    while len(plan.events) < 7:
        event = _weighted(rng, EVENTS)
        if _stock_can(plan, event):
            plan.events.append((event, rng.randrange(len(plan.layers))))
    plan.events.append(("train", 0))


def _stock_can(plan, event):
    """Leave out what fails on stock too, in a run that is never saved."""
    if "bf16" in event and plan.has_block_weights():
        # LayerNormMLP hands them to a BF16 product without dequantizing them, which cuBLAS refuses.
        return False
    if event == "validate in inference mode":
        # Whatever is first built in that mode cannot be written to later.
        follows_a_step = bool(plan.events) and plan.events[-1][0] in ("train", "accumulate")
        return plan.sharding is None and follows_a_step
    if event.startswith("recompute"):
        # For the backward pass, only the transpose of an FP8 weight is gathered.
        return not (plan.fp8_weights and plan.sharding and plan.reshard_after_forward)
    if event in ("switch recipe", "copy to teacher"):
        # Without state, a checkpoint cannot say that a layer is a copy that has yet to train.
        if any(
            name in ("switch recipe", "copy to teacher") and name != event
            for name, _ in plan.events
        ):
            return False
    if "copy" in event:
        # FSDP2 refuses `copy.deepcopy`. Block scaling has no state that a copy could lose.
        return plan.sharding is None and not plan.has_block_weights()
    if event in ("switch recipe", "sync teacher"):
        # FP8 weights belong to their recipe.
        return not plan.fp8_weights
    return True


def _draw_save(rng, plan, ranks):
    plan.save = rng.choice(SAVES)
    # On one rank, a gathered weight is still in FP8, and PyTorch cannot shard that again.
    cannot_be_whole = ranks == 1 and plan.fp8_weights and plan.sharding is not None
    # A state dict holds the weights of the model that it was taken from, and not those of a copy.
    cannot_be_cached = any("copy" in event for event, _ in plan.events[: plan.stop])
    if (plan.save == "whole" and cannot_be_whole) or (plan.save == "cached" and cannot_be_cached):
        plan.save = "sync"
    plan.form = rng.choice([None, None, None, "dict", "pickle"])
    evaluation = rng.choice([*EVALUATIONS, None, None])
    if evaluation == "validate in inference mode" and plan.sharding is not None:
        evaluation = "validate"
    if evaluation == "validate in bf16" and not _stock_can(plan, evaluation):
        evaluation = "validate"
    if _has_trained_every_layer(plan.events[: plan.stop]):
        plan.skipped_evaluation = evaluation


def _has_trained_every_layer(events):
    """Until a layer trains in FP8, it is taken for a teacher, which keeps its amaxes."""
    has_trained = False
    for event, _ in events:
        if event == "train in bf16":
            # This discards the state of te.ops.
            has_trained = False
        elif event != "skip" and not event.startswith("validate"):
            has_trained = True
    return has_trained
