"""`convert`: open a checkpoint, edit its content in memory, and write it anew."""

from __future__ import annotations

import dataclasses
import pickle
from pathlib import Path

import torch

from ..content.checkpoint import Checkpoint
from ..content.notes import Notes, examples
from ..content.ranks import keep_rank, merge_ranks, refuse_tensors_of_ranks
from ..content.selection import keep_only
from ..content.shards import join_shards, keep_shard, sum_terms
from ..content.tree import first_names
from ..errors import CommandError
from ..files.readers import open_checkpoint
from ..files.safetensors_files import write_safetensors
from ..files.torch_writer import write_torch_file
from ..locations import relative_path
from ..progress import Progress
from .consolidating import merge_lightning_file, read_objects, restore_keys
from .destination import check_destination, staged
from .export import Export
from .options import ConvertOptions
from .other_files import carry_over
from .plain_tensors import check_weights_at_top, plain_tensors
from .rewriting import drop_state, rewrite_state, rewrite_weights

# PEFT and Diffusers look for their weights under these names, and Transformers under "model".
_MODEL_NAMES = ("adapter_model", "diffusion_pytorch_model")
_RECAST = " A load casts them again, which may round them."
_LONE_SHARDS = "Keys that hold one shard only, as one rank of the group saved alone: {}."
_STRING_KEYS = "Dicts with keys that may have been integers, which DCP saves as strings: {}."


def convert(options: ConvertOptions, progress: Progress) -> list[str]:
    """Write the destination, and return sentences on what was done."""
    check_destination(options.source, options.destination)
    state = options.chosen_state()
    checkpoint = open_checkpoint(options.source)
    kind = options.chosen_format(checkpoint)
    conversion = _Conversion(options, checkpoint, kind, state, Export(options, checkpoint))
    conversion.select()
    conversion.rewrite()
    with staged(options.destination, progress) as target:
        conversion.write(target, progress)
        conversion.advise(target)
    return [
        f"Wrote {options.destination}.",
        *checkpoint.doubts,
        *conversion.notes.sentences(),
        *conversion.remarks,
    ]


