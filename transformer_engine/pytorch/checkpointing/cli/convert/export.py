"""Export for inference: other names, another dtype, FP8 weights, and the config that says so."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...format.state import FP8State
from ..content.checkpoint import Checkpoint
from ..content.notes import Notes
from ..content.tensors import LazyTensor
from ..errors import CommandError
from ..locations import Location
from .json_files import read_json_object
from .names import NameMapping, Part
from .options import ConvertOptions
from .quantizing import Product, module_states, products_of, quantization_config

_CONFIG = "config.json"
# Engines load the output layer unquantized. With tied embeddings it has no weight in the file.
_OUTPUT_LAYER = "lm_head"


class Export:
    """What the options for inference make of a checkpoint. Without them it changes nothing.

    Call `take_states` before the FP8 state is dropped, then `apply`, and then `write_config`.
    """

    def __init__(self, options: ConvertOptions, checkpoint: Checkpoint) -> None:
        self.options = options
        self.config_file = _config_file(options, checkpoint)
        self.config: dict[str, Any] = read_json_object(self.config_file) if self.config_file else {}
        self.mapping = NameMapping(options.names, self.config) if options.names else None
        self.states: dict[str, FP8State | None] = {}
        if options.quantize and self.config_file is None:
            raise CommandError(
                f"--quantize adds to the model's config, and {options.source} has no {_CONFIG}:"
                " name one with --config."
            )
        if (options.quantize or options.dtype) and self.config.get("quantization_config"):
            raise CommandError(
                f"{self.config_file} says that the model is quantized already, so its weights"
                " cannot be cast: leave out --dtype and --quantize."
            )

    def take_states(self, checkpoint: Checkpoint) -> None:
        """Keep the FP8 states, which have the trained input scales."""
        self.states = module_states(checkpoint)

    def apply(self, tensors: Mapping[str, LazyTensor], notes: Notes) -> dict[str, LazyTensor]:
        """The tensors to write, by their new names."""
        parts = {key: [Part(key)] for key in tensors}
        if self.mapping:
            parts = self.mapping.parts(tensors, notes)
        products = products_of(tensors, self.states)
        exported: dict[str, LazyTensor] = {}
        for key, tensor in tensors.items():
            for part in parts[key]:
                if key in products and part.name != f"{_OUTPUT_LAYER}.weight":
                    exported |= _quantized(key, tensor, part, products[key], notes)
                else:
                    exported[part.name] = part.of(self._cast(key, tensor, notes))
        if not exported:
            raise CommandError(f"{self.options.names} leaves out every tensor.")
        if self.options.quantize:
            self._describe_quantization(exported, notes)
        return exported

    def _cast(self, key: str, tensor: LazyTensor, notes: Notes) -> LazyTensor:
        # A tensor in a dtype of one byte is quantized, and has scales elsewhere.
        is_castable = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        if self.options.dtype is None or not is_castable:
            return tensor
        dtype = getattr(torch, self.options.dtype)
        if dtype == tensor.dtype:
            return tensor
        notes.add(f"Tensors cast to {self.options.dtype}: {{}}.", key)
        read = functools.partial(_read_as, tensor, dtype)
        return LazyTensor.whole(tensor.name, dtype, tensor.shape, read)

    def _describe_quantization(self, exported: Mapping[str, LazyTensor], notes: Notes) -> None:
        layers = [
            name.removesuffix(".weight")
            for name, tensor in exported.items()
            if name.endswith(".weight") and len(tensor.shape) == 2
        ]
        ignored = [layer for layer in layers if f"{layer}.weight_scale" not in exported]
        if len(ignored) == len(layers):
            raise CommandError(
                f"{self.options.source} has no weight of a Transformer Engine layer to quantize:"
                " leave out --quantize."
            )
        notes.add("Layers left unquantized: {}.", *ignored)
        is_static = any(name.endswith(".input_scale") for name in exported)
        ignored = list(dict.fromkeys([*ignored, _OUTPUT_LAYER]))
        self.config["quantization_config"] = quantization_config(is_static, ignored)

    def write_config(self, folder: Path, checkpoint: Checkpoint) -> None:
        """Write config.json if the options have named or changed it. Otherwise it is copied."""
        is_changed = self.options.config or self.options.dtype or self.options.quantize
        if self.config_file is None or not is_changed:
            return
        if self.options.dtype:
            # Transformers has read the first of these since 4.56, and the second before that.
            self.config["dtype"] = self.options.dtype
            self.config["torch_dtype"] = self.options.dtype
        (folder / _CONFIG).write_text(json.dumps(self.config, indent=2) + "\n", encoding="utf-8")
        checkpoint.files.append(self.config_file)


def _config_file(options: ConvertOptions, checkpoint: Checkpoint) -> Location | None:
    if options.config:
        return options.config
    if not (options.dtype or options.names or options.quantize):
        return None
    folders = [folder for folder in (options.source, checkpoint.path) if folder.is_dir()]
    return next((folder / _CONFIG for folder in folders if (folder / _CONFIG).is_file()), None)


def _quantized(
    key: str, weight: LazyTensor, part: Part, product: Product, notes: Notes
) -> dict[str, LazyTensor]:
    if not part.name.endswith(".weight"):
        raise CommandError(
            f"{key} would be written as {part.name}, but an engine looks for LAYER.weight: give it"
            " such a name with --names."
        )
    layer = part.name.removesuffix(".weight")
    if product.input_scale is None:
        notes.add("Layers in FP8, with dynamic input scales, as the run saved none: {}.", layer)
    else:
        notes.add("Layers in FP8, with their trained input scales: {}.", layer)
    return {part.name: part.of(product.quantized(weight)), **product.scales(layer)}


def _read_as(tensor: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    values = tensor.load()
    result = values.to(dtype)
    if dtype == torch.float16 and not torch.equal(result.isinf(), values.isinf()):
        raise CommandError(f"{tensor.name} has values too large for float16: use bfloat16.")
    return result
