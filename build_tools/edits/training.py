"""Tell checkpointing/ of what happens in training, and mend what a resume cannot repeat."""

from ..editing import Edit

_PYTORCH = "transformer_engine/pytorch"
_QUANTIZATION = f"{_PYTORCH}/quantization.py"
_ADAM = f"{_PYTORCH}/optimizers/fused_adam.py"
_GRAPH = f"{_PYTORCH}/graph.py"

EDITS = [
    Edit(
        why="keep the job's shared state with the global state, so that a reset ends both",
        file=_QUANTIZATION,
        scope="FP8GlobalState",
        mentions="autocast_arguments",
        action="after",
        text="checkpointing: Any = None",
        hashes=("e7e5e23efe81",),
    ),
    Edit(
        why="report autocasts",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.autocast_enter",
        mentions="get_default_fp8_recipe",
        action="after",
        text="""
            if not torch.compiler.is_compiling():
                from .checkpointing import hooks

                hooks.before_autocast(enabled, calibrating, fp8_recipe, fp8_group)
        """,
        hashes=("082afaf5b6dc",),
    ),
    Edit(
        why="report updates",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.reduce_and_update_fp8_tensors",
        action="prepend",
        text="""
            if not torch.compiler.is_compiling():
                from .checkpointing import hooks

                hooks.before_update(forward)
        """,
        hashes=("36a01ab16d6c",),
    ),
    Edit(
        why="report registrations",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.add_fp8_tensors_to_global_buffer",
        action="append",
        text="""

            from .checkpointing import hooks

            hooks.after_registration(fp8_meta)
        """,
        hashes=("884a2ae8724e",),
    ),
    Edit(
        why="report the ends of autocasts",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.autocast_exit",
        action="prepend",
        text="""
            if not torch.compiler.is_compiling():
                from .checkpointing import hooks

                hooks.before_autocast_exit()
        """,
        hashes=("aa9086e53215",),
    ),
    Edit(
        why="renew the transpose of a weight that FSDP2 gathers again",
        file=f"{_PYTORCH}/tensor/float8_tensor.py",
        scope="Float8Tensor.fsdp_post_all_gather",
        mentions="update_usage",
        action="before",
        text="out._reset_caches()",
        hashes=("ef70d8b45d60",),
    ),
    Edit(
        why="import the optimizer's side of a resume",
        file=_ADAM,
        mentions="multi_tensor_apply",
        action="after",
        text="from ..checkpointing.hooks import load_moment, renew_transpose",
        hashes=("f7bbfbcd850b",),
    ),
    Edit(
        why="renew the transposes of the weights that the FP8 kernel has written",
        file=_ADAM,
        scope="FusedAdam.step",
        mentions="multi_tensor_adam_fp8",
        nested=True,
        action="after",
        text="""
            for p in group["params"]:
                renew_transpose(p)
        """,
        hashes=("414daa132cf6",),
    ),
    Edit(
        why="load moments of low precision without rounding them again",
        file=_ADAM,
        scope="FusedAdam.load_state_dict",
        mentions="float",
        nested=True,
        action="replace",
        text="load_moment(self, param, name, state.float())",
        hashes=("bce46235270a",),
    ),
    Edit(
        why="import the handling of graph warm-up",
        file=_GRAPH,
        mentions="get_all_rng_states",
        action="before",
        text="from .checkpointing.hooks import before_graph_capture",
        hashes=("53e1f52589a1",),
    ),
    Edit(
        why="keep loaded state out of graph warm-up",
        file=_GRAPH,
        scope="make_graphed_callables",
        mentions="save_fp8_tensors",
        action="before",
        text="""
            put_back_loaded_state = before_graph_capture(modules)

        """,
        hashes=("18826e4b35e2",),
    ),
    Edit(
        why="put loaded state back after graph capture",
        file=_GRAPH,
        scope="make_graphed_callables",
        mentions="restore_fp8_tensors",
        action="after",
        text="put_back_loaded_state()",
        hashes=("a2b4cf06f1a4",),
    ),
]
