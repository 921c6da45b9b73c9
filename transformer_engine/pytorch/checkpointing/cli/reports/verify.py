"""`verify`: read every byte of a checkpoint, and say whether it is sound."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator

from ..content.checkpoint import Checkpoint
from ..content.notes import Notes
from ..content.tensors import LazyTensor
from ..errors import DamageError
from ..files.companions import Companions, open_companions
from ..files.readers import open_checkpoint
from ..files.state_files import missing_state_files, state_files
from ..locations import Location, size_of
from ..progress import Progress, in_parallel
from .modules import modules_in
from .scale_checks import far_scales, non_finite_slots
from .scanning import Scan, scan_tasks
from .summary import lost_rank_findings
from .text import escape

# The text has so many problems of each kind. JSON has them all.
_MOST_LINES = 10
_TITLES = {
    "incomplete": "Incomplete",
    "damaged": "Damaged",
    "non_finite": "Not finite",
    "far_scale": "Scale far from its history",
}
_NO_CHECKSUM = (
    "Not checked: whether bits have changed in the tensors that have no checksum, as in"
    " safetensors: {}."
)
_OPAQUE = "Not checked: whether the values are finite in a format that cannot be read here: {}."
_MEANT_INFINITIES = "Infinite, as is usual for a mask or for a best score so far: {}."
_OTHER_FILES = "Not checked: files that are no checkpoints: {}."


@dataclasses.dataclass
class Problem:
    """Something that is wrong. The fields are the keys of its JSON."""

    # One of the keys of `_TITLES`.
    kind: str
    # The tensor, module or file.
    name: str
    message: str


@dataclasses.dataclass
class Verdict:
    """What `verify` prints. The fields are the keys of its JSON."""

    path: str
    sound: bool = True
    # How much was read.
    files: int = 0
    bytes: int = 0
    tensors: int = 0
    states: int = 0
    problems: list[Problem] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def exit_status(self) -> int:
        """0 if the checkpoint is sound, and otherwise 1."""
        return 0 if self.sound else 1

    def lines(self) -> list[str]:
        """The text for a terminal."""
        lines = []
        for kind, title in _TITLES.items():
            messages = [problem.message for problem in self.problems if problem.kind == kind]
            lines += [f"{title}: {message}" for message in messages[:_MOST_LINES]]
            if len(messages) > _MOST_LINES:
                lines.append(f"{title}: {len(messages) - _MOST_LINES} more, which --json lists.")
        lines += self.notes
        if self.files:
            lines.append(
                f"Read {self.tensors} tensors and {self.states} FP8 states, in {self.files} files"
                f" of {self.bytes / 1e6:,.1f} MB."
            )
        lines.append(f"{self.path} is {'sound' if self.sound else 'not sound'}.")
        return [escape(line) for line in lines]


def verify(path: Location, progress: Progress) -> Verdict:
    """Check the checkpoint at a path, and whatever else a trainer has saved in its folder."""
    verdict = Verdict(str(path))
    try:
        checkpoint = open_checkpoint(path)
    except DamageError as error:
        verdict.problems.append(Problem("damaged", str(path), str(error)))
    else:
        _verify_open(checkpoint, path, verdict, progress)
    verdict.sound = not verdict.problems
    return verdict


def _verify_open(
    checkpoint: Checkpoint, path: Location, verdict: Verdict, progress: Progress
) -> None:
    notes = Notes()
    companions = open_companions(path, checkpoint)
    parts = {"": checkpoint} | {f"{name}:": part for name, part in companions.checkpoints.items()}
    tasks = []
    for prefix, part in parts.items():
        verdict.notes += part.doubts
        files = {file for model in (part, *part.models.values()) for file in model.files}
        verdict.files += len(files)
        verdict.bytes += sum(map(size_of, files))
        verdict.problems += _lost_parts(part, prefix)
        state_keys = _check_states(part, prefix, verdict)
        values = [
            (prefix + key, value) for key, value in part.named_values() if key not in state_keys
        ]
        tasks += scan_tasks(values)
    scans = defaultdict(list)
    for result in in_parallel(tasks, progress):
        for scan in result:
            scans[scan.name].append(scan)
    verdict.tensors = len(scans)
    for name, chunks in scans.items():
        verdict.problems += _tensor_problems(name, chunks, notes)
    verdict.problems += _folder_problems(path, companions, notes)
    verdict.notes += notes.sentences()


def _lost_parts(checkpoint: Checkpoint, prefix: str) -> Iterator[Problem]:
    for finding in lost_rank_findings(checkpoint):
        title, _, message = finding.partition(": ")
        kind = "damaged" if title == "Unreadable" else "incomplete"
        yield Problem(kind, str(checkpoint.path), message)
    for key, value in checkpoint.named_values():
        if isinstance(value, LazyTensor) and value.has_holes():
            yield Problem("incomplete", prefix + key, f"{prefix}{key} lacks some of its shards.")


def _check_states(checkpoint: Checkpoint, prefix: str, verdict: Verdict) -> set[str]:
    """Read and judge every FP8 state. Returns their keys, which need not be read again."""
    keys = set()
    for module, copies in modules_in(checkpoint).items():
        name = prefix + module
        messages: dict[str, str] = {}
        for copy in copies:
            saved = copy.read()
            if saved.format != "foreign":
                keys.add(copy.key)
            if saved.error:
                messages[saved.error] = "damaged"
            if saved.state is None:
                continue
            verdict.states += 1
            for slot in non_finite_slots(saved.state, module):
                messages[f"the scale or the amax history of its {slot}."] = "non_finite"
            for phrase in far_scales(saved.state, module):
                messages[f"{phrase}."] = "far_scale"
        for message, kind in messages.items():
            verdict.problems.append(Problem(kind, name, f"{name}: {message}"))
    return keys


def _tensor_problems(name: str, chunks: list[Scan], notes: Notes) -> Iterator[Problem]:
    for damage in dict.fromkeys(chunk.damage for chunk in chunks if chunk.damage):
        yield Problem("damaged", name, f"{name}: {damage}")
    if not all(chunk.has_checksum for chunk in chunks):
        notes.add(_NO_CHECKSUM, name)
    if any(chunk.is_opaque for chunk in chunks):
        notes.add(_OPAQUE, name)
    affected = [chunk for chunk in chunks if chunk.counts.nan or chunk.counts.infinite]
    if not affected:
        return
    nan = sum(chunk.counts.nan for chunk in affected)
    infinite = sum(chunk.counts.infinite for chunk in affected)
    # Lightning's callbacks keep an infinite score in every checkpoint until they have seen one.
    is_score = chunks[0].dimensions == 0
    is_mask = all(c.dimensions > 1 and c.counts.of_a_mask == c.size for c in affected)
    if not nan and (is_score or is_mask):
        notes.add(_MEANT_INFINITIES, name)
        return
    size = sum(chunk.size for chunk in chunks)
    message = f"{name}: {nan:,} of {size:,} values are NaN, and {infinite:,} are infinite."
    yield Problem("non_finite", name, message)


def _folder_problems(path: Location, companions: Companions, notes: Notes) -> Iterator[Problem]:
    for name, error in companions.damaged.items():
        yield Problem("damaged", name, str(error))
    for name, file in companions.others.items():
        if file.suffix != ".json" or not file.is_file():
            notes.add(_OTHER_FILES, name)
        elif not _is_json(file):
            yield Problem("damaged", name, f"{file} is cut short, or is not JSON.")
    files = state_files(path)
    can_be_read = not any(file.name in companions.damaged for file in files.values())
    if can_be_read and (missing := missing_state_files(files)):
        yield Problem("incomplete", str(path), missing)


def _is_json(file: Location) -> bool:
    try:
        json.loads(file.read_bytes())
    except (RecursionError, ValueError):
        return False
    return True
