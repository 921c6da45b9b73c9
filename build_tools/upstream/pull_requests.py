"""The list of pull requests, with the files and the description of each."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..editing import Edit, apply_all
from ..errors import BuildError
from . import BASE
from .extra_state import edits as extra_state
from .fp8_weights import edits as fp8_weights
from .line_edits import LineEdit

SOURCES = Path(__file__).parent
TEMPLATE = ".github/PULL_REQUEST_TEMPLATE.md"


@dataclass(frozen=True)
class PullRequest:
    """One commit for upstream."""

    branch: str
    folder: Path
    edits: Sequence[Edit | LineEdit]
    # A word or two from each box that it ticks in upstream's template.
    ticks: tuple[str, ...]

    def new_files(self) -> dict[str, Path]:
        """The source of each file that it adds, by the file's path in upstream."""
        root = self.folder / "files"
        return {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*.py"))}

    def changed_files(self, read: Callable[[str], str]) -> dict[str, str]:
        """The text of each file that it changes or adds. `read` gives a file's text before that."""
        files = apply_all([edit for edit in self.edits if isinstance(edit, Edit)], read)
        for edit in self.edits:
            if isinstance(edit, LineEdit):
                files[edit.file] = edit.apply(files.get(edit.file) or read(edit.file))
        licence_header = read(BASE).partition("\n\n")[0]
        for name, path in self.new_files().items():
            files[name] = f"{licence_header}\n\n{path.read_text(encoding='utf-8')}"
        return files

    def title(self) -> str:
        """The first line of its description."""
        return self._description().partition("\n")[0]

    def commit_message(self) -> str:
        """Its description, up to the first heading."""
        return self._description().partition("\n\n## ")[0]

    def body(self, template: str) -> str:
        """Its description, with its test results and the boxes of upstream's template."""
        parts = {
            "{type of change}": self._boxes(template, "Type of change"),
            "{checklist}": self._boxes(template, "Checklist"),
            "{test results}": self._test_results(),
        }
        text = self._description().partition("\n\n")[2]
        for placeholder, part in parts.items():
            text = text.replace(placeholder, part)
        return f"# Description\n\n{text}"

    def _description(self) -> str:
        return (self.folder / "description.md").read_text(encoding="utf-8")

    def _boxes(self, template: str, heading: str) -> str:
        found = re.search(rf"^(#+ {heading}.*)\s+((?:- \[ \].*\n?)+)", template, re.MULTILINE)
        if found is None:
            raise BuildError(f'{TEMPLATE} no longer has boxes under "{heading}".')
        lines = [found[1], ""]
        for box in found[2].splitlines():
            is_ticked = any(words in box for words in self.ticks)
            lines.append(box.replace("[ ]", "[x]") if is_ticked else box)
        return "\n".join(lines)

    def _test_results(self) -> str:
        text = (SOURCES / "test_results.md").read_text(encoding="utf-8")
        section = text.partition(f"\n## {self.branch}\n")[2]
        return section.partition("\n## ")[0].strip()


# The boxes for reading the guidelines and for running upstream's whole suite are left to whoever
# opens the pull request.
_DONE = ("functionality is complete", "commented my code", "corresponding changes", "added tests")

# Each builds on the one before it.
PULL_REQUESTS = (
    PullRequest(
        branch="dcp-extra-state",
        folder=SOURCES / "extra_state",
        edits=extra_state.EDITS,
        ticks=("New feature", "Breaking change", *_DONE),
    ),
    PullRequest(
        branch="dcp-fp8-weights",
        folder=SOURCES / "fp8_weights",
        edits=fp8_weights.EDITS,
        ticks=("Bug fix", "no new warnings", *_DONE),
    ),
)
