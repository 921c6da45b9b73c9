"""Train the Llama example, export it, and measure the exports without Transformer Engine.

As a script, it is the process without Transformer Engine: exported_llama.py TOKENS FOLDER...
"""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def loss_of(logits, tokens):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def train_llama(folder, sizes, steps, learning_rate):
    """Save the example as it saves itself, into folder/step. Returns its BF16 loss on new text."""
    import torch.distributed.checkpoint as dcp
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        import train_llama as example

    config = example.CONFIG | sizes
    (folder / "config.json").write_text(json.dumps(config))
    text = example.read_text()
    length = config["max_position_embeddings"]
    torch.manual_seed(0)

    def batch():
        starts = torch.randint(len(text) - length, (example.BATCH, 1))
        return text[starts + torch.arange(length + 1)].long().cuda()

    model = example.Llama(config)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95))
    recipe = DelayedScaling()
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (step + 1) / steps)
        tokens = batch()
        with torch.autocast("cuda", torch.bfloat16), te.autocast(recipe=recipe):
            logits = model(tokens[:, :-1])
        loss_of(logits, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dcp.save({"state": {"model": model.state_dict()}}, checkpoint_id=folder / "step")

    tokens = torch.cat([batch() for _ in range(4)])
    torch.save(tokens.cpu(), folder / "tokens.pt")
    with torch.no_grad():
        return loss_of(model.bfloat16()(tokens[:, :-1]), tokens).item()


def export_llama(folder, name, *flags, names=EXAMPLES / "llama_names.json"):
    from support.commands import convert

    options = ["--only", "state.model", "--names", names, "--config", folder / "config.json"]
    return convert(folder / "step", folder / name, *options, "--dtype", "bfloat16", *flags)


def losses_in_transformers(folder, *names):
    """The loss of each export, from one process that cannot import Transformer Engine."""
    paths = [folder / name for name in ("tokens.pt", *names)]
    output = subprocess.run([sys.executable, __file__, *paths], check=True, stdout=subprocess.PIPE)
    return dict(zip(names, json.loads(output.stdout.splitlines()[-1])))


def main(tokens_file, *folders):
    # Python takes this for a package that is not installed.
    sys.modules["transformer_engine"] = None
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.load(tokens_file).to(device)
    losses = []
    for folder in folders:
        model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values()), problems
        assert model.lm_head.weight.dtype == torch.bfloat16
        with torch.no_grad():
            losses.append(loss_of(model.to(device)(tokens[:, :-1]).logits, tokens).item())
    print(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
