"""Tensor-parallel shards that have keys of their own, such as KEY@tp1of2: keep one, or join them.

Layout 2 has such keys for every split layer, and layout 3 only for layers of other libraries. The
keys do not record how a layer was split. The names of some of Transformer Engine's parameters
tell, and the user declares the rest with --join.
"""

from __future__ import annotations

import dataclasses
import enum
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from ...format.layout import (
    Layout,
    group_size_in,
    tensor_parallel_suffix,
    term_suffix,
    without_suffix,
)
from ..errors import CommandError, DamageError
from .checkpoint import Checkpoint
from .fp8_chunks import is_stored_in_fp8
from .notes import Notes, examples
from .ranks import merged_state
from .tensors import Chunk, LazyTensor, as_bits, as_lazy, reading
from .tree import REMOVED, is_extra_state


class Split(enum.Enum):
    """How a layer was split. The values are what --join takes."""

    # Each rank has some rows of the weight, and that part of the bias.
    COLUMN = "column"
    # Each rank has some columns of the weight, and all of the bias.
    ROW = "row"
    # As COLUMN, but each rank has its part of the gate and then its part of the linear half.
    GATED = "gated"
    # As COLUMN, but each rank has its queries, then its keys, then its values.
    QKV = "qkv"
    # Every rank has all of it.
    COPIES = "copies"


# Each is the name of a layer or parameter, in which * stands for anything, and its split.
JoinRules = Sequence[tuple[str, Split]]

_NORM = re.compile(r"(^|\.)layer_norm_(weight|bias)(\.|$)")
_FC1 = re.compile(r"(^|\.)fc1_(weight|bias)(?=\.|$)")
_FUSED_QKV = re.compile(r"(^|\.)(layernorm_)?qkv\.(weight|bias)(?=\.|$)")
_BIAS = re.compile(r"bias(?=\d*(\.|$))")
_KNOWN_SPLITS = (
    ("fc2_weight", Split.ROW),
    ("fc2_bias", Split.ROW),
    ("self_attention.proj", Split.ROW),
    ("inter_attention.proj", Split.ROW),
    ("inter_attention.*query*", Split.COLUMN),
    ("core_attention.softmax_offset", Split.COLUMN),
    *(
        (f"*{module}.{part}_{parameter}", Split.COLUMN)
        for module in ("qkv", "key_value")
        for part in ("query", "key", "value")
        for parameter in ("weight", "bias")
    ),
)


def tensor_parallel_sizes(layout: Layout) -> list[int]:
    """The sizes of the groups whose shards have keys of their own."""
    return sorted({group_size_in(suffix) for stored in layout.shards.values() for suffix in stored})


def keys_that_lack_shards(checkpoint: Checkpoint) -> list[str]:
    """The keys for which some ranks of the tensor-parallel group saved nothing."""
    values = checkpoint.values()
    layout = checkpoint.layout()
    stored_keys = {
        **_stored_keys(layout.shards, tensor_parallel_suffix),
        **_stored_keys(layout.terms, term_suffix),
    }
    return [key for key, names in stored_keys.items() if not values.keys() >= set(names)]


def _stored_keys(
    keys: Mapping[str, Mapping[str, str]], suffix_of: Callable[[int, int], str]
) -> dict[str, list[str]]:
    """For each key: where each rank's value should be. The plain key may stand for rank 0's."""
    result = {}
    for key, stored in keys.items():
        size = group_size_in(next(iter(stored)))
        suffixes = [suffix_of(rank, size) for rank in range(size)]
        result[key] = [stored.get(suffixes[0], key)]
        result[key] += [stored.get(suffix, key + suffix) for suffix in suffixes[1:]]
    return result


def _replace_shards(
    checkpoint: Checkpoint, stored_keys: Mapping[str, list[str]], wholes: Mapping[str, object]
) -> None:
    """Put one value in place of all shards of each key, where the first of them stood."""
    values = checkpoint.values()
    changes: dict[str, object] = {}
    suffixes = set()
    for key, names in stored_keys.items():
        present = [name for name in (key, *names) if name in values]
        changes.update(dict.fromkeys(present, REMOVED))
        changes[present[0]] = wholes[key]
        suffixes.add(without_suffix(present[0])[1])
    checkpoint.edit(changes)
    for suffix in suffixes - {""}:
        checkpoint.edit({}, cut_suffix=suffix)


