"""Work out what each commit of the series makes of a checkout's files."""

import ast
import itertools
import sys
from collections.abc import Container
from pathlib import Path

from ..editing import Edit, apply_all
from ..edits import UPSTREAM_EDITS, upstream_repository
from ..errors import BuildError
from ..pin import ROOT
from . import interim
from .description import part_of
from .series import SERIES, SOURCE

DOCS_PAGE = "docs/features/checkpointing.rst"
# New files take their licence header from this one.
HEADER_SOURCE = "transformer_engine/pytorch/module/base.py"
INIT = f"{SOURCE}/__init__.py"

Tree = dict[str, bytes]


def edits_after(landed: Container[str]) -> list[Edit]:
    """The edits that hold once these commits have landed."""
    edits = [*UPSTREAM_EDITS, *upstream_repository.EDITS]
    edits += [edit for edit, end in interim.EDITS if end not in landed]
    return [edit for edit in edits if edit.commit in landed]


def init_with(files: Container[str]) -> str:
    """The package's `__init__.py`, down to the last layer that these files hold."""
    text = (ROOT / INIT).read_text(encoding="utf-8")
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom):
            path = "/".join([SOURCE, *filter(None, (node.module or "").split("."))])
            if f"{path}.py" not in files and f"{path}/{node.names[0].name}.py" not in files:
                return "\n".join(text.splitlines()[: node.lineno - 1]).rstrip() + "\n"
    return text


def plan_trees(checkout: Path) -> list[Tree]:
    """Every file that the series touches, as it stands after each commit."""

    def read(name: str) -> str:
        return (checkout / name).read_text(encoding="utf-8")

    def is_there(edit: Edit) -> bool:
        # A checkout of the package alone has no tests, qa scripts or docs to edit.
        return (checkout / edit.file.partition("/")[0]).is_dir()

    comment = list(itertools.takewhile(lambda s: s[:1] == "#", read(HEADER_SOURCE).splitlines()))
    header = "\n".join([*comment, "", ""])
    page = "\n".join(["..", *(f"   {line[1:]}".rstrip() for line in comment), ""])
    lasting = edits_after([commit.name for commit in SERIES])
    # A dry run of the whole series, so that one report lists the failures of every commit.
    apply_all(filter(is_there, lasting), read)
    for edit in itertools.filterfalse(is_there, lasting):
        print(f"Left out, as the checkout has no such folder: {edit}", file=sys.stderr)

    trees, landed, ours = [], set(), {}
    for commit in SERIES:
        landed.add(commit.name)
        for name in [*commit.source_files(), *commit.test_files()]:
            ours[name] = header + (ROOT / name).read_text(encoding="utf-8")
        page += "\n" + part_of("page.txt", commit)
        ours.update({INIT: header + init_with(ours), DOCS_PAGE: page})
        if taken := [name for name in ours if (checkout / name).exists()]:
            raise BuildError(f"The checkout has {taken[0]} already. Start from upstream's main.")
        edited = apply_all(filter(is_there, edits_after(landed)), read)
        trees.append({name: text.encode() for name, text in {**ours, **edited}.items()})
    return trees
