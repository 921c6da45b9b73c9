"""For upstream: the edits that make modules save and load their state through checkpointing/."""

from ..editing import Edit

_PYTORCH = "transformer_engine/pytorch"
_BASE = f"{_PYTORCH}/module/base.py"
_OP = f"{_PYTORCH}/ops/op.py"
_ATTENTION = f"{_PYTORCH}/attention/dot_product_attention/dot_product_attention.py"
_QUANTIZATION = f"{_PYTORCH}/quantization.py"
_FUSED_ADAM = f"{_PYTORCH}/optimizers/fused_adam.py"
_GRAPH = f"{_PYTORCH}/graph.py"

_GET_EXTRA_STATE = '''
    def get_extra_state(self) -> Union[Dict[str, Any], torch.Tensor]:
        """A CPU snapshot of the delayed-scaling state, or an empty tensor if there is none.

        The snapshot is a dict of tensors and plain values, unless `extra_state_format` chooses
        another form.
        """
        return self._fp8_state().get_extra_state()

    def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._fp8_state().make_entry(destination, prefix)
'''
_SET_EXTRA_STATE = '''
    def set_extra_state(self, state: Any) -> None:
        """Check and apply a state that this release or an earlier one has saved."""
        self._fp8_state().set_extra_state(state)
'''
_LOAD_FROM_STATE_DICT = """
    def _load_from_state_dict(self, *args, **kwargs) -> None:
        with self._fp8_state().loading_state_first():
            super()._load_from_state_dict(*args, **kwargs)
"""

MODULE_EDITS = [
    Edit(
        why="import the state handling in place of the pickle policy",
        file=_BASE,
        mentions="_extra_state",
        action="replace",
        text="""
            from ..checkpointing.modules.module_state import (
                ModuleState,
                before_forward,
                offer_packed_buffers,
                warn_if_state_is_lacking,
            )
        """,
        hashes=("ea2ace1d152f",),
    ),
    Edit(
        why="no pickle here",
        file=_BASE,
        mentions="pickle",
        action="replace",
        hashes=("8195450d24bd",),
    ),
    Edit(
        why="no BytesIO here", file=_BASE, mentions="io", action="replace", hashes=("62cd3ae40297",)
    ),
    Edit(
        why="no default recipe here",
        file=_BASE,
        mentions="DelayedScaling",
        action="replace",
        text="from ...common.recipe import Recipe",
        hashes=("34e90077c4aa",),
    ),
    Edit(
        why="give modules a view of their state, and set it up at construction",
        file=_BASE,
        scope="TransformerEngineBaseModule.fast_setattr",
        action="before",
        text='''
            # Whether the next FP8 forward pass has provisional buffers or a loaded state to settle.
            _fp8_awaits_forward = False
            # Whether the module was loaded without FP8 state, and has not needed any since.
            _fp8_lacks_state = False

            def _fp8_state(self) -> ModuleState:
                return ModuleState(self)

            def _construct_fp8_state(self, num_gemms: int) -> None:
                """Set what is known at construction. The first forward pass has the last word."""
                self.fp8_meta["num_gemms"] = num_gemms
                manager = FP8GlobalStateManager
                if manager.is_fp8_enabled() or manager.with_fp8_parameters():
                    self._fp8_state().allocate()

            def _settle_fp8_state(self, num_gemms: int) -> None:
                """Finish a load, and fit the state to the live recipe if this pass is in FP8."""
                manager = FP8GlobalStateManager
                uses_fp8 = manager.is_fp8_enabled() or manager.is_fp8_calibration()
                if uses_fp8 or self.primary_weights_in_fp8:
                    before_forward(self, num_gemms, uses_fp8)

        ''',
        hashes=("b5fb143e66be",),
    ),
    Edit(
        why="settle the state in the first FP8 forward pass",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_awaits_forward:
                self._settle_fp8_state(num_gemms)
        """,
        hashes=("67ab4ebbb24b",),
    ),
    Edit(
        why="settle attention's state in the first FP8 forward pass",
        file=_ATTENTION,
        scope="DotProductAttention.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_awaits_forward:
                self._settle_fp8_state(num_gemms)
        """,
        hashes=("21bb931123d4",),
    ),
    Edit(
        why="warn if the live recipe needs a state that the load did not give",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="append",
        text="""
            if self._fp8_lacks_state and (self.fp8 or self.fp8_calibration):
                if not torch.compiler.is_compiling() or _has_delayed_scaling_state(self.fp8_meta):
                    warn_if_state_is_lacking(self)
        """,
        hashes=("51a79f28bf7f",),
    ),
    Edit(
        why="keep a module's buffers in one storage",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="prepend",
        text="""
            if not self.fp8_meta_tensors_initialized and not torch.compiler.is_compiling():
                offer_packed_buffers(self.fp8_meta, recipe)
        """,
        hashes=("16ed88432833",),
    ),
    Edit(
        why="save a module's state as a dict",
        file=_BASE,
        scope="TransformerEngineBaseModule.get_extra_state",
        action="replace",
        text=_GET_EXTRA_STATE,
        hashes=("71ba287c5c12",),
    ),
    Edit(
        why="load a module's state",
        file=_BASE,
        scope="TransformerEngineBaseModule.set_extra_state",
        action="replace",
        text=_SET_EXTRA_STATE,
        hashes=("a295480a40a5",),
    ),
    Edit(
        why="load a module's state before its parameters",
        file=_BASE,
        scope="TransformerEngineBaseModule._load_from_state_dict",
        action="replace",
        text=_LOAD_FROM_STATE_DICT,
        hashes=("a257e5a62d51",),
    ),
]

