"""The commits of the pull request: which of our files and edits each one carries."""

from dataclasses import dataclass, field

from ..editing import Edit
from ..edits import CORE_EDITS, planners, upstream_repository

_SOURCE = "transformer_engine/pytorch/checkpointing"
_TESTS = "tests/pytorch/checkpointing"
_RESUME_TESTS = "tests/pytorch/distributed/dcp_resume"


@dataclass(frozen=True)
class Commit:
    subject: str
    body: str
    # Our files and folders.
    paths: list[str]
    # This commit's part of upstream's page on checkpointing, in this folder.
    docs: str
    edits: list[Edit] = field(default_factory=list)
    # Edits to our own files that keep this commit's work out of the commits before it.
    until_then: list[Edit] = field(default_factory=list)


def _in(folder: str, names: str) -> list[str]:
    return [f"{folder}/{name}" for name in names.split()]


def _withheld(file: str, mentions: str, scope: str = "", text: str = "") -> Edit:
    return Edit("comes in a later commit", file, "replace", text, scope, mentions, hashes=None)


SERIES = [
    Commit(
        subject="[PyTorch] Resume FP8 training exactly from a DCP checkpoint",
        body="""\
DCP loads tensors in place, so it could not load the pickle of varying
length that _extra_state was. Save the state as CPU tensors and plain values
inside a tuple, which DCP stores as one item of any size. A load registers
nothing, and the first FP8 forward pass fits the state to the live recipe.

This changes the type of _extra_state under delayed scaling.
extra_state_format gives a tensor, or the old pickle, where one is needed.

Fixes #1860""",
        paths=[
            *_in(_SOURCE, "__init__.py fitting.py formats.py graphs.py legacy.py lifecycle.py"),
            *_in(_SOURCE, "incoming.py load.py missed_updates.py module_state.py op_state.py"),
            *_in(_SOURCE, "host_memory.py packing.py staging.py state.py"),
            *_in(_TESTS, "conftest.py cpu_training.py without_gpu.py data/generate.py"),
            *_in(_TESTS, "test_bad_state.py test_formats.py test_resume.py test_staging.py"),
            *_in(f"{_TESTS}/data/format-1", "dcp full.pt live.pt resaved.pt tensor.pt"),
            *_in(f"{_TESTS}/data/stock-2.21/delayed", "full.pt live.pt"),
            "tests/pytorch/checkpointing_gpu/test_on_gpu.py",
            _RESUME_TESTS,
        ],
        docs="core.rst",
        edits=[*CORE_EDITS, *upstream_repository.CORE_EDITS],
    ),
    Commit(
        subject="[PyTorch] Load old FP8 state without running its pickle",
        body="""\
Checkpoints from 1.x and 2.x needed NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE.
Read their pickles as data instead, admitting only the globals that real
state uses. Any other global still needs the opt-in, and is named.""",
        paths=[f"{_SOURCE}/pickle_reader.py", f"{_TESTS}/test_old_releases.py"],
        docs="old_checkpoints.rst",
        until_then=[
            _withheld(f"{_SOURCE}/legacy.py", "pickle_reader"),
            _withheld(f"{_SOURCE}/legacy.py", "read_pickle", "_unpickle"),
            _withheld(
                f"{_TESTS}/conftest.py", "OPT_IN", "cpu_modules", 'monkeypatch.setenv(OPT_IN, "1")'
            ),
        ],
    ),
    Commit(
        subject="[PyTorch] Add DCP planners for per-rank and old FP8 state",
        body="""\
DCP keeps one rank's copy of FP8 state, which differs between ranks with
FP8 weights, without amax reduction and after a pass under no_grad.
TESavePlanner keeps each distinct copy. TELoadPlanner reads those, and DCP
checkpoints whose _extra_state is a pickle or is missing.

test_dcp_output_parity now keeps the state, and compares exactly.""",
        paths=[
            *_in(_SOURCE, "load_planner.py rank_layout.py save_planner.py weight_shards.py"),
            *_in(_TESTS, "test_planners.py data/format-1 data/stock-2.21"),
        ],
        docs="planners.rst",
        edits=[*planners.EDITS, *upstream_repository.PLANNER_EDITS],
        until_then=[
            _withheld(
                f"{_SOURCE}/load.py",
                "_PER_RANK_ADVICE",
                text='_PER_RANK_ADVICE = "Save the state of each rank under a key of its own."',
            ),
            _withheld(f"{_RESUME_TESTS}/resume_cases.py", "_case"),
        ],
    ),
]
