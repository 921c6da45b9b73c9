"""Read the JSON files that a user writes: the mapping of names, and the model's config."""

from __future__ import annotations

import collections
import json
from typing import Any

from ..errors import CommandError
from ..locations import Location


def read_json_object(file: Location) -> dict[str, Any]:
    """The object in a file, with an error that says where the file is wrong."""
    if not file.is_file():
        raise CommandError(f"{file} is no file.")
    try:
        content = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (RecursionError, ValueError) as error:
        raise CommandError(f"{file} cannot be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CommandError(f'{file} must hold one JSON object, as in {{"key": "value"}}.')
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The json module would keep the last of two values without a word."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'it has the key "{key}" twice')
    return dict(pairs)
