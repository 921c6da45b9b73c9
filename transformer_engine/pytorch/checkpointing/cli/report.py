"""`inspect`: sum up the FP8 state in a checkpoint, as plain data and as text."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from ..format.layout import Layout
from ..format.state import TENSOR_KEYS, FP8State, Values, history_length, slot_counts, used_slots
from .checkpoint import Checkpoint, examples, is_extra_state
from .readers import state_files
from .states import Saved, read_state, values_in
from .torch_files import open_torch_file

# No finding, as an ordinary FSDP2 run looks the same.
_RANKS_UNKNOWN = (
    "Stock does not record whether its ranks differed. With FP8 weights, tensor parallelism or"
    " reduce_amax=False they may have, and only one rank's state is kept."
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
class Report:
    kind: str
    modules: list[Module]
    findings: list[str]
    how_to_load: str


def inspect(checkpoint: Checkpoint, path: Path) -> Report:
    """`path` is what the user named. The weights may be in a subfolder of it."""
    values = values_in(checkpoint.content)
    layout = Layout.read(values)
    # A module has a key for each rank and tensor-parallel shard.
    keys = defaultdict(list)
    for key in filter(is_extra_state, values):
        head, mark, tail = key.rpartition("_extra_state")
        keys[head + mark + tail.partition("@")[0]].append(key)
    modules = [
        _module(name, {k: read_state(k, values[k]) for k in keys[key]}, checkpoint, layout)
        for key, name in zip(keys, _module_names(list(keys), checkpoint))
    ]
    advice = _how_to_load(checkpoint, modules, layout)
    absent: list[str] = []
    if files := state_files(path):
        apart, absent = _modules_apart(files, "fp8_state:" if modules else "", checkpoint, layout)
        modules += apart
        advice += ", then te.load_fp8_state(model, PATH) on every rank"
    findings = [*checkpoint.doubts, *absent, *_findings(checkpoint, modules)]
    return Report(checkpoint.kind, modules, [*findings, *_shard_findings(layout)], advice)


def _modules_apart(
    files: Mapping[int, Path], prefix: str, checkpoint: Checkpoint, layout: Layout
) -> tuple[list[Module], list[str]]:
    """The modules in the files of `te.save_fp8_state`, and a finding if a rank's file is absent."""
    copies: dict[str, dict[str, Saved]] = defaultdict(dict)
    size = max(files) + 1
    for rank, file in files.items():
        for key, value in values_in(open_torch_file(file).content).items():
            if is_extra_state(key):
                saved = copies[key][f"{key}@rank{rank}"] = read_state(key, value)
                size = max(size, saved.state.world_size if saved.state else 1)
    modules = [
        _module(prefix + key.removesuffix("._extra_state"), found, checkpoint, layout)
        for key, found in copies.items()
    ]
    if len(files) == size:
        return modules, []
    for module in modules:
        module.ranks_lost = module.rank_states > 1
    first = next(rank for rank in range(size) if rank not in files)
    return modules, [
        f"Missing: the FP8 state of {size - len(files)} of {size} ranks, such as"
        f" fp8_state_{first}.pt."
    ]


def _module_names(keys: list[str], checkpoint: Checkpoint) -> list[str]:
    """In a folder of several models, the model's name goes in front if that is needed."""
    names = [key.removesuffix("._extra_state") for key in keys]
    if not checkpoint.models:
        return names
    models = [max((m for m in checkpoint.models if n.startswith(m)), key=len) for n in names]
    names = [name[len(model) + 1 :] for model, name in zip(models, names)]
    return names if len({*names}) == len(names) else [*map(":".join, zip(models, names))]


def _module(
    name: str, copies: Mapping[str, Saved], checkpoint: Checkpoint, layout: Layout
) -> Module:
    for saved in copies.values():
        if saved.format in ("foreign", "unreadable"):
            return Module(name, saved.format, error=saved.error)
    distinct = {saved.fingerprint(): saved for saved in copies.values()}
    row = Module(name, rank_states=len(distinct))
    scales: list[float] = []
    for saved in distinct.values():
        if (state := saved.state) is None:
            continue
        row.format, row.recipe = saved.format, dict(state.recipe)
        row.history_length = history_length(state.tensors)
        for setting, number in state.recipe.items():
            # JSON has no such numbers.
            if isinstance(number, float) and not math.isfinite(number):
                row.recipe[setting] = str(number)
                row.non_finite += 1
        row.non_finite += sum(int((~t.isfinite()).sum()) for t in state.tensors.values())
        for direction in slot_counts(state.tensors):
            used = state.tensors[TENSOR_KEYS[direction][0]][used_slots(state.tensors, direction)]
            scales += filter(math.isfinite, used.tolist())
    row.min_scale, row.max_scale = min(scales, default=None), max(scales, default=None)
    for key, saved in copies.items():
        # A rank without keys of its own loads the usual one.
        is_used = "@rank" not in key and not (key in layout.copies and layout.has_every_rank)
        if is_used and saved.state:
            lost, unknown = other_ranks(saved.state, checkpoint)
            row.ranks_lost, row.ranks_unknown = row.ranks_lost or lost, row.ranks_unknown or unknown
    return row


def other_ranks(state: FP8State, checkpoint: Checkpoint) -> tuple[bool, bool]:
    """Where one copy was kept: whether others may be lost, and whether that cannot be told."""
    if state.per_rank:
        return False, False
    if state.module is not None:
        return state.may_differ and max(state.world_size, checkpoint.ranks) > 1, False
    # Stock recorded neither its ranks nor what kind of weights the module had.
    weight_slots = range(1, slot_counts(state.tensors).get("fwd", 0), 3)
    differs = state.may_differ or state.has_waiting_amaxes(weight_slots)
    # One rank's files are most likely from a job of one, but rank 0 may have saved alone.
    lost = differs and (checkpoint.kind != "DCP" or max(state.world_size, checkpoint.ranks) > 1)
    return lost, not lost and (differs or state.has_waiting_amaxes())


