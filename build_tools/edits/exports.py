"""Make the public names those of `transformer_engine.pytorch`."""

from ..editing import Edit

EDITS = [
    Edit(
        why=f"export {names}",
        commit=commit,
        file="transformer_engine/pytorch/__init__.py",
        mentions="make_graphed_callables",
        action="before",
        text=f"from transformer_engine.pytorch.checkpointing import {names}",
        hashes=("079d3b6cf49e",),
    )
    for commit, names in {
        "native-dict": "ExtraStateError, InexactResumeWarning",
        "forms": "extra_state_format",
        "load-planner": "TELoadPlanner",
        "save-planner": "TESavePlanner",
        "default-planners": "use_dcp_planners",
    }.items()
]
