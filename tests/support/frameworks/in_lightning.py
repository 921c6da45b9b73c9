"""Lightning's Trainer with its FP8 switch and its strategies, and Fabric."""

import importlib
import pickle

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy

from support.doc_snippets import run_snippet
from support.frameworks.cases import LAST_STEP, SAVE_EVERY
from support.frameworks.model import RECIPE, Block, Model, adam, batch, shard


class Steps:
    """The methods of a LightningModule."""

    def __init__(self, run, plain, build_late, is_parallel):
        super().__init__()
        self.run = run
        self.plain = plain
        self.is_parallel = is_parallel
        self.net = None if build_late else Model(run.device, run.control, plain)

    def configure_optimizers(self):
        return adam(self)

    def training_step(self, _):
        return self.net(batch(self.global_step, self.global_rank, self.run.device))

    def validation_step(self, _, index):
        """Large enough to set the next scales. The largest is beyond the sanity check's batches."""
        size = 2 + self.global_step + self.global_rank * index
        self.net(batch(99, self.global_rank, self.run.device) * size)


class ConfiguredSteps(Steps):
    def configure_model(self):
        self.net = self.net or Model(self.run.device, self.run.control, self.plain)
        if self.is_parallel:
            shard(self.net, self.run.device)


def cluster(run, package, *plugins):
    environments = importlib.import_module(f"{package}.plugins.environments")
    return {
        "accelerator": run.device,
        "devices": 1,
        "num_nodes": dist.get_world_size() if dist.is_initialized() else 1,
        # Otherwise Lightning starts MPI, to see whether it runs under it.
        "plugins": [environments.LightningEnvironment(), *plugins],
    }


def build_strategy(pl, name):
    kind, _, files = name.partition(" ")
    if kind == "fsdp":
        return pl.strategies.FSDPStrategy(state_dict_type=files, auto_wrap_policy={Block})
    if kind == "parallel":
        return pl.strategies.ModelParallelStrategy(save_distributed_checkpoint=files == "sharded")
    return name


def with_trainer(
    run,
    package="lightning.pytorch",
    strategy="auto",
    switch=None,
    strict=True,
    build_late=False,
    validate_every=0,
    saves_first=False,
):
    """Each epoch ends with a save, after its validation or before it."""
    pl = importlib.import_module(package)
    saves = pl.callbacks.ModelCheckpoint(
        run.folder,
        "step-{step}",
        auto_insert_metric_name=False,
        save_on_train_epoch_end=True,
        every_n_train_steps=SAVE_EVERY if saves_first else None,
        save_top_k=-1,
    )
    plugins = []
    if switch:
        # This is precision="transformer-engine", with the tests' recipe.
        options = {"recipe": RECIPE, "replace_layers": switch == "replace" or None}
        plugins = [pl.plugins.TransformerEnginePrecision(weights_dtype=torch.bfloat16, **options)]
    trainer = pl.Trainer(
        strategy=build_strategy(pl, strategy),
        max_steps=LAST_STEP,
        callbacks=[] if run.first_step else [saves],
        enable_checkpointing=not run.first_step,
        check_val_every_n_epoch=validate_every or 1,
        limit_val_batches=3 if validate_every else 0,
        default_root_dir=run.scratch,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **cluster(run, package, *plugins),
    )
    (ours,) = [each for each in trainer.callbacks if "TransformerEngine" in each.state_key]
    # Strategies that spawn their processes pickle it.
    assert isinstance(pickle.loads(pickle.dumps(ours)), pl.Callback) and not ours.state_dict()
    if run.control:
        trainer.callbacks.clear()
    is_parallel = strategy.startswith("parallel")
    steps = ConfiguredSteps if build_late or is_parallel else Steps
    module = type("Module", (steps, pl.LightningModule), {})
    module = module(run, bool(switch), build_late, is_parallel)
    module.strict_loading = strict
    checkpoint = run.folder / f"step-{run.first_step}.ckpt" if run.first_step else None
    trainer.fit(module, range(SAVE_EVERY), range(3), ckpt_path=checkpoint)
    return module.net


def with_fabric(run, files, remedy=False, fp8_weights=False):
    strategy = FabricStrategy(
        lambda model, _: shard(model, run.device), save_distributed_checkpoint=files == "sharded"
    )
    fabric = lightning.Fabric(strategy=strategy, **cluster(run, "lightning.fabric"))
    fabric.launch()
    net = Model(run.device, run.control, fp8_weights=fp8_weights)
    model = fabric.setup(net)
    optimizer = fabric.setup_optimizers(adam(model))
    state = {"model": model, "optimizer": optimizer}
    path = run.folder / f"step-{run.first_step}"
    if run.first_step and remedy and not run.control:
        run_snippet("docs/frameworks.md", "fabric.load", fabric=fabric, path=path, **state)
    elif run.first_step:
        fabric.load(path, state)
    for step in run.steps:
        fabric.backward(model(batch(step, fabric.global_rank, run.device)))
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            fabric.save(run.folder / f"step-{step + 1}", state)
    return net


def train(run, fabric=None, **options):
    return with_fabric(run, fabric, **options) if fabric else with_trainer(run, **options)
