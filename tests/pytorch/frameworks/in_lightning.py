"""Lightning's Trainer and Fabric, with ModelParallelStrategy."""

import lightning
import torch
import torch.distributed as dist
from framework_cases import LAST_STEP, SAVE_EVERY
from framework_model import Model, adam, batch, shard
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy as TrainerStrategy


def load_fp8_state(model, path, key):
    """The remedy in docs/frameworks.md."""
    saved = torch.load(path, map_location="cpu", mmap=True)[key]
    fp8_state = {name: value for name, value in saved.items() if name.endswith("_extra_state")}
    model.load_state_dict(fp8_state, strict=False)


class Module(lightning.LightningModule):
    def __init__(self, run, remedy):
        super().__init__()
        self.run, self.remedy = run, remedy
        self.net = Model(run.device, run.control)

    def configure_model(self):
        shard(self.net, self.run.device)

    def configure_optimizers(self):
        return adam(self)

    def training_step(self, _):
        return self.net(batch(self.global_step, self.global_rank, self.run.device))

    def on_load_checkpoint(self, checkpoint):
        if self.remedy:
            load_fp8_state(self, self.trainer.ckpt_path, "state_dict")


def cluster(run):
    return {
        "accelerator": run.device,
        "devices": 1,
        "num_nodes": dist.get_world_size(),
        # Otherwise Lightning starts MPI, to see whether it runs under it.
        "plugins": [LightningEnvironment()],
    }


def with_trainer(run, distributed, remedy):
    saves = ModelCheckpoint(
        run.folder,
        "step-{step}",
        auto_insert_metric_name=False,
        every_n_train_steps=SAVE_EVERY,
        save_top_k=-1,
    )
    trainer = lightning.Trainer(
        strategy=TrainerStrategy(save_distributed_checkpoint=distributed),
        max_steps=LAST_STEP,
        callbacks=[] if run.first_step else [saves],
        enable_checkpointing=not run.first_step,
        default_root_dir=run.scratch,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **cluster(run),
    )
    module = Module(run, remedy)
    checkpoint = run.folder / f"step-{run.first_step}.ckpt" if run.first_step else None
    trainer.fit(module, range(LAST_STEP), ckpt_path=checkpoint)
    return module.net


def with_fabric(run, distributed, remedy):
    strategy = FabricStrategy(
        lambda model, _: shard(model, run.device), save_distributed_checkpoint=distributed
    )
    fabric = lightning.Fabric(strategy=strategy, **cluster(run))
    fabric.launch()
    net = Model(run.device, run.control)
    model = fabric.setup(net)
    optimizer = fabric.setup_optimizers(adam(model))
    state = {"model": model, "optimizer": optimizer}
    if run.first_step:
        fabric.load(run.folder / f"step-{run.first_step}", state)
        if remedy:
            load_fp8_state(model, run.folder / f"step-{run.first_step}", "model")
    for step in run.steps:
        fabric.backward(model(batch(step, fabric.global_rank, run.device)))
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            fabric.save(run.folder / f"step-{step + 1}", state)
    return net


def train(run, api, distributed, remedy=False):
    return {"trainer": with_trainer, "fabric": with_fabric}[api](run, distributed, remedy)
