"""Model Optimizer, which binds its own `get_extra_state` and `set_extra_state` to a layer."""

import torch
import torch.distributed.checkpoint as dcp
from modelopt.torch.opt.plugins.megatron import register_modelopt_extra_state_callbacks

from support.frameworks.model import Model, OptimizerState, adam, batch


def add_calibration(layer):
    """Give a layer a state that its output depends on, as Model Optimizer's quantizers have."""
    layer.largest_input = torch.zeros(())

    def normalise(module, inputs):
        largest = inputs[0].detach().abs().max().float().cpu()
        module.largest_input = 0.5 * module.largest_input + largest
        return inputs[0] / module.largest_input.item()

    def get_state(module):
        return {"largest_input": module.largest_input}

    def set_state(module, state):
        module.largest_input = state["largest_input"]

    layer.register_forward_pre_hook(normalise)
    register_modelopt_extra_state_callbacks(layer, get_state, set_state)


def train(run):
    model = Model(run.device, run.control)
    # Its methods leave FP8 state out, as it does not train in FP8. So this is the layer in BF16.
    add_calibration(model.head)
    optimizer = adam(model)
    moments = OptimizerState(model, optimizer)
    if run.first_step:
        state = {"model": model.state_dict(), "optimizer": moments}
        dcp.load(state, checkpoint_id=run.checkpoint)
        model.load_state_dict(state["model"], strict=not run.control)
    for step in run.steps:
        model(batch(step, 0, run.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if checkpoint := run.checkpoint_after(step):
            dcp.save({"model": model.state_dict(), "optimizer": moments}, checkpoint_id=checkpoint)
    return model
