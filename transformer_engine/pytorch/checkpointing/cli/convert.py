"""`convert`: write a checkpoint anew, so that the destination is whole or absent."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..format.unpickling import Record
from .checkpoint import (
    Checkpoint,
    CommandError,
    Keys,
    LazyObject,
    edited,
    examples,
    is_extra_state,
    leaves,
    name_of,
    part_under,
)
from .consolidating import merge_lightning_file, restore_keys
from .dcp_folders import write_dcp
from .fp8_tensors import Unsupported
from .other_files import TORCH_SUFFIXES, carry_over
from .readers import open_checkpoint
from .rewriting import Rewriter
from .safetensors_files import can_hold, write_safetensors
from .tensors import LazyTensor, as_lazy, is_tensor
from .torch_files import Progress, write_torch_file

STATES = ("present", "stock", "drop")
FORMATS = ("torch", "safetensors", "pretrained", "dcp")
# PEFT and Diffusers look for their weights under these names, and Transformers under "model".
_MODEL_NAMES = ("adapter_model", "diffusion_pytorch_model")
_RECAST = " A load casts them again, which may round them."
_STRING_KEYS = "Dicts with keys that may have been integers, which DCP saves as strings: {}."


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
    notes = _select(checkpoint, options.only)
    rewriter = Rewriter(checkpoint)
    if kind == "pretrained":
        _check_weights_at_top(checkpoint, options.only)
    if kind == "torch" and checkpoint.kind == "DCP":
        if names := restore_keys(checkpoint.content):
            rewriter.notes[_STRING_KEYS] += names
        if options.only is None:
            notes += merge_lightning_file(checkpoint)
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
    metadata = _metadata(checkpoint, kind)
    if lost := sorted(checkpoint.metadata.keys() - metadata.keys()):
        notes.append(f"Left out of the source's safetensors metadata: {', '.join(lost)}.")
    with _staged(options.destination) as target:
        if kind == "torch":
            write_torch_file(checkpoint.content, str(target), progress)
        elif kind == "safetensors":
            write_safetensors(_plain_tensors(rewriter), metadata, target, progress)
        elif kind == "dcp":
            # A trainer looks for the weights in the subfolder where it put them.
            folder = target / checkpoint.path.relative_to(options.source)
            folder.mkdir(parents=True)
            write_dcp(checkpoint.content, folder, progress, keep_fp8=keeps_state)
        else:
            target.mkdir()
            name = next(filter(checkpoint.files[0].name.startswith, _MODEL_NAMES), "model")
            file = target / f"{name}.safetensors"
            write_safetensors(_plain_tensors(rewriter), metadata, file, progress)
        notes += carry_over(options.source, checkpoint, target, kind, keeps_state)
    notes = [*checkpoint.doubts, *rewriter.sentences(), *notes, *_advice(options, checkpoint, kind)]
    return [f"Wrote {options.destination}.", *notes]


def _check_destination(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        raise CommandError(f"{destination} exists already: name a new destination.")
    if not destination.parent.is_dir():
        raise CommandError(f"{destination.parent} is no folder: create it first.")
    # Path.resolve raises an error for links that lead in a circle.
    if destination.resolve().is_relative_to(os.path.realpath(source)):
        raise CommandError(f"{destination} is inside the source: name a place outside {source}.")


def _format(options: Options, checkpoint: Checkpoint) -> str:
    if options.format:
        kind = options.format
    elif options.destination.suffix in TORCH_SUFFIXES:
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


def _select(checkpoint: Checkpoint, prefix: str | None) -> list[str]:
    """Keep what is under the prefix. Returns a sentence on the rest."""
    if prefix is None and not checkpoint.models:
        return []
    names = _first_names(checkpoint.content)
    if prefix is None:
        raise CommandError(
            f"{checkpoint.path} holds several models: choose one with --only, from {names}."
        )
    part = part_under(checkpoint.content, prefix := prefix.removesuffix("."))
    if not isinstance(part, (dict, Record)) or is_tensor(part):
        raise CommandError(
            f"{checkpoint.path} has no dict under --only {prefix}: its keys start with {names}."
        )
    for name, model in checkpoint.models.items():
        if f"{prefix}.".startswith(f"{name}."):
            checkpoint.files, checkpoint.metadata = model.files, model.metadata
    rest = _names_outside(checkpoint.content, prefix)
    checkpoint.content = part
    return [f"Left out by --only: {', '.join(rest)}."] if rest else []


def _names_outside(content: object, prefix: str) -> list[str]:
    """Each is cut after its first part that is not the prefix's."""
    wanted, names = prefix.split("."), []
    for keys, _ in leaves(content, lambda _, value: is_tensor(value)):
        parts = name_of(keys).split(".")
        if differing := [n for n, pair in enumerate(zip(parts, wanted)) if pair[0] != pair[1]]:
            names.append(".".join(parts[: differing[0] + 1]))
    return list(dict.fromkeys(names))


