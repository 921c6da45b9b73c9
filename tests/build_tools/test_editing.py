"""Edits land where they are described, or fail loudly."""

import dataclasses
import hashlib

import pytest

from build_tools.editing import Edit, apply, apply_all
from build_tools.errors import BuildError

SOURCE = '''\
import os

class Box:
    @property
    def size(self):
        """Doc."""
        # Why.
        first = os.getpid()
        return first
'''


def edit(action, **where):
    return Edit("test", "box.py", action, "\n    new()\n", hashes=None, **where)


@pytest.mark.parametrize(
    "change, before, after",
    [
        (edit("replace", mentions="os"), "import os\n", "new()\n"),
        (edit("before", scope="Box.size"), "    @property\n", "    new()\n    @property\n"),
        (edit("prepend", scope="Box.size"), '"""\n', '"""\n        new()\n'),
        (edit("append", scope="Box.size"), "return first\n", "return first\n        new()\n"),
        (edit("before", scope="Box.size", mentions="getpid"), "# Why", "new()\n        # Why"),
        (edit("after", scope="Box.size", mentions="getpid"), "pid()\n", "pid()\n        new()\n"),
    ],
)
def test_each_action(change, before, after):
    assert apply(change, SOURCE) == SOURCE.replace(before, after)


def test_a_nested_statement():
    source = "def f():\n    for n in ns:\n        first()\n        second()\n"
    outer = edit("after", scope="f", mentions="first")
    assert apply(outer, source) == source + "    new()\n"
    inner = dataclasses.replace(outer, nested=True)
    assert apply(inner, source) == source.replace("first()\n", "first()\n        new()\n")


def test_a_line_in_another_kind_of_file():
    change = Edit("test", "list.rst", "after", "two", mentions="one", hashes=None)
    assert apply(change, "  one\n  three\n") == "  one\n  two\n  three\n"


def test_a_changed_target_is_refused():
    digest = hashlib.sha256(b"import os\n").hexdigest()[:12]
    change = dataclasses.replace(edit("replace", mentions="os"), hashes=(digest,))
    assert apply(change, SOURCE).startswith("new()")
    with pytest.raises(BuildError, match="has changed, and now has the hash"):
        apply(change, SOURCE.replace("import os", "import os, sys"))


def test_every_failure_is_reported():
    edits = [
        edit("replace", scope="Box.gone"),
        edit("replace", scope="Box.size", mentions="first"),
        dataclasses.replace(edit("replace", mentions="os"), file="gone.py"),
    ]
    with pytest.raises(BuildError) as error:
        apply_all(edits, {"box.py": SOURCE}.__getitem__)
    _, absent, twice, gone, _ = str(error.value).splitlines()
    assert "box.py: Box.gone" in absent and "matches 0 times" in absent
    assert "matches 2 times" in twice and "the file is gone" in gone
