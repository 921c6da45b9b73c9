"""An optimizer's step shows a resume that has left FP8 state out, and is otherwise left alone."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformer_engine.pytorch as te
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from support.cpu_training import fp8_warnings
from support.small_runs import (
    AFTER,
    BEFORE,
    RECIPE,
    batch,
    every_kind,
    exact_resumes,
    loaded,
    new_job,
    precision,
    train,
    trained,
)

pytestmark = exact_resumes


class Unreadable(dict):
    def values(self):
        raise AssertionError("the hook has read the optimizer's state")


def plain_steps(optimizer_class=torch.optim.AdamW, unreadable=False):
    model = torch.nn.Linear(4, 4)
    optimizer = optimizer_class(model.parameters())
    if unreadable:
        optimizer.state = Unreadable({weight: {} for weight in model.parameters()})
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()


def bare_weights(model):
    return {key: value.clone() for key, value in model.named_parameters()}


def adam(model):
    return torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("job", ["no layer of ours", "bf16", "a captured step"])
def test_it_is_not_read(job):
    if job != "no layer of ours":
        trained("Linear", recipe=None if job == "bf16" else RECIPE)
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: "captured" in job):
        plain_steps(unreadable=True)


def test_it_is_not_read_under_fake_tensors():
    trained("Linear")
    with FakeTensorMode():
        plain_steps(torch.optim.SGD, unreadable=True)


@pytest.mark.parametrize("has_run_delayed_scaling", [False, True])
def test_an_optimizer_may_define_equality(has_run_delayed_scaling):
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            raise AssertionError("the hook has compared the optimizer")

    if has_run_delayed_scaling:
        trained("Linear")
    plain_steps(Comparable)


def test_the_hook_is_off_with_the_wraps():
    script = """
import torch, transformer_engine.pytorch as te
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
assert not hooks
te.use_dcp_planners()
assert len(hooks) == 1
"""
    environment = os.environ | {"NVTE_USE_DCP_PLANNERS": "0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@every_kind
def test_a_fine_tune_from_bf16_weights_is_no_resume(kind):
    weights = bare_weights(trained(kind, recipe=None))
    model = loaded(new_job(kind), weights)
    with pytest.warns(UserWarning, match="without FP8 state") as caught:
        train(model, AFTER, optimizer=adam(model))
    assert te.InexactResumeWarning not in [warning.category for warning in caught]


@every_kind
def test_the_same_weights_with_their_optimizer_are_one(kind):
    model = new_job(kind)
    optimizer = adam(model)
    train(model, BEFORE, optimizer=optimizer)
    moments = optimizer.state_dict()
    weights = bare_weights(model)
    model = loaded(new_job(kind), weights)
    optimizer = adam(model)
    optimizer.load_state_dict(moments)
    with pytest.raises(te.InexactResumeWarning, match="continues an earlier run"):
        train(model, [3], optimizer=optimizer)


@every_kind
def test_fp8_after_a_warm_up_in_bf16_is_no_resume(kind):
    model = new_job(kind)
    optimizer = adam(model)
    train(model, BEFORE, None, optimizer=optimizer)
    with fp8_warnings() as warned:
        train(model, AFTER, optimizer=optimizer)
    assert warned == []


def test_a_resume_shows_also_when_the_step_runs_the_model_in_a_closure():
    def closure():
        with precision(RECIPE):
            model(batch(3)).sum().backward()

    model = new_job("Linear")
    optimizer = adam(model)
    train(model, AFTER, optimizer=optimizer)
    moments = get_optimizer_state_dict(model, optimizer)
    model = new_job("Linear")
    optimizer = adam(model)
    set_optimizer_state_dict(model, optimizer, moments)
    optimizer.step(closure)
    with pytest.raises(te.InexactResumeWarning, match="continues an earlier run"):
        optimizer.step(closure)
