"""Have the modules save and load their state through checkpointing/."""

from ..editing import Edit
from .state_dict_methods import edits_for

_PYTORCH = "transformer_engine/pytorch"
_BASE = f"{_PYTORCH}/module/base.py"
_ATTENTION = f"{_PYTORCH}/attention/dot_product_attention/dot_product_attention.py"

_METHOD_HASHES: dict[str, tuple[str, ...]] = {
    "__init__": ("143c6c88590f",),
    "get_extra_state": ("71ba287c5c12",),
    "set_extra_state": ("a295480a40a5",),
    "_load_from_state_dict": ("a257e5a62d51",),
}

EDITS = [
    Edit(
        why="export the public names",
        file=f"{_PYTORCH}/__init__.py",
        mentions="make_graphed_callables",
        action="before",
        text="""
            from transformer_engine.pytorch.checkpointing import (
                ExtraStateError,
                InexactResumeWarning,
                TELoadPlanner,
                TESavePlanner,
                extra_state_format,
                initialize_fp8_state,
                load_fp8_state,
                save_fp8_state,
                trainer_callback,
                use_dcp_planners,
            )
        """,
        hashes=("079d3b6cf49e",),
    ),
    Edit(
        why="import the modules' side of the state",
        file=_BASE,
        mentions="quantization",
        action="before",
        text="from ..checkpointing import hooks",
        hashes=("d8cfe3e818b1",),
    ),
    Edit(
        why="keep a module's buffers in one storage",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="prepend",
        text="""
            if not self.fp8_meta_tensors_initialized and not torch.compiler.is_compiling():
                hooks.offer_packed_buffers(self.fp8_meta, recipe)
        """,
        hashes=("51a79f28bf7f",),
    ),
    Edit(
        why="no pickle policy here",
        file=_BASE,
        mentions="_extra_state",
        action="replace",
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
        why="no BytesIO here",
        file=_BASE,
        mentions="io",
        action="replace",
        hashes=("62cd3ae40297",),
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
        why="set the state up at construction, and in the first FP8 pass",
        file=_BASE,
        scope="TransformerEngineBaseModule.fast_setattr",
        action="before",
        text='''
            def _construct_fp8_state(self, num_gemms: int) -> None:
                """Set what is known at construction. The first forward pass has the last word."""
                self.fp8_meta["num_gemms"] = num_gemms
                hooks.allocate(self)

            def _set_up_fp8_state(self, num_gemms: int) -> None:
                manager = FP8GlobalStateManager
                if manager.is_fp8_enabled() or manager.is_fp8_calibration():
                    hooks.set_up_module(self, num_gemms)

        ''',
        hashes=("b5fb143e66be",),
    ),
    Edit(
        why="fit the state to the live recipe in the first FP8 pass",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_records.lifecycle.awaits_setup:
                self._set_up_fp8_state(num_gemms)
        """,
        hashes=("67ab4ebbb24b",),
    ),
    Edit(
        why="fit attention's state in the first FP8 pass",
        file=_ATTENTION,
        scope="DotProductAttention.init_fp8_metadata",
        action="prepend",
        text="""
            if self._fp8_records.lifecycle.awaits_setup:
                self._set_up_fp8_state(num_gemms)
        """,
        hashes=("21bb931123d4",),
    ),
    Edit(
        why="report the first pass under a recipe",
        file=_BASE,
        scope="TransformerEngineBaseModule.init_fp8_meta_tensors",
        action="append",
        text="""
            if (self.fp8 or self.fp8_calibration) and not torch.compiler.is_compiling():
                hooks.note_fp8_pass(self)
        """,
        hashes=("51a79f28bf7f",),
    ),
    Edit(
        why="report a pass under delayed scaling, unless it is one more training pass",
        file=_BASE,
        scope="TransformerEngineBaseModule.prepare_forward",
        mentions="add_fp8_tensors_to_global_buffer",
        nested=True,
        action="before",
        text="""
            if not (self._fp8_records.lifecycle.is_routine and self.training):
                hooks.begin_module_pass(self, is_fp8_activation_recompute_enabled())
        """,
        hashes=("44f73beb738b",),
    ),
    Edit(
        why="load attention's state from where 1.6 and 1.7 kept it",
        file=_ATTENTION,
        scope="DotProductAttention._load_from_state_dict",
        action="replace",
        text="""
            def _load_from_state_dict(self, state_dict, prefix, *args, **kwargs):
                key, old_key = f"{prefix}_extra_state", f"{prefix}fused_attention._extra_state"
                if key not in state_dict and old_key in state_dict:
                    state_dict[key] = state_dict.pop(old_key)
                super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        """,
        hashes=("5283f87541ac",),
    ),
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
    *edits_for(_BASE, "TransformerEngineBaseModule", "hooks.ModuleState", _METHOD_HASHES),
]
