"""The asynchronous saver of nvidia-resiliency-ext, which drives DCP's planner itself."""

import functools

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nvidia_resiliency_ext.checkpointing.async_ckpt import state_dict_saver
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue, AsyncRequest
from nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async import FileSystemWriterAsync
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from support.frameworks.model import UNREDUCED, Model, adam, batch, shard


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def start_save(state, checkpoint, queue, cache):
    writer = FileSystemWriterAsync(checkpoint, thread_count=1)
    planned = state_dict_saver.save_state_dict_async_plan(
        state, writer, enable_cache=cache is not None, metadata_cache=cache
    )
    write, preload, arguments = writer.get_save_function_and_args()

    def finalize():
        state_dict_saver.save_state_dict_async_finalize(*planned)

    # The saver frees its pinned copies while its forked writer still reads them, and the next step
    # then overwrites them (Megatron-LM#2288). With this, they live as long as the request.
    preload = functools.cache(preload)
    queue.schedule_async_request(AsyncRequest(write, arguments, [finalize], preload_fn=preload))


def train(run, caches_plans):
    model = shard(Model(run.device, run.control, recipe=UNREDUCED), run.device)
    optimizer = adam(model)
    if run.first_step:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=run.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    queue = AsyncCallsQueue(persistent=False)
    cache = state_dict_saver.CheckpointMetadataCache() if caches_plans else None
    for step in run.steps:
        model(batch(step, dist.get_rank(), run.device)).backward()
        queue.maybe_finalize_async_calls(blocking=True)
        optimizer.step()
        optimizer.zero_grad()
        # It takes two saves to fill the cache, which the later ones then use.
        if not run.first_step:
            start_save(state_of(model, optimizer), run.folder / f"step-{step + 1}", queue, cache)
    queue.maybe_finalize_async_calls(blocking=True)
    return model
