"""What `convert` is asked to do, and whether that makes sense."""

from __future__ import annotations

import dataclasses

from ..content.checkpoint import Checkpoint
from ..content.shards import JoinRules
from ..errors import CommandError
from ..files.torch_files import TORCH_SUFFIXES
from ..locations import Location

STATES = ("present", "stock", "drop")
FORMATS = ("torch", "safetensors", "pretrained", "dcp")
DTYPES = ("bfloat16", "float16", "float32")
QUANTIZATIONS = ("fp8",)


@dataclasses.dataclass
class ConvertOptions:
    """The command line of `convert`. An option that was not given is None."""

    source: Location
    destination: Location
    state: str | None
    format: str | None
    only: str | None
    rank: int | None
    tp_rank: int | None
    join: JoinRules | None
    dtype: str | None
    names: Location | None
    config: Location | None
    quantize: str | None

    def chosen_state(self) -> str:
        """One of `STATES`."""
        is_for_another_model = self.names is not None or self.quantize is not None
        if not is_for_another_model:
            return self.state or "present"
        if self.state not in (None, "drop"):
            raise CommandError(
                "--names and --quantize write a model without Transformer Engine's modules, which"
                " has no FP8 state: leave out --state."
            )
        return "drop"

    def chosen_format(self, checkpoint: Checkpoint) -> str:
        """One of `FORMATS`."""
        kind = self.format or self._default_format(checkpoint)
        if (self.config or self.quantize) and kind != "pretrained":
            raise CommandError("--config and --quantize need --format pretrained.")
        if (self.dtype or self.names) and kind not in ("pretrained", "safetensors"):
            raise CommandError("--dtype and --names need --format pretrained or safetensors.")
        if kind == "dcp" and checkpoint.kind != "DCP":
            raise CommandError(f"{self.source} is no DCP folder, so choose another --format.")
        if kind == "dcp" and checkpoint.from_megatron:
            raise CommandError(
                f"{self.source} is Megatron-Core's, which stock and the fork both load as it is. To"
                " get its tensors, name a destination that ends in .pt or .safetensors."
            )
        return kind

    def _default_format(self, checkpoint: Checkpoint) -> str:
        if self.destination.suffix in TORCH_SUFFIXES:
            return "torch"
        if self.destination.suffix == ".safetensors":
            return "safetensors"
        if self.dtype or self.names or self.config or self.quantize:
            return "pretrained"
        if checkpoint.path.is_dir():
            return "dcp" if checkpoint.kind == "DCP" else "pretrained"
        return "torch" if checkpoint.kind == "torch.save" else "safetensors"
