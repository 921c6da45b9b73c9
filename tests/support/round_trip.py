"""The run of TransformerEngine#1860, for `case_jobs`. Its phases are train, resume and drop."""

import torch
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformer_engine.common.recipe import DelayedScaling


def run_case(phase, folder):
    rank = torch.distributed.get_rank()
    ranks = torch.distributed.get_world_size()
    torch.manual_seed(phase != "train")
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16}
    model = torch.nn.Sequential(*(te.TransformerLayer(256, 256, 2, **options) for _ in range(2)))
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    recipe = DelayedScaling()

    def step(number):
        torch.manual_seed(ranks * number + rank)
        batch = torch.randn(128, 2, 256, device="cuda", dtype=torch.bfloat16)
        with te.autocast(recipe=recipe):
            loss = (model(batch) - batch.roll(1, 0)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    if phase == "train":
        for number in range(4):
            step(number)
    weights, moments = get_state_dict(model, optimizer)
    if phase == "drop":
        weights = {key: value for key, value in weights.items() if "_extra_state" not in key}
    state = {"model": weights, "optimizer": moments}
    if phase == "train":
        dcp.save(state, checkpoint_id=folder / "checkpoint")
    else:
        dcp.load(state, checkpoint_id=folder / "checkpoint")
        set_state_dict(
            model,
            optimizer,
            model_state_dict=weights,
            optim_state_dict=moments,
            options=StateDictOptions(strict=phase == "resume"),
        )
    return [step(number) for number in range(4, 8)]
