"""Turn the samples of checkpoint_cost.py into the rows of its table."""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

Samples = dict[str, list[float]]

HEADER = "| Median ± half the range | Stock | Fork | Stock ÷ fork | Target |\n" + "| --- " * 5 + "|"


class Row(NamedTuple):
    label: str
    stock: str = ""
    fork: str = ""
    ratio: str = ""
    target: str = ""


class Comparison(NamedTuple):
    stock: Samples
    fork: Samples

    def whole(self, label: str, name: str, target: str = "", unit: str = "ms") -> Row:
        return _row(label, self.stock[name], self.fork[name], target, unit)

    def in_form(self, label: str, call: str, form: str, target: str = "") -> Row:
        """Stock has only the pickle form."""
        return _row(label, self.stock[f"{call} pickle"], self.fork[f"{call} {form}"], target, "ms")

    def share(self, label: str, name: str) -> Row:
        """How much longer a checkpoint takes than one from which the state is stripped."""
        ratios = (median(side[f"whole {name}"]) / median(side[f"stripped {name}"]) for side in self)
        return Row(label, *(f"{ratio - 1:+.1%}" for ratio in ratios))._replace(target="+5%")


def _row(label: str, old: list[float], new: list[float], target: str, unit: str) -> Row:
    stock, fork = (f"{median(s):.1f} ± {(max(s) - min(s)) / 2:.1f} {unit}" for s in (old, new))
    return Row(label, stock, fork, f"{median(old) / median(new):.2f}", target)


def module_rows(both: Comparison) -> Iterator[Row]:
    for call, method, target in (
        ("save", "state_dict", "0.4"),
        ("load", "load_state_dict", "0.67"),
    ):
        yield both.in_form(f"`{method}()`", call, "tensor", target="3")
        yield both.in_form("… in the `pickle` form", call, "pickle")
        yield both.whole("… without FP8 state", f"bare {call}", target)
    yield both.in_form("A rollback", "rollback", "tensor")
    yield both.whole("The step after it", "step after a rollback")
    yield both.whole("A load with its first step", "load and first step", target="1")
    yield both.whole("That first step alone", "first step")
    yield both.whole("`async_save` blocks", "async_save", target="1")
    yield both.whole("A training step", "step", target="1")
    yield both.whole("The step after a save", "step after a save")
    yield both.whole("Construction", "construction")
    yield both.whole("The checkpoint on disk", "megabytes", unit="MB")


def llama_rows(both: Comparison) -> Iterator[Row]:
    labels = {"blocks": "`async_save` blocks", "save": "A save, to the disk", "load": "A load"}
    for name, label in labels.items():
        yield both.whole(label, f"whole {name}")
        yield both.share("… against the state stripped", name)
        yield both.whole("… of the FP8 state alone", f"fp8 {name}")


def section(title: str, rows: Iterable[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (Row(f"**{title}**"), *rows))
