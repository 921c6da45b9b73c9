"""Edits for the users of the fork's earlier releases. They never go upstream."""

from ..editing import Edit

EDITS = [
    Edit(
        why="keep the module paths of release dcp.2",
        file="transformer_engine/pytorch/__init__.py",
        mentions="make_graphed_callables",
        action="after",
        text="import transformer_engine.pytorch.checkpointing.earlier_paths",
        hashes=("079d3b6cf49e",),
    ),
]
