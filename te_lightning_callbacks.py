"""Transformer Engine's entry points for Lightning.

Lightning imports this file for every Trainer, so it imports nothing for a job that has not
imported Transformer Engine itself.
"""

import importlib
import sys

_CHECKPOINTING = "transformer_engine.pytorch.checkpointing"


def _callbacks(package: str) -> list[object]:
    if _CHECKPOINTING not in sys.modules:
        return []
    integration = importlib.import_module(f"{_CHECKPOINTING}.integrations.lightning")
    return [integration.lightning_callback(package)]


def for_lightning() -> list[object]:
    """The callbacks for a ``lightning.Trainer``."""
    return _callbacks("lightning.pytorch")


def for_pytorch_lightning() -> list[object]:
    """The callbacks for a ``pytorch_lightning.Trainer``."""
    return _callbacks("pytorch_lightning")
