"""Fill in upstream's pull request template, which is read from the user's checkout."""

import re
from pathlib import Path

from .series import SERIES

_KINDS_OF_CHANGE = ("Bug fix", "New feature", "Breaking change")
_BARE_TEMPLATE = "# Description\n## Changes\n"


def describe(template: str | None) -> str:
    """The checklist stays unticked: only the user can vouch for it."""
    bodies = {
        "Description": Path(__file__).with_name("description.md").read_text(encoding="utf-8"),
        "Changes": "".join(f"- {commit.subject}\n" for commit in SERIES),
    }
    sections = []
    for section in re.split(r"^(?=#+ )", template or _BARE_TEMPLATE, flags=re.MULTILINE):
        heading = section.partition("\n")[0]
        if body := bodies.pop(heading.strip("#: "), None):
            section = f"{heading}\n\n{body}\n"
        for kind in _KINDS_OF_CHANGE:
            section = section.replace(f"[ ] {kind}", f"[x] {kind}")
        sections.append(section)
    # Whatever a later template has no heading for goes first.
    return "".join([*(f"{body}\n" for body in bodies.values()), *sections])