CONSTRUCTION_EDITS = [
    Edit(
        why="set up Linear's state at construction",
        file=f"{_PYTORCH}/module/linear.py",
        scope="Linear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=1)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up LayerNormLinear's state at construction",
        file=f"{_PYTORCH}/module/layernorm_linear.py",
        scope="LayerNormLinear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=1)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up LayerNormMLP's state at construction",
        file=f"{_PYTORCH}/module/layernorm_mlp.py",
        scope="LayerNormMLP.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=2)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up GroupedLinear's state at construction",
        file=f"{_PYTORCH}/module/grouped_linear.py",
        scope="GroupedLinear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=self.num_gemms)",
        hashes=("f7d4370c5d23",),
    ),
    Edit(
        why="set up attention's state at construction",
        file=_ATTENTION,
        scope="DotProductAttention.__init__",
        mentions="register_load_state_dict_post_hook",
        action="after",
        text="self._construct_fp8_state(num_gemms=3)",
        hashes=("0cd8007232a8",),
    ),
    Edit(
        why="set up the linear operation's state at construction",
        file=f"{_PYTORCH}/ops/basic/basic_linear.py",
        scope="BasicLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._fp8_state().allocate()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the grouped linear operation's state at construction",
        file=f"{_PYTORCH}/ops/basic/grouped_linear.py",
        scope="GroupedLinear.__init__",
        mentions="reset_recipe_state",
        action="after",
        text="self._fp8_state().allocate()",
        hashes=("520a01d4c749",),
    ),
    Edit(
        why="set up the quantize operation's state at construction",
        file=f"{_PYTORCH}/ops/basic/quantize.py",
        scope="Quantize.__init__",
        action="append",
        text="self._fp8_state().allocate()",
        hashes=("40778b1d935d",),
    ),
]

OPERATION_EDITS = [
    Edit(
        why="import the operations' state handling in place of the pickle policy",
        file=_OP,
        mentions="_extra_state",
        action="replace",
        text="from ..checkpointing.modules.op_state import OperationState",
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
        why="give operations a view of their state",
        file=_OP,
        scope="BasicOperation.is_fused_op",
        action="before",
        text="""
            # Whether the next forward pass has provisional buffers or a loaded state to settle.
            _fp8_awaits_forward = False

            def _fp8_state(self) -> OperationState:
                return OperationState(self)

            def pre_fuser_forward(self, *, requires_grad: bool) -> None:
                if self._fp8_awaits_forward and not torch.compiler.is_compiling():
                    self._fp8_state().before_fuser_forward(requires_grad)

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
                self._fp8_state().after_reset()

        """,
        hashes=("13e62a692314",),
    ),
    Edit(
        why="withdraw an operation's provisional state",
        file=_OP,
        scope="BasicOperation.reset_recipe_state",
        action="prepend",
        text="""

            # Operations do not support delayed scaling under torch.compile.
            if not torch.compiler.is_compiling():
                self._fp8_state().before_reset(recipe)
        """,
        hashes=("3759535b8e0c",),
    ),
    Edit(
        why="save an operation's state as a dict",
        file=_OP,
        scope="BasicOperation.get_extra_state",
        action="replace",
        text=_GET_EXTRA_STATE.replace("Union[Dict[str, Any], torch.Tensor]", "dict | torch.Tensor"),
        hashes=("76d803ced22f",),
    ),
    Edit(
        why="load an operation's state",
        file=_OP,
        scope="BasicOperation.set_extra_state",
        action="replace",
        text=_SET_EXTRA_STATE,
        hashes=("7be52010b1e6",),
    ),
    Edit(
        why="load an operation's state before its parameters",
        file=_OP,
        scope="BasicOperation._load_from_state_dict",
        action="replace",
        text=_LOAD_FROM_STATE_DICT,
        hashes=("63d7ba92ee6e",),
    ),
]

