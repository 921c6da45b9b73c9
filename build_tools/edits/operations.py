"""Have the fusible operations save and load their state through checkpointing/."""

from ..editing import Edit
from .state_dict_methods import edits_for

_OPS = "transformer_engine/pytorch/ops"
_OP = f"{_OPS}/op.py"

_METHOD_HASHES: dict[str, tuple[str, ...]] = {
    "__init__": ("0515448adea5",),
    "get_extra_state": ("76d803ced22f",),
    "set_extra_state": ("7be52010b1e6",),
    "_load_from_state_dict": ("63d7ba92ee6e",),
}

EDITS = [
    Edit(
        why="import the operations' side of the state",
        file=_OP,
        mentions="quantization",
        action="before",
        text="from ..checkpointing import hooks",
        hashes=("badd1602bc82",),
    ),
    Edit(
        why="no pickle policy in operations",
        file=_OP,
        mentions="_extra_state",
        action="replace",
        hashes=("d268a87cd4f8",),
    ),
    Edit(
        why="no pickle in operations",
        file=_OP,
        mentions="pickle",
        action="replace",
        hashes=("8195450d24bd",),
    ),
    Edit(
        why="a load enters no autocast",
        file=_OP,
        mentions="autocast",
        action="replace",
        text="from ..quantization import FP8GlobalStateManager, QuantizerRole, RecipeState",
        hashes=("badd1602bc82",),
    ),
    Edit(
        why="report a pass, unless it is one more training pass",
        file=_OP,
        scope="BasicOperation.is_fused_op",
        action="before",
        text="""
            def pre_fuser_forward(self, *, requires_grad: bool) -> None:
                if not torch.compiler.is_compiling():
                    lifecycle = self._fp8_records.lifecycle
                    is_routine = self._fp8_metas is None or (lifecycle.is_routine and self.training)
                    if lifecycle.awaits_pass or not is_routine:
                        hooks.begin_operation_pass(self, requires_grad)

            def _construct_fp8_state(self) -> None:
                hooks.allocate(self)

        """,
        hashes=("19967bcd18b2",),
    ),
    Edit(
        why="apply loaded state before an operation registers its buffers",
        file=_OP,
        scope="BasicOperation.reset_recipe_state",
        mentions="add_fp8_tensors_to_global_buffer",
        action="before",
        text="""
            if not torch.compiler.is_compiling():
                hooks.finish_reset(self)

        """,
        hashes=("13e62a692314",),
    ),
    Edit(
        why="drop an operation's provisional state",
        file=_OP,
        scope="BasicOperation.reset_recipe_state",
        action="prepend",
        text="""

            # Operations do not support delayed scaling under torch.compile.
            if not torch.compiler.is_compiling():
                hooks.begin_reset(self, recipe)
        """,
        hashes=("e4a09bdd1428",),
    ),
    Edit(
        why="set up the linear operation's state at construction",
        file=f"{_OPS}/basic/basic_linear.py",
        scope="BasicLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._construct_fp8_state()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the grouped linear operation's state at construction",
        file=f"{_OPS}/basic/grouped_linear.py",
        scope="GroupedLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._construct_fp8_state()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the quantize operation's state at construction",
        file=f"{_OPS}/basic/quantize.py",
        scope="Quantize.__init__",
        action="append",
        text="self._construct_fp8_state()",
        hashes=("40778b1d935d",),
    ),
    *edits_for(_OP, "BasicOperation", "hooks.OperationState", _METHOD_HASHES),
]
