"""Save delayed-scaling state as plain data, which DCP can load into a new model."""

from ...editing import Edit
from .. import BASE, ONE_LINE, PYTORCH, run_in_qa

_MODULE = "TransformerEngineBaseModule"
_OP = f"{PYTORCH}/ops/op.py"

_METHODS = '''
    def _keeps_pickled_extra_state(self) -> bool:
        """Whether this is a Megatron-Core module, which unpickles extra state to shard it."""
        return hasattr(self, "sharded_state_dict")

    def _has_native_extra_state(self) -> bool:
        """Whether the FP8 state is just that of one delayed-scaling recipe."""
        meta = self.fp8_meta
        # Unlike "fp8_checkpoint", this outlasts a pass in high precision, e.g. for validation.
        has_used_fp8 = "fp8_max_fwd" in meta and "scaling_fwd" in meta
        return has_used_fp8 and meta["recipe"].delayed() and len(meta.get("local_recipes", ())) < 2

    def _get_native_extra_state(self) -> Dict[str, Any]:
        """Delayed-scaling state as CPU tensors and plain values."""
        meta = self.fp8_meta
        buffers = {}
        for direction in ("fwd", "bwd"):
            buffers[f"scale_{direction}"] = meta[f"scaling_{direction}"].scale
            buffers[f"amax_history_{direction}"] = meta[f"scaling_{direction}"].amax_history

        # Use a single GPU-CPU transfer
        flat = torch.cat([buffer.flatten() for buffer in buffers.values()]).cpu()
        parts = flat.split([buffer.numel() for buffer in buffers.values()])
        tensors = {key: part.view(buffers[key].shape) for key, part in zip(buffers, parts)}

        # Row 0 holds amaxes that have not been reduced yet. Only a whole weight's is the same
        # on every rank.
        unreduced = tensors["amax_history_fwd"][0].view(-1, 3)
        if not self.primary_weights_in_fp8 and self.tp_size == 1:
            unreduced = unreduced[:, ::2]
        world_size = get_distributed_world_size()
        may_differ = (
            not meta["recipe"].reduce_amax
            or get_distributed_world_size(meta["fp8_group"]) < world_size
            or bool(unreduced.any() or tensors["amax_history_bwd"][0].any())
        )

        return {
            "version": FORMAT_VERSION,
            "recipe": recipe_to_dict(meta["recipe"]),
            **tensors,
            # For checkpoint tools, since DCP keeps the state of only one rank
            "world_size": world_size,
            "may_differ": may_differ,
            # Reserved
            "module": None,
            "missed_updates": (0, 0),
            "per_rank": False,
        }

    def _set_native_extra_state(self, state: Dict[str, Any]) -> None:
        """Load state from ``_get_native_extra_state``, also before the first forward pass."""
        meta = self.fp8_meta
        if state.get("version") != FORMAT_VERSION:
            raise RuntimeError(f"Unsupported version of FP8 extra state ({state.get('version')}).")
        recipe = recipe_from_dict(state["recipe"])

        # Check all shapes before changing anything. Modules defined outside of Transformer
        # Engine may not know their number of GEMMs yet.
        num_gemms = meta.get("num_gemms", len(state["scale_fwd"]) // 3)
        for direction, slots in (("fwd", 3 * num_gemms), ("bwd", 2 * num_gemms)):
            shapes = [tuple(state[f"{key}_{direction}"].shape) for key in ("scale", "amax_history")]
            expected = [(slots,), (recipe.amax_history_len, slots)]
            if shapes != expected:
                raise RuntimeError(
                    f"FP8 extra state does not fit {self.__class__.__name__}: the scales and amax"
                    f" history have shapes {shapes}, but expected {expected}."
                )

        meta.update(recipe=recipe, num_gemms=num_gemms, fp8_checkpoint=True)
        meta["fp8_max_fwd"], meta["fp8_max_bwd"] = recipe.fp8_format.value
        meta.pop("global_fp8_buffer_pos_fwd_recompute", None)
        self.init_fp8_meta_tensors(recipe)

        # Copy in place, since quantizers and the amax reduction refer to these buffers
        for direction in ("fwd", "bwd"):
            meta[f"scaling_{direction}"].scale.copy_(state[f"scale_{direction}"])
            meta[f"scaling_{direction}"].amax_history.copy_(state[f"amax_history_{direction}"])

    def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
        """Store extra state as a byte tensor that distributed checkpoints can load into."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._keeps_pickled_extra_state():
            key = prefix + "_extra_state"
            destination[key] = to_state_dict_entry(destination[key])

'''

