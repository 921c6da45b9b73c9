"""Save delayed-scaling state as plain data, which DCP can load into a new model."""

from ...editing import Edit
from .. import BASE, PYTORCH, run_in_qa
from ..line_edits import LineEdit

_MODULE = "TransformerEngineBaseModule"
_OP = f"{PYTORCH}/ops/op.py"
_FSDP2_TESTS = "tests/pytorch/distributed/fsdp2_tests/run_fsdp2_fused_adam.py"

_MODULE_METHODS = '''
    def _set_up_fp8_metadata(self, num_gemms: int) -> None:
        """Called at construction. Allocates delayed-scaling state if the recipe is known."""
        self.fp8_meta["num_gemms"] = num_gemms
        if FP8GlobalStateManager.with_fp8_parameters() or FP8GlobalStateManager.is_fp8_enabled():
            self._init_delayed_scaling_state(FP8GlobalStateManager.get_fp8_recipe())

    def _init_delayed_scaling_state(self, recipe: Recipe) -> None:
        """Allocate scales and amax histories before the first forward pass."""
        if recipe.delayed() and "num_gemms" in self.fp8_meta and "scaling_fwd" not in self.fp8_meta:
            self.fp8_meta["recipe"] = recipe
            self.init_fp8_meta_tensors(recipe)
            # Have the first forward pass build the quantizers for its own recipe
            self.fast_setattr("fp8_meta_tensors_initialized", False)

    def _has_plain_extra_state(self) -> bool:
        """Whether the FP8 state is that of one delayed-scaling recipe, and needs no pickle."""
        meta = self.fp8_meta
        has_one_recipe = len(meta.get("local_recipes", ())) <= 1
        return "scaling_fwd" in meta and meta["recipe"].delayed() and has_one_recipe

    def _set_plain_extra_state(self, state: Union[Dict[str, Any], torch.Tensor]) -> None:
        """Load delayed-scaling state, also before the first forward pass."""
        # A module that is defined outside of Transformer Engine may not know its GEMMs yet
        num_gemms = self.fp8_meta.get("num_gemms")
        counts = None if num_gemms is None else (3 * num_gemms, 2 * num_gemms)
        state, recipe = _plain_state.read(state, self.__class__.__name__, counts)
        self.fp8_meta.update(recipe=recipe, num_gemms=len(state["scale_fwd"]) // 3)
        self.init_fp8_meta_tensors(recipe)
        _plain_state.set_state(self.fp8_meta, state)

'''

_OP_METHODS = '''
    def _delayed_scaling_meta(self) -> dict[str, Any]:
        """Forward and backward FP8 metadata in one dict, which is empty for other recipes"""
        merged = {}
        for meta in (self._fp8_metas or {}).values():
            if meta is not None and meta["recipe"].delayed():
                merged.update(meta)
        return merged

    def _init_delayed_scaling_state(self, recipe: Recipe) -> None:
        """Allocate scales and amax histories before the first forward pass"""
        if self._fp8_metas is None:
            self.reset_recipe_state(recipe=recipe)

    def _set_plain_extra_state(self, state: dict[str, Any] | torch.Tensor) -> None:
        """Load delayed-scaling state, also before the first forward pass"""
        counts = (self.num_quantizers("forward"), self.num_quantizers("backward"))
        state, recipe = _plain_state.read(state, self.__class__.__name__, counts)
        meta = self._delayed_scaling_meta()
        if not meta or meta["recipe"].amax_history_len != recipe.amax_history_len:
            self.reset_recipe_state(recipe=recipe)
        _plain_state.set_state(self._delayed_scaling_meta(), state)

'''

_SAVE_TO_STATE_DICT = '''
    def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
        """Store extra state as a tensor, which DCP, safetensors and ONNX export all need."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = prefix + torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX
        destination[key] = _plain_state.pack(destination[key])

'''

_GET_SIGNATURE = "def get_extra_state(self) -> {}:"
_SET_SIGNATURE = "def set_extra_state(self, state: {}) -> None:"

