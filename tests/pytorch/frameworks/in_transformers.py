"""The Transformers Trainer, and the ways from its checkpoints to `from_pretrained`."""

import torch
from accelerate.utils import merge_fsdp_weights
from framework_cases import LAST_STEP, SAVE_EVERY
from framework_model import LEARNING_RATE, Model, batch
from in_accelerate import allow_fsdp
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Config(PreTrainedConfig):
    model_type = "te-test"


class Pretrained(PreTrainedModel):
    config_class = Config
    _no_split_modules = ["Block"]

    def __init__(self, config, build_on, control):
        super().__init__(config)
        self.net = Model(build_on, control)
        self.post_init()

    def _init_weights(self, module):
        """Transformer Engine's modules initialise themselves."""

    def get_input_embeddings(self):
        return None

    def forward(self, labels):
        return {"loss": self.net(labels[0])}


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


def train(run, fsdp, evaluate=False, pretrained=None):
    with allow_fsdp(run):
        arguments = TrainingArguments(
            output_dir=run.scratch if run.first_step else run.folder,
            max_steps=LAST_STEP,
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            save_strategy="no" if run.first_step else "steps",
            save_steps=SAVE_EVERY,
            eval_strategy="steps" if evaluate else "no",
            eval_steps=SAVE_EVERY,
            fsdp=bool(fsdp),
            fsdp_config={"version": 2, "state_dict_type": fsdp} if fsdp else None,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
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
    else:
        model = Pretrained(Config(), run.device, run.control)
    ranks, evaluation = range(arguments.world_size), Evaluation()
    trainer = (KeepsItsModel if pretrained else Trainer)(
        model,
        arguments,
        train_dataset=[{"labels": batch(s, rank)} for s in range(LAST_STEP) for rank in ranks],
        eval_dataset=evaluation,
        callbacks=[evaluation] if fsdp else [SavePretrained()],
    )
    assert trainer.is_fsdp_enabled == bool(fsdp)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if fsdp:
        model.reshard()
    return model.net
