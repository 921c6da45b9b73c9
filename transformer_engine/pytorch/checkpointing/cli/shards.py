"""Which files a model that was saved in shards must have."""

from __future__ import annotations

import json
import re
from pathlib import Path

from .checkpoint import Unreadable

# model-00001-of-00003.safetensors. DCP's Hugging Face writer puts shard-RANK- in front.
_SHARD = re.compile(r"(shard-\d+-)?(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")


def is_one_of_several(file: Path) -> bool:
    match = _SHARD.fullmatch(file.name)
    return match is not None and int(match[4]) > 1


def model_of(file: Path) -> str:
    """The name that a model's shards have in common."""
    match = _SHARD.fullmatch(file.name)
    return match[2] if match else file.stem


def check_complete(folder: Path, suffix: str) -> None:
    """An index names every shard. Without one, their own names say how many there are."""
    indexes = sorted(folder.glob(f"*{suffix}.index.json"))
    for index in indexes:
        for name in _indexed_files(index):
            if not (folder / name).is_file():
                raise Unreadable(f"{folder} is incomplete, as {name} is missing.")
    numbers: dict[tuple[str, int], set[int]] = {}
    for file in [] if indexes else folder.glob(f"*{suffix}"):
        if match := _SHARD.fullmatch(file.name):
            numbers.setdefault((match[2], int(match[4])), set()).add(int(match[3]))
    for (model, total), present in numbers.items():
        if len(present) < total:
            raise Unreadable(
                f"{folder} is incomplete, as it has {len(present)} of the {total} shards of"
                f" {model}."
            )


def _indexed_files(index: Path) -> list[str]:
    try:
        return sorted({Path(n).name for n in json.loads(index.read_bytes())["weight_map"].values()})
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unreadable(f"{index} is damaged, or is no index of shards.") from error
