"""Edits for the users of the fork's earlier releases. They never go upstream."""

from ..editing import Edit
from . import modules, operations

EDITS = [
    Edit(
        why="keep the module paths of release dcp.2",
        file="transformer_engine/pytorch/__init__.py",
        mentions="make_graphed_callables",
        action="after",
        text="import transformer_engine.pytorch.checkpointing.earlier_paths",
        hashes=("079d3b6cf49e",),
    ),
    *(
        Edit(
            why="open the whole-model pickles of release dcp.2",
            file=file,
            scope=f"{cls}._load_from_state_dict",
            action="before",
            text="""
                def __setstate__(self, state) -> None:
                    from ..checkpointing.earlier_paths import upgrade

                    super().__setstate__(state)
                    upgrade(self)

            """,
            hashes=hashes["_load_from_state_dict"],
        )
        for file, cls, hashes in [
            (modules.BASE, "TransformerEngineBaseModule", modules.HASHES),
            (operations.OP, "BasicOperation", operations.HASHES),
        ]
    ),
]