_FAQ = """
    Resuming from a distributed checkpoint
    --------------------------------------

    With `DelayedScaling`, each module has scaling factors and amax histories that a run needs to resume exactly. `get_extra_state()` returns them as a dict, and `state_dict()` holds that dict as a byte tensor under the `._extra_state` key. `torch.distributed.checkpoint` can load it into a model that has not run yet:

    .. code-block:: python

        model_state, optim_state = get_state_dict(model, optimizer)
        dcp.load({"model": model_state, "optim": optim_state}, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optim_state)

    The last call is required, since the state dict holds a copy of the FP8 state. The checkpoint keeps the FP8 state of one rank, so reduce amaxes over all ranks (the default) and save right after a training step.

"""  # noqa: E501


def _at_construction(file: str, cls: str, num_gemms: str, anchor: str, digest: str) -> Edit:
    return Edit(
        why=f"set {cls}'s metadata at construction",
        file=f"{PYTORCH}/{file}",
        scope=f"{cls}.__init__",
        mentions=anchor,
        action="before",
        text=f'self.fp8_meta["num_gemms"] = {num_gemms}\n\n',
        hashes=(digest,),
    )


EDITS = [
    Edit(
        why="import the format",
        file=BASE,
        mentions="constants",
        action="before",
        text="""
            from .._extra_state_format import (
                FORMAT_VERSION,
                decode,
                is_encoded,
                recipe_from_dict,
                recipe_to_dict,
                to_state_dict_entry,
            )
        """,
        hashes=("ae2ca0eb55cd",),
    ),
    Edit(
        why="import the world size",
        file=BASE + ONE_LINE,
        mentions="is_fp8_activation_recompute_enabled,",
        action="before",
        text="get_distributed_world_size,",
        hashes=None,
    ),
    Edit(
        why="take and apply the native dict",
        file=BASE,
        scope=f"{_MODULE}.get_extra_state",
        action="before",
        text=_METHODS,
        hashes=("71ba287c5c12",),
    ),
    Edit(
        why="return the native dict",
        file=BASE,
        scope=f"{_MODULE}.get_extra_state",
        action="prepend",
        text="""

            if self._has_native_extra_state() and not self._keeps_pickled_extra_state():
                return self._get_native_extra_state()
        """,
        hashes=("71ba287c5c12",),
    ),
    Edit(
        why="load the native dict",
        file=BASE,
        scope=f"{_MODULE}.set_extra_state",
        action="prepend",
        text="""

            if is_encoded(state):
                state = decode(state)
            if isinstance(state, dict):
                self._set_native_extra_state(state)
                return
        """,
        hashes=("a295480a40a5",),
    ),
    Edit(
        why="annotate get_extra_state",
        file=BASE + ONE_LINE,
        mentions="def get_extra_state",
        action="replace",
        text="def get_extra_state(self) -> Union[Dict[str, Any], torch.Tensor]:",
        hashes=("3d146c890253",),
    ),
    Edit(
        why="annotate set_extra_state",
        file=BASE + ONE_LINE,
        mentions="def set_extra_state",
        action="replace",
        text="def set_extra_state(self, state: Union[Dict[str, Any], torch.Tensor]) -> None:",
        hashes=("a9a6da0eb2b7",),
    ),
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
        "missing_keys",
        "0b93e2306081",
    ),
    Edit(
        why="import the entry",
        file=_OP,
        mentions="tensor",
        action="after",
        text="from .._extra_state_format import to_state_dict_entry",
        hashes=("7de3767f9a5b",),
    ),
    Edit(
        why="let DCP load an operation's state",
        file=_OP,
        scope="BasicOperation.get_extra_state",
        action="before",
        text='''
            def _save_to_state_dict(self, destination, prefix, keep_vars) -> None:
                """Store extra state as a byte tensor that distributed checkpoints can load into"""
                super()._save_to_state_dict(destination, prefix, keep_vars)
                key = prefix + "_extra_state"
                destination[key] = to_state_dict_entry(destination[key])

        ''',
        hashes=("76d803ced22f",),
    ),
    Edit(
        why="say how to resume",
        file="docs/faq.rst",
        mentions="FP8 checkpoint compatibility",
        action="before",
        text=_FAQ,
        hashes=None,
    ),
    run_in_qa(
        "L0_pytorch_unittest", "pytest_test_checkpoint.xml", "tests/pytorch/test_extra_state.py"
    ),
    run_in_qa(
        "L1_pytorch_distributed_unittest",
        "pytest_test_torch_fsdp2.xml",
        "tests/pytorch/distributed/test_dcp_resume.py",
    ),
]
