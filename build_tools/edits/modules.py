"""Have the modules save and load their state through checkpointing/."""

from ..editing import Edit
from .state_dict_methods import edits_for

_PYTORCH = "transformer_engine/pytorch"
BASE = f"{_PYTORCH}/module/base.py"
_ATTENTION = f"{_PYTORCH}/attention/dot_product_attention/dot_product_attention.py"

# Of the places that several edits use.
HASHES: dict[str, tuple[str, ...]] = {
    "import": ("d8cfe3e818b1",),
    "policy": ("ea2ace1d152f",),
    "get_extra_state": ("71ba287c5c12",),
    "set_extra_state": ("a295480a40a5",),
    "_load_from_state_dict": ("a257e5a62d51",),
}

EDITS = [
    Edit(
        why="import the modules' side of the state",
        commit="phases",
        file=BASE,
        mentions="quantization",
        action="before",
        text="""
            from ..checkpointing.modules.lifecycle import Lifecycle
            from ..checkpointing.modules.module_owner import ModuleOwner, begin_pass
        """,
        hashes=HASHES["import"],
    ),
    Edit(
        why="import the packing of buffers",
        commit="packing",
        file=BASE,
        mentions="quantization",
        action="before",
        text="from ..checkpointing.modules.packed_buffers import offer_packed_buffers",
        hashes=HASHES["import"],
    ),
    Edit(
        why="keep a module's buffers in one storage",
        commit="packing",
        file=BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="prepend",
        text="""
            if not self.fp8_meta_tensors_initialized and not torch.compiler.is_compiling():
                offer_packed_buffers(self.fp8_meta, recipe)
        """,
        hashes=("51a79f28bf7f",),
    ),
    Edit(
        why="no pickle policy here",
        commit="forms",
        file=BASE,
        mentions="_extra_state",
        action="replace",
        hashes=HASHES["policy"],
    ),
    Edit(
        why="no pickle here",
        commit="forms",
        file=BASE,
        mentions="pickle",
        action="replace",
        hashes=("8195450d24bd",),
    ),
    Edit(
        why="no BytesIO here",
        commit="forms",
        file=BASE,
        mentions="io",
        action="replace",
        hashes=("62cd3ae40297",),
    ),
    Edit(
        why="no default recipe here",
        commit="old-pickles",
        file=BASE,
        mentions="DelayedScaling",
        action="replace",
        text="from ...common.recipe import Recipe",
        hashes=("34e90077c4aa",),
    ),
    Edit(
        why="give the state its phases, and set it up at construction",
        commit="phases",
        file=BASE,
        scope="TransformerEngineBaseModule.fast_setattr",
        action="before",
        text='''
            _fp8_lifecycle = Lifecycle()
            _fp8_awaits_pass: Tuple[str, ...] = ()

            def _fp8_owner(self) -> ModuleOwner:
                return ModuleOwner(self)

            def _construct_fp8_state(self, num_gemms: int) -> None:
                """Set what is known at construction. The first forward pass has the last word."""
                self.fp8_meta["num_gemms"] = num_gemms
                self._fp8_owner().allocate()

            def _begin_awaited_pass(self, num_gemms: int) -> None:
                manager = FP8GlobalStateManager
                uses_fp8 = manager.is_fp8_enabled() or manager.is_fp8_calibration()
                if uses_fp8 or self.primary_weights_in_fp8:
                    begin_pass(self, num_gemms, uses_fp8)

        ''',
        hashes=("b5fb143e66be",),
    ),
    Edit(
        why="fit the state to the live recipe in the first FP8 pass",
        commit="phases",
        file=BASE,
        scope="TransformerEngineBaseModule.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_awaits_pass:
                self._begin_awaited_pass(num_gemms)
        """,
        hashes=("67ab4ebbb24b",),
    ),
    Edit(
        why="fit attention's state in the first FP8 pass",
        commit="phases",
        file=_ATTENTION,
        scope="DotProductAttention.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_awaits_pass:
                self._begin_awaited_pass(num_gemms)
        """,
        hashes=("21bb931123d4",),
    ),
    Edit(
        why="warn if the live recipe needs a state that the load did not give",
        commit="lacking",
        file=BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="append",
        text="""
            if self._fp8_lack is not None and (self.fp8 or self.fp8_calibration):
                if not torch.compiler.is_compiling() or _has_delayed_scaling_state(self.fp8_meta):
                    warn_if_state_is_needed(self)
        """,
        hashes=("51a79f28bf7f",),
    ),
    Edit(
        why="set up Linear's state at construction",
        commit="native-dict",
        file=f"{_PYTORCH}/module/linear.py",
        scope="Linear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=1)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up LayerNormLinear's state at construction",
        commit="native-dict",
        file=f"{_PYTORCH}/module/layernorm_linear.py",
        scope="LayerNormLinear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=1)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up LayerNormMLP's state at construction",
        commit="native-dict",
        file=f"{_PYTORCH}/module/layernorm_mlp.py",
        scope="LayerNormMLP.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=2)",
        hashes=("c2f0891fc1d8",),
    ),
    Edit(
        why="set up GroupedLinear's state at construction",
        commit="native-dict",
        file=f"{_PYTORCH}/module/grouped_linear.py",
        scope="GroupedLinear.__init__",
        mentions="reset_parameters",
        action="before",
        text="self._construct_fp8_state(num_gemms=self.num_gemms)",
        hashes=("f7d4370c5d23",),
    ),
    Edit(
        why="set up attention's state at construction",
        commit="native-dict",
        file=_ATTENTION,
        scope="DotProductAttention.__init__",
        mentions="register_load_state_dict_post_hook",
        action="after",
        text="self._construct_fp8_state(num_gemms=3)",
        hashes=("0cd8007232a8",),
    ),
    *edits_for(BASE, "TransformerEngineBaseModule", HASHES),
]
