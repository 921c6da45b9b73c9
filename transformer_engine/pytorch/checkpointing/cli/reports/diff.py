"""`diff`: say whether two checkpoints hold the same values, whatever their formats and layouts."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re

from ..content.checkpoint import Checkpoint
from ..content.notes import examples
from ..content.selection import has_part, keep_only
from ..content.shards import JoinRules
from ..content.tensors import LazyTensor
from ..content.tree import first_names
from ..errors import CommandError
from ..files.companions import open_companions
from ..files.readers import open_checkpoint
from ..locations import Location, block_bytes
from ..progress import Progress, Task, in_parallel
from .differences import (
    Difference,
    compare_states,
    compare_tensors,
    compare_values,
    size_of_difference,
)
from .pairing import ABSENT, State, align_ranks, pairs
from .text import escape, table

# The text has so many rows of each kind, so that the slots do not crowd out the weights.
_MOST_ROWS = 10
_MOMENT = re.compile(r"optim|exp_avg|momentum|master_param|\bstate\.\d+\.", re.IGNORECASE)


@dataclasses.dataclass
class DiffOptions:
    """The command line of `diff`."""

    a: Location
    b: Location
    only: str | None
    only_a: str | None
    only_b: str | None
    join: JoinRules | None


@dataclasses.dataclass
class Comparison:
    """What `diff` prints. The fields are the keys of its JSON."""

    equal: bool
    # How many tensors, states and other values both have.
    compared: int
    # The largest is first.
    differences: list[Difference]
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[str]

    def exit_status(self) -> int:
        """0 if the checkpoints are equal, and otherwise 1."""
        return 0 if self.equal else 1

    def lines(self, show_all: bool = False) -> list[str]:
        """The text for a terminal."""
        lines = []
        shown = self.differences if show_all else _largest_of_each_kind(self.differences)
        if shown:
            heading = ["relative", "largest", "kind", "name", "A against B"]
            lines += table([heading, *map(_cells, shown)])
            if len(shown) < len(self.differences):
                lines.append(f"{len(self.differences) - len(shown)} more, which --all lists.")
            lines.append("")
        for side, names in (("A", self.only_in_a), ("B", self.only_in_b)):
            if names:
                listed = ", ".join(names) if show_all else examples(names)
                lines.append(f"Only in {side}: {len(names)} ({listed}).")
        return [escape(line) for line in (*lines, *self.notes, self._conclusion())]

    def _conclusion(self) -> str:
        if self.equal:
            return f"They are equal, in all {self.compared} tensors, states and values."
        if not self.differences:
            return f"They differ in their keys, and agree in the {self.compared} that both have."
        counts = collections.Counter(difference.kind for difference in self.differences)
        kinds = [f"{count} {kind}{'s' if count > 1 else ''}" for kind, count in counts.items()]
        return f"They differ in {', '.join(kinds)}."


def _largest_of_each_kind(differences: list[Difference]) -> list[Difference]:
    counts: collections.Counter[str] = collections.Counter()
    largest = []
    for difference in differences:
        counts[difference.kind] += 1
        if counts[difference.kind] <= _MOST_ROWS:
            largest.append(difference)
    return largest


def _cells(difference: Difference) -> list[str]:
    numbers = (difference.relative, difference.largest)
    cells = ["-" if number is None else f"{number:.3g}" for number in numbers]
    return [*cells, difference.kind, difference.name, difference.detail]


def diff(options: DiffOptions, progress: Progress) -> Comparison:
    """Compare the two checkpoints that the options name."""
    comparison = Comparison(False, 0, [], [], [], [])
    step = max(block_bytes(options.a), block_bytes(options.b))
    tasks = []
    for prefix, one, other in _parts(options, comparison):
        comparison.notes += [*one.doubts, *other.doubts]
        comparison.differences += align_ranks(one, other, options.join or ())
        for name, *pair in pairs(one, other):
            if task := _compare(prefix + name, pair, step, comparison):
                tasks.append(task)
    for differences in in_parallel(tasks, progress):
        comparison.differences += differences
    comparison.differences.sort(key=size_of_difference, reverse=True)
    comparison.equal = not (comparison.differences or comparison.only_in_a or comparison.only_in_b)
    if comparison.compared == 0 and not comparison.equal:
        comparison.notes.append("No key is in both. --only PREFIX takes a prefix off the keys.")
    return comparison


def _parts(
    options: DiffOptions, comparison: Comparison
) -> list[tuple[str, Checkpoint, Checkpoint]]:
    """The weights, and what trainers have saved beside them, each with a prefix for its names."""
    one = open_checkpoint(options.a)
    other = open_checkpoint(options.b)
    parts = [("", one, other)]
    if options.only or options.only_a or options.only_b:
        _select(one, other, options)
        return parts
    in_a = _companions(options.a, one, comparison)
    in_b = _companions(options.b, other, comparison)
    comparison.only_in_a += [name for name in in_a if name not in in_b]
    comparison.only_in_b += [name for name in in_b if name not in in_a]
    return parts + [(f"{name}:", in_a[name], in_b[name]) for name in in_a if name in in_b]


def _companions(
    path: Location, checkpoint: Checkpoint, comparison: Comparison
) -> dict[str, Checkpoint]:
    companions = open_companions(path, checkpoint)
    for error in companions.damaged.values():
        raise error
    if names := list(companions.others):
        comparison.notes.append(f"Not compared: the other files in {path} ({examples(names)}).")
    return companions.checkpoints


def _select(one: Checkpoint, other: Checkpoint, options: DiffOptions) -> None:
    if options.only and not (has_part(one, options.only) or has_part(other, options.only)):
        raise CommandError(
            f"Neither checkpoint has a dict under --only {options.only}: the keys of {one.path}"
            f" start with {examples(first_names(one.content))}."
        )
    for checkpoint, prefix in ((one, options.only_a), (other, options.only_b)):
        if prefix:
            keep_only(checkpoint, prefix)
        elif options.only and has_part(checkpoint, options.only):
            keep_only(checkpoint, options.only)


def _compare(
    name: str, pair: list[object], step: int, comparison: Comparison
) -> Task[list[Difference]] | None:
    """Add the result to the comparison, or return the task that finds it if that takes time."""
    one, other = pair
    if one is ABSENT or other is ABSENT:
        present = other if one is ABSENT else one
        # An entry without state says no more than a key that was left out.
        is_empty = isinstance(present, State) and present.state is None
        if not is_empty:
            names = comparison.only_in_b if one is ABSENT else comparison.only_in_a
            names.append(f"{name} (FP8 state)" if isinstance(present, State) else name)
        return None
    comparison.compared += 1
    if isinstance(one, LazyTensor) and isinstance(other, LazyTensor):
        kind = "moment" if _MOMENT.search(name) else "weight"
        run = functools.partial(compare_tensors, name, kind, one, other, step)
        return Task(run, one.nbytes + other.nbytes)
    if isinstance(one, State) and isinstance(other, State):
        comparison.differences += compare_states(name, one.state, other.state)
    else:
        comparison.differences += compare_values(name, _described(one), _described(other))
    return None


def _described(value: object) -> object:
    if isinstance(value, LazyTensor):
        return "a tensor"
    return "FP8 state" if isinstance(value, State) else value
