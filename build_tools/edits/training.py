"""Tell checkpointing/ of what happens in training, and in DCP's loads of FP8 weights."""

from ..editing import Edit

_PYTORCH = "transformer_engine/pytorch"
_QUANTIZATION = f"{_PYTORCH}/quantization.py"
_GRAPH = f"{_PYTORCH}/graph.py"

EDITS = [
    Edit(
        why="define the hooks of autocasts and updates",
        commit="checks",
        file=_QUANTIZATION,
        mentions="__all__",
        action="after",
        text="""

            # Called before an autocast that uses FP8 state, with its recipe and amax group.
            autocast_hooks: List[Callable] = []
            # Called before the scales are updated, with whether they are the forward ones.
            update_hooks: List[Callable] = []
        """,
        hashes=("0bdcb211ad6f", "26af0619cd4b"),
    ),
    Edit(
        why="define the hooks of registrations",
        commit="registration",
        file=_QUANTIZATION,
        mentions="__all__",
        action="after",
        text="""

            # Called with an fp8_meta whose buffers have joined the global ones.
            registration_hooks: List[Callable] = []
        """,
        hashes=("0bdcb211ad6f", "26af0619cd4b"),
    ),
    Edit(
        why="keep what loads share with the global state",
        commit="checks",
        file=_QUANTIZATION,
        scope="FP8GlobalState",
        mentions="autocast_arguments",
        action="after",
        text="checkpointing: Dict[type, Any] = field(default_factory=dict)",
        hashes=("e7e5e23efe81",),
    ),
    Edit(
        why="report autocasts",
        commit="checks",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.autocast_enter",
        mentions="get_default_fp8_recipe",
        action="after",
        text="""
            if (enabled or calibrating) and not torch.compiler.is_compiling():
                for hook in autocast_hooks:
                    hook(fp8_recipe, fp8_group)
        """,
        hashes=("082afaf5b6dc",),
    ),
    Edit(
        why="report updates",
        commit="checks",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.reduce_and_update_fp8_tensors",
        action="prepend",
        text="""
            if not torch.compiler.is_compiling():
                for hook in update_hooks:
                    hook(forward)
        """,
        hashes=("36a01ab16d6c",),
    ),
    Edit(
        why="report registrations",
        commit="registration",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.add_fp8_tensors_to_global_buffer",
        action="append",
        text="""

            for hook in registration_hooks:
                hook(fp8_meta)
        """,
        hashes=("884a2ae8724e",),
    ),
    Edit(
        why="have DCP load a quantized tensor whole",
        commit="fp8-weights",
        file=f"{_PYTORCH}/quantized_tensor.py",
        scope="QuantizedTensor.untyped_storage",
        action="before",
        text='''
            def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
                """What torch.distributed.checkpoint saves, or loads into"""
                from .checkpointing.weights.pieces import shard_for_dcp

                return shard_for_dcp(self, index)

        ''',
        hashes=("c895853c864a",),
    ),
    Edit(
        why="import the handling of graph warm-up",
        commit="graphs",
        file=_GRAPH,
        mentions="get_all_rng_states",
        action="before",
        text="from .checkpointing.modules.graphs import set_aside_loaded_state",
        hashes=("53e1f52589a1",),
    ),
    Edit(
        why="keep loaded state out of graph warm-up",
        commit="graphs",
        file=_GRAPH,
        scope="make_graphed_callables",
        mentions="save_fp8_tensors",
        action="before",
        text="""
            put_back_loaded_state = set_aside_loaded_state(modules)

        """,
        hashes=("18826e4b35e2",),
    ),
    Edit(
        why="put loaded state back after graph capture",
        commit="graphs",
        file=_GRAPH,
        scope="make_graphed_callables",
        mentions="restore_fp8_tensors",
        action="after",
        text="put_back_loaded_state()",
        hashes=("a2b4cf06f1a4",),
    ),
]