OTHER_EDITS = [
    Edit(
        why="import the roster of resumed modules",
        file=_QUANTIZATION,
        mentions="constants",
        action="before",
        text="""
            from .checkpointing.modules.roster import (
                Roster,
                after_registration,
                before_autocast,
                before_update,
            )
        """,
        hashes=("6890df5e9b11",),
    ),
    Edit(
        why="keep the roster with the global state",
        file=_QUANTIZATION,
        scope="FP8GlobalState",
        mentions="autocast_arguments",
        action="after",
        text="roster: Roster = field(default_factory=Roster)",
        hashes=("e7e5e23efe81",),
    ),
    Edit(
        why="finish loads before FP8 training goes on",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.autocast_enter",
        mentions="get_default_fp8_recipe",
        action="after",
        text="""
            if enabled or calibrating:
                before_autocast(cls, fp8_recipe, fp8_group)
        """,
        hashes=("082afaf5b6dc",),
    ),
    Edit(
        why="count scale updates, and line resumed modules up for them",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.reduce_and_update_fp8_tensors",
        action="prepend",
        text="before_update(cls, forward)",
        hashes=("36a01ab16d6c",),
    ),
    Edit(
        why="bring a resumed module up to date when it registers",
        file=_QUANTIZATION,
        scope="FP8GlobalStateManager.add_fp8_tensors_to_global_buffer",
        action="append",
        text="""

            after_registration(cls, fp8_meta)
        """,
        hashes=("884a2ae8724e",),
    ),
    Edit(
        why="have DCP load a quantized tensor whole",
        file=f"{_PYTORCH}/quantized_tensor.py",
        scope="QuantizedTensor.untyped_storage",
        action="before",
        text='''
            def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
                """What torch.distributed.checkpoint saves, or loads into"""
                # pylint: disable-next=import-outside-toplevel
                from .checkpointing.entries.weight_pieces import shard_for_dcp

                return shard_for_dcp(self, index)

        ''',
        hashes=("c895853c864a",),
    ),
    Edit(
        why="import the count of steps",
        file=_FUSED_ADAM,
        mentions="constants",
        action="before",
        text="from ..checkpointing.activity import before_fused_adam_step",
        hashes=("0d00fb3f11c4",),
    ),
    Edit(
        why="let a snapshot tell that the weights have trained since",
        file=_FUSED_ADAM,
        scope="FusedAdam.step",
        mentions="param_groups",
        action="before",
        text="""
            before_fused_adam_step()

        """,
        hashes=("0e73712195ae",),
    ),
    Edit(
        why="import the handling of graph warm-up",
        file=_GRAPH,
        mentions="get_all_rng_states",
        action="before",
        text="from .checkpointing.modules.graphs import set_aside_loaded_state",
        hashes=("53e1f52589a1",),
    ),
    Edit(
        why="keep loaded state out of graph warm-up",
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
        file=_GRAPH,
        scope="make_graphed_callables",
        mentions="restore_fp8_tensors",
        action="after",
        text="put_back_loaded_state()",
        hashes=("a2b4cf06f1a4",),
    ),
    Edit(
        why="export the format switch, the error and the warning",
        file=f"{_PYTORCH}/__init__.py",
        mentions="make_graphed_callables",
        action="after",
        text="""
            from transformer_engine.pytorch.checkpointing.forms.switch import extra_state_format
            from transformer_engine.pytorch.checkpointing.state import (
                ExtraStateError,
                InexactResumeWarning,
            )
        """,
        hashes=("079d3b6cf49e",),
    ),
]
