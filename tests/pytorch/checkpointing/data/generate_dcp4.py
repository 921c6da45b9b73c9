"""Record release dcp.4 on the CPU: PYTHONPATH=../../.. python generate_dcp4.py FOLDER

Samples are frozen. Those in dcp.4/ are from that release, with torch 2.15.

Each PHASE.pt holds a whole model, and its scales and amax histories. Those whose names begin with
"copy" are copies of a trained model, whose scales that release froze. The layers of subclass.pt are
pickled with all their attributes, among them that release's private objects.

frozen-FORM.pt holds the state dicts of two frozen copies in that form, and their values. apart/ is
what `save_fp8_state` wrote on two ranks that differ, and apart-live.pt holds their values.
"""

import copy
import os
import sys
from pathlib import Path

os.environ.update(NVTE_TORCH_COMPILE="0")

import torch  # noqa: E402
import transformer_engine.pytorch as te  # noqa: E402
from transformer_engine.common.recipe import DelayedScaling  # noqa: E402

from support.cpu_training import (  # noqa: E402
    RECIPE,
    bf16_pass,
    evaluate,
    live_values,
    new_process,
    on_ranks,
    train,
)
from support.emulated_kernels import emulated_kernels  # noqa: E402
from support.frozen_samples import LinearWithOwnPickle, picklable_model  # noqa: E402

folder = Path(sys.argv[1])


def loaded(state, build=picklable_model):
    new_process()
    model = build()
    model.load_state_dict(state, strict=False)
    return model


def without_fusers(model):
    for layer in model:
        vars(layer).pop("test_fuser", None)
    return model


def record(phase, model):
    torch.save((without_fusers(model), live_values(model)), folder / f"{phase}.pt")


def subclasses():
    options = {"device": "cpu", "bias": False, "init_method": torch.nn.init.normal_}
    return torch.nn.Sequential(*(LinearWithOwnPickle(16, 16, **options) for _ in range(2)))


def record_copies():
    model = without_fusers(train(picklable_model()))
    copies = {
        "until_trained": evaluate(copy.deepcopy(model)),
        "always": train(copy.deepcopy(model), seeds=[3]),
    }
    for form in ("tensor", "dict", "pickle"):
        with te.extra_state_format(form):
            states = {name: (twin.state_dict(), live_values(twin)) for name, twin in copies.items()}
        torch.save(states, folder / f"frozen-{form}.pt")
    record("copy-unused", copy.deepcopy(model))
    record("copy-evaluated", copies["until_trained"])
    record("copy-trained", copies["always"])
    record("copy-resumed", loaded(copies["always"].state_dict()))


def record_parked():
    """An operation whose FP8 weights go on using the scales that a BF16 pass has discarded."""
    with te.quantized_model_init(recipe=RECIPE):
        model = torch.nn.Sequential(te.ops.BasicLinear(16, 16))
    values = live_values(train(model))
    bf16_pass(model)
    torch.save((without_fusers(model), values), folder / "parked.pt")


def save_apart(rank):
    recipe = DelayedScaling(amax_history_len=4, reduce_amax=False)
    model = train(picklable_model(), recipe, seeds=[rank, 2 + rank])
    te.save_fp8_state(model, folder / "apart")
    return live_values(model)


torch.set_num_threads(1)
with emulated_kernels():
    state = train(picklable_model()).state_dict()
    record("waiting", loaded(state))
    record("behind", train(loaded(state), seeds=[3], skip=["0"]))
    record("running", train(loaded(state), seeds=[3]))
    record("lacking", loaded({key: value for key, value in state.items() if "weight" in key}))
    record("subclass", train(loaded(train(subclasses()).state_dict(), subclasses), skip=["0"]))
    record_copies()
    record_parked()
    torch.save(on_ranks(2, save_apart), folder / "apart-live.pt")