def _findings(checkpoint: Checkpoint, modules: list[Module]) -> list[str]:
    findings = []
    is_one_shard = checkpoint.doubts and checkpoint.path.is_file()
    has_none = all(module.format == "foreign" for module in modules)
    if has_none and checkpoint.path.is_file() and state_files(checkpoint.path.parent):
        findings.append(
            "Not checked: the FP8 state in the fp8_state files beside it. Name their folder to read"
            " them too."
        )
    elif has_none and not is_one_shard:
        findings.append(
            "Missing: there is no _extra_state key of Transformer Engine's. If the model has its"
            " modules, the keys were stripped, and a run under delayed scaling does not resume"
            " exactly."
        )
    remedy = (
        " The fork keeps every rank's state when all ranks call dcp.save with its usual writer."
    )
    checks: list[tuple[Callable[[Module], object], str]] = [
        (
            lambda module: module.format == "none",
            (
                "Missing: no FP8 state in {}. That is right for BF16, for current and block"
                " scaling, and for modules that never ran in FP8."
            ),
        ),
        (
            lambda module: module.format == "foreign",
            (
                "Not checked: {} hold state that is not recognisably Transformer Engine's. That is"
                " right for modules of other libraries."
            ),
        ),
        (
            lambda module: module.non_finite,
            (
                "Non-finite: scales, amaxes or settings in {}. A slot keeps its scale until an"
                " infinite amax has left the history."
            ),
        ),
        (
            lambda module: module.rank_states > 1 and not module.ranks_lost,
            "Different between ranks: {}. Every rank's state is kept.",
        ),
        (
            lambda module: module.ranks_lost,
            "Possibly different between ranks: {}. Not every rank's state is kept, so a resume"
            " of several ranks may not be exact."
            + ("" if checkpoint.from_megatron else remedy),
        ),
    ]
    for applies, sentence in checks:
        if names := [module.name for module in modules if applies(module)]:
            which = f"{len(names)} of {len(modules)} modules ({examples(names)})"
            findings.append(sentence.format(which))
    return findings + [f"Unreadable: {m.name}: {m.error}" for m in modules if m.error]


def tensor_parallel_size(suffixes: list[str]) -> int:
    return int(suffixes[0].rpartition("of")[2])


def _shard_findings(layout: Layout) -> list[str]:
    findings = []
    shards = layout.shards.items()
    if partial := [key for key, found in shards if len(found) < tensor_parallel_size(found)]:
        findings.append(
            f"Missing: some tensor-parallel shards of {len(partial)} keys ({examples(partial)})."
            " Their ranks did not save, and cannot load."
        )
    if own := [key for key in layout.copies if not is_extra_state(key)]:
        findings.append(
            f"Different between ranks: {len(own)} tensors ({examples(own)}), as under expert"
            " parallelism. Each rank's are kept."
        )
    return findings


def _how_to_load(checkpoint: Checkpoint, modules: list[Module], layout: Layout) -> str:
    if checkpoint.from_megatron:
        return (
            "state = dist_checkpointing.load(model.sharded_state_dict(), PATH), then"
            " model.load_state_dict(state)"
        )
    if checkpoint.kind != "DCP":
        if layout.copies or layout.shards:
            option = " --tp-rank N" if layout.shards else ""
            return f"te-checkpoint convert PATH FILE{option}, as its keys name ranks"
        if checkpoint.ranks > 1:
            return "dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(PATH))"
        read = "torch.load" if checkpoint.kind == "torch.save" else "safetensors.torch.load_file"
        return f"state = {read}(FILE), then model.load_state_dict(the model's part of it)"
    advice = "dcp.load(state, checkpoint_id=PATH), then set_state_dict(...)"
    if sizes := sorted({*map(tensor_parallel_size, layout.shards.values())}):
        advice += f", with a tensor-parallel size of {' and '.join(map(str, sizes))}"
    differs = any(module.rank_states > 1 for module in modules)
    if layout.copies and (differs or not all(map(is_extra_state, layout.copies))):
        advice += f", on {layout.world_size} ranks for an exact resume"
    return advice


def escape(text: str) -> str:
    """Keep a name from a file from moving the cursor, or from adding lines of its own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_text(report: Report) -> str:
    rows = [["module", "format", "recipe", "history", "scales"]]
    for module in report.modules:
        recipe = module.recipe or {}
        settings = [recipe.get("name", "-"), recipe.get("fp8_format")]
        settings.append(f"margin {recipe['margin']}" if recipe.get("margin") else None)
        scales = "-"
        if module.min_scale is not None:
            scales = f"{module.min_scale:.3g} to {module.max_scale:.3g}"
        cells = [module.name, module.format, " ".join(filter(None, settings))]
        rows.append([*map(escape, cells), str(module.history_length or "-"), scales])
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    with_state = sum(module.recipe is not None for module in report.modules)
    lines = [f"{report.kind} checkpoint: {with_state} of {len(rows) - 1} modules have FP8 state."]
    lines += ["", *table] if report.modules else []
    findings = report.findings
    if any(module.ranks_unknown for module in report.modules):
        findings = [*(findings or ["Nothing is missing or non-finite."]), _RANKS_UNKNOWN]
    all_clear = "Nothing is missing, non-finite or different between ranks."
    lines += ["", *map(escape, findings or [all_clear])]
    return "\n".join([*lines, "", f"To load: {report.how_to_load}"])
