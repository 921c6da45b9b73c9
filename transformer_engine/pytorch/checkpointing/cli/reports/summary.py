"""`inspect`: sum up the FP8 state in a checkpoint, as plain data and as text."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from ...format.layout import Layout
from ...format.state import TENSOR_KEYS, FP8State, Values, history_length, slot_counts, used_slots
from ..content.checkpoint import Checkpoint
from ..content.notes import examples
from ..content.shards import keys_that_lack_shards, tensor_parallel_sizes
from ..content.states import fingerprint, other_ranks
from ..content.tree import is_extra_state
from ..files.state_files import missing_state_files, state_files
from ..locations import Location
from .modules import Copy, modules_beside, modules_in
from .text import escape, table

# This is no finding, as an ordinary FSDP2 run looks the same.
_RANKS_UNKNOWN = (
    "Stock does not record whether its ranks differed. With FP8 weights, tensor parallelism or"
    " reduce_amax=False they may have, and only one rank's state is kept."
)
_NO_STATE = (
    "Missing: no FP8 state in {}. That is right for BF16, for current and block scaling, and for"
    " modules that never ran in FP8."
)
_FOREIGN = (
    "Not checked: {} hold state that is not recognisably Transformer Engine's. That is right for"
    " modules of other libraries."
)
_NON_FINITE = (
    "Non-finite: scales, amaxes or settings in {}. A slot keeps its scale until an infinite amax"
    " has left the history."
)
_RANKS_KEPT = "Different between ranks: {}. Every rank's state is kept."
_RANKS_LOST = (
    "Possibly different between ranks: {}. Not every rank's state is kept, so a resume of several"
    " ranks may not be exact."
)
_HOW_TO_KEEP_RANKS = (
    " The fork keeps every rank's state when all ranks call dcp.save with its usual writer."
)


@dataclasses.dataclass
class Module:
    """A row of the report. The fields are the keys of its JSON."""

    name: str
    format: str = "none"
    recipe: Values | None = None
    history_length: int | None = None
    min_scale: float | None = None
    max_scale: float | None = None
    error: str | None = None
    non_finite: int = 0
    rank_states: int = 1
    ranks_lost: bool = False
    ranks_unknown: bool = False


@dataclasses.dataclass
class Summary:
    """What `inspect` prints. The fields are the keys of its JSON."""

    kind: str
    modules: list[Module]
    findings: list[str]
    how_to_load: str

    def exit_status(self) -> int:
        """1 if some state could not be read, and otherwise 0."""
        return int(any(finding.startswith("Unreadable:") for finding in self.findings))

    def lines(self) -> list[str]:
        """The text for a terminal."""
        count = sum(module.recipe is not None for module in self.modules)
        lines = [f"{self.kind} checkpoint: {count} of {len(self.modules)} modules have FP8 state."]
        if self.modules:
            heading = ["module", "format", "recipe", "history", "scales"]
            lines += ["", *table([heading, *map(_cells, self.modules)])]
        if any(module.ranks_unknown for module in self.modules):
            findings = [*(self.findings or ["Nothing is missing or non-finite."]), _RANKS_UNKNOWN]
        else:
            findings = self.findings or [
                "Nothing is missing, non-finite or different between ranks."
            ]
        return [
            *lines,
            "",
            *map(escape, findings),
            "",
            "The weights were not read: te-checkpoint verify does that.",
            f"To load: {self.how_to_load}",
        ]


def recipe_text(recipe: Values) -> str:
    """The settings of a recipe that bear on its scales."""
    settings = [recipe.get("name", "-"), recipe.get("fp8_format")]
    if recipe.get("margin"):
        settings.append(f"margin {recipe['margin']}")
    return " ".join(filter(None, settings))


def _cells(module: Module) -> list[str]:
    scales = "-"
    if module.min_scale is not None:
        scales = f"{module.min_scale:.3g} to {module.max_scale:.3g}"
    history = str(module.history_length or "-")
    return [module.name, module.format, recipe_text(module.recipe or {}), history, scales]


def summarize(checkpoint: Checkpoint, path: Location) -> Summary:
    """Read every FP8 state. `path` is what the user named, and the weights may be deeper in it."""
    layout = checkpoint.layout()
    modules = [_module(name, copies, checkpoint) for name, copies in modules_in(checkpoint).items()]
    advice = _how_to_load(checkpoint, modules, layout)
    findings = list(checkpoint.doubts)
    if files := state_files(path):
        beside = modules_beside(path, "fp8_state:" if modules else "")
        rows = [_module(name, copies, checkpoint) for name, copies in beside.items()]
        if missing := missing_state_files(files):
            findings.append(missing)
            for row in rows:
                row.ranks_lost = row.rank_states > 1
        modules += rows
        advice += ", then te.load_fp8_state(model, PATH) on every rank"
    findings += _stripped_findings(checkpoint, modules)
    findings += _module_findings(checkpoint, modules)
    findings += _rank_findings(checkpoint, layout)
    return Summary(checkpoint.kind, modules, findings, advice)


def _module(name: str, copies: list[Copy], checkpoint: Checkpoint) -> Module:
    row = Module(name)
    seen = set()
    for copy in copies:
        saved = copy.read()
        if saved.format in ("foreign", "unreadable"):
            return Module(name, saved.format, error=saved.error)
        identity = fingerprint(saved.state)
        if saved.state and identity not in seen:
            row.format = saved.format
            _add_state(row, saved.state)
        seen.add(identity)
        if saved.state and copy.is_shared:
            lost, unknown = other_ranks(saved.state, checkpoint)
            row.ranks_lost |= lost
            row.ranks_unknown |= unknown
    row.rank_states = len(seen)
    return row


def _add_state(row: Module, state: FP8State) -> None:
    row.recipe = dict(state.recipe)
    row.history_length = history_length(state.tensors)
    for setting, number in state.recipe.items():
        # JSON has no such numbers.
        if isinstance(number, float) and not math.isfinite(number):
            row.recipe[setting] = str(number)
            row.non_finite += 1
    row.non_finite += sum(int((~tensor.isfinite()).sum()) for tensor in state.tensors.values())
    scales = [scale for scale in (row.min_scale, row.max_scale) if scale is not None]
    for direction in slot_counts(state.tensors):
        scale_key, _ = TENSOR_KEYS[direction]
        used = state.tensors[scale_key][used_slots(state.tensors, direction)]
        scales += filter(math.isfinite, used.tolist())
    row.min_scale = min(scales, default=None)
    row.max_scale = max(scales, default=None)


def _stripped_findings(checkpoint: Checkpoint, modules: list[Module]) -> list[str]:
    if not all(module.format == "foreign" for module in modules):
        return []
    is_file = checkpoint.path.is_file()
    if is_file and state_files(checkpoint.path.parent):
        return [
            "Not checked: the FP8 state in the fp8_state files beside it. Name their folder to read"
            " them too."
        ]
    is_one_of_several_shards = is_file and checkpoint.doubts
    if is_one_of_several_shards:
        return []
    return [
        "Missing: there is no _extra_state key of Transformer Engine's. If the model has its"
        " modules, the keys were stripped, and a run under delayed scaling does not resume exactly."
    ]


def _module_findings(checkpoint: Checkpoint, modules: list[Module]) -> list[str]:
    ranks_lost = _RANKS_LOST if checkpoint.from_megatron else _RANKS_LOST + _HOW_TO_KEEP_RANKS
    checks: dict[str, Callable[[Module], bool]] = {
        _NO_STATE: lambda module: module.format == "none",
        _FOREIGN: lambda module: module.format == "foreign",
        _NON_FINITE: lambda module: module.non_finite > 0,
        _RANKS_KEPT: lambda module: module.rank_states > 1 and not module.ranks_lost,
        ranks_lost: lambda module: module.ranks_lost,
    }
    findings = []
    for sentence, applies in checks.items():
        if names := [module.name for module in modules if applies(module)]:
            which = f"{len(names)} of {len(modules)} modules ({examples(names)})"
            findings.append(sentence.format(which))
    for module in modules:
        if module.error:
            findings.append(f"Unreadable: {module.name}: {module.error}")
    return findings


def lost_rank_findings(checkpoint: Checkpoint) -> list[str]:
    """Sentences on the ranks whose shards or FP8 states are gone."""
    findings = [
        f"Unreadable: the FP8 states of rank {item.rank}: {item.error}"
        for item in checkpoint.rank_items
        if item.error
    ]
    if keys := keys_that_lack_shards(checkpoint):
        findings.append(
            f"Missing: some tensor-parallel shards of {len(keys)} keys ({examples(keys)})."
            " Their ranks did not save, and cannot load."
        )
    if keys := list(checkpoint.layout().lone_shards):
        findings.append(
            f"Missing: the other tensor-parallel shards of {len(keys)} keys ({examples(keys)}), as"
            " one rank of the group saved alone."
        )
    return findings


def _rank_findings(checkpoint: Checkpoint, layout: Layout) -> list[str]:
    findings = lost_rank_findings(checkpoint)
    if keys := _tensors_of_ranks(layout):
        findings.append(
            f"Different between ranks: {len(keys)} tensors ({examples(keys)}), as under expert"
            " parallelism. Each rank's are kept."
        )
    return findings


def _tensors_of_ranks(layout: Layout) -> list[str]:
    return [key for key in layout.copies if not is_extra_state(key)]


def _how_to_load(checkpoint: Checkpoint, modules: list[Module], layout: Layout) -> str:
    if checkpoint.from_megatron:
        return (
            "state = dist_checkpointing.load(model.sharded_state_dict(), PATH), then"
            " model.load_state_dict(state)"
        )
    if checkpoint.kind == "DCP":
        advice = "dcp.load(state, checkpoint_id=PATH), then set_state_dict(...)"
        if sizes := tensor_parallel_sizes(layout):
            advice += f", with a tensor-parallel size of {' and '.join(map(str, sizes))}"
        states_differ = any(module.rank_states > 1 for module in modules)
        if layout.world_size and (states_differ or _tensors_of_ranks(layout)):
            advice += f", on {layout.world_size} ranks for an exact resume"
        return advice
    if layout.copies or layout.shards:
        return "te-checkpoint convert PATH FILE, as its keys name ranks"
    if checkpoint.ranks > 1:
        return "dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(PATH))"
    read = "torch.load" if checkpoint.kind == "torch.save" else "safetensors.torch.load_file"
    return f"state = {read}(FILE), then model.load_state_dict(the model's part of it)"
