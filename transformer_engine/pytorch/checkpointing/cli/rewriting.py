"""What `convert` changes in a checkpoint: its ranks, its FP8 state and its FP8 weights."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import torch

from ..format.forms import no_state, to_pickle, to_tensor
from ..format.layout import Layout, merge_copies, tensor_parallel_suffix
from ..format.state import ALL_KEYS, ExtraStateError, FP8State, slot_counts
from . import fp8_tensors
from .checkpoint import REMOVED, Checkpoint, CommandError, edited, examples, is_extra_state, leaves
from .report import other_ranks, tensor_parallel_size
from .states import Saved, read_state, values_in
from .tensors import LazyTensor, as_lazy, first_chunk_is_fp8, joined_in_fp8


class Rewriter:
    """Edits the content of a checkpoint in memory, and notes what the user should hear of it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        # For each sentence: the names that go in place of its {}.
        self.notes: dict[str, list[str]] = defaultdict(list)

    def sentences(self) -> list[str]:
        return [s.format(f"{len(names)} ({examples(names)})") for s, names in self.notes.items()]

    def _values(self) -> dict[str, object]:
        return values_in(self.checkpoint.content)

    def _apply(self, changes: dict[str, object], cut_suffix: str = "") -> None:
        self.checkpoint.content = edited(self.checkpoint.content, changes, cut_suffix)

    def _error(self, text: str) -> CommandError:
        return CommandError(f"{self.checkpoint.path} {text}")

    def _read(self, key: str, value: object) -> Saved:
        if (saved := read_state(key, value)).error:
            raise self._error(
                f"has state that cannot be converted, in {key}: {saved.error.rstrip('.')}. To keep"
                " only the weights, pass --state drop."
            )
        return saved

    def drop_state(self) -> None:
        states = {key: value for key, value in self._values().items() if is_extra_state(key)}
        changes = {}
        for key, value in states.items():
            if read_state(key, value).format == "foreign":
                self.notes["Entries kept, as they are not Transformer Engine's: {}."].append(key)
            else:
                self.notes["Entries of FP8 state dropped: {}."].append(key)
                changes[key] = REMOVED
        self._apply(changes)

    def choose_ranks(self, rank: int | None, tp_rank: int | None) -> None:
        """Leave one value under each key, with no suffix."""
        values = self._values()
        layout = Layout.read(values)
        changes: dict[str, object] = {}
        suffix = self._choose_shard(layout, tp_rank)
        for key, found in layout.shards.items():
            if suffix not in found:
                raise self._error(f"lacks {key}{suffix}: its shards are {', '.join(found)}.")
            changes.update({key + other: REMOVED for other in found if other != suffix})
        if rank is not None and layout.world_size and not 0 <= rank < layout.world_size:
            raise self._error(f"has ranks 0 to {layout.world_size - 1}, and no --rank {rank}.")
        for key, copies in layout.copies.items():
            if key not in changes:
                changes[key] = self._one_copy(key, values, layout, rank)
            changes.update(dict.fromkeys(copies.values(), REMOVED))
        self._apply(changes, suffix)

    def _choose_shard(self, layout: Layout, tp_rank: int | None) -> str:
        if not layout.shards:
            if tp_rank is not None:
                raise self._error("has no tensor-parallel shards: leave out --tp-rank.")
            return ""
        key, found = next(iter(layout.shards.items()))
        size = tensor_parallel_size(found)
        if tp_rank is None:
            raise self._error(
                f"holds {key} in {size} tensor-parallel shards, and does not record how they join."
                f" Convert each by itself, with --tp-rank 0 to {size - 1}."
            )
        self.notes[f"Keys that hold only tensor-parallel shard {tp_rank}: {{}}."] += layout.shards
        return tensor_parallel_suffix(tp_rank, size)

    def _one_copy(
        self, key: str, values: dict[str, object], layout: Layout, rank: int | None
    ) -> object:
        copies = layout.copies[key]
        if rank is not None:
            self.notes[f"Keys that hold only the value of rank {rank}: {{}}."].append(key)
            return values[copies.get(rank, key)]
        if not is_extra_state(key):
            raise self._error(
                f"holds another {key} for each of several ranks, as under expert parallelism."
                " Convert each rank by itself, with --rank N."
            )
        saved = [self._read(source, values[source]) for source in (*copies.values(), key)]
        try:
            merged, differed = merge_copies([copy.state for copy in saved], layout)
        except ExtraStateError as error:
            raise self._error(f"needs --rank N for {key}: {error}") from error
        if merged is None:
            return values[key]
        if differed and layout.has_every_rank and _differ_only_in_waiting_amaxes(saved):
            self.notes[
                "States whose ranks differed only in amaxes that await a reduction: {}. They now"
                " hold its result, which loses nothing."
            ].append(key)
        elif differed:
            # So that a load warns too.
            merged.per_rank = False
            self.notes[
                "States that differed between ranks: {}. They now hold the largest amaxes and the"
                " smallest scales, so a resume is not exact. --rank N keeps one rank's own."
            ].append(key)
        return to_tensor(merged)

    def rewrite_state(self, for_stock: bool) -> None:
        values, changes = self._values(), {}
        layout = Layout.read(values)
        for key in filter(is_extra_state, values):
            saved = self._read(key, values[key])
            fields = saved.value[1] if isinstance(saved.value, (tuple, list)) else saved.value
            if saved.format == "foreign" or (isinstance(fields, dict) and fields.keys() - ALL_KEYS):
                self.notes["Entries left as they are, as other code has written them: {}."] += [key]
            elif saved.state is None:
                changes[key] = values[key] if saved.value is None else no_state()
            else:
                is_only_copy = "@rank" not in key and key not in layout.copies
                if is_only_copy and saved.state.module is None:
                    self._note_stocks_ranks(key, saved.state)
                changes[key] = self._for_stock(key, saved) if for_stock else to_tensor(saved.state)
                form = "stock's form" if for_stock else "the tensor form"
                self.notes[f"States written in {form}: {{}}."].append(key)
        self._apply(changes)

    def _note_stocks_ranks(self, key: str, state: FP8State) -> None:
        """A load takes stock's state to be from a job like its own, but our forms give a number."""
        lost, _ = other_ranks(state, self.checkpoint)
        state.world_size = max(state.world_size, self.checkpoint.ranks)
        if lost:
            self.notes[
                "States that may have differed between ranks, of which stock kept one: {}."
            ].append(key)

    def _for_stock(self, key: str, saved: Saved) -> torch.Tensor:
        state = saved.state
        assert state is not None
        is_plain = state.recipe["name"] == "DelayedScaling" and state.missed_updates == (0, 0)
        if saved.format == "pickle" and state.missed_updates == (0, 0):
            # It holds the recipe itself, with any functions.
            return torch.as_tensor(saved.value, dtype=torch.uint8)
        if not is_plain or state.discarded or state.frozen:
            self.notes[
                "States that stock does not resume exactly, as they are of idle modules or of"
                " another recipe than DelayedScaling: {}."
            ].append(key)
        # A module has three forward and two backward slots for each product. Operations do not.
        slots = slot_counts(state.tensors)
        count = slots.get("fwd", 0) // 3
        is_module = slots == {"fwd": 3 * count, "bwd": 2 * count}
        is_operation = state.module.startswith("ops.") if state.module else not is_module
        return to_pickle(state, None if is_operation else count)

    def rewrite_weights(self, keep_fp8: bool, why: str) -> None:
        """Make each FP8 weight one tensor, which is a plain one unless it can be kept."""
        changes: dict[str, object] = {}
        for key, value in self._values().items():
            try:
                if isinstance(value, LazyTensor):
                    if not (self.checkpoint.kind == "DCP" and first_chunk_is_fp8(value)):
                        continue
                    if keep_fp8 and (joined := joined_in_fp8(value)):
                        changes[key] = joined
                        continue
                    # Refuse it before hours have gone into the rest.
                    as_lazy(key, value.filled_chunks()[0].read())
                elif keep_fp8 or not _holds_fp8(value):
                    continue
                else:
                    changes[key] = as_lazy(f"{key} in {self.checkpoint.path}", value)
            except fp8_tensors.Unsupported as error:
                raise CommandError(f"{key} in {self.checkpoint.path} {error}") from error
            self.notes[f"FP8 weights dequantized: {{}}.{why}"].append(key)
        self._apply(changes)


def _holds_fp8(value: object) -> bool:
    """Whether a value is an FP8 weight, or a tensor around one, such as a DTensor."""
    inside = leaves([value], lambda _, part: fp8_tensors.is_quantized(part))
    return any(fp8_tensors.is_quantized(part) for _, part in inside)


def _differ_only_in_waiting_amaxes(saved: list[Saved]) -> bool:
    """The next update takes their maximum over all ranks, as a merge does."""
    settled = set()
    for copy in saved:
        if copy.state is None or not copy.state.recipe.get("reduce_amax"):
            return False
        tensors = {k: t[1:] if t.dim() == 2 else t for k, t in copy.state.tensors.items()}
        settled.add(Saved("", state=dataclasses.replace(copy.state, tensors=tensors)).fingerprint())
    return len(settled) == 1
