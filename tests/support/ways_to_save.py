"""The forms and the kinds of save that the tests of state dicts go through."""

import pytest
import torch.distributed.checkpoint as dcp
import transformer_engine.pytorch as te
from torch.distributed.checkpoint import staging

from support.cpu_training import (
    build,
    dcp_load,
    first_forward,
    fp8_warnings,
    live_values,
    new_process,
)

FORMS = ["dict", "tensor", "pickle"]


every_form = pytest.mark.parametrize("form", FORMS)


needs_safetensors_writer = pytest.mark.skipif(
    not hasattr(dcp, "HuggingFaceStorageWriter"), reason="It came with PyTorch 2.8"
)
HAS_STAGER = hasattr(staging, "DefaultStager")


def on_its_own_thread(state, folder):
    if not HAS_STAGER:
        pytest.skip("DefaultStager came with PyTorch 2.9")
    options = staging.StagingOptions(False, False, True, False)
    stager = staging.DefaultStager(options)
    dcp.async_save(state, checkpoint_id=folder, async_stager=stager).upload_completion.result()


SAVES = {
    "sync": lambda state, folder: dcp.save(state, checkpoint_id=folder),
    "async": lambda state, folder: dcp.async_save(state, checkpoint_id=folder).result(),
    "staged by the writer": (
        lambda state, folder: dcp.async_save(
            state, storage_writer=dcp.FileSystemWriter(folder)
        ).result()
    ),
}


def state_of(model, form):
    with te.extra_state_format(form):
        return model.state_dict()


def resumed_values(folder):
    new_process()
    with fp8_warnings() as warned:
        first_forward(model := dcp_load(build(), folder))
    assert warned == []
    return live_values(model)


def load_and_warn(model, folder, planner=None):
    with fp8_warnings() as warned:
        dcp_load(model, folder, planner)
    return live_values(model), warned


def save(model, folder, planner=None):
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder, planner=planner)


def stripped(state):
    return {key: value for key, value in state.items() if "_extra_state" not in key}
