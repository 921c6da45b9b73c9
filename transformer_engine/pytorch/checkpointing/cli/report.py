"""Sum up the FP8 state in a checkpoint, as plain data and as text."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from typing import Any

import torch

from ..forms.codec import decode
from ..forms.tensor_form import TENSOR_MAGIC
from ..slots import history_length, slot_counts, used_slots
from ..state import TENSOR_KEYS, ExtraStateError, FP8State
from .checkpoint import Checkpoint

Report = dict[str, Any]

# Every state of ours holds one of these, as a key or among its bytes.
_MARKS = ("scale_fwd", "scale_bwd", "may_differ", "extra_fp8_variables", "transformer_engine")
_SHORTEST_STATE = 640

_ONE_SHARD = "Not checked: the model's other shards. Name their folder to read them all."

# No finding, as an ordinary FSDP2 run looks the same.
_RANKS_UNKNOWN = (
    "Stock does not record whether its ranks differed. With FP8 weights or tensor parallelism they"
    " may have, and only one rank's state is kept."
)


def inspect(checkpoint: Checkpoint) -> Report:
    modules = [_module(k, readers, checkpoint) for k, readers in checkpoint.entries.items()]
    return {
        "kind": checkpoint.kind,
        "modules": modules,
        "findings": _findings(checkpoint, modules),
        "how_to_load": _how_to_load(checkpoint, modules),
    }


def _module(name: str, readers: list[Callable[[], Any]], checkpoint: Checkpoint) -> Report:
    row: Report = {"name": name, "format": "none"}
    row.update(dict.fromkeys(("recipe", "history_length", "min_scale", "max_scale", "error")))
    row.update(non_finite=0, rank_states=len(readers), ranks_lost=False, ranks_unknown=False)
    extremes: list[float] = []
    for read in readers:
        value = None
        try:
            value = read()
            state = decode(value)
        except ExtraStateError as error:
            if value is not None and not _is_ours(value):
                return {**row, "format": "foreign"}
            return {**row, "format": "unreadable", "error": str(error)}
        if state is None:
            continue
        row.update(format=_format_of(value), recipe=dict(state.recipe))
        for setting, number in state.recipe.items():
            # JSON has no such numbers.
            if isinstance(number, float) and not math.isfinite(number):
                row["recipe"][setting] = str(number)
                row["non_finite"] += 1
        row["history_length"] = history_length(state.tensors)
        if checkpoint.layout is None and not state.per_rank:
            row.update(_lost_rank_state(state, checkpoint))
        for direction, (scale_key, history_key) in TENSOR_KEYS.items():
            if scale_key in state.tensors:
                scale, history = state.tensors[scale_key], state.tensors[history_key]
                row["non_finite"] += sum(int((~t.isfinite()).sum()) for t in (scale, history))
                extremes += filter(
                    math.isfinite, scale[used_slots(state.tensors, direction)].tolist()
                )
    row.update(min_scale=min(extremes, default=None), max_scale=max(extremes, default=None))
    return row


def _is_ours(value: Any) -> bool:
    """Whether a value that did not decode is damaged FP8 state, and not another library's."""
    if isinstance(value, (tuple, list)):
        return len(value) == 2 and isinstance(value[1], dict) and _is_ours(value[1])
    if isinstance(value, dict):
        return any(mark in value for mark in _MARKS)
    if isinstance(value, torch.Tensor):
        data = value[: 2**20].to(torch.uint8).numpy().tobytes() if value.ndim == 1 else b""
    else:
        data = value.getvalue() if isinstance(value, io.BytesIO) else b""
    # A write that was lost leaves zeros.
    if len(data) > _SHORTEST_STATE and not any(data):
        return getattr(value, "dtype", None) == torch.uint8
    return TENSOR_MAGIC[1:-2] in data or any(mark.encode() in data for mark in _MARKS)


def _lost_rank_state(state: FP8State, checkpoint: Checkpoint) -> Report:
    """What other ranks may have had, where the checkpoint holds one rank's copy."""
    if state.module is not None:
        several = max(state.world_size, checkpoint.ranks) > 1
        return {"ranks_lost": state.may_differ and several}
    # Stock recorded neither its ranks nor what kind of weights the module had.
    if checkpoint.kind == "DCP" and max(state.world_size, checkpoint.ranks) == 1:
        return {}
    weight_slots = range(1, slot_counts(state.tensors).get("fwd", 0), 3)
    if state.may_differ or state.has_waiting_amaxes(weight_slots):
        return {"ranks_lost": True}
    return {"ranks_unknown": state.has_waiting_amaxes()}


