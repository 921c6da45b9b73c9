"""Each commit's message and pull request, in upstream's template from the user's checkout."""

import re
from pathlib import Path

from .series import SERIES, Commit

_BARE_TEMPLATE = "# Description\n## Changes\n"
# What follows this in a commit's text is for its pull request only.
_MORE = "\n<!-- more -->\n"


def part_of(file: str, commit: Commit) -> str:
    """A commit's section of a file in this folder, which begins at the line `%% NAME`."""
    text = Path(__file__).with_name(file).read_text(encoding="utf-8")
    return text.partition(f"%% {commit.name}\n")[2].partition("\n%% ")[0].strip() + "\n"


def subject(commit: Commit) -> str:
    return "[PyTorch] " + part_of("descriptions.txt", commit).partition("\n")[0]


def _body(commit: Commit) -> str:
    body, _, more = part_of("descriptions.txt", commit).partition("\n\n")[2].partition(_MORE)
    needed = [f"- {subject(other)}\n" for other in SERIES if other.name in commit.needs.split()]
    needs = "".join(["\nIt needs these commits, and those that they need:\n", *needed])
    return body.rstrip() + "\n" + needs * bool(needed) + _MORE + more


def message(commit: Commit) -> str:
    return f"{subject(commit)}\n\n{_body(commit).partition(_MORE)[0]}"


def pull_request(commit: Commit, template: str | None) -> str:
    """The checklist stays unticked: only the user can vouch for it."""
    bodies = {
        "Description": _body(commit).replace(_MORE, "\n"),
        "Changes": f"- {subject(commit)}\n",
    }
    kinds = ["New feature" if commit.name.endswith(("planner", "planners", "forms")) else "Bug fix"]
    kinds += ["Breaking change"] * (commit.name in ("native-dict", "operations"))
    sections = []
    for section in re.split(r"^(?=#+ )", template or _BARE_TEMPLATE, flags=re.MULTILINE):
        heading = section.partition("\n")[0]
        if body := bodies.pop(heading.strip("#: "), None):
            section = f"{heading}\n\n{body}\n"
        for kind in kinds:
            section = section.replace(f"[ ] {kind}", f"[x] {kind}")
        sections.append(section)
    # Whatever a later template has no heading for goes first.
    return "".join([*(f"{body}\n" for body in bodies.values()), *sections])
