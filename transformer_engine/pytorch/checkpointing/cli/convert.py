"""`convert`: write a checkpoint anew, so that the destination is whole or absent."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..unpickling import Record
from .checkpoint import (
    Checkpoint,
    CommandError,
    LazyObject,
    edited,
    examples,
    leaves,
    name_of,
    part_under,
)
from .dcp_folders import write_dcp
from .fp8_tensors import Unsupported
from .readers import open_checkpoint
from .rewriting import Rewriter
from .safetensors_files import write_safetensors
from .tensors import LazyTensor, as_lazy, is_tensor
from .torch_files import Progress, write_torch_file

STATES = ("present", "stock", "drop")
FORMATS = ("torch", "safetensors", "pretrained", "dcp")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_RECAST = " A load casts them again, which may round them."


@dataclasses.dataclass
class Options:
    source: Path
    destination: Path
    state: str
    format: str | None
    only: str | None
    rank: int | None
    tp_rank: int | None
    quiet: bool


def convert(options: Options) -> list[str]:
    """Returns sentences on what was done."""
    _check_destination(options.source, options.destination)
    checkpoint = open_checkpoint(options.source)
    kind = _format(options, checkpoint)
    _select(checkpoint, options.only)
    rewriter = Rewriter(checkpoint)
    keeps_state = options.state != "drop"
    if not keeps_state:
        rewriter.drop_state()
    # Only our DCP load knows the keys that name ranks.
    if kind != "dcp" or options.state == "stock" or (options.rank, options.tp_rank) != (None, None):
        rewriter.choose_ranks(options.rank, options.tp_rank)
    if keeps_state:
        rewriter.rewrite_state(for_stock=options.state == "stock")
    if kind == "torch" and checkpoint.kind == "DCP":
        _read_objects(checkpoint)
    if kind != "dcp" or not keeps_state:
        rewriter.rewrite_weights(keeps_state and kind == "torch", _RECAST if keeps_state else "")

    progress: Progress = (lambda sizes: range(len(sizes))) if options.quiet else _show_progress
    with _staged(options.destination) as target:
        if kind == "torch":
            write_torch_file(checkpoint.content, str(target), progress)
        elif kind == "safetensors":
            write_safetensors(_plain_tensors(rewriter), target, progress)
        else:
            target.mkdir()
            _copy_other_files(checkpoint, target, keeps_state)
            if kind == "dcp":
                write_dcp(checkpoint.content, target, progress, keep_fp8=keeps_state)
            else:
                name = checkpoint.files[0].name
                name = name if name == "adapter_model.safetensors" else "model.safetensors"
                write_safetensors(_plain_tensors(rewriter), target / name, progress)
    notes = [*checkpoint.doubts, *rewriter.sentences(), *_advice(options, checkpoint, kind)]
    return [f"Wrote {options.destination}.", *notes]


def _check_destination(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        raise CommandError(f"{destination} exists already: name a new destination.")
    if not destination.parent.is_dir():
        raise CommandError(f"{destination.parent} is no folder: create it first.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise CommandError(f"{destination} is inside the source: name a place outside {source}.")


def _format(options: Options, checkpoint: Checkpoint) -> str:
    if options.format:
        kind = options.format
    elif options.destination.suffix in _TORCH_SUFFIXES:
        kind = "torch"
    elif options.destination.suffix == ".safetensors":
        kind = "safetensors"
    elif checkpoint.path.is_dir():
        kind = "dcp" if checkpoint.kind == "DCP" else "pretrained"
    else:
        kind = "torch" if checkpoint.kind == "torch.save" else "safetensors"
    if kind == "dcp" and checkpoint.kind != "DCP":
        raise CommandError(f"{options.source} is no DCP folder, so choose another --format.")
    if kind == "dcp" and checkpoint.from_megatron:
        raise CommandError(
            f"{options.source} is Megatron-Core's, which stock and the fork both load as it is. To"
            " get its tensors, name a destination that ends in .pt or .safetensors."
        )
    return kind


def _select(checkpoint: Checkpoint, prefix: str | None) -> None:
    if prefix is None and not checkpoint.models:
        return
    names = _first_names(checkpoint.content)
    if prefix is None:
        raise CommandError(
            f"{checkpoint.path} holds several models: choose one with --only, from {names}."
        )
    part = part_under(checkpoint.content, prefix.removesuffix("."))
    if not isinstance(part, (dict, Record)) or is_tensor(part):
        raise CommandError(
            f"{checkpoint.path} has no dict under --only {prefix}: its keys start with {names}."
        )
    checkpoint.content = part


def _first_names(content: object) -> str:
    names = [name_of(keys) for keys, _ in leaves(content, lambda key, value: True)]
    return examples(list(dict.fromkeys(name.partition(".")[0] for name in names)))


def _read_objects(checkpoint: Checkpoint) -> None:
    """Also restore the numbers of an optimizer's parameters, which DCP has turned into strings.

    An optimizer would take their moments for those of no parameter, and start anew.
    """
    objects = {
        name_of(keys): value.read()
        for keys, value in leaves(checkpoint.content)
        if isinstance(value, LazyObject)
    }
    checkpoint.content = edited(checkpoint.content, objects)

    def is_optimizer(_: object, value: object) -> bool:
        return isinstance(value, dict) and value.keys() >= {"state", "param_groups"}

    for _, value in leaves([checkpoint.content], is_optimizer):
        if is_optimizer(None, value) and isinstance(value, dict):
            groups = leaves(value["param_groups"])
            numbers = {str(n): n for keys, n in groups if keys[1:2] == ("params",)}
            value["state"] = {numbers.get(key, key): item for key, item in value["state"].items()}


def _plain_tensors(rewriter: Rewriter) -> dict[str, LazyTensor]:
    """What safetensors can hold."""
    tensors, path = {}, rewriter.checkpoint.path
    found = leaves(rewriter.checkpoint.content, lambda _, value: is_tensor(value))
    for keys, value in found:
        key = name_of(keys)
        if key in tensors:
            raise CommandError(f"{path} has two values named {key}: choose one with --only.")
        if not is_tensor(value):
            rewriter.notes["Values left out, as safetensors holds only tensors: {}."].append(key)
            continue
        try:
            tensors[key] = as_lazy(f"{key} in {path}", value)
        except Unsupported as error:
            raise CommandError(f"{key} in {path} {error}") from error
    if not tensors:
        raise CommandError(f"{path} has no tensors there, and safetensors holds nothing else.")
    return tensors


def _copy_other_files(checkpoint: Checkpoint, target: Path, is_for_resuming: bool) -> None:
    """A model's config and tokenizer, and a trainer's optimizer, stand beside its weights."""
    for file in checkpoint.path.iterdir() if checkpoint.path.is_dir() else ():
        is_left_out = not is_for_resuming and file.suffix in _TORCH_SUFFIXES
        if file.is_file() and file not in checkpoint.files and not is_left_out:
            shutil.copyfile(file, target / file.name)


def _advice(options: Options, checkpoint: Checkpoint, kind: str) -> list[str]:
    advice = []
    if options.state == "stock":
        advice.append("Stock reads its form only with NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1.")
        if kind == "dcp":
            advice.append(
                "Stock's dcp.load refuses an entry whose size is not that of the model's own. Give"
                " it buffers of the saved sizes, or convert to a file."
            )
    if kind == "torch" and (classes := _unsafe_globals(options.destination)):
        advice.append(
            f"weights_only=True refuses other objects in it ({examples(classes)}): allow them with"
            " torch.serialization.safe_globals, or leave them out with --only."
        )
    if checkpoint.from_megatron:
        advice.append(
            "The keys are Megatron-Core's, in which a tensor may hold several layers. What it keeps"
            " in common.pt, such as the step, is left out."
        )
    if kind == "pretrained" and not any(options.destination.glob("*config.json")):
        advice.append("from_pretrained also needs the model's config.json in that folder.")
    return advice


def _unsafe_globals(file: Path) -> list[str]:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except pickle.UnpicklingError as error:
        return [str(error)]
    # Importing Transformer Engine allows the classes of its weights.
    return sorted(name for name in names if not name.startswith("transformer_engine"))


@contextlib.contextmanager
def _staged(destination: Path) -> Iterator[Path]:
    """A place to write to, which becomes the destination once all of it is on the disk."""
    try:
        with tempfile.TemporaryDirectory(prefix=".te-checkpoint-", dir=destination.parent) as stage:
            yield (target := Path(stage, destination.name))
            for file in target.iterdir() if target.is_dir() else [target]:
                with file.open("rb") as stream:
                    os.fsync(stream.fileno())
            if os.path.lexists(destination):
                raise CommandError(f"{destination} has appeared meanwhile: name a new destination.")
            target.rename(destination)
    # The libraries' writers report a full disk as a RuntimeError.
    except (OSError, RuntimeError) as error:
        raise CommandError(
            f"{destination} was not written: {error}. Check the free space and the permissions."
        ) from error


def _show_progress(sizes: Sequence[int]) -> Iterator[int]:
    """One line that a terminal redraws. A log gets a line for each tenth."""
    total, is_terminal = sum(sizes), sys.stderr.isatty()

    def show(done: int) -> None:
        text = f"{100 * done // total if total else 100:3}% of {total / 1e6:,.1f} MB"
        print(text, end="\r" if is_terminal and done < total else "\n", file=sys.stderr, flush=True)

    def steps() -> Iterator[int]:
        done, parts = 0, 100 if is_terminal else 10
        for position, size in enumerate(sizes):
            yield position
            done += size
            if size and parts * done // total > parts * (done - size) // total:
                show(done)

    show(0)
    return steps()
