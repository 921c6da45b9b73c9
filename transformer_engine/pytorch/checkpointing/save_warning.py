"""Warn at a save that will not resume exactly, while that can still be fixed."""

import warnings

from .activity import moment
from .state import InexactResumeWarning

_warned_at: dict[str, tuple[int, ...]] = {}


def warn_once_per_save(cause: str, message: str) -> None:
    """Warn for the first module that has this cause, and not again until the next FP8 pass."""
    if _warned_at.get(cause) != moment():
        warnings.warn(message, InexactResumeWarning, stacklevel=2)
        _warned_at[cause] = moment()