def keep_shard(checkpoint: Checkpoint, tp_rank: int, notes: Notes) -> None:
    """Leave this tensor-parallel rank's shard under each key that has shards."""
    values = checkpoint.values()
    stored_keys = _stored_keys(checkpoint.layout().shards, tensor_parallel_suffix)
    if not stored_keys:
        raise CommandError(
            f"{checkpoint.path} has no tensor-parallel shards with keys of their own: leave out"
            " --tp-rank."
        )
    kept = {}
    for key, names in stored_keys.items():
        ranks = [rank for rank, name in enumerate(names) if name in values]
        if tp_rank not in ranks:
            raise CommandError(
                f"{checkpoint.path} lacks shard {tp_rank} of {key}: it has those of the"
                f" tensor-parallel ranks {', '.join(map(str, ranks))}."
            )
        kept[key] = values[names[tp_rank]]
        notes.add(f"Keys that hold only tensor-parallel shard {tp_rank}: {{}}.", key)
    _replace_shards(checkpoint, stored_keys, kept)


def join_shards(checkpoint: Checkpoint, rules: JoinRules, notes: Notes) -> None:
    """Leave a whole tensor, or a merged FP8 state, under each key that has shards."""
    stored_keys = _stored_keys(checkpoint.layout().shards, tensor_parallel_suffix)
    shards = _all_shards(checkpoint, stored_keys)
    joiner = _Joiner(checkpoint, shards, rules)
    joiner.check_rules()
    wholes = {}
    for key, copies in shards.items():
        if is_extra_state(key):
            every_rank = Layout(len(copies), {key: dict(enumerate(stored_keys[key]))})
            wholes[key] = merged_state(checkpoint, key, copies, every_rank, notes)
        else:
            wholes[key] = joiner.joined(key, notes)
    _replace_shards(checkpoint, stored_keys, wholes)


def sum_terms(checkpoint: Checkpoint, notes: Notes) -> None:
    """Leave the whole value of each bias of which every tensor-parallel rank adds its own term."""
    stored_keys = _stored_keys(checkpoint.layout().terms, term_suffix)
    sums = {}
    for key, values in _all_shards(checkpoint, stored_keys).items():
        with reading(key):
            terms = [as_lazy(f"{key} in {checkpoint.path}", value).load() for value in values]
        sums[key] = torch.stack(terms).sum(dim=0)
        notes.add("Biases summed over the tensor-parallel ranks: {}.", key)
    _replace_shards(checkpoint, stored_keys, sums)


def _all_shards(
    checkpoint: Checkpoint, stored_keys: Mapping[str, list[str]]
) -> dict[str, list[object]]:
    values = checkpoint.values()
    incomplete = [key for key, names in stored_keys.items() if not values.keys() >= set(names)]
    if incomplete:
        raise DamageError(
            f"{checkpoint.path} lacks some tensor-parallel shards of {examples(incomplete)}, so"
            " they cannot be joined. Convert those that it has, with --tp-rank N."
        )
    return {key: [values[name] for name in names] for key, names in stored_keys.items()}


def _matches(pattern: str, key: str) -> bool:
    """A pattern may be any run of a key's dotted parts, so it fits the layer's moments too."""
    return fnmatch.fnmatchcase(f".{key}.", f"*.{pattern}.*")


