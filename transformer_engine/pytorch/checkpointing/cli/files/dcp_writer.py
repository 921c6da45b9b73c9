"""Write a DCP folder, chunk by chunk as it was read.

DCP takes half as long to import as PyTorch does, so this module is imported only when it is needed.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import WriteItemType

from ..content.checkpoint import Checkpoint
from ..content.rank_items import packed_rank_items
from ..content.tensors import LazyTensor, as_lazy
from ..content.tree import LazyObject, leaves, name_of
from ..progress import Progress
from .torch_writer import write_torch_file


def write_dcp(checkpoint: Checkpoint, folder: Path, progress: Progress, keep_fp8: bool) -> None:
    """Write what came from a DCP folder. Without `keep_fp8`, weights are dequantized."""
    paths = dict(checkpoint.layout_notes)
    metadata = dcp.Metadata({}, planner_data=paths)
    items: dict[MetadataIndex, object] = {}
    sizes = []
    for keys, value in [*leaves(checkpoint.content), *packed_rank_items(checkpoint)]:
        key = name_of(keys)
        if isinstance(value, LazyObject):
            paths[key] = keys
            metadata.state_dict_metadata[key] = dcp.BytesStorageMetadata()
            items[MetadataIndex(key)] = value
            sizes.append(0)
        elif isinstance(value, (LazyTensor, torch.Tensor)):
            paths[key] = keys
            tensor = as_lazy(key, value)
            metadata.state_dict_metadata[key] = _described(tensor)
            for number, chunk in enumerate(tensor.chunks):
                part = tensor.part(chunk)
                index = MetadataIndex(key, torch.Size(chunk.offsets), number)
                items[index] = LazyObject(chunk.read) if keep_fp8 else part
                sizes.append(part.nbytes)

    # The writer keeps every tensor of a file until it closes the file, but streams bytes.
    plan = dcp.SavePlan([dcp.WriteItem(index, WriteItemType.BYTE_IO) for index in items])
    writer = dcp.FileSystemWriter(folder)
    writer.set_up_storage_writer(True)
    (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(plan)])
    steps = progress.over(sizes)
    results = writer.write_data(plan, _Planner(items, steps)).wait()
    writer.finish(metadata, [results])
    # This counts the last item as done.
    next(steps, None)


def _described(tensor: LazyTensor) -> dcp.TensorStorageMetadata:
    chunks = [
        dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.shape))
        for chunk in tensor.chunks
    ]
    properties = TensorProperties(dtype=tensor.dtype)
    return dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)


class _Planner(dcp.DefaultSavePlanner):
    """Gives the writer each item as the bytes that `torch.save` would make of it."""

    def __init__(self, items: Mapping[MetadataIndex, object], steps: Iterator[int]) -> None:
        super().__init__()
        self.items = items
        self.steps = steps

    def resolve_data(self, write_item: dcp.WriteItem) -> io.BytesIO:
        next(self.steps)
        data = io.BytesIO()
        write_torch_file(self.items[write_item.index], data, Progress(quiet=True))
        return data