@dataclasses.dataclass
class _Conversion:
    options: ConvertOptions
    checkpoint: Checkpoint
    # The destination's format, and what becomes of the FP8 state.
    kind: str
    state: str
    export: Export
    # What the user is told about keys, and after that about everything else.
    notes: Notes = dataclasses.field(default_factory=Notes)
    remarks: list[str] = dataclasses.field(default_factory=list)

    @property
    def keeps_state(self) -> bool:
        return self.state != "drop"

    def select(self) -> None:
        """Keep what --only asks for."""
        checkpoint = self.checkpoint
        if self.options.only is not None:
            if rest := keep_only(checkpoint, self.options.only):
                self.remarks.append(f"Left out by --only: {', '.join(rest)}.")
        elif checkpoint.models:
            raise CommandError(
                f"{checkpoint.path} holds several models: choose one with --only, from"
                f" {examples(first_names(checkpoint.content))}."
            )
        self.notes.add(_LONE_SHARDS, *checkpoint.layout().lone_shards)
        if self.kind == "pretrained":
            check_weights_at_top(checkpoint, self.options.only)

    def rewrite(self) -> None:
        """Make the content what the destination is to hold."""
        checkpoint = self.checkpoint
        # State that is not needed goes first, so that it cannot stand in the way.
        if not self.keeps_state and not self.options.quantize:
            drop_state(checkpoint, self.notes)
        if self._needs_plain_keys():
            self._resolve_ranks()
        if self.options.quantize:
            self.export.take_states(checkpoint)
            drop_state(checkpoint, self.notes)
        is_consolidation = self.kind == "torch" and checkpoint.kind == "DCP"
        if is_consolidation:
            self.notes.add(_STRING_KEYS, *restore_keys(checkpoint.content))
            if self.options.only is None:
                self.remarks += merge_lightning_file(checkpoint)
        if self.keeps_state:
            rewrite_state(checkpoint, self.state == "stock", self.notes)
        if is_consolidation:
            read_objects(checkpoint)
        if self.kind != "dcp" or not self.keeps_state:
            keep_fp8 = self.keeps_state and self.kind == "torch"
            rewrite_weights(checkpoint, keep_fp8, _RECAST if self.keeps_state else "", self.notes)

    def _needs_plain_keys(self) -> bool:
        """Only the fork's DCP load knows the keys that name ranks."""
        options = self.options
        is_asked_for = any(
            value is not None for value in (options.rank, options.tp_rank, options.join)
        )
        return is_asked_for or self.kind != "dcp" or self.state == "stock"

    def _resolve_ranks(self) -> None:
        checkpoint = self.checkpoint
        if self.options.rank is None:
            merge_ranks(checkpoint, self.notes)
            refuse_tensors_of_ranks(checkpoint)
        else:
            keep_rank(checkpoint, self.options.rank, self.notes)
        if self.options.tp_rank is None:
            join_shards(checkpoint, self.options.join or (), self.notes)
        else:
            keep_shard(checkpoint, self.options.tp_rank, self.notes)
        sum_terms(checkpoint, self.notes)

    def write(self, target: Path, progress: Progress) -> None:
        """Write the content, and the source's other files, to a local path."""
        checkpoint = self.checkpoint
        metadata = self._kept_metadata()
        if self.kind == "torch":
            write_torch_file(checkpoint.content, str(target), progress)
        elif self.kind == "dcp":
            # Importing DCP takes long, and nothing else needs it.
            from ..files.dcp_writer import write_dcp

            # A trainer looks for the weights in the subfolder where it put them.
            folder = target / relative_path(checkpoint.path, self.options.source)
            folder.mkdir(parents=True)
            write_dcp(checkpoint, folder, progress, keep_fp8=self.keeps_state)
        else:
            tensors = self.export.apply(plain_tensors(checkpoint, self.notes), self.notes)
            file = target
            if self.kind == "pretrained":
                target.mkdir()
                self.export.write_config(target, checkpoint)
                name = next(filter(checkpoint.files[0].name.startswith, _MODEL_NAMES), "model")
                file = target / f"{name}.safetensors"
            write_safetensors(tensors, metadata, file, progress)
        source = self.options.source
        self.remarks += carry_over(source, checkpoint, target, self.kind, self.keeps_state)

    def _kept_metadata(self) -> dict[str, str]:
        """What the source's safetensors files agree on, if the destination can hold it."""
        metadata = self.checkpoint.metadata
        kept = {}
        if self.kind in ("safetensors", "pretrained"):
            kept = {key: min(values) for key, values in metadata.items() if len(values) == 1}
        if lost := ", ".join(sorted(metadata.keys() - kept.keys())):
            self.remarks.append(f"Left out of the source's safetensors metadata: {lost}.")
        return kept

    def advise(self, target: Path) -> None:
        """Add what the user must know to load what was written."""
        if self.state == "stock":
            self.remarks.append(
                "Stock reads its form only with NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1."
            )
        if self.state == "stock" and self.kind == "dcp":
            self.remarks.append(
                "Stock's dcp.load refuses an entry whose size is not that of the model's own. Give"
                " it buffers of the saved sizes, or convert to a file."
            )
        if self.kind == "torch" and (classes := _unsafe_globals(target)):
            self.remarks.append(
                f"weights_only=True refuses other objects in it ({examples(classes)}): allow them"
                " with torch.serialization.safe_globals, or leave them out with --only."
            )
        if self.checkpoint.from_megatron:
            self.remarks.append(
                "The keys are Megatron-Core's, in which a tensor may hold several layers. What it"
                " keeps in common.pt, such as the step, is left out."
            )
        if self.kind == "pretrained" and not any(target.glob("*config.json")):
            self.remarks.append(
                "from_pretrained also needs the model's config.json in that folder, which --config"
                " names."
            )


def _unsafe_globals(file: Path) -> list[str]:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except pickle.UnpicklingError as error:
        return [str(error)]
    # Importing Transformer Engine allows the classes of its weights.
    return sorted(name for name in names if not name.startswith("transformer_engine"))
