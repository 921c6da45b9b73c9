"""Turn the samples of checkpoint_cost.py into the rows of its table."""

from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

Samples = dict[str, list[float]]

HEADER = "| Median ± half the range | Stock | Fork | Stock ÷ fork | Target |\n" + "| --- " * 5 + "|"
# How many times faster than stock the FP8 part of a save or a load is meant to be in each form.
FORM_TARGETS = {"dict": "4", "tensor": "4", "pickle": "1"}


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

    def fp8_part(self, label: str, call: str, form: str, baseline: str) -> Row:
        """Stock's baseline comes off both, so the fork pays for whatever it adds to any module."""
        bare = median(self.stock[baseline])
        old = [sample - bare for sample in self.stock[f"{call} pickle"]]
        new = [sample - bare for sample in self.fork[f"{call} {form}"]]
        return _row(label, old, new, FORM_TARGETS[form], "ms")

    def share(self, label: str, part: str, whole: str) -> Row:
        return Row(label, *(f"{median(side[part]) / median(side[whole]):.1%}" for side in self))


def _row(label: str, old: list[float], new: list[float], target: str, unit: str) -> Row:
    stock, fork = (f"{median(s):.1f} ± {(max(s) - min(s)) / 2:.1f} {unit}" for s in (old, new))
    return Row(label, stock, fork, f"{median(old) / median(new):.2f}", target)


def module_rows(both: Comparison) -> Iterator[Row]:
    for call, method in (("save", "state_dict"), ("load", "load_state_dict")):
        for form in FORM_TARGETS:
            label = f"FP8 part of `{method}()`, `{form}` form"
            yield both.fp8_part(label, call, form, f"bare {call}")
        yield both.whole(f"`{method}()` without FP8 state", f"bare {call}")
    yield both.fp8_part("FP8 part of a rollback, `dict` form", "rollback", "dict", "bare load")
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
        yield both.whole("… of the FP8 state alone", f"fp8 {name}")
        yield both.share("… as a share", f"fp8 {name}", f"whole {name}")


def section(title: str, rows: Iterable[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (Row(f"**{title}**"), *rows))
