"""Have the modules that build tensor-parallel layers say what those layers cannot know."""

from ..editing import Edit

_PYTORCH = "transformer_engine/pytorch"
_ATTENTION = f"{_PYTORCH}/attention/multi_head_attention.py"
_LINEAR = f"{_PYTORCH}/ops/linear.py"
_SEQUENTIAL = f"{_PYTORCH}/ops/sequential.py"
_IMPORT = "from ..checkpointing import hooks"

EDITS = [
    Edit(
        why="import the hooks into attention",
        file=_ATTENTION,
        mentions="FP8GlobalStateManager",
        action="after",
        text=_IMPORT,
        hashes=("eb436b1d4370",),
    ),
    Edit(
        why="say which rows of a fused projection are queries, keys and values",
        file=_ATTENTION,
        scope="MultiheadAttention.__init__",
        action="append",
        text="hooks.declare_fused_projections(self)",
        hashes=("e908da940018",),
    ),
    Edit(
        why="import the hooks into the fused linear operation",
        file=_LINEAR,
        mentions="FusedOperation",
        action="after",
        text=_IMPORT,
        hashes=("7841e8e9ee7e",),
    ),
    Edit(
        why="tell the parts of a row-parallel operation their group",
        file=_LINEAR,
        scope="Linear.__init__",
        action="append",
        text="""
            if tensor_parallel_mode == "row":
                hooks.declare_row_parallel(self, tensor_parallel_group)
        """,
        hashes=("d804295b2a74",),
    ),
    Edit(
        why="import the hooks into the container of operations",
        file=_SEQUENTIAL,
        mentions="OperationFuser",
        action="after",
        text=_IMPORT,
        hashes=("b7b2a8cd4e40",),
    ),
    Edit(
        why="find the gates when an operation is added",
        file=_SEQUENTIAL,
        scope="Sequential.add_module",
        action="append",
        text="hooks.declare_gates(self)",
        hashes=("f7f33896ffa4",),
    ),
    Edit(
        why="find the gates again for a state dict, as operations may have been inserted",
        file=_SEQUENTIAL,
        scope="Sequential._make_module_groups",
        action="before",
        text="""
            def _save_to_state_dict(self, *args, **kwargs) -> None:
                hooks.declare_gates(self)
                super()._save_to_state_dict(*args, **kwargs)

        """,
        hashes=("31ebdc52eabc",),
    ),
]
