"""Loading FP8 state with ``torch.distributed.checkpoint`` (DCP)."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ..common.recipe import Recipe
from .module.base import TransformerEngineBaseModule
from .ops.op import BasicOperation


def initialize_fp8_state(model: torch.nn.Module, recipe: Recipe) -> None:
    """Allocate the FP8 state that a model would otherwise allocate in its first forward pass.

    The state dict then has its final sizes, so ``torch.distributed.checkpoint`` can load into it.
    Existing state is kept, and there is no communication.

    .. code-block:: python

        te.initialize_fp8_state(model, recipe)
        state_dict = model.state_dict()
        dcp.load(state_dict, checkpoint_id=path)
        model.load_state_dict(state_dict)

    Parameters
    ----------
    model : torch.nn.Module
        A model, or the part of it that runs with this recipe.
    recipe : transformer_engine.common.recipe.Recipe
        The recipe that the model will run with. Nothing is done unless it is ``DelayedScaling``.
    """
    if recipe.delayed():
        for module in model.modules():
            if isinstance(module, (TransformerEngineBaseModule, BasicOperation)):
                module._init_delayed_scaling_state(recipe)


class TELoadPlanner(DefaultLoadPlanner):
    """Load planner for ``torch.distributed.checkpoint`` that takes FP8 state of any size.

    Use it if the recipe is not known when loading, if only some modules had run in FP8, or if the
    checkpoint holds pickled state. It has the arguments of ``DefaultLoadPlanner``.

    .. code-block:: python

        state_dict = model.state_dict()
        dcp.load(state_dict, checkpoint_id=path, planner=te.TELoadPlanner())
        model.load_state_dict(state_dict)
    """

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        """Read each extra state of another size into a new tensor."""
        super().set_up_planner(state_dict, metadata, is_coordinator)
        assert metadata is not None
        self._entries_to_resize: dict[str, torch.Tensor] = {}
        for key, entry in self.state_dict.items():
            saved = metadata.state_dict_metadata.get(key)
            if not key.endswith("_extra_state") or not isinstance(saved, TensorStorageMetadata):
                continue
            is_bytes = isinstance(entry, torch.Tensor) and entry.dtype == torch.uint8
            if is_bytes and entry.size() != saved.size:
                self._entries_to_resize[key] = entry
                self.state_dict[key] = entry.new_empty(saved.size)

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """Empty the entries that were saved empty, since nothing is read for them."""
        for key, entry in self._entries_to_resize.items():
            if self.state_dict[key].numel() == 0:
                entry.data = self.state_dict[key]
        return super().finish_plan(new_plan)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Resize an entry only once its contents have been read."""
        super().commit_tensor(read_item, tensor)
        key = read_item.dest_index.fqn
        if key in self._entries_to_resize:
            self._entries_to_resize[key].data = self.state_dict[key]
