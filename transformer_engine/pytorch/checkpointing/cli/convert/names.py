"""The mapping that --names gives: each tensor's name in another model, or the names of its parts.

The file is a JSON object with one rule for each key. A * stands for any text, which goes in place
of the * in the new name. Of the rules that fit a tensor, the one with the most other text is taken.
Tools sort the keys of JSON objects, so nothing depends on their order.

    "layers.*.fc2_weight": "model.layers.*.down_proj.weight"
    "rotary": null
    "layers.*.qkv.weight": {"split": [["q.*.weight", 4], ["k.*.weight", 1], ...], "groups": 8}

A split cuts the rows into `groups` equal groups, and shares each group out in the given proportion.
In place of a number may stand the name of one in the model's config.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..content.notes import Notes, examples
from ..content.tensors import LazyTensor, as_bits
from ..errors import CommandError
from ..locations import Location
from .json_files import read_json_object

_NAME = re.compile(r"\S+")


@dataclasses.dataclass
class _Rule:
    key: str
    pattern: re.Pattern[str]
    # Each new name, and its share of the rows. There is none for a tensor that is left out.
    shares: list[tuple[str, int]]
    groups: int = 1

    @property
    def precision(self) -> int:
        """How much of a name it spells out."""
        return len(self.key.replace("*", ""))


@dataclasses.dataclass
class Part:
    """The rows of a tensor that get one name."""

    name: str
    # The tensor's rows are so many equal groups, and this part has a run of each.
    groups: int = 1
    # Where that run starts and how long it is, out of `total` shares.
    start: int = 0
    share: int = 1
    total: int = 1

    def of(self, tensor: LazyTensor) -> LazyTensor:
        """This part of a tensor."""
        if self.share == self.total:
            return tensor
        rows = tensor.shape[0] * self.share // self.total
        shape = (rows, *tensor.shape[1:])
        read = functools.partial(self._read, tensor)
        return LazyTensor.whole(tensor.name, tensor.dtype, shape, read)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it has a whole number of rows in each group."""
        if self.share == self.total:
            return True
        return len(shape) > 0 and shape[0] * self.share % (self.groups * self.total) == 0

    def _read(self, tensor: LazyTensor) -> torch.Tensor:
        rows = tensor.shape[0] // self.groups
        grouped = as_bits(tensor.load()).unflatten(0, (self.groups, rows))
        run = grouped.narrow(1, rows * self.start // self.total, rows * self.share // self.total)
        return run.flatten(0, 1).view(tensor.dtype)


class NameMapping:
    """The rules in a file. `config` is the model's, whose numbers the rules may name."""

    def __init__(self, file: Location, config: Mapping[str, Any]) -> None:
        self.file = file
        self.config = config
        self.rules = [self._rule(key, value) for key, value in read_json_object(file).items()]

    def parts(self, tensors: Mapping[str, LazyTensor], notes: Notes) -> dict[str, list[Part]]:
        """For each tensor: the parts that it becomes."""
        found = {key: self._parts_of(key) for key in tensors}
        if unknown := [key for key, parts in found.items() if parts is None]:
            # from_pretrained would initialise at random what it does not find.
            raise CommandError(
                f"{self.file} has no rule for {len(unknown)} tensors ({examples(unknown)}). Give"
                ' each a name, or null to leave it out, or add "*": "*" to keep their names.'
            )
        result = {key: parts or [] for key, parts in found.items()}
        for key, parts in result.items():
            if not parts:
                notes.add("Tensors left out by --names: {}.", key)
            if not all(part.fits(tensors[key].shape) for part in parts):
                shares = ":".join(str(part.share) for part in parts)
                raise CommandError(
                    f"{self.file} splits {key} into {parts[0].groups} groups of {shares}, which"
                    f" does not fit its shape {list(tensors[key].shape)}. Check the numbers."
                )
        self._check_names_differ(result)
        return result

    def _parts_of(self, key: str) -> list[Part] | None:
        fitting = [(rule, match) for rule in self.rules if (match := rule.pattern.fullmatch(key))]
        if not fitting:
            return None
        (rule, match), *others = sorted(fitting, key=lambda pair: -pair[0].precision)
        if others and others[0][0].precision == rule.precision:
            raise self._error(rule.key, f'fits {key} as well as "{others[0][0].key}" does')
        total = sum(share for _, share in rule.shares)
        parts = []
        start = 0
        for template, share in rule.shares:
            parts.append(Part(_filled(template, match.groups()), rule.groups, start, share, total))
            start += share
        return parts

    def _check_names_differ(self, parts: Mapping[str, list[Part]]) -> None:
        sources: dict[str, str] = {}
        for key, its_parts in parts.items():
            for part in its_parts:
                if part.name in sources:
                    raise CommandError(
                        f"{self.file} gives the name {part.name} to both {sources[part.name]} and"
                        f" {key}: change one rule."
                    )
                sources[part.name] = key

    def _rule(self, key: str, value: object) -> _Rule:
        self._check_name(key, key)
        pattern = re.compile("(.*?)".join(map(re.escape, key.split("*"))))
        if value is None:
            return _Rule(key, pattern, [])
        if isinstance(value, str):
            self._check_name(key, value)
            return _Rule(key, pattern, [(value, 1)])
        if not isinstance(value, dict) or not value.keys() <= {"split", "groups"}:
            raise self._error(key, 'must be a name, null, or an object with "split" and "groups"')
        shares = self._shares(key, value.get("split"))
        return _Rule(key, pattern, shares, self._number(key, value.get("groups", 1)))

    def _shares(self, key: str, split: object) -> list[tuple[str, int]]:
        wrong = self._error(key, 'needs as its "split" a list of pairs, each [name, share]')
        if not isinstance(split, list) or not split:
            raise wrong
        shares = []
        for pair in split:
            if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise wrong
            self._check_name(key, pair[0])
            shares.append((pair[0], self._number(key, pair[1])))
        return shares

    def _check_name(self, key: str, name: str) -> None:
        if not _NAME.fullmatch(name) or not name.isprintable():
            raise self._error(key, f"has the name {name!r}, which is empty or has a space in it")
        if name.count("*") != key.count("*"):
            raise self._error(key, f"must have as many * as {name}")

    def _number(self, key: str, value: object) -> int:
        number = self.config.get(value) if isinstance(value, str) else value
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if not isinstance(number, int) or isinstance(number, bool) or number < 1:
            raise self._error(
                key,
                f"has {value!r}, which is no positive integer, nor the name of one in the model's"
                " config (see --config)",
            )
        return number

    def _error(self, key: str, cause: str) -> CommandError:
        return CommandError(f'In {self.file}, the rule for "{key}" {cause}.')


def _filled(template: str, texts: Iterable[str]) -> str:
    """A name with each text in place of the next *."""
    first, *rest = template.split("*")
    return first + "".join(text + piece for text, piece in zip(texts, rest))