_MODULE_EDITS: list[Edit | LineEdit] = [
    Edit(
        why="import the format",
        file=BASE,
        mentions="_common",
        action="after",
        text="from .. import _plain_state",
        hashes=("bd0d3979dfae", "81a97b39c438"),
    ),
    Edit(
        why="allocate, save and load plain state",
        file=BASE,
        scope=f"{_MODULE}.get_extra_state",
        action="before",
        text=_MODULE_METHODS + _SAVE_TO_STATE_DICT.removeprefix("\n"),
        hashes=("71ba287c5c12",),
    ),
    Edit(
        why="return the dict",
        file=BASE,
        scope=f"{_MODULE}.get_extra_state",
        action="prepend",
        text="""

            if self._has_plain_extra_state():
                return _plain_state.get_state(self, self.fp8_meta, weights=slice(1, None, 3))
        """,
        hashes=("71ba287c5c12",),
    ),
    Edit(
        why="load the dict and its tensor",
        file=BASE,
        scope=f"{_MODULE}.set_extra_state",
        action="prepend",
        text="""

            if _plain_state.is_state(state):
                self._set_plain_extra_state(state)
                return

            # Go back to the state before the first step, unless FP8 weights need the scales
            if _plain_state.is_empty(state) and self._has_plain_extra_state():
                if not self.primary_weights_in_fp8:
                    _plain_state.set_state(self.fp8_meta, None)
        """,
        hashes=("a295480a40a5",),
    ),
    LineEdit(
        why="annotate get_extra_state",
        file=BASE,
        lines=1,
        digest="3d146c890253",
        text=_GET_SIGNATURE.format("Union[Dict[str, Any], torch.Tensor]"),
    ),
    LineEdit(
        why="annotate set_extra_state",
        file=BASE,
        lines=1,
        digest="a9a6da0eb2b7",
        text=_SET_SIGNATURE.format("Union[Dict[str, Any], torch.Tensor]"),
    ),
    Edit(
        why="keep the pickle that Megatron-Core reads",
        file=f"{PYTORCH}/module/grouped_linear.py",
        scope="GroupedLinear.set_meta_tensor",
        action="before",
        text='''
            def _has_plain_extra_state(self) -> bool:
                """Megatron-Core's subclass unpickles the extra state, to shard it by expert."""
                return super()._has_plain_extra_state() and not hasattr(self, "sharded_state_dict")

        ''',
        hashes=("80b4d3322ba7",),
    ),
]


def _at_construction(file: str, cls: str, num_gemms: str, after: str, digest: str) -> Edit:
    return Edit(
        why=f"set {cls}'s metadata at construction",
        file=f"{PYTORCH}/{file}",
        scope=f"{cls}.__init__",
        mentions=after,
        action="after",
        text=f"self._set_up_fp8_metadata(num_gemms={num_gemms})",
        hashes=(digest,),
    )


_CONSTRUCTION_EDITS = [
    _at_construction("module/linear.py", "Linear", "1", "init_fp8_metadata", "090794aa66dc"),
    _at_construction(
        "module/layernorm_linear.py", "LayerNormLinear", "1", "init_fp8_metadata", "090794aa66dc"
    ),
    _at_construction(
        "module/layernorm_mlp.py", "LayerNormMLP", "2", "init_fp8_metadata", "9ee4b0f1f09c"
    ),
    _at_construction(
        "module/grouped_linear.py",
        "GroupedLinear",
        "self.num_gemms",
        "init_fp8_metadata",
        "7b1b92164d28",
    ),
    _at_construction(
        "attention/dot_product_attention/dot_product_attention.py",
        "DotProductAttention",
        "3",
        "register_load_state_dict_post_hook",
        "0cd8007232a8",
    ),
]

_OP_EDITS: list[Edit | LineEdit] = [
    Edit(
        why="import the format",
        file=_OP,
        mentions="_extra_state",
        action="before",
        text="from .. import _plain_state",
        hashes=("d268a87cd4f8",),
    ),
    Edit(
        why="allocate, save and load plain state",
        file=_OP,
        scope="BasicOperation.get_extra_state",
        action="before",
        text=_OP_METHODS + _SAVE_TO_STATE_DICT.removeprefix("\n"),
        hashes=("76d803ced22f",),
    ),
    Edit(
        why="return the dict",
        file=_OP,
        scope="BasicOperation.get_extra_state",
        action="prepend",
        text="""

            meta = self._delayed_scaling_meta()
            if meta:
                return _plain_state.get_state(self, meta, weights=slice(1, None, 2))
        """,
        hashes=("76d803ced22f",),
    ),
    Edit(
        why="load the dict and its tensor",
        file=_OP,
        scope="BasicOperation.set_extra_state",
        action="prepend",
        text="""
            if _plain_state.is_state(state):
                self._set_plain_extra_state(state)
                return

            # Go back to the state before the first step, unless FP8 weights need the scales
            if _plain_state.is_empty(state) and not getattr(self, "_with_quantized_weight", False):
                _plain_state.set_state(self._delayed_scaling_meta(), None)

        """,
        hashes=("7be52010b1e6",),
    ),
    LineEdit(
        why="annotate get_extra_state",
        file=_OP,
        lines=1,
        digest="3d146c890253",
        text=_GET_SIGNATURE.format("dict[str, Any] | torch.Tensor"),
    ),
    LineEdit(
        why="annotate set_extra_state",
        file=_OP,
        lines=1,
        digest="e1d63c0f092e",
        text=_SET_SIGNATURE.format("Optional[dict[str, Any] | torch.Tensor]"),
    ),
]

