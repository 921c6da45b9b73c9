"""Replace lines that `Edit` cannot name, such as a signature or a comment."""

import hashlib
import textwrap
from dataclasses import dataclass

from ..errors import BuildError


@dataclass(frozen=True)
class LineEdit:
    """Replace each run of `lines` lines with the hash `digest`. There must be `times` such runs.

    The hash is the first 12 digits of `sed -n FIRST,LASTp FILE | sha256sum`. The new text gets the
    indentation of the first line.
    """

    why: str
    file: str
    lines: int
    digest: str
    text: str = ""
    times: int = 1

    def apply(self, source: str) -> str:
        """Return the edited text of the file, or raise `BuildError` if the lines have changed."""
        lines = source.splitlines(keepends=True)
        starts = [start for start in range(len(lines)) if self._matches(lines, start)]
        if len(starts) != self.times:
            raise BuildError(f'Edit "{self.why}" ({self.file}): its target has changed.')
        for start in reversed(starts):
            indent = lines[start].removesuffix(lines[start].lstrip())
            new_lines = [f"{line}\n" for line in self.text.splitlines()]
            lines[start : start + self.lines] = [textwrap.indent("".join(new_lines), indent)]
        return "".join(lines)

    def _matches(self, lines: list[str], start: int) -> bool:
        text = "".join(lines[start : start + self.lines])
        return hashlib.sha256(text.encode()).hexdigest().startswith(self.digest)