def _format_of(value: Any) -> str:
    if isinstance(value, io.BytesIO):
        return "BytesIO"
    if isinstance(value, torch.Tensor):
        return "tensor" if value.flatten()[0] == TENSOR_MAGIC[0] else "pickle"
    return "dict"


def _has_our_keys(modules: list[Report]) -> bool:
    return any(module["format"] != "foreign" for module in modules)


def _findings(checkpoint: Checkpoint, modules: list[Report]) -> list[str]:
    findings = []
    if checkpoint.is_one_shard:
        findings.append(_ONE_SHARD)
    elif not _has_our_keys(modules):
        findings.append(
            "Missing: there is no _extra_state key of Transformer Engine's. If the model has its"
            " modules, the keys were stripped, and a run under delayed scaling does not resume"
            " exactly."
        )
    remedy = " Save with te.TESavePlanner(), or call te.use_dcp_planners() in a framework."
    checks: list[tuple[Callable[[Report], Any], str]] = [
        (
            lambda module: module["format"] == "none",
            (
                "Missing: no FP8 state in {}. That is right for BF16, for current and block"
                " scaling, and for modules that never ran in FP8."
            ),
        ),
        (
            lambda module: module["format"] == "foreign",
            (
                "Not checked: {} hold state that is not recognisably Transformer Engine's. That is"
                " right for modules of other libraries."
            ),
        ),
        (
            lambda module: module["non_finite"],
            (
                "Non-finite: scales, amaxes or settings in {}. A slot keeps its scale until an"
                " infinite amax has left the history."
            ),
        ),
        (
            lambda module: module["rank_states"] > 1,
            "Different between ranks: {}. Every rank's state is kept.",
        ),
        (
            lambda module: module["ranks_lost"],
            "Possibly different between ranks: {}. Only one rank's state is kept, so a resume"
            " of several ranks may not be exact."
            + ("" if checkpoint.from_megatron else remedy),
        ),
    ]
    for applies, sentence in checks:
        if names := [module["name"] for module in modules if applies(module)]:
            examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            findings.append(sentence.format(f"{len(names)} of {len(modules)} modules ({examples})"))
    return findings + [f"Unreadable: {m['name']}: {m['error']}" for m in modules if m["error"]]


def _how_to_load(checkpoint: Checkpoint, modules: list[Report]) -> str:
    if checkpoint.from_megatron:
        return (
            "state = dist_checkpointing.load(model.sharded_state_dict(), PATH), then"
            " model.load_state_dict(state)"
        )
    if checkpoint.kind != "DCP":
        read = "torch.load" if checkpoint.kind == "torch.save" else "safetensors.torch.load_file"
        strict = "" if _has_our_keys(modules) else ", strict=False"
        return f"state = {read}(FILE), then model.load_state_dict(the model's part of it{strict})"
    plain = _has_our_keys(modules) and all(module["rank_states"] == 1 for module in modules)
    planner = "" if plain else ", planner=te.TELoadPlanner()"
    advice = f"dcp.load(state, checkpoint_id=PATH{planner}), then set_state_dict(...)"
    if any(module["rank_states"] > 1 for module in modules):
        advice += f", on {checkpoint.ranks} ranks for an exact resume"
    return advice


def escape(text: str) -> str:
    """Keep a name from a file from moving the cursor, or from adding lines of its own."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_text(report: Report) -> str:
    rows = [["module", "format", "recipe", "history", "scales"]]
    for module in report["modules"]:
        recipe = module["recipe"] or {}
        settings = [recipe.get("name", "-"), recipe.get("fp8_format")]
        settings.append(f"margin {recipe['margin']}" if recipe.get("margin") else None)
        scales = "-"
        if module["min_scale"] is not None:
            scales = f"{module['min_scale']:.3g} to {module['max_scale']:.3g}"
        cells = [module["name"], module["format"], " ".join(filter(None, settings))]
        rows.append([*map(escape, cells), str(module["history_length"] or "-"), scales])
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    with_state = sum(module["recipe"] is not None for module in report["modules"])
    lines = [
        f"{report['kind']} checkpoint: {with_state} of {len(rows) - 1} modules have FP8 state."
    ]
    lines += ["", *table] if report["modules"] else []
    findings = report["findings"]
    if any(module["ranks_unknown"] for module in report["modules"]):
        findings = [*(findings or ["Nothing is missing or non-finite."]), _RANKS_UNKNOWN]
    all_clear = "Nothing is missing, non-finite or different between ranks."
    lines += ["", *map(escape, findings or [all_clear])]
    return "\n".join([*lines, "", f"To load: {report['how_to_load']}"])