_FAQ = """
    Resuming from a distributed checkpoint
    --------------------------------------

    With `DelayedScaling`, each module has scaling factors and amax histories, which a run needs to resume exactly. `get_extra_state()` returns them as a dict, and `state_dict()` holds that dict as a byte tensor under the `._extra_state` key. `torch.distributed.checkpoint` loads in place, so this state must exist before the load. Modules allocate it at construction inside `quantized_model_init` or `autocast`. Otherwise, call `initialize_fp8_state`:

    .. code-block:: python

        te.initialize_fp8_state(model, recipe)
        model_state, optim_state = get_state_dict(model, optimizer)
        dcp.load({"model": model_state, "optim": optim_state}, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optim_state)

    The last call is required, since the state dict holds a copy of the FP8 state. If the recipe is not known, or only some modules had run in FP8, pass `planner=te.TELoadPlanner()` to `dcp.load`.

    The checkpoint keeps each module's FP8 state from one rank. If the ranks may have differed, the other ranks raise an `InexactResumeWarning` when they load it. They agree if amaxes are reduced over all ranks (the default), sharded weights are not stored in FP8, and the checkpoint is saved right after a training step.

"""  # noqa: E501

_PUBLIC_NAMES = [
    Edit(
        why="export the public names",
        file=f"{PYTORCH}/__init__.py",
        mentions="get_cpu_offload_context",
        action="before",
        hashes=None,
        text="""
        from transformer_engine.pytorch._plain_state import InexactResumeWarning
        from transformer_engine.pytorch.fp8_checkpoint import TELoadPlanner, initialize_fp8_state
        """,
    ),
    Edit(
        why="list the public names",
        file="docs/api/pytorch.rst",
        mentions="Data types",
        action="before",
        text="""
            Distributed checkpoints
            -----------------------

            .. autoapifunction:: transformer_engine.pytorch.initialize_fp8_state

            .. autoapiclass:: transformer_engine.pytorch.TELoadPlanner

            .. autoapiclass:: transformer_engine.pytorch.InexactResumeWarning

        """,
        hashes=None,
    ),
    Edit(
        why="say how to resume",
        file="docs/faq.rst",
        mentions="FP8 checkpoint compatibility",
        action="before",
        text=_FAQ,
        hashes=None,
    ),
]

# Upstream's DCP tests drop the extra state under delayed scaling, and allow for the difference.
_WORKAROUNDS = [
    LineEdit(
        why="save the extra state in test_dcp_output_parity",
        file=_FSDP2_TESTS,
        lines=11,
        digest="363c01df65df",
        text="model_state = model.state_dict()",
    ),
    LineEdit(
        why="save the extra state in test_dcp_resharding_save",
        file=_FSDP2_TESTS,
        lines=6,
        digest="e86be3473038",
        text="model_state = model.state_dict()",
    ),
    LineEdit(
        why="load the extra state in both DCP tests",
        file=_FSDP2_TESTS,
        lines=6,
        digest="575bd575c7b7",
        text="model2_state = model2.state_dict()",
        times=2,
    ),
    LineEdit(
        why="load strictly in both DCP tests",
        file=_FSDP2_TESTS,
        lines=8,
        digest="6b7a10e5fe0f",
        text='model2.load_state_dict(state_to_load["model"])',
        times=2,
    ),
    LineEdit(
        why="drop the comment on delayed scaling's tolerance in test_dcp_output_parity",
        file=_FSDP2_TESTS,
        lines=4,
        digest="a54638b1d89e",
    ),
    LineEdit(
        why="drop delayed scaling's tolerance in test_dcp_output_parity",
        file=_FSDP2_TESTS,
        lines=7,
        digest="64af348b8084",
        text="if recipe.float8_current_scaling():",
        times=2,
    ),
]

EDITS: list[Edit | LineEdit] = [
    *_MODULE_EDITS,
    *_CONSTRUCTION_EDITS,
    *_OP_EDITS,
    *_PUBLIC_NAMES,
    *_WORKAROUNDS,
    run_in_qa(
        "L0_pytorch_unittest", "pytest_test_checkpoint.xml", "tests/pytorch/test_extra_state.py"
    ),
    run_in_qa(
        "L1_pytorch_distributed_unittest",
        "pytest_test_torch_fsdp2.xml",
        "tests/pytorch/distributed/test_dcp_resume.py",
    ),
]
