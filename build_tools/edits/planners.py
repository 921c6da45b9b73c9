"""For upstream: the edits that come with the DCP planners."""

from ..editing import Edit

EDITS = [
    Edit(
        why="export the planners",
        file="transformer_engine/pytorch/__init__.py",
        mentions="make_graphed_callables",
        action="after",
        text="""
            from transformer_engine.pytorch.checkpointing.planners.defaults import use_dcp_planners
            from transformer_engine.pytorch.checkpointing.planners.load import TELoadPlanner
            from transformer_engine.pytorch.checkpointing.planners.save import TESavePlanner
        """,
        hashes=("079d3b6cf49e",),
    ),
]
