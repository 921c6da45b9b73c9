"""What the reader of each kind of checkpoint gives to the report."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..planners.ranks import RankLayout

# Megatron-Core numbers the keys of a module's later experts.
_EXTRA_STATE = re.compile(r"(^|\.)_extra_state\d*$")

Entries = dict[str, list[Callable[[], Any]]]


class Unreadable(Exception):
    """The path is no checkpoint that can be read. The message is one sentence."""


@dataclasses.dataclass
class Checkpoint:
    kind: str
    # For each module: a reader of its value, or several where groups of ranks differed.
    entries: Entries
    ranks: int = 1
    layout: RankLayout | None = None
    from_megatron: bool = False
    # Whether the path names a single file of a model that was saved in several.
    is_one_shard: bool = False


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and _EXTRA_STATE.search(key) is not None


def module_name(key: str) -> str:
    return key.removesuffix("._extra_state")


def read_bytes(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
