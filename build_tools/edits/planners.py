"""For upstream: the edits that come with the DCP planners."""

from ..editing import Edit

EDITS = [
    Edit(
        why="export the planners",
        file="transformer_engine/pytorch/__init__.py",
        mentions="make_graphed_callables",
        action="after",
        text="""
            from transformer_engine.pytorch.checkpointing.load_planner import TELoadPlanner
            from transformer_engine.pytorch.checkpointing.save_planner import TESavePlanner
        """,
        hashes=("079d3b6cf49e",),
    ),
]
