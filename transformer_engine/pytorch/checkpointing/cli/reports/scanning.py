"""Read every byte of a checkpoint's tensors once: compare the checksums, and look for NaNs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator

import torch

from ...format.unpickling import Record
from ..content import fp8_tensors
from ..content.stored import Source, Storage, as_stored, unwrapped
from ..content.tensors import Chunk, LazyTensor, as_lazy, reading
from ..content.tree import LazyObject, leaves, name_of
from ..errors import DamageError
from ..progress import Task
from .finite import Counts, count_non_finite, may_be_non_finite


@dataclasses.dataclass
class Scan:
    """What was found in a tensor, or in one chunk of it."""

    name: str
    # How many dimensions and values the whole tensor has.
    dimensions: int = 0
    size: int = 0
    counts: Counts = dataclasses.field(default_factory=Counts)
    damage: str | None = None
    has_checksum: bool = True
    # Whether its format is one whose values cannot be read here.
    is_opaque: bool = False


@dataclasses.dataclass
class _Piece:
    """A plain tensor or an FP8 weight, or bytes that only have a checksum to compare."""

    name: str
    tensor: LazyTensor | None
    # Its bytes, and the dtype in which they could hold a NaN.
    sources: list[tuple[Source, torch.dtype]]
    is_opaque: bool = False


def scan_tasks(values: Iterable[tuple[str, object]]) -> list[Task[list[Scan]]]:
    """The work of reading all of these values, which are given with their names."""
    tasks: list[Task[list[Scan]]] = []
    pieces: list[_Piece] = []
    for name, value in values:
        if isinstance(value, LazyTensor):
            for chunk in value.chunks:
                run = functools.partial(_scan_chunk, name, value, chunk)
                tasks.append(Task(run, value.part(chunk).nbytes))
        elif isinstance(value, LazyObject):
            tasks.append(Task(functools.partial(_scan_object, name, value), 0))
        else:
            pieces += _pieces_in(name, value)
    for group in _by_source(pieces):
        nbytes = sum(source.nbytes for source, _ in group[0].sources)
        tasks.append(Task(functools.partial(_scan_pieces, group), nbytes))
    return tasks


def _scan_chunk(name: str, tensor: LazyTensor, chunk: Chunk) -> list[Scan]:
    try:
        pieces = list(_pieces_in(name, chunk.read()))
    except DamageError as error:
        return [Scan(name, damage=str(error))]
    saved = pieces[0].tensor if len(pieces) == 1 else None
    if saved and math.prod(saved.shape) != math.prod(chunk.shape):
        return [Scan(name, damage="a chunk has another shape than the metadata gives.")]
    scans = [scan for piece in pieces for scan in _scan_pieces([piece])]
    for scan in scans:
        scan.dimensions = len(tensor.shape)
    return scans


def _scan_object(name: str, value: LazyObject) -> list[Scan]:
    try:
        pieces = list(_pieces_in(name, value.read()))
    except DamageError as error:
        return [Scan(name, damage=str(error))]
    return [scan for group in _by_source(pieces) for scan in _scan_pieces(group)]


def _pieces_in(name: str, value: object) -> Iterator[_Piece]:
    """The tensors in a value. One whose format is unknown is taken as the tensors inside it."""
    is_opaque = fp8_tensors.is_quantized(value) and not _sources(value)
    for keys, part in leaves([value], lambda _, part: bool(_sources(part))):
        if sources := _sources(part):
            tensor = None if isinstance(part, Storage) else as_lazy(name, part)
            # The parts of a tensor subclass have no names that a user would know.
            inner_name = name if isinstance(value, Record) else name_of((name, *keys[1:]))
            yield _Piece(inner_name, tensor, sources, is_opaque)


def _sources(value: object) -> list[tuple[Source, torch.dtype]]:
    """The bytes of a plain tensor, of an FP8 weight or of a bare storage. Others have none."""
    if isinstance(value, Storage):
        return [(value.source, torch.uint8)]
    try:
        if stored := as_stored(value):
            return [(stored.source, stored.dtype)]
        record = unwrapped(value)
        if not isinstance(record, Record) or not fp8_tensors.is_quantized(record):
            return []
        weight = fp8_tensors.parse(record)
    except fp8_tensors.Unsupported:
        return []
    sources = []
    # A weight may hold a transposed copy and a quantizer too, which have checksums of their own.
    for _, part in leaves(record, lambda _, part: as_stored(part) is not None):
        if stored := as_stored(part):
            dtype = stored.dtype
            if part is weight.data:
                dtype = weight.fp8_dtype
            elif part is weight.scales and dtype == torch.uint8:
                dtype = torch.float8_e8m0fnu
            sources.append((stored.source, dtype))
    return sources


def _by_source(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Tensors that are views of one buffer go together, so that the buffer is read once."""
    groups: dict[object, list[_Piece]] = {}
    for piece in pieces:
        groups.setdefault(tuple(piece.sources), []).append(piece)
    return list(groups.values())


def _scan_pieces(pieces: list[_Piece]) -> list[Scan]:
    """Scan pieces that all have the same sources."""
    scans = [Scan(piece.name, is_opaque=piece.is_opaque) for piece in pieces]
    sources = pieces[0].sources
    try:
        # Every source is read, whatever the earlier ones held.
        suspects = [_read_through(pieces[0].name, source, dtype) for source, dtype in sources]
        has_checksum = all(_has_checksum(source) for source, _ in sources)
        for scan, piece in zip(scans, pieces):
            scan.has_checksum = has_checksum
            if piece.tensor is None:
                continue
            scan.dimensions = len(piece.tensor.shape)
            scan.size = math.prod(piece.tensor.shape)
            # A buffer may have padding outside its tensors, whose values do not count.
            if any(suspects):
                scan.counts = count_non_finite(piece.tensor)
    except DamageError as error:
        for scan in scans:
            scan.damage = str(error)
    return scans


def _read_through(name: str, source: Source, dtype: torch.dtype) -> bool:
    """Read all of a source, which compares its checksum. Returns whether it may hold a NaN."""
    place = source.file_range()
    is_suspect = False
    with reading(name):
        blocks = place.blocks() if place else [source.read()]
        for block in blocks:
            is_suspect = is_suspect or may_be_non_finite(block, dtype)
    return is_suspect


def _has_checksum(source: Source) -> bool:
    place = source.file_range()
    # The checksum of no bytes is 0, and that of a single number may be.
    return place is None or place.checksum is not None or source.nbytes <= 4