@dataclasses.dataclass
class _Joiner:
    checkpoint: Checkpoint
    # For each key: its shards, in the order of their ranks.
    shards: Mapping[str, list[object]]
    rules: JoinRules

    def check_rules(self) -> None:
        """Name all that is unknown at once, so that one more try is enough."""
        path = self.checkpoint.path
        keys = [key for key in self.shards if not is_extra_state(key)]
        unknown = [key for key in keys if self._split(key) is None]
        if not unknown:
            return
        # The layers of a stack are alike, and an optimizer's keys repeat the model's.
        kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", key) for key in unknown))
        size = len(self.shards[unknown[0]])
        advice = ""
        if any(map(_FUSED_QKV.search, unknown)):
            advice = " A fused QKV weight is column, or qkv with qkv_weight_interleaved=False."
        raise CommandError(
            f"{path} does not record how the {size} tensor-parallel shards of {len(unknown)} keys"
            f" join ({examples(kinds)}). Say how each layer was split, with --join LAYER=column,"
            f" row, gated, qkv or copies.{advice} Or convert each shard by itself, with --tp-rank 0"
            f" to {size - 1}."
        )

    def joined(self, key: str, notes: Notes) -> LazyTensor:
        """The whole tensor under a key."""
        shards = self._tensors(key)
        split = self._split(key)
        assert split is not None
        if split is Split.COPIES or (split is Split.ROW and len(shards[0].shape) < 2):
            if not self._are_copies(key):
                raise CommandError(
                    f"{self.checkpoint.path} holds another {key} for each tensor-parallel rank,"
                    " where all should be equal. Check --join, or keep one with --tp-rank N."
                )
            return shards[0]
        if len({shard.shape for shard in shards}) > 1 or not shards[0].shape:
            raise CommandError(f"{shards[0].name} cannot be joined, as its shards' shapes differ.")
        notes.add(f"Tensor-parallel shards joined as {split.value}: {{}}.", key)
        if is_stored_in_fp8(shards[0]):
            notes.add("FP8 weights dequantized, to join their shards: {}.", key)
        if split is Split.ROW:
            return _concatenated(shards, 1, [shards[0].shape[1]])
        return _concatenated(shards, 0, self._sections(key, split))

    def _tensors(self, key: str) -> list[LazyTensor]:
        name = f"{key} in {self.checkpoint.path}"
        with reading(name):
            return [as_lazy(name, value) for value in self.shards[key]]

    def _split(self, key: str) -> Split | None:
        if _NORM.search(key):
            return Split.COPIES
        for pattern, split in (*self.rules, *_KNOWN_SPLITS):
            if _matches(pattern, key):
                return split
        if _FC1.search(key):
            return self._split_of_fc1(key)
        weight_key = _BIAS.sub("weight", key)
        if weight_key in self.shards and len(self._tensors(weight_key)[0].shape) > 1:
            # A bias goes with its weight, whose split is unknown.
            return None if weight_key == key else self._split(weight_key)
        # A norm outside the split layers got a suffix only because it has the shape of a bias. The
        # keys of an optimizer may be numbers, though, and then a bias looks the same.
        has_name = "weight" in key or "bias" in key
        return Split.COPIES if has_name and self._are_copies(key) else None

    def _split_of_fc1(self, key: str) -> Split | None:
        """The first product of a gated MLP has twice as many outputs as the second has inputs."""
        fc2_key = _FC1.sub(r"\1fc2_weight", key)
        if fc2_key not in self.shards:
            return None
        ratio = self._tensors(key)[0].shape[0] / self._tensors(fc2_key)[0].shape[-1]
        return {1.0: Split.COLUMN, 2.0: Split.GATED}.get(ratio)

    def _sections(self, key: str, split: Split) -> list[int]:
        """The numbers of rows in the parts of a shard, each of which is joined by itself."""
        rows = self._tensors(key)[0].shape[0]
        sections = [rows]
        if split is Split.GATED:
            sections = [rows // 2] * 2
        elif split is Split.QKV:
            # The output projection has a column for each row of the queries.
            projection = _FUSED_QKV.sub(r"\1proj.weight", key)
            is_known = projection != key and projection in self.shards
            queries = self._tensors(projection)[0].shape[-1] if is_known else 0
            sections = [queries, *[(rows - queries) // 2] * 2]
        if sum(sections) != rows or min(sections) <= 0:
            raise CommandError(
                f"{key} in {self.checkpoint.path} does not fit --join {split.value}, which needs"
                " two halves for gated, and the attention's proj.weight beside it for qkv."
            )
        return sections

    def _are_copies(self, key: str) -> bool:
        first, *others = self._tensors(key)
        values = as_bits(first.load())
        return all(torch.equal(values, as_bits(other.load())) for other in others)


def _concatenated(shards: list[LazyTensor], dimension: int, sections: list[int]) -> LazyTensor:
    """Every shard's first section along a dimension, then every shard's second, and so on."""
    shape = shards[0].shape
    chunks = []
    position = 0
    for number, size in enumerate(sections):
        start = sum(sections[:number])
        for shard in shards:
            offsets = _replaced((0,) * len(shape), dimension, position)
            read = functools.partial(_read_section, shard, dimension, start, size)
            chunks.append(Chunk(offsets, _replaced(shape, dimension, size), read))
            position += size
    whole_shape = _replaced(shape, dimension, position)
    return LazyTensor(shards[0].name, shards[0].dtype, whole_shape, chunks)


def _replaced(sizes: tuple[int, ...], dimension: int, size: int) -> tuple[int, ...]:
    return (*sizes[:dimension], size, *sizes[dimension + 1 :])


def _read_section(shard: LazyTensor, dimension: int, start: int, size: int) -> torch.Tensor:
    return shard.load().narrow(dimension, start, size)
