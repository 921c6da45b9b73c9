"""The result of one check."""

import enum
from dataclasses import dataclass


class Status(enum.Enum):
    """How a check ended. The value is what the report shows."""

    OK = "ok"
    PROBLEM = "PROBLEM"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """What was checked, what was found, and what the user can do about it."""

    status: Status
    subject: str
    detail: str
    fix: str = ""


def describe(error: BaseException) -> str:
    """Return an exception as the last line of its traceback shows it."""
    return f"{type(error).__name__}: {error}".strip()
