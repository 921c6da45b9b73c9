"""The Transformers Trainer, PEFT's adapters, and the ways from checkpoints to `from_pretrained`."""

import peft
import torch
import transformer_engine.pytorch as te
from accelerate.utils import convert_model, merge_fsdp_weights
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from support.doc_snippets import run_snippet
from support.frameworks.cases import LAST_STEP, SAVE_EVERY
from support.frameworks.in_accelerate import allow_fsdp, switch_fp8_on
from support.frameworks.model import LEARNING_RATE, Model, adam, batch

PAGE = "docs/frameworks.md"


class Config(PreTrainedConfig):
    model_type = "te-test"


class Pretrained(PreTrainedModel):
    config_class = Config
    _no_split_modules = ["Block"]

    def __init__(self, config, build_on, control, plain=False):
        super().__init__(config)
        self.net = Model(build_on, control, plain)
        self.post_init()

    def _init_weights(self, module):
        """Transformer Engine's modules initialise themselves."""

    def get_input_embeddings(self):
        return None

    def forward(self, labels):
        # So that a frozen first layer has a backward pass too.
        return {"loss": self.net(labels[0].detach().requires_grad_())}


class SavePretrained(TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        folder = f"{args.output_dir}/pretrained-{state.global_step}"
        model.save_pretrained(folder, max_shard_size="40KB")


class Evaluation(TrainerCallback):
    """Data that is large enough to set the next scales. The ranks take turns to get the larger."""

    step = 0

    def on_step_end(self, args, state, control, **_):
        self.step = state.global_step

    def __len__(self):
        return 2

    def __getitem__(self, rank):
        return {"labels": batch(99, rank) * (2 + 2 * ((rank + self.step // SAVE_EVERY) % 2))}


class KeepsItsModel(Trainer):
    """Takes only the optimizer and the step from a checkpoint."""

    def _load_from_checkpoint(self, *_, **__):
        pass


def pretrained_folder(run, checkpoint, source):
    if source == "merge_fsdp_weights":
        merge_fsdp_weights(checkpoint / "pytorch_model_fsdp_0", run.scratch)
        return run.scratch
    return checkpoint if source == "checkpoint" else run.folder / f"pretrained-{run.first_step}"


def adapted(run, adapter):
    """The frozen weights are the same in every job, as those of a pretrained model are."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Pretrained(Config(), run.device, run.control)
    if adapter == "lora on a base with state":
        model.load_state_dict(model.state_dict())
    config = peft.LoraConfig(target_modules=["up", "down"])
    if adapter == "modules_to_save":
        config = peft.LoraConfig(target_modules=["head"], modules_to_save=["up", "down"])
    return peft.get_peft_model(model, config)


def with_own_loop(run, adapter):
    """The adapter's file holds the state of `modules_to_save`, and none of frozen layers."""
    model = adapted(run, adapter)
    folder = run.folder / f"step-{run.first_step}"
    optimizer = adam(model)
    if run.first_step:
        if adapter == "lora" and not run.control:
            run_snippet(PAGE, "load_adapter", model=model, folder=str(folder))
        else:
            model.load_adapter(str(folder), "default", is_trainable=True)
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    for step in run.steps:
        model(batch(step, 0, run.device)[None])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if not run.first_step and (step + 1) % SAVE_EVERY == 0:
            folder = run.folder / f"step-{step + 1}"
            if adapter == "lora":
                run_snippet(PAGE, "save_pretrained", model=model, folder=str(folder))
            else:
                model.save_pretrained(str(folder))
            torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return model.net


def train(run, adapter=None, own_loop=False, **options):
    return with_own_loop(run, adapter) if own_loop else with_trainer(run, adapter, **options)


def with_trainer(
    run, adapter, fsdp=None, evaluate=False, pretrained=None, switch=False, callback=False
):
    if switch:
        switch_fp8_on()
    with allow_fsdp(run, fsdp):
        arguments = TrainingArguments(
            output_dir=run.folder,
            max_steps=LAST_STEP,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            save_strategy="no" if run.first_step else "steps",
            save_steps=SAVE_EVERY,
            eval_strategy={True: "steps", "after saves": "epoch"}.get(evaluate, "no"),
            eval_on_start=evaluate == "on start",
            eval_steps=SAVE_EVERY,
            fsdp=bool(fsdp),
            fsdp_config={"version": 2, "state_dict_type": fsdp} if fsdp else None,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
            use_cpu=run.device == "cpu" and not fsdp,
        )
    checkpoint = run.folder / f"checkpoint-{run.first_step}" if run.first_step else None
    if pretrained:
        model = Pretrained.from_pretrained(
            pretrained_folder(run, checkpoint, pretrained),
            config=Config(),
            # Models do either: Transformer Engine ignores the meta device that Transformers sets.
            build_on="meta" if fsdp else run.device,
            control=run.control,
            dtype=torch.bfloat16,
            device_map={"": run.device},
        )
    elif adapter:
        model = adapted(run, adapter)
    else:
        model = Pretrained(Config(), run.device, run.control, plain=bool(switch))
    ranks = range(arguments.world_size)
    evaluation = Evaluation()
    callbacks = [evaluation]
    if not (fsdp or adapter or switch or evaluate):
        callbacks.append(SavePretrained())
    data = [{"labels": batch(step, rank)} for step in range(LAST_STEP) for rank in ranks]
    data = data[:SAVE_EVERY] if evaluate == "after saves" else data
    if callback and not run.control:
        if not evaluate:
            names = {"args": arguments, "data": data, "checkpoint": checkpoint and str(checkpoint)}
            run_snippet(PAGE, "trainer.train", Trainer=Trainer, model=model, **names)
            return model.net
        callbacks.append(te.trainer_callback())
    trainer = (KeepsItsModel if pretrained else Trainer)(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=evaluation,
        callbacks=callbacks,
    )
    if switch == "converted first":
        with torch.no_grad():
            convert_model(model)
    assert trainer.is_fsdp_enabled == bool(fsdp)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if fsdp:
        model.reshard()
    return model.net