def _check_weights_at_top(checkpoint: Checkpoint, prefix: str | None) -> None:
    """from_pretrained would find none under their names, and initialise the model at random."""
    dicts: dict[Keys, list[str]] = collections.defaultdict(list)
    found = leaves(checkpoint.content, lambda key, value: is_extra_state(key) or is_tensor(value))
    for keys, value in found:
        if is_tensor(value):
            dicts[keys[:-1]].append(name_of(keys[-1:]))

    def likelihood(keys: Keys) -> tuple[bool, bool, int, bool]:
        has_usual_name = name_of(keys[-1:]) in ("state_dict", "model", "module")
        is_optimizers = "state" in keys[-2:-1]
        return not is_optimizers, has_usual_name, len(dicts[keys]), bool(keys)

    if not (keys := max(dicts, key=likelihood, default=())):
        return
    only = name_of((prefix.removesuffix("."), *keys) if prefix else keys)
    advice = f"pass --only {only}"
    first, *others = {name.partition(".")[0] for name in dicts[keys]}
    if not others and first not in dicts[keys]:
        advice += f", or --only {only}.{first} if a wrapper holds the model as {first}"
    raise CommandError(
        f"{checkpoint.path} has its weights in a nested dict, where from_pretrained would not find"
        f" them: {advice}."
    )


def _metadata(checkpoint: Checkpoint, kind: str) -> dict[str, str]:
    """What the source's safetensors files agree on, if the destination can hold it."""
    pairs = checkpoint.metadata.items() if kind in ("safetensors", "pretrained") else ()
    return {key: min(values) for key, values in pairs if len(values) == 1}


def _first_names(content: object) -> str:
    names = [name_of(keys) for keys, _ in leaves(content, lambda key, value: True)]
    return examples(list(dict.fromkeys(name.partition(".")[0] for name in names)))


def _read_objects(checkpoint: Checkpoint) -> None:
    objects = {
        name_of(keys): value.read()
        for keys, value in leaves(checkpoint.content)
        if isinstance(value, LazyObject)
    }
    checkpoint.content = edited(checkpoint.content, objects)


def _plain_tensors(rewriter: Rewriter) -> dict[str, LazyTensor]:
    """What safetensors can hold."""
    tensors, path = {}, rewriter.checkpoint.path
    found = leaves(rewriter.checkpoint.content, lambda _, value: is_tensor(value))
    for keys, value in found:
        key = name_of(keys)
        if not is_tensor(value):
            rewriter.notes["Values left out, as safetensors holds only tensors: {}."].append(key)
            continue
        if key in tensors:
            raise CommandError(f"{path} has two values named {key}: choose one with --only.")
        try:
            tensors[key] = as_lazy(f"{key} in {path}", value)
        except Unsupported as error:
            raise CommandError(f"{key} in {path} {error}") from error
        if not can_hold(dtype := tensors[key].dtype):
            raise CommandError(
                f"{key} in {path} is {dtype}, which safetensors cannot hold: name a destination"
                " that ends in .pt, or leave it out with --only."
            )
    if not tensors:
        raise CommandError(f"{path} has no tensors there, and safetensors holds nothing else.")
    return tensors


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
            for file in filter(Path.is_file, [target, *target.rglob("*")]):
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
