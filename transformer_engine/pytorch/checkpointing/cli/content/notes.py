"""Sentences that tell the user what was done to which keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence


def examples(names: Sequence[str]) -> str:
    """The first few of some names, for a message."""
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


class Notes:
    """Collects the names that each sentence applies to, so that the sentence is printed once."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = defaultdict(list)

    def add(self, sentence: str, *names: str) -> None:
        """Note that a sentence applies to these names. It has {} where they are to stand."""
        for name in names:
            self.names[sentence].append(name)

    def sentences(self) -> list[str]:
        """Each sentence, with the number of its names and a few of them."""
        return [
            sentence.format(f"{len(names)} ({examples(names)})")
            for sentence, names in self.names.items()
        ]
