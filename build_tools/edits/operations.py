"""Have the fusible operations save and load their state through checkpointing/."""

from ..editing import Edit
from .state_dict_methods import edits_for

_OPS = "transformer_engine/pytorch/ops"
OP = f"{_OPS}/op.py"

# Of the places that several edits use.
HASHES: dict[str, tuple[str, ...]] = {
    "import": ("badd1602bc82",),
    "pickle": ("8195450d24bd",),
    "policy": ("d268a87cd4f8",),
    "get_extra_state": ("76d803ced22f",),
    "set_extra_state": ("7be52010b1e6",),
    "_load_from_state_dict": ("63d7ba92ee6e",),
}

EDITS = [
    Edit(
        why="import the operations' side of the state",
        commit="operations",
        file=OP,
        mentions="quantization",
        action="before",
        text="""
            from ..checkpointing.modules.lifecycle import Lifecycle
            from ..checkpointing.modules.operation_owner import OperationOwner
        """,
        hashes=HASHES["import"],
    ),
    Edit(
        why="no pickle policy in operations",
        commit="forms",
        file=OP,
        mentions="_extra_state",
        action="replace",
        hashes=HASHES["policy"],
    ),
    Edit(
        why="no pickle in operations",
        commit="forms",
        file=OP,
        mentions="pickle",
        action="replace",
        hashes=HASHES["pickle"],
    ),
    Edit(
        why="a load enters no autocast",
        commit="old-pickles",
        file=OP,
        mentions="autocast",
        action="replace",
        text="from ..quantization import FP8GlobalStateManager, QuantizerRole, RecipeState",
        hashes=HASHES["import"],
    ),
    Edit(
        why="give an operation's state its phases",
        commit="operations",
        file=OP,
        scope="BasicOperation.is_fused_op",
        action="before",
        text="""
            _fp8_lifecycle = Lifecycle()
            _fp8_awaits_pass: tuple[str, ...] = ()

            def _fp8_owner(self) -> OperationOwner:
                return OperationOwner(self)

            def pre_fuser_forward(self, *, requires_grad: bool) -> None:
                if self._fp8_awaits_pass and not torch.compiler.is_compiling():
                    self._fp8_owner().before_fuser_forward(requires_grad)

        """,
        hashes=("19967bcd18b2",),
    ),
    Edit(
        why="apply loaded state before an operation registers its buffers",
        commit="operations",
        file=OP,
        scope="BasicOperation.reset_recipe_state",
        mentions="add_fp8_tensors_to_global_buffer",
        action="before",
        text="""
            if not torch.compiler.is_compiling():
                self._fp8_owner().finish_reset()

        """,
        hashes=("13e62a692314",),
    ),
    Edit(
        why="warn if an operation needs a state that the load did not give",
        commit="lacking",
        file=OP,
        scope="BasicOperation.reset_recipe_state",
        mentions="add_fp8_tensors_to_global_buffer",
        action="before",
        text="""
            if self._fp8_lack is not None and not torch.compiler.is_compiling():
                if FP8GlobalStateManager.is_fp8_enabled():
                    warn_if_state_is_needed(self)

        """,
        hashes=("13e62a692314",),
    ),
    Edit(
        why="drop an operation's provisional state",
        commit="operations",
        file=OP,
        scope="BasicOperation.reset_recipe_state",
        action="prepend",
        text="""

            # Operations do not support delayed scaling under torch.compile.
            if not torch.compiler.is_compiling():
                self._fp8_owner().begin_reset(recipe)
        """,
        hashes=("e4a09bdd1428",),
    ),
    Edit(
        why="set up the linear operation's state at construction",
        commit="operations",
        file=f"{_OPS}/basic/basic_linear.py",
        scope="BasicLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._fp8_owner().allocate()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the grouped linear operation's state at construction",
        commit="operations",
        file=f"{_OPS}/basic/grouped_linear.py",
        scope="GroupedLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._fp8_owner().allocate()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the quantize operation's state at construction",
        commit="operations",
        file=f"{_OPS}/basic/quantize.py",
        scope="Quantize.__init__",
        action="append",
        text="self._fp8_owner().allocate()",
        hashes=("40778b1d935d",),
    ),
    *edits_for(OP, "BasicOperation", HASHES),
]
